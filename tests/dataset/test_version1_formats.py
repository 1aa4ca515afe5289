"""Files that release 0.1.0 stored must open unchanged. Expected values are what that release read from them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from uhdm_tools import Dataset, load_geometry
from uhdm_tools.capture.simulate.truth import read_truths
from uhdm_tools.dataset.slideshow_log import read_slideshow_log
from uhdm_tools.models.checkpoint import load_model

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version1"
PHOTO_POINTS = [[100, 50], [200, 250]]

# By ID: status, verdict, decided_by, split, number, source and error_px.
EXPECTED_ROWS = {
    "pfc8a26242c06ef5": ("drop", "keep", "person", "", None, "sources/slide-0-0002.png", 0.05),
    "pfb9920df2057a12": ("keep", "keep", "auto", "test", 3, "sources/paper-0-0006.png", 0.07),
    "pf8f540ebf0a0328": ("keep", "keep", "auto", "train", 0, "sources/web-0-0005.png", 0.18),
    "p1b3311a7087acf9": ("keep", "keep", "auto", "val", 2, "sources/spreadsheet-0-0004.png", 0.06),
    "p83af49fa15260c2": ("keep", "review", "person", "train", 1, "sources/code-0-0003.png", 0.06),
    "pce2ff7b523a9b9f": ("review", "review", "auto", "", None, "sources/paper-0-0001.png", 0.06),
}


@pytest.fixture(autouse=True)
def fixture_copy(tmp_path, monkeypatch):
    """Run each test in a copy with new modification times, as after a clone."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy", symlinks=True, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path / "copy")


def read_row_values():
    columns = ("status", "verdict", "decided_by", "split", "number", "source", "error_px")
    rows = Dataset.open("dataset").manifest.read_rows().values()
    return {row.id: tuple(getattr(row, column) for column in columns) for row in rows}


def snapshot_files(*directories):
    """Map each file in `directories` to its modification time and content."""
    paths = [path for directory in directories for path in Path(directory).rglob("*") if path.is_file()]
    assert paths
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def read_metrics(run_directory):
    with Path(run_directory, "metrics.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_manifest_keeps_decisions_split_and_measurements():
    assert read_row_values() == EXPECTED_ROWS
    dataset = Dataset.open("dataset")
    (row,) = dataset.kept("test")
    assert (row.crop_x, row.crop_y, row.width, row.height) == (126, 0, 269, 348)
    assert (row.camera, row.screen, row.gt_detail) == ("Xiaomi Redmi K30 Pro", "bench", "screen 384x216")
    assert row.moire_strength == 45.7
    assert dataset.path(row.gt).samefile("dataset/pairs/pfb9920df2057a12_gt.png")
    flagged = dataset.dataframe().query("status == 'review'").iloc[0]
    assert (flagged.fault, flagged.fault_box, flagged.colour_shift) == ("obstruction", "0 236 49 60", 19.4)


def test_status_and_verify_accept_the_dataset(uhdm):
    status = json.loads(uhdm("status", "--json").stdout)
    assert status["statuses"] == {"keep": 4, "review": 1, "drop": 1, "failed": 0}
    assert status["reshoot"] == ["sources/paper-0-0001.png", "sources/slide-0-0002.png"]
    uhdm("verify")


def test_align_json_locates_the_sources(uhdm):
    Path("dataset/sources").rename("dataset/moved")
    state_path = Path("dataset/align.json")
    state_path.write_bytes(state_path.read_bytes().replace(b'"sources": "sources"', b'"sources": "moved"'))
    assert "moved/web-0-0005.png" in uhdm("status", "--json").stdout


@pytest.mark.parametrize(
    ("pair_id", "expected"),
    [
        ("pfc8a26242c06ef5", [[169.012, 30.1445], [221.8366, 129.8722]]),
        ("pf8f540ebf0a0328", [[145.9701, 67.3983], [196.9943, 163.9098]]),
        ("pce2ff7b523a9b9f", [[23.7814, 54.35], [80.1685, 160.9884]]),
    ],
)
def test_geometry_record_maps_points(pair_id, expected):
    geometry = load_geometry(Dataset.open("dataset"), pair_id)
    np.testing.assert_allclose(geometry.photo_to_source(PHOTO_POINTS), expected, atol=1e-4)
    np.testing.assert_allclose(geometry.source_to_photo(expected), PHOTO_POINTS, atol=1e-2)


def test_slideshow_log_lists_each_source():
    entries = read_slideshow_log(Dataset.open("dataset"))
    assert [entry.source for entry in entries] == sorted(values[5] for values in EXPECTED_ROWS.values())
    assert {(entry.screen, entry.resolution) for entry in entries} == {("bench", (384, 216))}
    assert [entry.is_done for entry in entries] == [True] * 5 + [False]
    assert (entries[0].start, entries[0].end) == (1799347417.8024387, 1799347417.8528142)


def test_simulator_annotation_maps_points():
    annotations = read_truths("dataset/photos")
    assert [item.fault and item.fault.kind for item in annotations] == [None] * 4 + ["notification", "finger"]
    annotation = annotations[-1]
    assert (annotation.photo, annotation.source) == ("LG 27UL650-W/SIM_dc183914_0006.jpg", "paper-0-0001.png")
    assert tuple(annotation.fault.box) == (0, 235, 117, 67)
    expected = [[23.7331, 54.3484], [80.1277, 160.9798]]
    np.testing.assert_allclose(annotation.photo_to_source(PHOTO_POINTS), expected, atol=1e-4)


def test_simulate_resumes_without_writing_a_photo(uhdm):
    before = snapshot_files("dataset/photos")
    uhdm(
        *("simulate", "--sources", "dataset/sources", "--out", "dataset/photos", "--scale", 0.1, "--framing", "fill"),
        *("--screens", "lg-27ul650", "--hand-held", "--spoilt", 0.34, "--faults", "notification,finger"),
    )
    assert snapshot_files("dataset/photos") == before


def test_align_redoes_nothing(uhdm):
    before = snapshot_files("dataset/pairs")
    summary = json.loads(uhdm("align", "--captures", "dataset/photos", "--json").stdout)
    assert (summary["photos"], summary["done_now"]) == (6, 0)
    assert snapshot_files("dataset/pairs") == before
    assert read_row_values() == EXPECTED_ROWS


def test_split_keeps_its_options_assignment_and_links(uhdm):
    before = snapshot_files("dataset/train", "dataset/val", "dataset/test")
    uhdm("split", "--test", 1, "--val", 1, "--seed", 3)
    assert read_row_values() == EXPECTED_ROWS
    assert snapshot_files("dataset/train", "dataset/val", "dataset/test") == before
    options = json.loads(Path("dataset/split.json").read_bytes())["options"]
    assert (options["test"], options["val"], options["seed"]) == (1, 1, 3)


@pytest.mark.parametrize(
    ("family", "parameter_count", "absolute_sum", "test_psnr"),
    [("esdnet", 30872, 490.754082, 1.0362285), ("mbcnn", 17433, 2450.453139, 0.9100771)],
)
def test_checkpoint_keeps_its_weights_and_score(uhdm, family, parameter_count, absolute_sum, test_psnr):
    checkpoint = Path("runs", family, "last.pt")
    weights = torch.cat([parameter.detach().flatten() for parameter in load_model(checkpoint).parameters()])
    assert len(weights) == parameter_count
    assert weights.double().abs().sum().item() == pytest.approx(absolute_sum, abs=1e-5)
    uhdm("eval", "--checkpoint", checkpoint, "--metrics", "psnr", "--device", "cpu", "--csv", "scores.csv")
    with Path("scores.csv").open(encoding="utf-8-sig", newline="") as file:
        (scores,) = csv.DictReader(file)
    assert float(scores["output_psnr"]) == pytest.approx(test_psnr, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "loss", "expected_losses"),
    [
        ("esdnet", "l1", [0.585186, 0.68184, 0.64996344, 0.7156381]),
        ("mbcnn", "sobel", [0.73203665, 0.82334614, 0.70870066, 0.77556413]),
    ],
)
def test_run_resumes(uhdm, family, loss, expected_losses):
    result = uhdm(
        *("train", "--init", f"{family}-init.pt", "--out", f"runs/{family}", "--loss", loss, "--steps", 4),
        *("--crop", 32, "--batch", 2, "--device", "cpu", "--precision", "fp32", "--workers", 1),
    )
    assert "resuming at step 2" in result.stderr
    metrics = read_metrics(f"runs/{family}")
    assert [row["step"] for row in metrics] == ["1", "2", "3", "4"]
    assert [float(row["loss"]) for row in metrics] == pytest.approx(expected_losses, rel=1e-4)
