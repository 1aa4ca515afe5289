"""Measure the bundled weights on real pairs, and the cost of synthesis. docs/synthesis.md has the results.

    python -m benchmarks.default_weights PAIRS --work DIR [--only quality fine-tuning restore synthesis]

PAIRS contains real pairs named NNNN_moire.jpg and NNNN_gt.jpg. After realignment they are dealt, in name order, into
three parts. The synthesis was developed on part 0, so no reported score uses it. The exit status is 1 if a target is
missed.
"""

import argparse
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import Target, print_targets, run_uhdm
from uhdm_tools import (
    Dataset,
    DocumentSettings,
    ImportSettings,
    SimulateSettings,
    TrainSettings,
    import_dataset,
    make_documents,
    simulate_photos,
    train_model,
)
from uhdm_tools.evaluation.confidence_interval import estimate_mean
from uhdm_tools.imaging.discovery import find_images
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.metrics.psnr_ssim import compute_psnr, compute_ssim, compute_tone_fitted_psnr
from uhdm_tools.models.bundled import DEFAULT_CHECKPOINT_PATH
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import load_model
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.runtime.device import select_device, select_dtype
from uhdm_tools.synthesis.batches import SyntheticSource
from uhdm_tools.training.losses import MultiScaleLoss, SobelLoss

PART_COUNT = 3
FINE_TUNING_SETTINGS = {"model": "unet", "steps": 400, "crop": 96, "batch": 4, "augment": True, "validate_every": 10**6}
TIMED_STEP_COUNT = 5

PathPair = tuple[Path, Path]


def import_parts(pair_directory: Path, work_directory: Path) -> list[list[PathPair]]:
    """Return the (photo, ground truth) paths of each part. Pairs that cannot be realigned are omitted."""
    import_dataset(ImportSettings(folder=pair_directory, dataset=work_directory / "real", realign=True))
    dataset = Dataset.open(work_directory / "real")
    rows = sorted((row for row in dataset.kept() if row.realigned == "yes"), key=lambda row: row.capture)
    pairs = [(dataset.path(row.moire), dataset.path(row.gt)) for row in rows]
    return [pairs[index::PART_COUNT] for index in range(PART_COUNT)]


def make_gain_target(what: str, gains: list[float], min_gain: float) -> Target:
    mean, margin = estimate_mean(gains, list(map(str, range(len(gains)))))
    improved_count = sum(gain > 0 for gain in gains)
    measured = f"{mean:+.3f} ± {margin:.3f}, {improved_count} of {len(gains)} improved, worst {min(gains):+.3f}"
    return Target(what, f"{min_gain:+}", measured, mean >= min_gain)


def measure_quality(pairs: list[PathPair]) -> list[Target]:
    restorer = Restorer(load_model(DEFAULT_CHECKPOINT_PATH))
    metrics = (compute_tone_fitted_psnr, compute_ssim, compute_psnr)
    gains, clean_scores = [], []
    for paths in pairs:
        photo, ground_truth = map(read_photo, paths)
        output = restorer.predict(photo)
        gains.append([metric(output, ground_truth) - metric(photo, ground_truth) for metric in metrics])
        clean_scores.append(compute_psnr(restorer.predict(ground_truth), ground_truth))
    tone_fitted_gains, ssim_gains, psnr_gains = np.transpose(gains).tolist()
    median = statistics.median(clean_scores)
    return [
        make_gain_target("tone-fitted PSNR over the input, dB", tone_fitted_gains, 0.5),
        make_gain_target("SSIM over the input", ssim_gains, 0.05),
        make_gain_target("PSNR over the input, dB", psnr_gains, 0),
        Target(
            "clean image against itself, median dB", "36", f"{median:.1f}, worst {min(clean_scores):.1f}", median >= 36
        ),
    ]


def measure_fine_tuning(train_pairs: list[PathPair], test_pairs: list[PathPair], work_directory: Path) -> list[Target]:
    dataset = work_directory / "fine-tuning-pairs"
    dataset.mkdir(exist_ok=True)
    for index, paths in enumerate(train_pairs):
        for role, path in zip(("moire", "gt"), paths, strict=True):
            shutil.copyfile(path, dataset / f"{index:04}_{role}{path.suffix}")
    tuned, scratch = (
        Restorer(load_model(train_model(TrainSettings(dataset=dataset, **FINE_TUNING_SETTINGS, **options)).checkpoint))
        for options in ({"init": "default", "out": work_directory / "tuned"}, {"out": work_directory / "scratch"})
    )
    gains = []
    for paths in test_pairs:
        photo, ground_truth = map(read_photo, paths)
        outputs = tuned.predict(photo), scratch.predict(photo)
        metrics = (compute_psnr, compute_tone_fitted_psnr)
        gains.append([metric(outputs[0], ground_truth) - metric(outputs[1], ground_truth) for metric in metrics])
    psnr_gains, tone_fitted_gains = np.transpose(gains).tolist()
    return [
        make_gain_target(f"fine-tuned on {len(train_pairs)} pairs over from scratch, PSNR", psnr_gains, 1.0),
        make_gain_target("the same, tone-fitted PSNR", tone_fitted_gains, 0),
    ]


def make_sources(work_directory: Path) -> Path:
    make_documents(DocumentSettings(count=1, seed=1, masters=False, out=work_directory / "sources"))
    return work_directory / "sources"


def measure_restore(work_directory: Path) -> list[Target]:
    photo_directory = work_directory / "photos"
    simulate_photos(SimulateSettings(sources=make_sources(work_directory), out=photo_directory, cameras="iphone-13"))
    output_path = work_directory / "restored.png"
    output_path.unlink(missing_ok=True)
    cost = run_uhdm("restore", find_images(photo_directory).paths[0], "--out", output_path, "--device", "cpu")
    return [
        Target("12 MP photo, seconds", "10", f"{cost.seconds:.1f} ({cost.cpu_seconds:.1f} of CPU)", cost.seconds <= 10),
        Target("12 MP photo, MB", "2000", f"{cost.peak_mb:.0f}", cost.peak_mb <= 2000),
    ]


def measure_synthesis(work_directory: Path) -> list[Target]:
    """Compare the time to render a batch with the time of its forward and backward pass."""
    device = select_device("auto")
    dtype = select_dtype("auto", device)
    source = SyntheticSource([make_sources(work_directory)], device)
    loss = MultiScaleLoss(SobelLoss(), 0.25).to(device)
    read_clock = time.process_time if device.type == "cpu" else time.perf_counter

    def measure_seconds(function: Callable[[], torch.Tensor]) -> float:
        function().flatten()[0].item()
        start_time = read_clock()
        results = [function() for _ in range(TIMED_STEP_COUNT)]
        results[-1].flatten()[0].item()  # waits for the device
        return (read_clock() - start_time) / TIMED_STEP_COUNT

    def compute_gradients(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        photos, targets = (images.permute(0, 3, 1, 2) / 255 for images in batch.unbind(1))
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            value = loss(model(photos), targets)
        value.backward()
        return value.detach()

    targets = []
    for name, crop_size, batch_size in (("unet", 128, 8), ("esdnet", 128 if device.type == "cpu" else 768, 2)):
        model = build_model(name).to(device, memory_format=torch.channels_last)
        batches = source.iter_batches(crop_size, batch_size, 0)
        seconds = measure_seconds(partial(next, batches))
        step_seconds = measure_seconds(partial(compute_gradients, model, next(batches)))
        what = f"synthesis over a step of {name}, {batch_size} x {crop_size} px, {device.type}"
        measured = f"{seconds / step_seconds:.2f}: {1000 * seconds:.1f} ms against {1000 * step_seconds:.1f} ms"
        targets.append(Target(what, "0.25", measured, seconds <= step_seconds / 4))
    return targets


def main() -> int:
    names = ("quality", "fine-tuning", "restore", "synthesis")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    targets = []
    if {"quality", "fine-tuning"} & set(arguments.only):
        parts = import_parts(arguments.pairs, arguments.work)
        if "quality" in arguments.only:
            targets += measure_quality(parts[1] + parts[2])
        if "fine-tuning" in arguments.only:
            targets += measure_fine_tuning(parts[0] + parts[1], parts[2], arguments.work)
    if "restore" in arguments.only:
        targets += measure_restore(arguments.work)
    if "synthesis" in arguments.only:
        targets += measure_synthesis(arguments.work)
    return int(not print_targets(targets))


if __name__ == "__main__":
    sys.exit(main())
