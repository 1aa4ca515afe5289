"""Running `uhdm align` again never changes a finished pair or a decision unless the user asks."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from tests.support.capture_session import CaptureSession
from tests.support.stub_alignment import StubSession
from tests.support.synthetic_datasets import make_scene, update_row
from uhdm_tools import UserError
from uhdm_tools.dataset.journal import Journal, JournalEntry
from uhdm_tools.imaging.png import encode_png
from uhdm_tools.imaging.provenance import RestoreTag
from uhdm_tools.imaging.write import write_image

VERSION1_DATASET = Path(__file__).parents[1] / "fixtures" / "version1" / "dataset"


def add_jpeg_comment(path):
    content = path.read_bytes()
    path.write_bytes(content[:2] + b"\xff\xfe\x00\x0aArtist=X" + content[2:])


def test_options_are_remembered_and_an_explicit_one_reports_its_redo_count(stub_session, caplog):
    with caplog.at_level(logging.INFO):
        summary = stub_session.align(gt_colours="camera", screen_resolution="640x360")
    assert "--gt-colours camera --screen-resolution 640x360 redoes 4 finished pairs" in caplog.text
    assert "Redone: 4 finished pairs" in str(summary)
    snapshot = stub_session.snapshot_files()
    assert stub_session.align().processed_count == 0
    assert stub_session.align(gt_colours="camera").redone_count == 0
    assert stub_session.snapshot_files() == snapshot
    stub_session.write_photo(0, shot=1)
    assert {row.align_options for row in stub_session.align().rows} == {"refined camera png 0.7 640x360"}
    assert {row.align_options for row in stub_session.align(screen_resolution="auto").rows} == {
        "refined camera png 0.7"
    }


def test_options_for_one_directory_do_not_redo_another(stub_session):
    other_directory = stub_session.root / "other"
    other_directory.mkdir()
    stub_session.write_photo(0, shot=1).rename(other_directory / "a.png")
    stub_session.align(captures=other_directory, gt_format="jpeg")
    assert stub_session.align().processed_count == 0


def test_sources_directory_is_remembered(stub_session):
    stub_session.align(sources=stub_session.sources_directory.rename(stub_session.root / "clean"))
    stub_session.write_photo(0, shot=1)
    assert stub_session.align().counts["keep"] == 5


def test_drop_always_stands_and_keep_is_asked_again_only_for_new_geometry(stub_session):
    dropped, kept = stub_session.read_rows()[:2]
    stub_session.edit_spreadsheet(dropped.id, status="drop", reason="A face.")
    stub_session.dataset.manifest.decide([kept.id], "keep")
    stub_session.save_spreadsheet(stub_session.read_spreadsheet(), without=("source_hash", "pair_hash", "inputs"))
    assert stub_session.align().processed_count == 0
    for options, expected_status in (({"gt_format": "jpeg"}, "keep"), ({"method": "homography"}, "review")):
        first, second, *_ = stub_session.align(**options).rows
        assert (first.status, first.reason, second.status) == ("drop", "A face.", expected_status)
    assert [path.suffix for path in stub_session.dataset.pairs_dir.glob("*_gt.*")] == [".jpg"] * 4


def test_keep_stands_when_real_registration_is_repeated_at_another_resolution(session):
    session.dataset.manifest.decide([row.id for row in session.read_rows()], "keep")
    summary = session.align(gt_colours="camera", screen_resolution="640x360")
    assert (summary.redone_count, summary.counts["keep"]) == (4, 4)


def test_changed_or_missing_source_leaves_its_pair_and_is_reported(stub_session):
    rows = stub_session.read_rows()
    stub_session.write_source(0, gain=0.9)
    stub_session.write_source(1, seed=9)
    (stub_session.sources_directory / "2.png").unlink()
    summary = stub_session.align(gt_colours="camera")
    assert (summary.changed_sources, summary.missing_sources) == (["sources/0.png", "sources/1.png"], ["sources/2.png"])
    assert (summary.rows[:3], len(summary.not_redone), summary.redone_count) == (rows[:3], 3, 1)
    assert "sources/0.png" in str(stub_session.align())


def test_wrong_pairing_does_not_destroy_a_finished_pair(session):
    first, second = rows = session.read_rows()[:2]
    files = {path: path.read_bytes() for path in session.dataset.pairs_dir.iterdir()}
    (csv_path := session.root / "pairs.csv").write_text(f"photo,source\n{second.capture},{Path(first.source).name}\n")
    summary = session.align(pairings=csv_path)
    assert "--pairings" in summary.not_redone[second.capture]
    assert summary.rows[:2] == rows
    assert {path: path.read_bytes() for path in session.dataset.pairs_dir.iterdir()} == files
    assert not session.align().not_redone


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".heic"])
def test_metadata_is_not_identity(stub_session, suffix):
    pillow_heif.register_heif_opener()
    image, exif = Image.fromarray(make_scene(0, 96, 64) // 2 * 2), Image.Exif()
    image.save(path := stub_session.photos_directory / f"a{suffix}")
    stub_session.dataset.manifest.decide([stub_session.align().rows[-1].id], "drop")
    ids = [row.id for row in stub_session.read_rows()]
    exif[ExifTags.Base.Artist] = "X"
    path.unlink()
    image.save(path.with_stem("b"), exif=exif.tobytes())
    with Image.open(source_path := stub_session.sources_directory / "0.png") as source:
        source.copy().save(source_path, exif=exif)
    summary = stub_session.align()
    assert (summary.processed_count, summary.changed_sources, summary.rows[-1].status) == (0, [], "drop")
    assert [row.id for row in stub_session.read_rows()] == ids


def test_version1_dataset_keeps_its_ids_and_pairs_after_metadata_edits_and_deleted_digest_columns(tmp_path):
    shutil.copytree(VERSION1_DATASET, tmp_path / "dataset", symlinks=True)
    session = StubSession(tmp_path)
    expected = [(row.id, row.status, row.split, row.source_hash, row.pair_hash) for row in session.read_rows()]
    session.save_spreadsheet(session.read_spreadsheet(), without=("source_hash", "pair_hash", "inputs"))
    for path in (tmp_path / "dataset/photos").rename(session.photos_directory).rglob("*.jpg"):
        add_jpeg_comment(path)
    assert session.align().processed_count == 0
    assert [(row.id, row.status, row.split, row.source_hash, row.pair_hash) for row in session.read_rows()] == expected
    assert {row.align_options for row in session.read_rows()} == {"refined source png 0.7 384x216"}


def test_screen_names_only_new_photos(stub_session):
    stub_session.write_photo(0, shot=1)
    stub_session.edit_spreadsheet(stub_session.align(screen="A").rows[0].id, screen="typed")
    stub_session.write_photo(0, shot=2)
    stub_session.align(screen="B")
    stub_session.write_photo(0, shot=3)
    assert [row.screen for row in stub_session.align().rows] == ["typed", "A", "B", "B", "", "", ""]


def test_own_outputs_are_skipped_and_counted(stub_session):
    directory, image = stub_session.photos_directory, make_scene(0, 96, 64) // 2 * 2
    comment = RestoreTag("0" * 16, "key").format_comment()
    (directory / "restored.png").write_bytes(encode_png(image, {"Comment": comment}))
    write_image(directory / "export/train/0000_moire.png", image + 1)
    Journal(directory / "export", "export").append_entry("train/0000_moire.png", JournalEntry("", ""))
    shutil.copy(stub_session.dataset.path(stub_session.read_rows()[0].gt), directory / "copy.png")
    summary = stub_session.align()
    assert (len(summary.rows), summary.skipped["uhdm outputs"]) == (4, 3)


def test_version1_pair_made_from_an_own_output_is_flagged(stub_session):
    row = stub_session.read_rows()[0]
    update_row(stub_session.dataset, row, align_options="")
    Journal(stub_session.photos_directory, "export").append_entry(Path(row.capture).name, JournalEntry("", ""))
    stub_session.align()
    assert [row.fault for row in stub_session.read_rows() if not row.is_kept] == ["copy"]


def test_photo_is_retried_after_running_out_of_memory(stub_session, monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    stub_session.write_photo(0, shot=1)
    with monkeypatch.context() as patch:
        patch.setattr("uhdm_tools.imaging.read._decode_pixels", raise_memory_error)
        assert "memory" in stub_session.align().rows[1].reason
    assert stub_session.align().counts["keep"] == 5


def test_photo_is_retried_after_its_source_could_not_be_indexed(stub_session, monkeypatch):
    stub_session.write_source(4)
    stub_session.write_photo(4)
    with monkeypatch.context() as patch:
        patch.setattr("uhdm_tools.align.run._index_source", lambda job: "no memory" if job[1].stem == "4" else None)
        assert stub_session.align().counts["failed"] == 1
        assert stub_session.align().processed_count == 0
    assert stub_session.align().counts["keep"] == 5


def test_new_method_version_does_not_redo_a_finished_pair(stub_session, monkeypatch):
    monkeypatch.setattr("uhdm_tools.align.planner.METHOD_VERSION", 99)
    assert stub_session.align().processed_count == 0


def test_row_deleted_in_a_spreadsheet_returns_with_its_drop(stub_session):
    first, second = stub_session.read_rows()[:2]
    stub_session.dataset.manifest.decide([first.id, second.id], "drop")
    stub_session.save_spreadsheet(
        {key: cells for key, cells in stub_session.read_spreadsheet().items() if key != first.id}
    )
    assert len(stub_session.read_rows()) == 3
    assert stub_session.align().rows[0].status == "drop"


def test_result_is_byte_identical_for_any_number_of_workers(aligned_session, tmp_path, monkeypatch):
    monkeypatch.setattr("uhdm_tools.dataset.batch_writer._MIN_INTERVAL_SECONDS", 0)
    session = CaptureSession(tmp_path)
    shutil.copytree(aligned_session.sources_directory, session.sources_directory)
    session.align(captures=aligned_session.photos_directory, workers=2)
    for path in (aligned_session.dataset.manifest.path, *aligned_session.dataset.pairs_dir.iterdir()):
        assert (tmp_path / path.relative_to(aligned_session.root)).read_bytes() == path.read_bytes(), path.name


def test_directory_of_videos_is_refused_by_name(stub_session, tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.MOV").write_bytes(b"video")
    with pytest.raises(UserError, match=r"1 video and no photos\. Videos are not read"):
        stub_session.align(captures=tmp_path / "clips")


def test_extremely_elongated_photo_is_refused(session):
    write_image(session.photos_directory / "strip.png", np.tile(make_scene(0, 300, 100), (1, 100, 1)))
    row = next(row for row in session.align().rows if row.capture.endswith("strip.png"))
    assert row.fault == "small"
    assert "30000 x 100" in row.reason
