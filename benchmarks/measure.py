"""Measure a command's time and memory, and print results beside their targets."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float  # RSS of its largest process, sampled every 20 ms


class Target(NamedTuple):
    what: str
    target: str
    measured: str
    met: bool


def make_speedup_target(what: str, seconds: float, baseline_seconds: float, min_speedup: float) -> Target:
    """Return the target that `baseline_seconds` / `seconds` is at least `min_speedup`."""
    measured = f"{baseline_seconds / seconds:.1f}x: {seconds:.3g} s against {baseline_seconds:.3g} s"
    return Target(what, f"{min_speedup}x", measured, baseline_seconds / seconds >= min_speedup)


def run_module(module: str, *arguments: object) -> Cost:
    """Run `python -m MODULE`, in a new process, as a user would. Its output goes to stderr."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    times_before = os.times()
    start_time = time.perf_counter()
    process = psutil.Popen(command, stdout=sys.stderr)
    process_tree: list[psutil.Process] = []
    peak_bytes = sample_count = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            if sample_count % 25 == 0:  # listing children reads every process on the machine
                process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, *(member.memory_info().rss for member in process_tree))
        sample_count += 1
        time.sleep(0.02)
    seconds, times_after = time.perf_counter() - start_time, os.times()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    cpu_seconds = _sum_child_cpu_seconds(times_after) - _sum_child_cpu_seconds(times_before)
    return Cost(seconds, cpu_seconds, peak_bytes / 1e6)


def _sum_child_cpu_seconds(times: os.times_result) -> float:
    return times.children_user + times.children_system


def run_uhdm(*arguments: object) -> Cost:
    return run_module("uhdm_tools", *arguments)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table with aligned columns."""
    cells = [list(header), ["---"] * len(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    print("".join(f"| {line} |\n" for line in lines), flush=True)


def print_targets(targets: Sequence[Target]) -> bool:
    """Print the targets as a table, and return whether all are met."""
    print_table(
        ("measurement", "target", "measured", ""), [(*row[:3], "met" if row.met else "MISSED") for row in targets]
    )
    return all(row.met for row in targets)
