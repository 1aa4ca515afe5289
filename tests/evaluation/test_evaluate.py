"""`uhdm eval`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support.models import write_offset_checkpoint, write_seeded_alexnet
from tests.support.synthetic_datasets import add_moire, make_scene
from uhdm_tools.core.errors import UserError
from uhdm_tools.evaluation.run import evaluate
from uhdm_tools.evaluation.settings import EvalSettings
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image
from uhdm_tools.loading.fingerprints import compute_fingerprints
from uhdm_tools.loading.pairs import list_pairs
from uhdm_tools.metrics.psnr_ssim import compute_psnr, compute_ssim
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import save_checkpoint
from uhdm_tools.splitting.versions import read_split_version

CHECKPOINT_OFFSET = 0.01
ONE_LEVEL_PSNR = 20 * np.log10(255)


def update_all_rows(dataset, **cells):
    with dataset.manifest.edit() as rows:
        rows.update({key: row._replace(**cells) for key, row in rows.items()})


@pytest.fixture
def checkpoint(tmp_path):
    return write_offset_checkpoint(tmp_path / "model.pt", CHECKPOINT_OFFSET)


def test_json_has_scores_of_input_and_unrounded_output(uhdm, dataset, checkpoint):
    result = json.loads(uhdm("eval", "--dataset", dataset.root, "--checkpoint", checkpoint, "--json").stdout)
    image_pairs = [(read_photo(pair.moire), read_photo(pair.gt)) for pair in list_pairs(dataset.root, "test")]
    for name, compute_score in (("psnr", compute_psnr), ("ssim", compute_ssim)):
        assert result["input"][name] == pytest.approx(np.mean([compute_score(moire, gt) for moire, gt in image_pairs]))
        expected = np.mean([compute_score(moire / 255 + CHECKPOINT_OFFSET, gt) for moire, gt in image_pairs])
        assert result["output"][name] == pytest.approx(expected, abs=1e-4)
        low, high = result["intervals"]["output"][name]
        assert low < expected < high
    assert result["protocol"] == "uhdm"
    assert result["pairs"] == 6
    assert result["not_comparable"] == []
    assert "fp32" in result["methods"]["output"]
    camera_scores = [row["output"]["psnr"] for row in result["per_pair"] if row["camera"] == "iPhone 13"]
    assert result["by"]["camera"]["iPhone 13"]["output"]["psnr"] == pytest.approx(np.mean(camera_scores))


def test_output_directory_is_compared_with_checkpoint_per_pair(dataset, checkpoint, output_directory):
    summary = evaluate(EvalSettings(dataset=dataset.root, outputs=output_directory, against=checkpoint))
    result = summary.as_json()
    assert result["output"]["psnr"] == pytest.approx(ONE_LEVEL_PSNR)
    difference = result["output_minus"]["against"]["psnr"]
    assert difference["mean"] == pytest.approx(result["output"]["psnr"] - result["against"]["psnr"])
    assert difference["wins"] == 6
    assert difference["interval"][0] > 0
    for expected_text in ("output - against", "6 of 6", "iPhone XR", "uhdm protocol"):
        assert expected_text in str(summary)


def test_restore_outputs_score_like_their_checkpoint(uhdm, dataset, checkpoint, tmp_path):
    uhdm("restore", dataset.pairs_dir, "--checkpoint", checkpoint, "--out", tmp_path / "out", "--precision", "fp32")
    summary = evaluate(EvalSettings(dataset=dataset.root, outputs=tmp_path / "out", against=checkpoint))
    assert summary.compute_mean("output", "psnr", minus="against").mean == pytest.approx(0, abs=0.2)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("gt_is_upright", [False, True])
@pytest.mark.parametrize("output_is_upright", [False, True])
def test_score_is_independent_of_applied_exif_orientation(tmp_path, orientation, gt_is_upright, output_is_upright):
    photo_path = tmp_path / "download/1_moire.png"
    photo_path.parent.mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(make_scene(0, 60, 48)).save(photo_path, exif=exif)
    write_image(tmp_path / "download/1_gt.png", read_photo(photo_path, upright=gt_is_upright))
    write_image(tmp_path / "outputs/1.png", read_photo(photo_path, upright=output_is_upright) ^ 1)
    summary = evaluate(EvalSettings(dataset=photo_path.parent, outputs=tmp_path / "outputs", metrics=("psnr",)))
    assert summary.compute_mean("output", "psnr").mean == pytest.approx(ONE_LEVEL_PSNR)


def test_csv_escapes_formulas_and_replaces_earlier_table(dataset, tmp_path):
    update_all_rows(dataset, camera="=1+1")
    for _ in range(2):
        summary = evaluate(EvalSettings(dataset=dataset.root, csv=tmp_path / "scores.csv"))
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {row["camera"] for row in rows} == {"'=1+1"}
    csv_mean = np.mean([float(row["input_ssim"]) for row in rows])
    assert csv_mean == pytest.approx(summary.compute_mean("input", "ssim").mean, rel=1e-5)
    assert "output" not in summary.as_json()


def test_csv_does_not_overwrite_other_files(uhdm, dataset):
    original = dataset.manifest.path.read_bytes()
    assert "already exists" in uhdm("eval", "--dataset", dataset.root, "--csv", dataset.manifest.path, ok=False).output
    assert dataset.manifest.path.read_bytes() == original


def test_summary_lists_reasons_why_scores_are_not_comparable(dataset, tmp_path):
    update_all_rows(dataset, origin="uhdm", realigned="yes")
    trained_fingerprints = compute_fingerprints(list_pairs(dataset.root, "test")[:1])  # Its source has two pairs.
    save_checkpoint(tmp_path / "leaky.pt", build_model("esdnet-tiny"), {"pairs": trained_fingerprints})
    text = str(evaluate(EvalSettings(dataset=dataset.root, checkpoint=tmp_path / "leaky.pt", protocol="fhdmi")))
    assert text.count("Not comparable with published scores") == 4
    for reason in ("realigned", "trained on the sources of 2 of the 6", "3840 x 2160", "own protocol is uhdm"):
        assert reason in text


def test_external_layout_selects_protocol_and_scored_region(tmp_path):
    ground_truth = make_scene(0, 90, 60)
    output = np.zeros_like(ground_truth)  # correct only in the central two thirds
    output[10:50, 15:75] = ground_truth[10:50, 15:75]
    write_image(tmp_path / "set/testData/source/a_1_source.png", add_moire(ground_truth))
    write_image(tmp_path / "set/testData/target/a_1_target.png", ground_truth)
    write_image(tmp_path / "out/a_1.png", output)
    result = evaluate(EvalSettings(dataset=tmp_path / "set", outputs=tmp_path / "out")).as_json()
    assert result["protocol"] == "tip2018"
    assert result["output"] == {"psnr": 100, "ssim": pytest.approx(1)}
    with pytest.raises(UserError, match="no val pairs: check the download"):
        evaluate(EvalSettings(dataset=tmp_path / "set", split="val"))


def test_failed_pair_is_skipped_for_all_roles_and_listed(uhdm, dataset, output_directory):
    write_image(output_directory / "0002_moire.png", make_scene(0, 32, 32))
    arguments = ("--dataset", dataset.root, "--outputs", output_directory, "--json")
    result = json.loads(uhdm("eval", *arguments, ok=False).stdout)
    assert result["pairs"] == 5
    assert result["not_comparable"] == ["1 of the 6 pairs could not be scored"]
    (cause,) = result["failed"].values()
    assert "0002_moire.png is 32 x 32" in cause


def test_invalid_arguments_are_reported_with_a_fix(uhdm, dataset, checkpoint, output_directory):
    (output_directory / "0003_moire.png").unlink()
    checkpoint.with_name("last.pt").touch()
    for arguments, expected_message in (
        (["--outputs", output_directory], "name that one 0003_moire.png"),
        (["--split", "val"], "uhdm split"),
        (["--checkpoint", checkpoint, "--outputs", output_directory], "--against"),
        (["--against", checkpoint], "add --checkpoint"),
        (["--checkpoint", checkpoint, "--against", checkpoint.parent], "name a checkpoint in it"),
        (["--model", "mynet.py:MyNet"], "mynet.py:MyNet is not the network of any checkpoint"),
        (["--outputs", checkpoint], "is not a directory"),
        (["--checkpoint", output_directory], "use --outputs"),
        (["--csv", checkpoint.with_suffix(".xlsx")], ".csv"),
        (["--alexnet-weights", checkpoint], "does not hold AlexNet"),
    ):
        assert expected_message in uhdm("eval", "--dataset", dataset.root, *arguments, ok=False).output


def test_other_metrics_are_reported_without_lpips_weights(uhdm, dataset):
    result = json.loads(uhdm("eval", "--dataset", dataset.root, "--metrics", "psnr,ssim,lpips", "--json").stdout)
    assert list(result["input"]) == ["psnr", "ssim"]
    assert "--alexnet-weights" in result["missing"]["lpips"]
    assert "downloads them" in uhdm("eval", "--dataset", dataset.root).output


def test_cached_alexnet_enables_lpips_and_lower_counts_as_improved(dataset, output_directory):
    write_seeded_alexnet(Path(torch.hub.get_dir(), "checkpoints/alexnet-owt-7be5be79.pth"))
    summary = evaluate(EvalSettings(dataset=dataset.root, outputs=output_directory))
    assert 0 < summary.compute_mean("output", "lpips").mean < summary.compute_mean("input", "lpips").mean
    assert summary.count_improved_pairs("lpips", "input") == 6


def test_scoring_freezes_the_test_split_and_reports_its_digest(dataset):
    assert read_split_version(dataset).frozen_digest is None
    summary = evaluate(EvalSettings(dataset=dataset.root))
    assert summary.as_json()["test_digest"] == read_split_version(dataset).frozen_digest
    assert f"digest {summary.test_digest}" in str(summary)


def test_every_against_is_scored(uhdm, dataset, checkpoint, output_directory, tmp_path):
    identity = write_offset_checkpoint(tmp_path / "identity.pt", 0)
    arguments = ("--checkpoint", checkpoint, "--against", output_directory, "--against", identity, "--json")
    result = json.loads(uhdm("eval", "--dataset", dataset.root, *arguments).stdout)
    assert result["against"]["psnr"] == pytest.approx(ONE_LEVEL_PSNR)
    assert result["against2"] == pytest.approx(result["input"])
    assert list(result["output_minus"]) == ["input", "against", "against2"]


def test_only_requested_metrics_are_reported(uhdm, dataset, tmp_path):
    lines = uhdm("eval", "--dataset", dataset.root, "--metrics", "psnr").output
    assert "PSNR" in lines
    assert "SSIM" not in lines
    for _ in range(2):
        summary = evaluate(EvalSettings(dataset=dataset.root, metrics="psnr-tone,psnr", csv=tmp_path / "scores.csv"))
    assert summary.metrics == ["psnr-tone", "psnr"]
    assert summary.compute_mean("input", "psnr-tone").mean > summary.compute_mean("input", "psnr").mean


def test_module_instance_is_scored_as_it_is_or_with_a_checkpoint(dataset, tmp_path):
    def score_output(**settings):
        return evaluate(EvalSettings(dataset=dataset.root, **settings)).compute_mean("output", "psnr").mean

    trained, untrained = torch.nn.Conv2d(3, 3, 1), torch.nn.Conv2d(3, 3, 1)
    save_checkpoint(tmp_path / "user.pt", trained)
    assert score_output(model=untrained, checkpoint=tmp_path / "user.pt") == score_output(model=trained)
    assert score_output(model=untrained) != score_output(model=trained)


def test_overlapping_tiles_are_reported_as_approximate(dataset):
    module = torch.nn.Conv2d(3, 3, 1)
    module.size_multiple, module.tile_size = 8, 32
    summary = evaluate(EvalSettings(dataset=dataset.root, model=module))
    assert summary.as_json()["approximate"]
    assert "output: The result is approximate" in str(summary)
