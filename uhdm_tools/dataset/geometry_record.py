"""`pairs/ID.json`: a pair's geometry, and the measurements that determined its verdict."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_text
from uhdm_tools.core.format_version import check_format_version
from uhdm_tools.dataset.directory import Dataset

if TYPE_CHECKING:
    from uhdm_tools.geometry.mapping import Geometry

FORMAT_VERSION = 1


@dataclass(frozen=True)
class GeometryRecord:
    geometry: dict[str, Any] | None = None
    """The result of `Geometry.as_json`; None if registration failed."""
    error_map: list[list[float | None]] = field(default_factory=list)
    """Alignment error in photo pixels on a regular grid over the pair; None for a textureless cell."""
    max_error_point: tuple[int, int] | None = None
    """(x, y) in the pair: the center of the first fault, or else the location of the largest error."""
    candidates: list[str] = field(default_factory=list)
    """Manifest paths of the likely sources, best first."""
    scores: dict[str, float] = field(default_factory=dict)
    """The measurement of each check, by its stored name."""
    initial_geometry: dict[str, Any] | None = None
    """The coarse geometry from which refinement started. Refining it again reproduces the pair's pixels."""
    is_manual: bool = False
    """Whether the source and the initial geometry were selected manually."""


def write_record(dataset: Dataset, row_id: str, record: GeometryRecord) -> None:
    """Write the row's geometry record. The keys below are its stored schema."""
    content = {
        "format_version": FORMAT_VERSION,
        "geometry": record.geometry,
        "error_map": record.error_map,
        "worst_spot": record.max_error_point,
        "candidates": record.candidates,
        "scores": record.scores,
        "start": record.initial_geometry,
        "by_hand": record.is_manual,
    }
    write_text(dataset.get_record_path(row_id), json.dumps(content) + "\n")


def read_record(dataset: Dataset, row_id: str) -> GeometryRecord | None:
    """Return the row's geometry record, or None if it is missing or corrupt.

    Raises:
        UserError: This release does not support the record's format version.
    """
    path = dataset.get_record_path(row_id)
    try:
        content = json.loads(path.read_bytes())
        check_format_version(path, content["format_version"], FORMAT_VERSION)
        max_error_point = tuple(content["worst_spot"]) if content["worst_spot"] else None
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None
    return GeometryRecord(
        geometry=content.get("geometry"),
        error_map=content.get("error_map", []),
        max_error_point=max_error_point,
        candidates=content.get("candidates", []),
        scores=content.get("scores", {}),
        initial_geometry=content.get("start"),
        is_manual=content.get("by_hand", False),
    )


def load_geometry(dataset: Dataset | Path | str, row_id: str) -> "Geometry":
    """Return the mapping between a row's full upright photo and its source.

    To map a point of the cropped pair, first add the row's `crop_x` and `crop_y` to it.
    """
    from uhdm_tools.geometry.mapping import Geometry  # Deferred, because it imports NumPy and OpenCV.

    dataset = dataset if isinstance(dataset, Dataset) else Dataset.open(dataset)
    record = read_record(dataset, row_id)
    if record is None or record.geometry is None:
        path = dataset.get_record_path(row_id)
        raise UserError(f"{path} is missing or has no geometry: check row_id={row_id!r}, or run `uhdm align` again.")
    return Geometry.from_json(record.geometry)
