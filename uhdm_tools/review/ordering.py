"""The order of the review queue: by severity, with the pairs that share a cause adjacent."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import read_record
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.geometry.box import Box
from uhdm_tools.retrieval.verification import CLEAR_PEAK_RATIO
from uhdm_tools.review.pair_view import get_local_fault_box

FAULTS_BY_SEVERITY = ("mismatch", "cross-fade", "unmeasurable", "misaligned", "obstruction", "glare", "blur")
"""Wrong content, then wrong geometry, then a degraded photo. An ambiguous match precedes these; other codes follow."""

# The box of one fault varies between photos with the content behind it.
_MIN_OVERLAP_FRACTION = 0.25  # Of the smaller box.
_MAX_AREA_RATIO = 16
_REASON_SEPARATOR = "; "  # Joins the reasons of a pair that has several faults.
_GRID_CELL_PX = 256
_MAX_GRID_CELLS = 128  # Per axis. Bounds the work for an invalid box from a spreadsheet edit.


class _Classification(NamedTuple):
    severity_rank: int
    cause_id: str


class QueueOrder:
    """Sorts rows and groups them by cause. Results are cached, so a row's cause ID is stable while it is unchanged.

    Two rows share a cause, such as one speck of dust on a lens, if they have the same fault code and camera, and their
    fault boxes overlap in photo coordinates. Each row is compared with the first row of a group (leader clustering),
    so a chain of overlapping boxes cannot join distant faults. A row with a second fault joins no group, because an
    answer for the group would not have considered that fault.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._classifications: dict[tuple[str, ...], _Classification] = {}
        # By fault code, camera and grid cell: the ID and box of each leader that touches the cell.
        self._leaders: defaultdict[tuple[str, str, int, int], list[tuple[str, Box]]] = defaultdict(list)

    def sort_rows(self, rows: Iterable[Row]) -> list[Row]:
        """Sort by severity, then unknown error first, then by descending error. A group follows its worst member."""
        by_error = sorted(rows, key=lambda row: -math.inf if row.error_px is None else -row.error_px)
        classified = [(self._classify_row(row), row) for row in by_error]
        groups: defaultdict[str, list[Row]] = defaultdict(list)
        for classification, row in sorted(classified, key=lambda item: item[0].severity_rank):
            groups[classification.cause_id].append(row)
        return [row for group in groups.values() for row in group]

    def get_cause_id(self, row: Row) -> str:
        """Return an ID that is equal for rows with the same cause."""
        return self._classify_row(row).cause_id

    def _classify_row(self, row: Row) -> _Classification:
        key = row.id, row.pair_hash, row.fault, row.fault_box, row.reason, row.camera
        if key not in self._classifications:
            self._classifications[key] = _Classification(self._rank_severity(row), self._assign_cause(row))
        return self._classifications[key]

    def _rank_severity(self, row: Row) -> int:
        # An ambiguous match has the code "unmeasurable", and differs from a textureless pair only in its record.
        record = read_record(self._dataset, row.id) if row.fault == "unmeasurable" else None
        if record and record.scores.get("lead", math.inf) < CLEAR_PEAK_RATIO:
            return -1
        return FAULTS_BY_SEVERITY.index(row.fault) if row.fault in FAULTS_BY_SEVERITY else len(FAULTS_BY_SEVERITY)

    def _assign_cause(self, row: Row) -> str:
        box = get_local_fault_box(row, (row.width or 0) * (row.height or 0)) if row.fault_box else None
        if box is None or _REASON_SEPARATOR in row.reason:
            return row.id
        box = box._replace(x=box.x + (row.crop_x or 0), y=box.y + (row.crop_y or 0))
        cells = product(_list_grid_cells(box.x, box.width), _list_grid_cells(box.y, box.height))
        cell_leaders = [self._leaders[row.fault, row.camera, *cell] for cell in cells]
        for leaders in cell_leaders:
            for cause_id, leader_box in leaders:
                if _is_same_location(box, leader_box):
                    return cause_id
        cause_id = f"cause {len(self._classifications)}"  # No row ID contains a space.
        for leaders in cell_leaders:
            leaders.append((cause_id, box))
        return cause_id


def _list_grid_cells(start: int, length: int) -> range:
    return range(start // _GRID_CELL_PX, (start + length) // _GRID_CELL_PX + 1)[:_MAX_GRID_CELLS]


def _is_same_location(first: Box, second: Box) -> bool:
    width = min(first.x + first.width, second.x + second.width) - max(first.x, second.x)
    height = min(first.y + first.height, second.y + second.height) - max(first.y, second.y)
    if width <= 0 or height <= 0:
        return False
    smaller_area, larger_area = sorted((first.area, second.area))
    return width * height >= _MIN_OVERLAP_FRACTION * smaller_area and larger_area <= _MAX_AREA_RATIO * smaller_area
