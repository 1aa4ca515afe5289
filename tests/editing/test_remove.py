"""`uhdm remove`."""

from tests.support.synthetic_datasets import disable_figures


def test_pair_is_erased_everywhere_and_does_not_return(stub_session, uhdm, monkeypatch):
    disable_figures(monkeypatch)
    dataset = stub_session.dataset
    photo_path = stub_session.photos_directory.joinpath("0-0.png").rename(stub_session.photos_directory / "alice.png")
    stub_session.align()
    uhdm("split", "--test", 1)
    uhdm("report")
    row = next(row for row in stub_session.read_rows() if "alice" in row.capture)
    stub_session.edit_spreadsheet(row.id, reason="Shows Alice.")
    stub_session.read_rows()
    outdated_records = stub_session.read_spreadsheet()
    preview_path = dataset.cache_dir / "review" / row.id / "preview.jpg"
    preview_path.parent.mkdir(parents=True)
    preview_path.touch()

    output = uhdm("remove", "photos/alice.png").stdout
    assert str(photo_path) in output
    assert "datasheet.pdf" in output
    assert photo_path.exists()
    assert not list(dataset.root.rglob(f"*{row.id}*"))
    assert not list(dataset.root.glob(f"*/{row.number:04d}_*"))
    for path in filter(lambda path: path.is_file(), dataset.root.rglob("*")):
        assert b"alice" not in path.read_bytes().lower(), path

    assert "already removed" in uhdm("remove", "photos/alice.png", row.id).stdout
    photo_path.unlink()
    stub_session.write_photo(0, artist="X")
    stub_session.save_spreadsheet(outdated_records)
    assert stub_session.align().skipped["removed photos"] == 1
    assert len(stub_session.read_rows()) == 3
    uhdm("verify")


def test_source_selects_its_pairs_and_an_unknown_target_removes_nothing(stub_session, uhdm):
    stub_session.write_photo(1, shot=1)
    stub_session.align()
    assert "'p0'" in uhdm("remove", "photos/0-0.png", "p0", ok=False).output
    assert "--recursive" in uhdm("remove", "photos", ok=False).output
    assert "Erased 2 pairs" in uhdm("remove", "dataset/sources/1.png").stdout
    assert "Erased 3 pairs" in uhdm("remove", "photos", "--recursive").stdout
    assert stub_session.read_rows() == []
