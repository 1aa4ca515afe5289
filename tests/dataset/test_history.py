"""The manifest's history: outdated spreadsheet copies, compare-and-set decisions, undo and the version 1 migration."""

import shutil
from pathlib import Path

import pytest

from tests.support.stub_alignment import StubSession
from tests.support.synthetic_datasets import make_scene, with_current_digests
from uhdm_tools import SplitSettings, UserError, split_dataset
from uhdm_tools.dataset.history.undo import undo_entry
from uhdm_tools.dataset.manifest_store import RowChangedError
from uhdm_tools.dataset.pair_files import get_staging_area
from uhdm_tools.dataset.row_merge import commit_manual_pair
from uhdm_tools.imaging.write import write_image

VERSION1_DATASET = Path(__file__).parents[1] / "fixtures" / "version1" / "dataset"


@pytest.mark.parametrize("without", [(), ("row_revision", "source_hash", "pair_hash", "inputs")])
def test_outdated_copy_keeps_its_edits_and_all_later_work(stub_session, caplog, without):
    records = stub_session.read_spreadsheet()
    first_id, second_id, *_ = records
    stub_session.dataset.manifest.decide([first_id], "drop")
    stub_session.write_photo(3, shot=1)
    stub_session.align(gt_format="jpeg")
    split_dataset(SplitSettings(test=1))
    expected = dict(stub_session.dataset.manifest.read_rows())
    records[first_id]["camera"] = "typed"
    records[second_id] |= {"status": "drop", "reason": "Dust.", "My note": "=A1"}
    stub_session.save_spreadsheet(records, without)
    expected[first_id] = expected[first_id]._replace(camera="typed")
    expected[second_id] = (
        expected[second_id].with_decision("drop")._replace(reason="Dust.", extra=(("My note", "=A1"),))
    )
    assert stub_session.dataset.manifest.read_rows() == expected
    assert "later changes to 5 rows" in caplog.text
    assert stub_session.read_spreadsheet()[first_id]["status"] == "drop"


def test_conflict_names_the_row_and_changes_nothing(stub_session):
    records = stub_session.read_spreadsheet()
    row_id = list(records)[1]
    stub_session.dataset.manifest.decide([row_id], "drop", command="review")
    records[row_id]["status"] = "review"
    stub_session.save_spreadsheet(records)
    snapshot = stub_session.snapshot_files()
    with pytest.raises(UserError, match=f"row 3: pair {row_id} .*'review'.*`review` has since set status to 'drop'"):
        stub_session.align()
    assert stub_session.snapshot_files() == snapshot
    records[row_id]["status"] = "keep"
    stub_session.save_spreadsheet(records)
    assert stub_session.read_rows()[1].status == "drop"


def test_second_save_of_one_copy_does_not_repeat_its_edit(stub_session):
    records = stub_session.read_spreadsheet()
    first_id, second_id, *_ = records
    records[first_id]["status"] = "drop"
    stub_session.save_spreadsheet(records)
    stub_session.dataset.manifest.decide([first_id], "keep")
    records[second_id]["status"] = "drop"
    stub_session.save_spreadsheet(records)
    assert [row.status for row in stub_session.read_rows()] == ["keep", "drop", "keep", "keep"]


def test_deletion_of_rows_is_reported_and_can_be_undone(stub_session, caplog):
    rows = stub_session.read_rows()
    stub_session.save_spreadsheet(dict(list(stub_session.read_spreadsheet().items())[:1]))
    assert stub_session.read_rows() == rows[:1]
    assert "deleted 3 rows" in caplog.text
    undo_entry(stub_session.dataset, int(caplog.text.split()[-1]))
    assert stub_session.read_rows() == rows


def test_save_during_an_edit_is_not_overwritten(stub_session):
    first_id, second_id, *_ = records = stub_session.read_spreadsheet()
    with stub_session.dataset.manifest.edit() as rows:
        rows[first_id] = rows[first_id].with_decision("drop")
        records[second_id]["status"] = "drop"
        stub_session.save_spreadsheet(records)
    assert [row.status for row in stub_session.read_rows()] == ["drop", "drop", "keep", "keep"]


@pytest.mark.parametrize("name", ["data_manifest.csv", "history.sqlite"])
def test_rows_survive_the_loss_of_either_file(stub_session, name):
    stub_session.dataset.manifest.decide([stub_session.read_rows()[0].id], "drop")
    rows = stub_session.read_rows()
    (stub_session.dataset.root / name).unlink()
    assert stub_session.align().rows == rows


def test_damaged_history_is_reported(stub_session):
    stub_session.dataset.manifest.history.path.write_bytes(b"not a database" * 100)
    with pytest.raises(UserError, match=r"history\.sqlite is damaged"):
        stub_session.read_rows()


def test_version1_manifest_is_migrated_by_its_first_edit_and_a_version1_copy_is_merged(tmp_path):
    shutil.copytree(VERSION1_DATASET, tmp_path / "dataset", symlinks=True)
    session = StubSession(tmp_path)
    snapshot, records, rows = session.snapshot_files(), session.read_spreadsheet(), session.read_rows()
    assert session.snapshot_files() == snapshot
    session.dataset.manifest.decide([rows[1].id], "drop")
    rows[1] = rows[1].with_decision("drop")
    assert {record["format_version"] for record in session.read_spreadsheet().values()} == {"2"}
    assert set(session.dataset.manifest.history.get_train_sources().values()) == {
        row.source for row in rows if row.split == "train"
    }
    records[rows[0].id]["screen"] = "typed"
    session.save_spreadsheet(records)
    assert session.read_rows() == [rows[0]._replace(screen="typed"), *rows[1:]]


def test_decide_is_all_or_nothing(stub_session):
    manifest, (first, second, *_) = stub_session.dataset.manifest, stub_session.read_rows()
    with pytest.raises(UserError, match="no row with the id 'p0'"):
        manifest.decide([first.id, "p0"], "drop")
    manifest.decide([second.id], "keep")
    with pytest.raises(RowChangedError, match=second.id):
        manifest.decide([first.id, second.id], "drop", expected={row.id: row.decision_state for row in (first, second)})
    assert {row.status for row in stub_session.read_rows()} == {"keep"}


def test_undo_restores_only_rows_that_are_as_the_entry_left_them(stub_session):
    dataset, (first, second, *_) = stub_session.dataset, stub_session.read_rows()
    entry_id = dataset.manifest.decide([first.id, second.id], "drop")
    dataset.manifest.decide([second.id], "keep")
    stub_session.edit_spreadsheet(first.id, camera="typed")
    result = undo_entry(stub_session.dataset, entry_id)
    assert (result.rows, result.skipped_ids) == ([first._replace(camera="typed")], [second.id])


def test_undo_of_a_manual_registration_restores_the_files(stub_session):
    dataset, row = stub_session.dataset, stub_session.read_rows()[0]
    old_content, staging = dataset.path(row.gt).read_bytes(), get_staging_area(dataset, "manual")
    new_row = row._replace(gt=row.gt.replace(".png", ".jpg"))
    for path in (new_row.moire, new_row.gt):
        write_image(staging.path(path), make_scene(8, 96, 64))
    new_row, entry_id = commit_manual_pair(dataset, staging, with_current_digests(staging, new_row), "review")
    undo_result = undo_entry(dataset, entry_id)
    assert undo_result.rows == [row] == [with_current_digests(dataset, row)]
    assert (dataset.path(row.gt).read_bytes(), dataset.path(new_row.gt).exists()) == (old_content, False)
    assert undo_entry(dataset, undo_result.entry_id).rows == [new_row] == [with_current_digests(dataset, new_row)]
