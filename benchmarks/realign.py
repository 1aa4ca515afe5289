"""Evaluate `uhdm import --realign` on real UHDM pairs.

    UHDM_SHARED=DIRECTORY python -m benchmarks.realign

The evaluator measures each tile's shift by normalized cross-correlation, on the same tiles before and after. It shares
no code or model with the registration.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.measure import Target, print_targets
from tests.support.tile_correlation import measure_ncc_shifts, measure_realignment, read_bandpassed_green
from uhdm_tools import Dataset, ImportSettings, Row, import_dataset

MIN_ERROR_REDUCTION = 3.0
MAX_REGRESSION_PX = 0.05
KNOWN_SHIFT_PX = np.array([0.3, -0.2])


def measure_evaluator_error(dataset: Dataset, rows: list[Row]) -> float:
    """Return the evaluator's mean error per tile, in pixels, when the ground truth is moved by `KNOWN_SHIFT_PX`."""
    errors = []
    for row in rows:
        photo, ground_truth = (read_bandpassed_green(dataset.path(path)) for path in (row.capture, row.source))
        shifts = measure_ncc_shifts(photo, ground_truth, ndimage.shift(ground_truth, KNOWN_SHIFT_PX[::-1], order=5))
        errors += np.linalg.norm(shifts[:, 1] - shifts[:, 0] - KNOWN_SHIFT_PX, axis=1).tolist()
    return float(np.mean(errors))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=Path, default=Path(os.environ.get("UHDM_SHARED", "."), "real", "uhdm-700"))
    parser.add_argument("--each", action="store_true", help="print every pair")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        dataset = Dataset(directory)
        start_time = time.perf_counter()
        rows = import_dataset(ImportSettings(folder=options.pairs, dataset=dataset.root, realign=True)).pairs
        seconds = time.perf_counter() - start_time
        errors_by_row = {row: measure_realignment(dataset, row) for row in rows}
        evaluator_error = measure_evaluator_error(dataset, rows[::10])
    if options.each:
        for row, errors in errors_by_row.items():
            name = Path(row.capture).name
            print(name, row.realigned or "no", row.error_before_px, row.error_px, np.round(errors or (), 3))

    before, after = np.array([errors for errors in errors_by_row.values() if errors]).T
    realigned_rows = [row for row in rows if row.realigned]
    unmeasured_count = sum(not errors_by_row[row] for row in realigned_rows)
    print(f"{len(rows)} pairs imported in {seconds:.1f} s; {len(realigned_rows)} realigned.")
    print(f"The evaluator measures {len(before)} pairs, and cannot measure {unmeasured_count} of the realigned ones.")
    print(f"Its error on a known shift is {evaluator_error:.3f} px per tile.\n")

    reduction = np.median(before) / np.median(after)
    regression = max(0.0, (after - before).max())
    medians = f"{np.median(before):.3f} px to {np.median(after):.3f} px, {reduction:.1f} times"
    targets = [
        Target(
            "Median pair's mean error", f"{MIN_ERROR_REDUCTION:g} times less", medians, reduction >= MIN_ERROR_REDUCTION
        ),
        Target(
            "Largest regression", f"{MAX_REGRESSION_PX} px", f"{regression:.3f} px", regression <= MAX_REGRESSION_PX
        ),
    ]
    return 0 if print_targets(targets) else 1


if __name__ == "__main__":
    sys.exit(main())
