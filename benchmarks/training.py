"""Training speed against a baseline that follows the official ESDNet code. The exit status is 1 if a target is missed.

python -m benchmarks.training step [--crop 768] [--batch 2] [--steps 2] [--compile]
python -m benchmarks.training crops --sources PHOTOGRAPHS
python -m benchmarks.training run --sources PHOTOGRAPHS [--steps 300] [--compile | --no-compile]

VGG16 has random weights, because its speed does not depend on them.
"""

import argparse
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import SupportsFloat
from unittest.mock import patch

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.measure import Target, make_speedup_target, print_targets
from tests.support.official_esdnet import OfficialESDNet
from uhdm_tools import TrainSettings, train_model
from uhdm_tools.capture.simulate.run import simulate_photos
from uhdm_tools.capture.simulate.settings import SimulateSettings
from uhdm_tools.capture.simulate.truth import read_truths
from uhdm_tools.imaging.read import read_photo, read_source
from uhdm_tools.imaging.write import write_image
from uhdm_tools.loading.crop_loader import CropLoader
from uhdm_tools.loading.pairs import PairFiles, list_pairs
from uhdm_tools.metrics.imagenet import IMAGENET_MEAN, IMAGENET_STD
from uhdm_tools.metrics.vgg import Vgg16
from uhdm_tools.models.catalog import build_model
from uhdm_tools.runtime.allocator import retain_freed_memory
from uhdm_tools.runtime.device import get_precision_name, select_device, select_dtype
from uhdm_tools.runtime.distributed import DistributedContext
from uhdm_tools.training.losses import MultiScaleLoss, PerceptualLoss
from uhdm_tools.training.step import GRAPH_WARMUP_STEPS, CompileMode, TrainStep

MIN_STEP_SPEEDUP = 3
MIN_LOADER_SPEEDUP = 8
PAPER_CROP_SIZE = 768
PAPER_BATCH_SIZE = 2
PAPER_LEARNING_RATE = 2e-4
UHDM_PAIR_COUNT = 4500
BASELINE_WORKER_COUNT = 8
BASELINE_CROP_COUNT = 18
WARMUP_STEPS = 50

StepFunction = Callable[[Tensor], SupportsFloat]


def build_baseline_step(device: torch.device) -> StepFunction:
    """Eager fp32 and NCHW. VGG16 is frozen and stops at relu3_3, which is the minimum that the loss requires."""
    model = OfficialESDNet().to(device)
    vgg = Vgg16(3).to(device)
    optimizer = torch.optim.Adam(model.parameters(), PAPER_LEARNING_RATE)
    mean = torch.tensor(IMAGENET_MEAN, device=device).view(3, 1, 1)
    std = torch.tensor(IMAGENET_STD, device=device).view(3, 1, 1)

    def extract_features(images: Tensor) -> Tensor:
        return vgg(F.interpolate((images - mean) / std, (224, 224), mode="bilinear"))[-1]

    def compute_loss(output: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(output, target) + F.l1_loss(extract_features(output), extract_features(target))

    def train_batch(crops: Tensor) -> float:
        moire, gt = (images.permute(0, 3, 1, 2).contiguous() / 255 for images in crops.to(device).unbind(1))
        targets = [gt, *(F.interpolate(gt, scale_factor=scale, mode="bilinear") for scale in (0.5, 0.25))]
        loss = torch.stack(list(map(compute_loss, model(moire), targets))).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return train_batch


def build_native_step(device: torch.device, use_compile: bool) -> StepFunction:
    loss = MultiScaleLoss(PerceptualLoss(Vgg16(3)))
    dtype = select_dtype("auto", device)
    compile_mode: CompileMode = "required" if use_compile else "off"
    train_step = TrainStep(build_model("esdnet"), loss, DistributedContext(device), dtype, compile_mode=compile_mode)
    return lambda crops: train_step.train_batch(crops, PAPER_LEARNING_RATE)


def measure_step_seconds(is_baseline: bool, options: argparse.Namespace) -> tuple[float, float]:
    """Return the median wall time and CPU time of a step, after the warmup and any CUDA graph capture."""
    device = select_device()
    torch.backends.cudnn.benchmark = True
    crops = torch.randint(256, (options.batch, 2, options.crop, options.crop, 3), dtype=torch.uint8)
    train_batch = build_baseline_step(device) if is_baseline else build_native_step(device, options.compile)
    warmup_steps = GRAPH_WARMUP_STEPS + 1 if device.type == "cuda" else 1
    durations = []
    with nullcontext() if is_baseline else retain_freed_memory():
        for _ in range(warmup_steps + options.steps):
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            train_batch(crops)
            torch.get_device_module(device).synchronize()
            durations.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    wall_seconds, cpu_seconds = np.median(durations[warmup_steps:], axis=0)
    return wall_seconds, cpu_seconds


def create_isolating_executor() -> ProcessPoolExecutor:
    """Return an executor that runs each task in a new process, so that no task inherits another's allocator state."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def compare_steps(options: argparse.Namespace) -> list[Target]:
    with create_isolating_executor() as executor:
        baseline, native = executor.map(measure_step_seconds, (True, False), (options, options))
    device = select_device()
    precision = get_precision_name(select_dtype("auto", device))
    label = f"Step, batch size {options.batch}, {options.crop} px crops, {precision} on {device.type}"
    clocks = ("wall time", "CPU time") if device.type == "cpu" else ("wall time",)
    return [
        make_speedup_target(f"{label}: {clock}", seconds, baseline_seconds, MIN_STEP_SPEEDUP)
        for clock, seconds, baseline_seconds in zip(clocks, native, baseline, strict=False)
    ]


def load_baseline_crop(pair: PairFiles) -> Tensor:
    """Decode both images in full for a single crop."""
    images = [Image.open(path).convert("RGB") for path in (pair.moire, pair.gt)]
    left, top = (random.randint(0, length - PAPER_CROP_SIZE) for length in images[0].size)
    bounds = (left, top, left + PAPER_CROP_SIZE, top + PAPER_CROP_SIZE)
    return torch.from_numpy(np.stack([np.array(image.crop(bounds)) for image in images]))


def load_baseline_batch(pairs: list[PairFiles]) -> Tensor:
    return torch.stack([load_baseline_crop(pair) for pair in pairs])


def iter_native_crops(pairs: list[PairFiles]) -> Generator[Tensor, None, None]:
    batches = CropLoader(pairs).iter_batches(PAPER_CROP_SIZE, PAPER_BATCH_SIZE, seed=0)
    with retain_freed_memory(), closing(batches):
        for batch in batches:
            yield from batch


def measure_crops_per_cpu_second(crops: Generator[Tensor, None, None], count: int) -> float:
    """Time all threads from a cold start, including unused prefetching. Conversion to float belongs to the step."""
    start = time.process_time()
    with closing(crops):
        for _ in itertools.islice(crops, count):
            pass
    return count / (time.process_time() - start)


def simulate_uhdm_dataset(sources: Path, work_directory: Path, gt_suffix: str) -> Path:
    """Return a dataset in UHDM's layout, whose pairs are hard links to three simulated ones. No loader caches them."""
    captures = work_directory / "captures"
    dataset = work_directory / f"dataset-{gt_suffix[1:]}"
    if not captures.exists():
        simulate_photos(SimulateSettings(sources=sources, out=captures, count=3, hand_held=True, framing="fill"))
    pair_paths = []
    for annotation in read_truths(captures):
        moire = captures / annotation.photo
        gt = captures / f"{moire.stem}_gt{gt_suffix}"
        height, width = read_photo(moire).shape[:2]
        write_image(gt, cv2.resize(read_source(sources / annotation.source), (width, height)), quality=95)
        pair_paths.append({"moire": moire, "gt": gt})
    (dataset / "train").mkdir(parents=True)
    for index in range(UHDM_PAIR_COUNT):
        for role, path in pair_paths[index % len(pair_paths)].items():
            (dataset / f"train/{index:04d}_{role}{path.suffix}").hardlink_to(path)
    return dataset


def compare_loaders(options: argparse.Namespace) -> list[Target]:
    torch.set_num_threads(1)  # Spinning idle threads would count as CPU time.
    targets = []
    with tempfile.TemporaryDirectory() as work_directory:
        for label, suffix in (("JPEG ground truth, as in UHDM", ".jpg"), ("PNG ground truth, as align writes", ".png")):
            pairs = list_pairs(simulate_uhdm_dataset(options.sources, Path(work_directory), suffix), "train")
            baseline_crops = (load_baseline_crop(pair) for pair in pairs)
            baseline_rate = measure_crops_per_cpu_second(baseline_crops, BASELINE_CROP_COUNT)
            rate = measure_crops_per_cpu_second(iter_native_crops(pairs), options.count)
            speedup = rate / baseline_rate
            measured = f"{speedup:.1f}x: {rate:.1f} against {baseline_rate:.1f}"
            is_met = speedup >= MIN_LOADER_SPEEDUP
            targets.append(Target(f"Crops per CPU second, {label}", f"{MIN_LOADER_SPEEDUP}x", measured, is_met))
    return targets


def time_baseline_run(dataset: Path, options: argparse.Namespace) -> list[float]:
    """Return the start time of each step, in seconds since the start of the run."""
    torch.backends.cudnn.benchmark = True
    start = time.perf_counter()
    train_batch = build_baseline_step(select_device())
    loader = DataLoader(
        list_pairs(dataset, "train"),
        PAPER_BATCH_SIZE,
        shuffle=True,
        num_workers=BASELINE_WORKER_COUNT,
        collate_fn=load_baseline_batch,
    )
    step_times = []
    for crops in itertools.islice(loader, WARMUP_STEPS + options.steps):
        step_times.append(time.perf_counter() - start)
        train_batch(crops)
    return step_times


def time_native_run(dataset: Path, options: argparse.Namespace) -> list[float]:
    """Like `time_baseline_run`. It interrupts a full-length run, because `steps` would reduce the crops per decode."""
    vgg_path = dataset.with_name("vgg.pth")
    torch.save(Vgg16(3).state_dict(), vgg_path)
    original = TrainStep.train_batch
    step_times: list[float] = []
    start = time.perf_counter()

    def time_batch(train_step: TrainStep, crops: Tensor, learning_rate: float) -> SupportsFloat:
        step_times.append(time.perf_counter() - start)
        if len(step_times) == WARMUP_STEPS + options.steps:
            raise KeyboardInterrupt
        return original(train_step, crops, learning_rate)

    with patch.object(TrainStep, "train_batch", time_batch), suppress(KeyboardInterrupt):
        run_directory = dataset.with_name("run")
        train_model(TrainSettings(dataset=dataset, out=run_directory, vgg_weights=vgg_path, compile=options.compile))
    return step_times


def compare_runs(options: argparse.Namespace) -> list[Target]:
    with tempfile.TemporaryDirectory() as work_directory, create_isolating_executor() as executor:
        dataset = simulate_uhdm_dataset(options.sources, Path(work_directory), ".jpg")
        baseline_times = executor.submit(time_baseline_run, dataset, options).result()
        native_times = executor.submit(time_native_run, dataset, options).result()
    print(
        f"The first {WARMUP_STEPS} steps took {baseline_times[WARMUP_STEPS]:.0f} s with the baseline and "
        f"{native_times[WARMUP_STEPS]:.0f} s with uhdm."
    )
    baseline_seconds, seconds = (np.diff(times[WARMUP_STEPS - 1 :]).mean() for times in (baseline_times, native_times))
    label = f"Training from files on {select_device().type}, per step"
    return [make_speedup_target(label, seconds, baseline_seconds, MIN_STEP_SPEEDUP)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    step_parser = commands.add_parser("step")
    step_parser.add_argument("--crop", type=int, default=PAPER_CROP_SIZE)
    step_parser.add_argument("--batch", type=int, default=PAPER_BATCH_SIZE)
    step_parser.add_argument("--steps", type=int, default=2, help="timed steps, after the warmup")
    step_parser.set_defaults(compare=compare_steps)
    crops_parser = commands.add_parser("crops")
    crops_parser.add_argument("--count", type=int, default=1500, help="timed crops from the uhdm loader")
    crops_parser.set_defaults(compare=compare_loaders)
    run_parser = commands.add_parser("run")
    run_parser.add_argument("--steps", type=int, default=300, help=f"timed steps, after {WARMUP_STEPS} warmup steps")
    run_parser.set_defaults(compare=compare_runs)
    for command in (crops_parser, run_parser):
        command.add_argument("--sources", type=Path, required=True, help="source images for the simulated captures")
    step_parser.add_argument("--compile", action="store_true")
    run_parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: as in `uhdm train`")
    options = parser.parse_args()
    sys.exit(0 if print_targets(options.compare(options)) else 1)


if __name__ == "__main__":
    main()
