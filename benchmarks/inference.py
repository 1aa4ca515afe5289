"""Inference and metric speed against the official ESDNet code and scikit-image.

The exit status is 1 if a target is missed.

    python -m benchmarks.inference restore [--frames 2] [--checkpoint ESDNET]   complete commands, on the CPU
    python -m benchmarks.inference large                                        memory for a 48 MP photo
    python -m benchmarks.inference metrics

The images are synthetic, since the run time does not depend on their content.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.measure import Cost, Target, make_speedup_target, print_targets, run_module, run_uhdm
from tests.support.official_esdnet import OfficialESDNet, predict_official
from tests.support.synthetic_datasets import add_moire, make_scene
from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image
from uhdm_tools.metrics.psnr_ssim import compute_psnr, compute_ssim
from uhdm_tools.models.checkpoint import load_model, save_official
from uhdm_tools.runtime.device import has_native_bf16

UHD_SIZE = (3840, 2160)


def make_psnr_target(psnr: float, min_psnr: int) -> Target:
    return Target("  PSNR against the official output", f"{min_psnr} dB", f"{psnr:.1f} dB", psnr >= min_psnr)


def make_memory_target(label: str, cost: Cost, max_gigabytes: int) -> Target:
    return Target(label, f"{max_gigabytes} GB", f"{cost.peak_mb / 1000:.2f} GB", cost.peak_mb < 1000 * max_gigabytes)


def make_frame(seed: int, size: tuple[int, int] = UHD_SIZE) -> np.ndarray:
    return add_moire(cv2.resize(make_scene(seed, 1920, 1080), size))


def write_weights(path: Path, checkpoint: Path | None) -> None:
    """Write `checkpoint` in the official format, or else seeded weights whose output spans the range of an image.

    The official initialization gives a nearly constant output, on which any precision would appear exact.
    """
    if checkpoint:
        save_official(path, load_model(checkpoint))
        return
    torch.manual_seed(0)
    model = OfficialESDNet().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.02)
    output = predict_official(model, torch.tensor(make_frame(0)[:256, :256]).permute(2, 0, 1)[None] / 255)
    head = model.get_submodule("decoder.decoder_1.conv.conv").state_dict()
    head["weight"] *= 0.2 / output.std()
    head["bias"].copy_((head["bias"] - output.mean()) * 0.2 / output.std() + 0.5)
    torch.save(model.state_dict(), path)


def run_restore(directory: Path, precision: str) -> Cost:
    options = ["--checkpoint", directory / "esdnet.pth", "--out", directory / precision, "--precision", precision]
    return run_uhdm("restore", directory / "photos", *options, "--device", "cpu")


def list_cpu_precisions() -> list[str]:
    if has_native_bf16(torch.device("cpu")):
        return ["fp32", "bf16"]
    print("This CPU has no bf16 support, so only fp32 is measured.")
    return ["fp32"]


def benchmark_restore(directory: Path, options: argparse.Namespace) -> list[Target]:
    photos = [directory / f"photos/{seed}.jpg" for seed in range(options.frames)]
    for seed, photo in enumerate(photos):
        write_image(photo, make_frame(seed))
    official = run_module("tests.support.official_esdnet", directory / "esdnet.pth", directory / "official", *photos)
    print(f"The baseline used {official.peak_mb / 1000:.2f} GB, on {torch.get_num_threads()} threads.")
    targets = []
    for precision in list_cpu_precisions():
        cost = run_restore(directory, precision)
        psnr = min(
            compute_psnr(read_photo(directory / precision / name), read_photo(directory / "official" / name))
            for name in (f"{photo.stem}.png" for photo in photos)
        )
        min_speedup, min_psnr = (6, 45) if precision == "bf16" else (2, 70)
        label = f"Restore {len(photos)} 4K frames, {precision}"
        targets += [
            make_speedup_target(label, cost.seconds, official.seconds, min_speedup),
            make_psnr_target(psnr, min_psnr),
            make_memory_target("  Peak memory", cost, 3),
        ]
    return targets


def benchmark_large(directory: Path, options: argparse.Namespace) -> list[Target]:
    write_image(directory / "photos/large.jpg", make_frame(0, (8064, 6048)))
    return [
        make_memory_target(f"Restore 8064 x 6048, {name}", run_restore(directory, name), 8)
        for name in list_cpu_precisions()
    ]


def measure_median_seconds(function: Callable[[], object], repeat_count: int, device: torch.device) -> float:
    """Return the median duration of `function` after one warm-up call, synchronizing `device` around each call."""
    durations = []
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(repeat_count + 1):
        synchronize()
        start_time = time.perf_counter()
        function()
        synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])


def benchmark_metrics(directory: Path, options: argparse.Namespace) -> list[Target]:
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    ground_truth = cv2.resize(make_scene(0, 1920, 1080), UHD_SIZE)
    output = add_moire(ground_truth)
    cpu = torch.device("cpu")
    floats = output / np.float32(255), ground_truth / np.float32(255)  # float32 is scikit-image's fastest type
    gaussian = {"gaussian_weights": True, "use_sample_covariance": False}

    def benchmark_protocol(protocol: BenchmarkProtocol, image: np.ndarray, window: dict[str, bool]) -> Target:
        scores = {}

        def score_native() -> None:
            scores["native"] = compute_psnr(image, ground_truth, protocol), compute_ssim(image, ground_truth, protocol)

        def score_baseline() -> None:
            similarity = structural_similarity(*floats, data_range=1, channel_axis=2, **window)
            scores["baseline"] = peak_signal_noise_ratio(*floats, data_range=1), similarity

        seconds = measure_median_seconds(score_native, 3, cpu)
        baseline_seconds = measure_median_seconds(score_baseline, 2, cpu)
        np.testing.assert_allclose(scores["native"], scores["baseline"], atol=1e-4)
        label = f"PSNR + SSIM at 4K, {protocol}, against scikit-image"
        return make_speedup_target(label, seconds, baseline_seconds, 5)

    return [benchmark_protocol("uhdm", floats[0], gaussian), benchmark_protocol("fhdmi", output, {})]


def main() -> None:
    benchmarks = {
        "restore": benchmark_restore,
        "large": benchmark_large,
        "metrics": benchmark_metrics,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--frames", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, help="Trained ESDNet weights. Default: seeded ones.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_weights(Path(directory, "esdnet.pth"), options.checkpoint)
        sys.exit(not print_targets(benchmarks[options.benchmark](Path(directory), options)))


if __name__ == "__main__":
    main()
