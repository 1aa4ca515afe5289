"""`uhdm history`."""

import json


def read_splits(session):
    links = sorted(
        f"{path.parent.name}/{path.name}" for path in session.dataset.root.glob("*/*_gt.png") if path.is_symlink()
    )
    return [(row.split, row.number) for row in session.read_rows()], links


def test_listing_names_each_command_and_its_changes(stub_session, uhdm):
    row_id = stub_session.read_rows()[0].id
    uhdm("split", "--test", 1)
    stub_session.edit_spreadsheet(row_id, status="drop", reason="Dust.")
    entries = json.loads(uhdm("history", "--json").stdout)["entries"]
    assert [entry["command"].split()[0] for entry in entries] == ["align", "split", "manifest"]
    assert entries[1]["summary"] == "4 rows: split none -> train (3), split none -> test (1)"
    assert "status 'keep' -> 'drop', reason '' -> 'Dust.'" in uhdm("history", "--entry", entries[2]["entry"]).stdout
    assert uhdm("history", "--pair", "photos/0-0.png").stdout.count(row_id) == 3
    assert "cannot be undone" in uhdm("history", "--undo", entries[0]["entry"], ok=False).output
    assert "no history entry 99" in uhdm("history", "--undo", 99, ok=False).output


def test_undo_last_steps_back_and_an_undo_can_be_undone(stub_session, uhdm):
    rows = stub_session.read_rows()
    stub_session.dataset.manifest.decide([rows[0].id], "drop")
    stub_session.save_spreadsheet(
        {key: cells | {"status": "drop"} for key, cells in stub_session.read_spreadsheet().items()}
    )
    assert "in 3 rows" in uhdm("history", "--undo", "last").stdout
    (undo,) = json.loads(uhdm("history", "--undo", "last", "--json").stdout)["entries"]
    assert stub_session.read_rows() == rows
    assert "no decision" in uhdm("history", "--undo", "last", ok=False).output
    uhdm("history", "--undo", undo["entry"])
    assert "already undone" in uhdm("history", "--undo", undo["entry"]).stdout
    assert stub_session.read_rows()[0].status == "drop"


def test_undo_of_a_fresh_split_restores_its_links_options_and_train_sources(stub_session, uhdm):
    uhdm("split", "--test", 2)
    splits, train_sources = read_splits(stub_session), stub_session.dataset.manifest.history.get_train_sources()
    uhdm("split", "--fresh", "--train", 3, "--test", 1)
    assert read_splits(stub_session) != splits
    uhdm("history", "--undo", "last")
    assert stub_session.dataset.manifest.history.get_train_sources() == train_sources
    assert read_splits(stub_session) == splits
    uhdm("split")
    assert read_splits(stub_session) == splits
