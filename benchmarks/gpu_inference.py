"""ESDNet on 4K frames on a GPU, against the official code. The exit status is 1 if a target is missed.

    python -m benchmarks.gpu_inference [--checkpoint ESDNET]

Every frame goes from uint8 in host memory to the same, so all timings include the transfers and wait for the device.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.inference import make_frame, make_psnr_target, write_weights
from benchmarks.measure import Target, make_speedup_target, print_targets
from tests.support.official_esdnet import OfficialESDNet, predict_official
from uhdm_tools import RestoreSettings, restore_photos
from uhdm_tools.imaging.write import write_image
from uhdm_tools.metrics.psnr_ssim import compute_psnr
from uhdm_tools.models.checkpoint import load_model
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.runtime.device import get_precision_name, select_device, select_dtype

MIN_SPEEDUP = 3
MIN_FRAMES_PER_SECOND = 60
MIN_PSNR = 45
DISTINCT_FRAME_COUNT = 4
WARMUP_FRAME_COUNT = 8  # enough to capture a CUDA graph
STREAM_THREAD_COUNT = 3  # one each to upload, compute and download
DIRECTORY_FRAME_COUNT = 100

RestoreFunction = Callable[[np.ndarray], np.ndarray]


def build_baseline(weights_path: Path, device: torch.device) -> RestoreFunction:
    """Eager fp32 and NCHW, with PyTorch's default of TF32 convolutions."""
    model = OfficialESDNet().to(device)
    model.load_state_dict(torch.load(weights_path, weights_only=True))

    def restore_frame(frame: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(frame).to(device).permute(2, 0, 1).contiguous()[None] / 255
        output = predict_official(model, batch)[0].clamp(0, 1).mul(255).round().byte()
        return output.permute(1, 2, 0).contiguous().cpu().numpy()

    return restore_frame


def measure_frame_seconds(
    restore_frame: RestoreFunction, frames: list[np.ndarray], frame_count: int, thread_count: int = 1
) -> float:
    """Return the wall time per frame over `frame_count` frames, after a warm-up."""

    def restore_and_discard(index: int) -> None:
        restore_frame(frames[index % len(frames)])

    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(restore_and_discard, range(WARMUP_FRAME_COUNT)))
        start_time = time.perf_counter()
        list(executor.map(restore_and_discard, range(frame_count)))
        return (time.perf_counter() - start_time) / frame_count


def make_frame_rate_target(label: str, seconds: float) -> Target:
    measured = f"{1 / seconds:.1f} fps: {1000 * seconds:.1f} ms"
    return Target(label, f"{MIN_FRAMES_PER_SECOND} fps", measured, 1 / seconds >= MIN_FRAMES_PER_SECOND)


def benchmark_frames(weights_path: Path, frames: list[np.ndarray], device: torch.device) -> list[Target]:
    start_time = time.perf_counter()
    restorer = Restorer(load_model(weights_path), device, select_dtype("auto", device))
    restorer.restore(frames[0])
    engine_name = type(restorer.select_engine(*frames[0].shape[:2])).__name__
    print(
        f"Loading the model and restoring one frame with {engine_name} took {time.perf_counter() - start_time:.1f} s."
    )
    seconds = measure_frame_seconds(restorer.restore, frames, 60)
    stream_seconds = measure_frame_seconds(restorer.restore, frames, 120, STREAM_THREAD_COUNT)
    restore_with_baseline = build_baseline(weights_path, device)
    baseline_seconds = measure_frame_seconds(restore_with_baseline, frames, 10)
    psnr = min(compute_psnr(restorer.restore(frame), restore_with_baseline(frame)) for frame in frames)
    label = f"Restore a 4K frame, {get_precision_name(restorer.dtype)}"
    return [
        make_speedup_target(label, seconds, baseline_seconds, MIN_SPEEDUP),
        make_psnr_target(psnr, MIN_PSNR),
        make_frame_rate_target("  One frame at a time", seconds),
        make_frame_rate_target(f"  {STREAM_THREAD_COUNT} threads, so that transfers overlap", stream_seconds),
    ]


def report_directory_speed(weights_path: Path, frames: list[np.ndarray], directory: Path) -> None:
    photo_directory = directory / "photos"
    for index in range(DIRECTORY_FRAME_COUNT):
        path = photo_directory / f"{index}.jpg"
        if index < len(frames):
            write_image(path, frames[index])
        else:
            path.hardlink_to(photo_directory / f"{index % len(frames)}.jpg")
    summary = restore_photos(RestoreSettings(inputs=(photo_directory,), checkpoint=weights_path, out=directory / "out"))
    print(f"restore_photos, {len(summary.restored)} JPEGs to PNGs: {len(summary.restored) / summary.seconds:.1f} fps.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, help="Trained ESDNet weights. Default: seeded ones.")
    options = parser.parse_args()
    device = select_device()
    if device.type == "cpu":
        sys.exit("This benchmark needs a GPU.")
    frames = [make_frame(seed) for seed in range(DISTINCT_FRAME_COUNT)]
    with tempfile.TemporaryDirectory() as directory:
        weights_path = Path(directory, "esdnet.pth")
        write_weights(weights_path, options.checkpoint)
        targets = benchmark_frames(weights_path, frames, device)
        report_directory_speed(weights_path, frames, Path(directory))
    sys.exit(not print_targets(targets))


if __name__ == "__main__":
    main()
