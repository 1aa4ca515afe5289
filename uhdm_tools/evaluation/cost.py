"""The cost of a network: parameters, multiply-accumulate operations (MACs), latency and peak memory."""

import copy
import ctypes
import gc
import platform
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from uhdm_tools.models.engines.eager import EagerEngine
from uhdm_tools.models.engines.overlapping import OverlappingEngine
from uhdm_tools.models.padding import plan_padding
from uhdm_tools.models.restorer import Restorer

_MIN_TIMED_RUNS = 3
_MAX_TIMED_RUNS = 30
_MIN_TIMED_SECONDS = 1.0
_TIMEOUT_SECONDS = 30.0  # No further run starts after this, even below `_MIN_TIMED_RUNS`.
_MEMORY_SAMPLE_SECONDS = 0.001


class Cost(NamedTuple):
    """The cost of one image. A field is None if it is unknown."""

    parameters: float | None = None
    macs: float | None = None
    latency_seconds: float | None = None
    peak_bytes: float | None = None
    is_tiled: bool = False
    """Whether latency and memory were measured in overlapping tiles."""


def measure_cost(restorer: Restorer, photo: np.ndarray) -> Cost:
    """Measure the network on `photo`, which is uint8 (H, W, 3).

    Every network runs its own `forward`. The faster engines that only some networks have would bias a comparison.
    """
    model, device = restorer.model, restorer.device
    restorer = copy.copy(restorer)
    restorer.engines = [OverlappingEngine(model, device), EagerEngine(model, device)]
    engine = restorer.select_engine(*photo.shape[:2])
    restorer.engines = [engine]
    restorer.restore(photo)  # The warmup, which also allocates the libraries' one-time buffers.
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return Cost(
        parameters=count_parameters(restorer),
        macs=_count_macs(restorer, photo),
        latency_seconds=_measure_latency(restorer, photo),
        peak_bytes=weight_bytes + _measure_peak_bytes(restorer, photo),
        is_tiled=not engine.is_exact,
    )


def count_parameters(restorer: Restorer) -> int:
    """Return the number of weights, counting shared ones once."""
    return sum(parameter.numel() for parameter in restorer.model.parameters())


def describe_device(device: torch.device) -> str:
    """Return the hardware that `device` refers to, for a caption."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"a CPU (threads: {torch.get_num_threads()})" if device.type == "cpu" else device.type.upper()


def _count_macs(restorer: Restorer, photo: np.ndarray) -> int:
    """Return the MACs of convolutions, matrix products and attention for the padded photo.

    The overlap of tiles counts only if the network always runs in tiles, or if its shapes depend on its data.
    """
    model, counter = restorer.model, FlopCounterMode(display=False)
    if model.tile_size is None:
        bounds = plan_padding(model, *photo.shape[:2]).padded_bounds
        # The meta device computes only shapes. A `forward` that reads values or creates CPU tensors fails there.
        with suppress(Exception), torch.no_grad(), counter:
            meta_model = copy.deepcopy(model).to("meta", torch.float32)
            meta_model(torch.empty(1, 3, bounds.height, bounds.width, device="meta"))
            return counter.get_total_flops() // 2
    with counter:
        restorer.restore(photo)
    return counter.get_total_flops() // 2


def _measure_latency(restorer: Restorer, photo: np.ndarray) -> float:
    """Return the median seconds from a uint8 image in host memory to the restored one there."""
    durations: list[float] = []
    while len(durations) < _MAX_TIMED_RUNS and sum(durations) < _TIMEOUT_SECONDS:
        _synchronize_device(restorer.device)
        start_time = time.perf_counter()
        restorer.restore(photo)
        _synchronize_device(restorer.device)
        durations.append(time.perf_counter() - start_time)
        if len(durations) >= _MIN_TIMED_RUNS and sum(durations) >= _MIN_TIMED_SECONDS:
            break
    return statistics.median(durations)


def _synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _measure_peak_bytes(restorer: Restorer, photo: np.ndarray) -> int:
    """Return the largest increase in memory use while `photo` is restored.

    CUDA's allocator records it. Elsewhere it is sampled: the allocated bytes on MPS, and the resident set on a CPU.
    """
    device = restorer.device
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        restorer.restore(photo)
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    process = psutil.Process()

    def get_used_bytes() -> int:
        return torch.mps.current_allocated_memory() if device.type == "mps" else process.memory_info().rss

    def sample_peak_bytes() -> int:
        peak_bytes = 0
        while not finished.wait(_MEMORY_SAMPLE_SECONDS):
            peak_bytes = max(peak_bytes, get_used_bytes())
        return max(peak_bytes, get_used_bytes())

    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # Reusing the blocks that earlier runs freed would not grow the resident set.
    finished = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(sample_peak_bytes)
        initial_bytes = get_used_bytes()
        try:
            restorer.restore(photo)
        finally:
            finished.set()
    return future.result() - initial_bytes
