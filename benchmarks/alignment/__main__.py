"""`uhdm align` against three baselines, on new simulated sessions. The exit status is 1 if a target is missed.

python -m benchmarks.alignment --photographs WALLPAPERS [--work DIRECTORY] [--paper-every N]
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.alignment.baselines import METHODS
from benchmarks.alignment.capture_session import SessionSpec, add_session_options, get_or_create_session
from benchmarks.alignment.evaluator import (
    WrittenGroundTruth,
    check_accuracy_targets,
    compute_median_error,
    evaluate_dataset,
    is_fault_free,
    measure_errors,
    print_photos,
)
from benchmarks.measure import Cost, Target, print_table, print_targets, run_module, run_uhdm
from tests.support.alignment_error import MeasuredError
from uhdm_tools.capture.simulate.truth import Annotation, read_truths

MODES = ("ten-a-viewpoint", "hand-held")


class MethodResult(NamedTuple):
    method: str
    photo_count: int  # The number of photos timed.
    cost: Cost
    errors: list[MeasuredError | None]  # Of the fault-free photos.

    @property
    def seconds_per_photo(self) -> float:
        return self.cost.seconds / self.photo_count

    def format_cells(self) -> tuple[object, ...]:
        subpixel_count = sum(error is not None and error.p95 <= 1 for error in self.errors)
        return (
            self.method,
            self.photo_count,
            f"{self.seconds_per_photo:.2f}",
            f"{self.cost.cpu_seconds / self.photo_count:.2f}",
            f"{self.cost.peak_mb:.0f}",
            "{:.2f} / {:.2f}".format(*compute_median_error(self.errors)),
            f"{subpixel_count} of {len(self.errors)}",
        )


def run_baseline(method: str, session: Path, annotations: Sequence[Annotation], output_directory: Path) -> MethodResult:
    files = [
        path
        for annotation in annotations
        for path in (session / "photos" / annotation.photo, session / annotation.source)
    ]
    cost = run_module("benchmarks.alignment.baselines", method, output_directory, *files)
    written = [
        WrittenGroundTruth(annotation, path, (0, 0))
        for annotation in annotations
        if (path := output_directory / f"{Path(annotation.photo).stem}.png").exists()
    ]
    errors = measure_errors(session, written)
    return MethodResult(METHODS[method], len(annotations), cost, [errors.get(annotation) for annotation in annotations])


def compare_methods(session: Path, output_directory: Path, strides: dict[str, int]) -> bool:
    """Print the results, and return whether all targets are met. `strides` subsamples the photos per baseline."""
    dataset = output_directory / "dataset"
    cost = run_uhdm("align", "--captures", session / "photos", "--sources", session / "sources", "--dataset", dataset)
    evaluations = evaluate_dataset(session, dataset)
    uhdm_result = MethodResult(
        "uhdm align", len(evaluations), cost, [photo.error for photo in evaluations if not photo.injected_fault]
    )
    fault_free = [annotation for annotation in read_truths(session / "photos") if is_fault_free(annotation)]
    baselines = {
        name: run_baseline(name, session, fault_free[::stride], output_directory / name)
        for name, stride in strides.items()
        if stride
    }

    print_photos(photo for photo in evaluations if not photo.meets_targets)
    header = (
        "method",
        "photos",
        "seconds per photo",
        "CPU seconds",
        "peak MB",
        "median pair: mean / p95",
        "p95 within 1 px",
    )
    print_table(header, [result.format_cells() for result in (*baselines.values(), uhdm_result)])
    targets = check_accuracy_targets(evaluations)
    for name, description, min_speedup in (("paper", "the paper's method", 10), ("reduced", "its 1600 px variant", 2)):
        measured, is_met = "not run", False
        if name in baselines:
            ratio = baselines[name].seconds_per_photo / uhdm_result.seconds_per_photo
            timed_count = baselines[name].photo_count
            subset = f" (timed on {timed_count} of {len(fault_free)} photos)" if timed_count < len(fault_free) else ""
            measured, is_met = f"{ratio:.1f}x{subset}", ratio >= min_speedup
        targets.append(Target(f"Speed against {description}", f"at least {min_speedup}x", measured, is_met))
    targets.append(Target("Peak memory per worker", "at most 1000 MB", f"{cost.peak_mb:.0f}", cost.peak_mb <= 1000))
    return print_targets(targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_session_options(parser)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--work", type=Path, help="directory that retains the sessions and results")
    parser.add_argument(
        "--paper-every", type=int, default=1, metavar="N", help="run the paper's method on every Nth photo; 0 skips it"
    )
    parser.add_argument("--others-every", type=int, default=1, metavar="N", help="the same for the two fast baselines")
    options = parser.parse_args()
    strides = {"paper": options.paper_every, "reduced": options.others_every, "flow": options.others_every}
    all_met = True
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = options.work or Path(temporary_directory)
        for mode in options.modes:
            hand_held = mode == "hand-held"
            seed = options.seed + hand_held  # Each mode has its own sources and lenses.
            spec = SessionSpec(
                options.photographs, seed, hand_held, options.fault_free_count, options.faulty_count, options.scale
            )
            session = get_or_create_session(work_directory, spec)
            print(f"## {mode}, --seed {options.seed}")
            print(f"{spec.fault_free_count} fault-free and {spec.faulty_count} faulty simulated photos\n")
            all_met &= compare_methods(
                session, Path(tempfile.mkdtemp(prefix=f"results-{mode}-", dir=work_directory)), strides
            )
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
