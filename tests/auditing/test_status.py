"""Counts, coverage and the reshoot list."""

import json
import subprocess
import sys

import pytest

from uhdm_tools.auditing.settings import StatusSettings
from uhdm_tools.auditing.status import dataset_status
from uhdm_tools.dataset.align_state import AlignState, write_align_state
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.identical_sources import write_identical_sources
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.slideshow_log import SlideshowLogWriter

SOURCE_NAMES = ["1.png", "2.png", "3.png", "4.png", "5.png", "6.png", "more/é 7.png"]


def get_sources(*numbers):
    return [f"sources/{SOURCE_NAMES[number - 1]}" for number in numbers]


def make_row(row_id, status="review", **cells):
    pair_cells = {} if status == "failed" else {"moire": f"pairs/{row_id}_moire.png", "gt": f"pairs/{row_id}_gt.png"}
    return Row(row_id, status, **{"verdict": status} | pair_cells | cells)


def make_dataset(root, rows):
    """Write a manifest of `rows`, without any image files."""
    dataset = Dataset(root)
    with dataset.manifest.edit() as stored_rows:
        stored_rows.update((row.id, row) for row in rows)
    return dataset


def get_coverage(dataset):
    return dataset_status(StatusSettings(dataset=dataset.root)).coverage


@pytest.fixture
def dataset(tmp_path):
    one, two, three, four = get_sources(1, 2, 3, 4)
    rows = [
        make_row("a", "keep", source=one, camera="A", screen="left", error_px=0.1, moire_strength=8, split="train"),
        make_row("duplicate", "keep", source=one, camera="A", screen="left", error_px=0.2, moire_strength=9),
        make_row("other", "keep", source=one, camera="B", screen="left", error_px=0.6, split="test"),
        make_row("blurred", "drop", source=two, camera="A", screen="left", fault="blur", verdict="review"),
        make_row("reshot", "keep", source=two, camera="A", screen="left"),
        make_row("flagged", source=three, camera="B", fault="blur", error_px=9),
        make_row("rejected", "drop", source=four, camera="B", verdict="keep"),
        make_row("unmatched", "failed", fault="no-source"),
    ]
    dataset = make_dataset(tmp_path / "set", rows)
    (dataset.sources_dir / "more").mkdir(parents=True)
    for name in SOURCE_NAMES:
        (dataset.sources_dir / name).touch()
    return dataset


def test_json_counts_rows_by_status_camera_screen_and_reason(uhdm, dataset):
    status = json.loads(uhdm("status", "--json", "--dataset", dataset.root).stdout)
    assert (status["photos"], status["target"], status["error_px"]) == (8, 5000, 0.2)
    assert list(status) == [
        *("photos", "statuses", "error_px", "moire_strength", "target", "cameras", "screens", "reasons", "splits"),
        *("sources", "never_photographed", "reshoot", "duplicates", "next"),
    ]
    assert status["statuses"] == {"keep": 4, "review": 1, "drop": 2, "failed": 1}
    assert status["cameras"]["A"]["statuses"] == {"keep": 3, "review": 0, "drop": 1, "failed": 0}
    assert status["cameras"]["A"]["moire_strength"] == 8.5
    for kind, totals in {
        "screens": {"left": 5, "unknown": 3},
        "reasons": {"blur": 2, "no-source": 1, "a person's decision": 1},
    }.items():
        assert {name: sum(group["statuses"].values()) for name, group in status[kind].items()} == totals
    assert status["splits"] == {"train": 1, "val": 0, "test": 1, "unassigned": 2}
    assert status["duplicates"] == {"sources/1.png": 1}
    assert status["never_photographed"] == get_sources(5, 6, 7)
    assert status["reshoot"] == get_sources(3, 4, 5, 6, 7)


def test_summary_reports_progress_and_the_next_command(uhdm, dataset):
    output = uhdm("status", "--dataset", dataset.root, "--target", 8).stdout
    assert f"[{'#' * 15}{'.' * 15}] 4 of 8 pairs kept (50%)" in output
    assert "Sources never photographed: 3 of 7 (5.png, 6.png, é 7.png)" in output
    assert output.splitlines()[-1].startswith("Next: uhdm review --dataset")


def test_reshoot_lists_rejected_and_missed_sources_but_not_undisplayed_ones(dataset):
    log = SlideshowLogWriter(dataset, "left", False)
    for source in get_sources(1, 2, 7):
        log.start_display(source, (800, 600), (800, 600))
    assert get_coverage(dataset).reshoot_sources == get_sources(3, 4, 7)


def test_photo_of_a_source_covers_its_identical_copies(dataset):
    write_identical_sources(dataset, dict(zip(get_sources(1, 2, 3, 4, 5, 6, 7), "abcbaff", strict=True)))
    coverage = get_coverage(dataset)
    assert (coverage.source_count, coverage.never_photographed, coverage.reshoot_sources) == (
        4,
        get_sources(6),
        get_sources(3, 6),
    )
    dataset.path(*get_sources(6)).unlink()
    assert get_coverage(dataset).never_photographed == get_sources(7)


def test_sources_outside_the_dataset_are_matched_to_their_rows(tmp_path):
    directory = tmp_path / "clean"
    directory.mkdir()
    for name in ("a.png", "b.png"):
        (directory / name).touch()
    photographed, missed = (path.resolve().as_posix() for path in sorted(directory.iterdir()))
    dataset = make_dataset(tmp_path / "set", [make_row("a", "keep", source=photographed)])
    write_align_state(dataset, AlignState(dataset.to_manifest_path(directory)))
    assert get_coverage(dataset).never_photographed == [missed]


def test_missing_and_empty_datasets(uhdm, tmp_path):
    assert "no dataset" in uhdm("status", "--dataset", tmp_path, ok=False).output
    make_dataset(tmp_path, [])
    assert "0 of 5,000" in uhdm("status", "--dataset", tmp_path).stdout
    assert "reshoot" in uhdm("show", "--reshoot", "--dataset", tmp_path, ok=False).output


def test_status_imports_no_heavy_library(dataset):
    command = [sys.executable, "-X", "importtime", "-m", "uhdm_tools", "status", "--dataset", dataset.root]
    lines = subprocess.run(command, capture_output=True, check=True).stderr.decode().splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "filelock" in modules
    assert not modules & {"numpy", "cv2", "PIL", "pandas", "flask", "torch"}
