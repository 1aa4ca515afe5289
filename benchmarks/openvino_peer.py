"""ESDNet on one frame in float32, against OpenVINO on the same graph. The exit status is 1 if a target is missed.

    pip install --no-deps openvino     # without its telemetry package
    python -m benchmarks.openvino_peer [--size 3840x2160] [--rounds 2]

Each implementation runs in its own process, after a warm-up on a small frame (ours) or on the same frame (OpenVINO,
which allocates its buffers on first use). The two alternate, so that both see the same machine load.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks.inference import make_frame, write_weights
from benchmarks.measure import Target, make_speedup_target, print_targets, run_uhdm
from uhdm_tools.core.settings import parse_screen_size
from uhdm_tools.metrics.psnr_ssim import compute_psnr
from uhdm_tools.models.checkpoint import load_model
from uhdm_tools.models.restorer import Restorer

MIN_SPEEDUP = 2
MIN_PSNR_DB = 70
MAX_GIGABYTES = 2

type Predict = Callable[[np.ndarray], np.ndarray]


@cache
def load_native(directory: Path, size: tuple[int, int]) -> Predict:
    restorer = Restorer(load_model(directory / "esdnet.pth"))
    restorer.predict(make_frame(0, (640, 480)))
    return restorer.predict


@cache
def load_openvino(directory: Path, size: tuple[int, int]) -> Predict:
    import openvino

    core = openvino.Core()
    graph = core.read_model(directory / "esdnet.onnx")
    graph.reshape([1, 3, size[1], size[0]])
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(graph, "CPU", options).create_infer_request()

    def predict(frame: np.ndarray) -> np.ndarray:
        batch = np.ascontiguousarray(frame.transpose(2, 0, 1))[None] / np.float32(255)
        return request.infer([batch])[0][0].transpose(1, 2, 0).clip(0, 1)

    predict(make_frame(0, size))
    return predict


def time_frame(load: Callable[..., Predict], directory: Path, size: tuple[int, int]) -> tuple[float, float, float]:
    """Return the wall seconds, the CPU seconds and the process's peak GB, and save the prediction."""
    predict, frame = load(directory, size), make_frame(1, size)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    prediction = predict(frame)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    np.save(directory / f"{load.__name__}.npy", prediction)
    return seconds, cpu_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="3840x2160")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if find_spec("openvino") is None or find_spec("openvino_telemetry") is not None:
        sys.exit("This benchmark needs openvino without openvino-telemetry: pip install --no-deps openvino")
    size = parse_screen_size(options.size, "--size")
    loaders = (load_native, load_openvino)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_weights(directory / "esdnet.pth", None)
        run_uhdm("export", "onnx", "--checkpoint", directory / "esdnet.pth", "--out", directory / "esdnet.onnx")
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in loaders]
        rounds = [
            [pool.submit(time_frame, load, directory, size).result() for pool, load in zip(pools, loaders, strict=True)]
            for _ in range(options.rounds)
        ]
        psnr = compute_psnr(*(np.load(directory / f"{load.__name__}.npy") for load in loaders))
    (seconds, cpu_seconds, _), (peer_seconds, peer_cpu_seconds, _) = np.median(rounds, axis=0)
    gigabytes, peer_gigabytes = np.max(rounds, axis=0)[:, 2]
    label = f"ESDNet, {options.size}, {torch.get_num_threads()} threads"
    memory = f"{gigabytes:.2f} GB against {peer_gigabytes:.2f} GB"
    targets = [
        make_speedup_target(f"{label}: wall time", seconds, peer_seconds, MIN_SPEEDUP),
        make_speedup_target("  CPU time", cpu_seconds, peer_cpu_seconds, MIN_SPEEDUP),
        Target("  PSNR against OpenVINO's output", f"{MIN_PSNR_DB} dB", f"{psnr:.1f} dB", psnr >= MIN_PSNR_DB),
        Target("  Peak memory", f"{MAX_GIGABYTES} GB", memory, gigabytes <= MAX_GIGABYTES),
    ]
    sys.exit(not print_targets(targets))


if __name__ == "__main__":
    main()
