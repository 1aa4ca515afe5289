"""Evaluate an aligned dataset against a simulated capture session's annotations, per photo and against the targets.

python -m benchmarks.alignment.evaluator SESSION DATASET [--all]
"""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.alignment.capture_session import MISSING_SOURCE
from benchmarks.measure import Target, print_table, print_targets
from tests.support.alignment_error import MeasuredError, measure_error
from uhdm_tools.capture.simulate.truth import Annotation, read_truths
from uhdm_tools.core.process_pool import WorkerCrash, run_jobs
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.imaging.read import read_photo, read_source

REASON_PATTERNS = {
    "shake": "shake|shook|motion",
    "defocus": "focus",
    "glare": "glare",
    "pointer": "pointer",
    "notification": "notification",
    "finger": "finger",
    "cross-fade": "fade|blend",
    MISSING_SOURCE: "differ|another version|near-duplicate|no source|missing|absent",
}
"""By injected fault: a regular expression that the row's reason must match."""
LOCAL_FAULTS = ("glare", "pointer", "notification", "finger")

MAX_KEPT_P95_PX = 1
TARGET_MEAN_PX = 0.1
TARGET_P95_PX = 0.3
TARGET_FRACTION = 0.95
ERROR_ESTIMATE_TOLERANCE_PX = 0.3
MAX_BOX_AREA_RATIO = 6  # Of a reported fault box to the injected one.
ALLOWED_BOX_AREA_FRACTION = 0.02  # Of the photo: a reported box this small passes at any ratio.


class WrittenGroundTruth(NamedTuple):
    annotation: Annotation
    path: Path
    origin: tuple[int, int]
    """The position of its top left pixel in the photo."""


@dataclass(frozen=True)
class PhotoEvaluation:
    annotation: Annotation
    row: Row
    has_correct_source: bool
    error: MeasuredError | None
    """None unless there is a pair with the correct source."""

    @property
    def injected_fault(self) -> str:
        """A key of `REASON_PATTERNS`, or "" for a fault-free photo."""
        if self.annotation.fault:
            return self.annotation.fault.kind
        return MISSING_SOURCE if is_source_withheld(self.annotation) else ""

    @property
    def is_bad_and_kept(self) -> bool:
        return self.row.is_kept and (self.error is None or self.error.p95 > MAX_KEPT_P95_PX)

    @property
    def is_fault_identified(self) -> bool:
        return bool(re.search(REASON_PATTERNS[self.injected_fault], self.row.reason, re.IGNORECASE))

    @property
    def is_fault_localized(self) -> bool:
        """The reported box overlaps the injected one, and is small enough to be informative."""
        if self.annotation.fault is None or self.injected_fault not in LOCAL_FAULTS:
            return True
        if not self.row.fault_box:
            return False
        expected, reported = np.array(self.annotation.fault.box), np.array(self.row.fault_box.split(), float)
        reported[:2] += self.row.crop_x or 0, self.row.crop_y or 0  # From pair to photo coordinates.
        overlap_start = np.maximum(expected[:2], reported[:2])
        overlap_end = np.minimum(expected[:2] + expected[2:], reported[:2] + reported[2:])
        photo_area = np.prod(self.annotation.view.photo_size)
        max_area = max(MAX_BOX_AREA_RATIO * expected[2:].prod(), ALLOWED_BOX_AREA_FRACTION * photo_area)
        return bool((overlap_end > overlap_start).all() and reported[2:].prod() <= max_area)

    @property
    def is_error_estimate_accurate(self) -> bool:
        if self.error is None or self.row.error_px is None:
            return False
        reported, measured = self.row.error_px, self.error.p95
        return abs(reported - measured) <= ERROR_ESTIMATE_TOLERANCE_PX or measured / 2 <= reported <= 2 * measured

    @property
    def meets_targets(self) -> bool:
        if self.injected_fault:
            return not self.row.is_kept and self.is_fault_identified and self.is_fault_localized
        is_accurate = self.error is not None and self.error.p95 <= TARGET_P95_PX
        return self.row.is_kept and is_accurate and self.is_error_estimate_accurate


def is_source_withheld(annotation: Annotation) -> bool:
    return annotation.source.startswith("withheld/")


def is_fault_free(annotation: Annotation) -> bool:
    return annotation.fault is None and not is_source_withheld(annotation)


def measure_errors(session: Path, ground_truths: Sequence[WrittenGroundTruth]) -> dict[Annotation, MeasuredError]:
    """Measure each written ground truth in a process pool."""
    errors = {}
    for written, error in run_jobs(partial(_measure_file, session), ground_truths, label="Evaluating"):
        if isinstance(error, WorkerCrash):
            raise RuntimeError(f"Could not evaluate {written.path}: {error.reason}")
        errors[written.annotation] = error
    return errors


def evaluate_dataset(session: Path, dataset_directory: Path) -> list[PhotoEvaluation]:
    """Return one evaluation per photo of `session`, including photos that have no manifest row."""
    dataset = Dataset.open(dataset_directory)
    rows_by_name = {Path(row.capture).name: row for row in dataset.manifest.read_rows().values()}
    missing_row = Row("", reason="no row in the manifest")
    rows = {
        annotation: rows_by_name.get(Path(annotation.photo).name, missing_row)
        for annotation in read_truths(session / "photos")
    }
    correct = {annotation for annotation, row in rows.items() if Path(row.source).name == Path(annotation.source).name}
    ground_truths = [
        WrittenGroundTruth(annotation, dataset.path(row.gt), (row.crop_x or 0, row.crop_y or 0))
        for annotation, row in rows.items()
        if annotation in correct and row.has_pair
    ]
    errors = measure_errors(session, ground_truths)
    return [
        PhotoEvaluation(annotation, row, annotation in correct, errors.get(annotation))
        for annotation, row in rows.items()
    ]


def compute_median_error(errors: Iterable[MeasuredError | None]) -> tuple[float, float]:
    """Return the medians of mean and p95. A photo with no pair counts as infinite; one with no detail is omitted."""
    values = [
        (error.mean, error.p95) if error else (np.inf, np.inf) for error in errors if not error or error.tile_count
    ]
    mean, p95 = np.median(values or [(np.nan, np.nan)], axis=0).tolist()
    return mean, p95


def check_accuracy_targets(photos: Sequence[PhotoEvaluation]) -> list[Target]:
    fault_free = [photo for photo in photos if not photo.injected_fault]
    faulty = [photo for photo in photos if photo.injected_fault]
    measurable = [photo for photo in fault_free if photo.error and photo.error.tile_count]
    mean, p95 = compute_median_error(photo.error for photo in fault_free)
    kept_count = sum(photo.row.is_kept for photo in fault_free)
    bad_count = sum(photo.is_bad_and_kept for photo in photos)
    textureless_count = sum(
        photo.row.is_kept and photo.error is not None and not photo.error.tile_count for photo in photos
    )
    accurate_count = sum(photo.is_error_estimate_accurate for photo in measurable)
    targets = [
        Target("Median pair, mean error", f"at most {TARGET_MEAN_PX:.2f} px", f"{mean:.3f}", mean <= TARGET_MEAN_PX),
        Target("Median pair, p95 error", f"at most {TARGET_P95_PX:.2f} px", f"{p95:.3f}", p95 <= TARGET_P95_PX),
        Target(
            "Fault-free photos kept",
            f"at least {TARGET_FRACTION:.0%}",
            f"{kept_count} of {len(fault_free)}",
            kept_count >= TARGET_FRACTION * len(fault_free),
        ),
        Target(
            f"Kept with the wrong source or p95 over {MAX_KEPT_P95_PX} px",
            "none",
            f"{bad_count}" + (f" ({textureless_count} too textureless to measure)" if textureless_count else ""),
            bad_count == 0,
        ),
        Target(
            f"error_px within {ERROR_ESTIMATE_TOLERANCE_PX} px or a factor of two",
            f"{TARGET_FRACTION:.0%} of pairs",
            f"{accurate_count} of {len(measurable)}",
            accurate_count >= TARGET_FRACTION * len(measurable) > 0,
        ),
    ]
    if faulty:
        missed_count = sum(photo.row.is_kept for photo in faulty)
        diagnosed_count = sum(photo.meets_targets for photo in faulty)
        targets += [
            Target("Faulty photos kept", "none", f"{missed_count} of {len(faulty)}", missed_count == 0),
            Target(
                "Fault identified and localized",
                "all",
                f"{diagnosed_count} of {len(faulty)}",
                diagnosed_count == len(faulty),
            ),
        ]
    return targets


def print_photos(photos: Iterable[PhotoEvaluation]) -> None:
    header = "photo", "source", "view", "injected fault", "status", "mean", "p95", "error_px", "tiles", "notes"
    if rows := [_format_cells(photo) for photo in photos]:
        print_table(header, rows)


def _measure_file(session: Path, written: WrittenGroundTruth) -> MeasuredError:
    source = read_source(session / written.annotation.source)
    return measure_error(read_photo(written.path), written.origin, source, written.annotation)


def _format_cells(photo: PhotoEvaluation) -> tuple[object, ...]:
    annotation, row, error = photo.annotation, photo.row, photo.error
    injected_box = annotation.fault and annotation.fault.box
    notes = {
        "BAD PAIR KEPT": photo.is_bad_and_kept,
        "FAULTY PHOTO KEPT": photo.injected_fault and row.is_kept,
        f"matched {Path(row.source).name}": row.source and not photo.has_correct_source,
        "crop extends beyond the source": error and error.overhang_px > 0.5,
        f"fault at {injected_box}, reported ({row.fault_box})": not photo.is_fault_localized,
        row.reason: row.reason,
    }
    return (
        Path(annotation.photo).stem[-4:],
        annotation.source.removeprefix("sources/")[:34],
        f"{annotation.view.screen.name.split()[0]} {annotation.framing} {annotation.moire}",
        photo.injected_fault,
        row.status,
        *((f"{error.mean:.2f}", f"{error.p95:.2f}") if error else ("", "")),
        "" if row.error_px is None else f"{row.error_px:.2f}",
        error.tile_count if error else "",
        "; ".join(note for note, applies in notes.items() if applies),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("session", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--all", action="store_true", help="list every photo, not only those that miss a target")
    options = parser.parse_args()
    photos = evaluate_dataset(options.session, options.dataset)
    print_photos(photo for photo in photos if options.all or not photo.meets_targets)
    sys.exit(not print_targets(check_accuracy_targets(photos)))


if __name__ == "__main__":
    main()
