"""`uhdm import` on small datasets in the UHDM layout."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.synthetic_datasets import add_moire, add_pairs, make_scene
from tests.support.tile_correlation import measure_realignment
from uhdm_tools import Dataset, ImportSettings, UserError, VerifySettings, import_dataset, verify_dataset
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image
from uhdm_tools.splitting.run import ensure_split

SHIFT = (2, -1)


def write_external_pair(stem, image):
    """Write a pair whose ground truth is misaligned by `SHIFT`."""
    write_image(stem.with_name(f"{stem.name}_moire.jpg"), add_moire(image)[8:-8, 8:-8])
    write_image(stem.with_name(f"{stem.name}_gt.jpg"), np.roll(image, SHIFT[::-1], (0, 1))[8:-8, 8:-8])


def snapshot_files(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def download(tmp_path):
    directory = tmp_path / "UHDM (1)"
    write_external_pair(directory / "train/pair_00/0000", make_scene(0))
    write_external_pair(directory / "test/0000", make_scene(1))
    return directory


@pytest.fixture
def dataset(tmp_path):
    return Dataset(tmp_path / "set")


@pytest.fixture
def run_import(download, dataset, monkeypatch):
    """Return a function that imports in this process. Its `job_count` is the number of pairs last processed."""

    def run_import(directory=download, **options):
        return import_dataset(ImportSettings(folder=directory, dataset=dataset.root, **options))

    def run_jobs_in_process(function, jobs, **options):
        run_import.job_count = len(jobs)
        return ((job, function(job)) for job in jobs)

    monkeypatch.setattr("uhdm_tools.importing.run.run_jobs", run_jobs_in_process)
    return run_import


def test_command_preserves_splits_and_reports_invalid_pairs_and_leakage(download, dataset, uhdm):
    write_external_pair(download / "test/0001", cv2.resize(make_scene(0), (330, 220), interpolation=cv2.INTER_AREA))
    write_external_pair(download / "test/0002", make_scene(2))
    (download / "test/0002_gt.jpg").write_bytes((download / "test/0002_gt.jpg").read_bytes()[:3000])
    write_external_pair(download / "test/0003", make_scene(3))
    write_image(download / "test/0003_gt.jpg", make_scene(3))
    write_image(download / "test/0004_moire.jpg", make_scene(4))
    snapshot = snapshot_files(download)
    output = uhdm("import", download, "--dataset", dataset.root, "--workers", 1).stdout
    for expected in ("1 train, 2 test", "0004_moire.jpg", "0002_gt.jpg", "truncated", "368 x 240 and 384 x 256"):
        assert expected in output
    assert "pair_00/0000_gt.jpg (train)" in output
    assert f"{download.as_posix()}/test/0001_gt.jpg (test)" in output
    assert ensure_split(dataset.root) is None
    rows = dataset.kept()
    assert [row.split for row in rows] == ["test", "test", "train"]
    assert [row.error_px for row in rows] == pytest.approx([np.hypot(*SHIFT)] * 3, abs=0.3)
    assert snapshot_files(download) == snapshot


def test_realign_resamples_only_the_ground_truth(run_import, download, dataset):
    write_external_pair(download / "test/0001", np.full((240, 368, 3), 120, np.uint8))
    snapshot = snapshot_files(download)
    summary = run_import(realign=True)
    assert "not comparable" in str(summary)
    assert "1 pair that cannot be measured" in str(summary)
    row, textureless_row, _ = summary.rows
    assert (textureless_row.realigned, textureless_row.error_px) == ("", None)
    assert textureless_row.gt == textureless_row.source
    crop = np.s_[row.crop_y : row.crop_y + row.height, row.crop_x : row.crop_x + row.width]
    assert np.array_equal(read_photo(dataset.path(row.moire)), read_photo(download / "test/0000_moire.jpg")[crop])
    expected_gt = make_scene(1)[8:-8, 8:-8][crop].astype(float)
    assert np.abs(read_photo(dataset.path(row.gt)) - expected_gt).mean() < 1.5
    error_before, error_after = measure_realignment(dataset, row)
    assert error_before == pytest.approx(np.hypot(*SHIFT), abs=0.1)
    assert error_after < 0.1
    assert snapshot_files(download) == snapshot
    assert verify_dataset(VerifySettings(dataset=dataset.root)).problems == []


def test_rerun_processes_only_changed_pairs(run_import, download, dataset, tmp_path):
    first_id = run_import().rows[0].id
    dataset.manifest.decide([first_id], "keep")
    rows = run_import(realign=True).rows
    assert [row.status for row in rows] == ["review", "keep"]  # The manual decision was made on other pixels.
    assert run_import().rows == rows
    assert run_import.job_count == 0

    dataset.path(rows[1].gt).unlink()
    assert run_import().rows == rows
    assert run_import.job_count == 1

    moved_directory = download.rename(tmp_path / "moved")
    assert ["/moved/" in row.source for row in run_import(moved_directory).rows] == [True, True]
    assert run_import.job_count == 0

    write_external_pair(moved_directory / "test/0000", make_scene(7))
    assert run_import(moved_directory).rows[0].id != first_id
    assert len(dataset.manifest.read_rows()) == 2


def test_photo_in_two_splits_gives_two_rows_and_a_leak(run_import, download):
    for role in ("moire", "gt"):
        shutil.copy(download / f"train/pair_00/0000_{role}.jpg", download / f"test/0009_{role}.jpg")
    summary = run_import()
    assert len(summary.pairs) == 3
    assert len(summary.leaks) == 1
    assert run_import().rows == summary.rows


@pytest.mark.parametrize("aligned_as", ["stored", "upright"])
def test_orientation_tag_on_only_the_photo_is_resolved(run_import, download, dataset, aligned_as):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    photo = read_photo(download / "test/0000_moire.jpg")
    stored_pixels = photo if aligned_as == "stored" else photo[::-1, ::-1]
    Image.fromarray(stored_pixels).save(download / "test/0000_moire.jpg", exif=exif, quality=98, subsampling=0)
    row = run_import().rows[0]
    assert np.abs(read_photo(dataset.path(row.moire)) - photo.astype(float)).mean() < 2


def test_summary_reports_other_pairs_in_the_dataset(run_import, dataset):
    assert "other kept" not in str(run_import())
    add_pairs(dataset.root, [make_scene(5)])
    assert "1 other kept pair" in str(run_import())


def test_dataset_directory_cannot_overlap_the_download(download):
    snapshot = snapshot_files(download)
    for directory in (download, download / "train"):
        with pytest.raises(UserError, match="--dataset"):
            import_dataset(ImportSettings(folder=directory, dataset=download))
    assert snapshot_files(download) == snapshot


def test_directory_with_a_manifest_is_rejected(run_import, download):
    Dataset(download).manifest.path.touch()
    with pytest.raises(UserError, match="already a dataset"):
        run_import()


def test_realignment_reduces_the_error_of_real_uhdm_pairs_threefold(run_import, dataset, shared, tmp_path):
    (tmp_path / "real").mkdir()
    for path in sorted((shared / "real/uhdm-700").glob("*.jpg"))[:6]:
        shutil.copy(path, tmp_path / "real")
    rows = run_import(tmp_path / "real", realign=True).rows
    assert len(rows) == 3
    before, after = np.array([measure_realignment(dataset, row) for row in rows]).T
    assert (after < before / 3).all()


@pytest.mark.parametrize("role", ["moire", "gt"])
def test_drop_and_number_survive_a_truncated_file(run_import, download, dataset, role):
    dataset.manifest.decide([run_import().rows[0].id], "drop")
    rows, path = dict(dataset.manifest.read_rows()), download / f"test/0000_{role}.jpg"
    content = path.read_bytes()
    path.write_bytes(content[:3000])
    assert path.name in run_import().as_json()["damaged"][0]
    path.write_bytes(content)
    assert run_import().as_json()["damaged"] == []
    assert dataset.manifest.read_rows() == rows


def test_moved_pair_follows_its_directory_unless_it_would_leak_into_test(run_import, download):
    def move_pair(old_directory, new_directory):
        (download / new_directory).mkdir(exist_ok=True)
        for role in ("moire", "gt"):
            next((download / old_directory).glob(f"*_{role}.jpg")).rename(download / new_directory / f"0009_{role}.jpg")
        summary = run_import()
        return next(row.split for row in summary.rows if "0009" in row.capture), summary

    run_import()
    split, summary = move_pair("train/pair_00", "val")
    assert (split, len(summary.moved), summary.reassigned) == ("val", 1, [])
    split, summary = move_pair("val", "test")
    assert (split, summary.moved, len(summary.reassigned)) == ("val", [], 1)


def test_removed_pair_is_not_imported_again_and_its_files_remain(run_import, download, dataset, uhdm):
    snapshot = snapshot_files(download)
    uhdm("remove", run_import().rows[0].id, "--dataset", dataset.root)
    assert len(run_import().rows) == len(dataset.manifest.read_rows()) == 1
    assert snapshot_files(download) == snapshot
