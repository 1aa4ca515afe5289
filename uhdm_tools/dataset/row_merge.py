"""Merging of a computed row and its staged files into the dataset, preserving finished pairs and manual edits."""

from collections.abc import Sequence

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import read_record
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.manifest_store import RowChangedError
from uhdm_tools.dataset.pair_files import back_up_pair, delete_pair_files, install_pair, remove_replaced_files

_PAIR_CHANGED_FAULT = "changed"
# Refining a pair with other options moves it by less than these limits, which a reviewer would not notice.
_MAX_UNCHANGED_SHIFT_PX = 1.0
_MIN_UNCHANGED_CROP_OVERLAP = 0.9
_SHIFT_GRID_SIZE = 16


def commit_rows(dataset: Dataset, staging: Dataset, new_rows: Sequence[Row], command: str) -> None:
    """Merge `new_rows` into the manifest, and move the files of the accepted ones from `staging` into `pairs/`.

    A row that was deleted from the manifest gets its decision, split and number back from the history.
    """
    with dataset.manifest.edit(command) as rows:
        deleted_rows = dataset.manifest.history.get_last_rows(row.id for row in new_rows if row.id not in rows)
        removed_ids = dataset.manifest.history.get_removed_ids()
        for new_row in new_rows:
            old_row = rows.get(new_row.id) or deleted_rows.get(new_row.id)
            is_failed_attempt = new_row.id in rows and rows[new_row.id].has_pair and not new_row.has_pair
            if not is_failed_attempt and new_row.id not in removed_ids:
                is_changed = old_row is not None and _is_pair_changed(dataset, old_row, staging, new_row)
                rows[new_row.id] = merge_rows(old_row, new_row, is_changed)
                install_pair(dataset, staging, new_row)
    for new_row in new_rows:
        delete_pair_files(staging, new_row.id)
        if new_row.id in rows:
            remove_replaced_files(dataset, rows[new_row.id])


def commit_manual_pair(
    dataset: Dataset, staging: Dataset, new_row: Row, command: str, expected: tuple[str, str, str] | None = None
) -> tuple[Row, int | None]:
    """Replace a row with a manually registered pair, and back up its files so that `undo_entry` can restore them.

    Args:
        staging: The result of `get_staging_area`, in which the pair was saved.
        expected: The `Row.decision_state` that the row must still have.

    Returns:
        The saved row, and the ID of the history entry; None if the row is unchanged.
    """
    try:
        with dataset.manifest.edit(command) as rows:
            if (old_row := rows.get(new_row.id)) is None:
                raise UserError(f"Pair {new_row.id} is no longer in the manifest.")
            if expected is not None and old_row.decision_state != tuple(expected):
                raise RowChangedError(f"Pair {new_row.id} has changed since it was displayed: it was not replaced.")
            back_up_pair(dataset, old_row)
            # The user has requested this pair, so a decision on the previous one no longer applies.
            row = rows[new_row.id] = _copy_user_cells(old_row, new_row)
            install_pair(dataset, staging, row)
    finally:
        delete_pair_files(staging, new_row.id)
    remove_replaced_files(dataset, row)
    return row, rows.entry_id


def merge_rows(old_row: Row | None, new_row: Row, is_pair_changed: bool = False) -> Row:
    """Return the row to store when `new_row` is computed for a photo whose manifest row is `old_row`.

    The split, the number, the camera and screen names, user-defined cells, and a drop with its reason are preserved.
    So is any other manual decision, unless `is_pair_changed` in its source or geometry: then it is flagged for review.
    """
    if old_row is None:
        return new_row
    row = _copy_user_cells(old_row, new_row)
    is_manual = old_row.decided_by == "person"
    if old_row.status == "drop" or (is_manual and not is_pair_changed):
        return row.with_decision(old_row.status)._replace(reason=old_row.reason)
    if row.verdict == "keep" and (is_manual or old_row.fault == _PAIR_CHANGED_FAULT):
        reason = "The pair's source or geometry has changed since the manual decision: review it again."
        return row._replace(status="review", verdict="review", fault=_PAIR_CHANGED_FAULT, reason=reason)
    if not old_row.fault and not row.reason:  # Without a fault, the reason is the user's note.
        return row._replace(reason=old_row.reason)
    return row


def _copy_user_cells(old_row: Row, new_row: Row) -> Row:
    return new_row._replace(
        split=old_row.split,
        number=old_row.number,
        extra=old_row.extra,
        camera=old_row.camera or new_row.camera,
        screen=old_row.screen or new_row.screen,
    )


def _is_pair_changed(dataset: Dataset, old_row: Row, staging: Dataset, new_row: Row) -> bool:
    """Return whether the source or the geometry differs. It is computed only if a manual decision depends on it."""
    if old_row.decided_by != "person" or old_row.status == "drop":
        return False
    if not (old_row.has_pair and new_row.has_pair):
        return old_row.has_pair != new_row.has_pair
    if old_row.pair_hash == new_row.pair_hash:
        return False
    is_same_source = (
        old_row.source_hash == new_row.source_hash if old_row.source_hash else old_row.source == new_row.source
    )
    if not is_same_source or old_row.realigned != new_row.realigned:
        return True
    if _compute_crop_overlap(old_row, new_row) < _MIN_UNCHANGED_CROP_OVERLAP:
        return True
    old_record, new_record = read_record(dataset, old_row.id), read_record(staging, new_row.id)
    if not (old_record and old_record.geometry and new_record and new_record.geometry):
        return False
    return _measure_shift(old_record.geometry, new_record.geometry, new_row) > _MAX_UNCHANGED_SHIFT_PX


def _get_crop(row: Row) -> tuple[int, int, int, int]:
    return row.crop_x or 0, row.crop_y or 0, row.width or 1, row.height or 1


def _compute_crop_overlap(first_row: Row, second_row: Row) -> float:
    """Return the area of the crops' intersection, as a fraction of the larger crop."""
    (x1, y1, width1, height1), (x2, y2, width2, height2) = _get_crop(first_row), _get_crop(second_row)
    width = max(min(x1 + width1, x2 + width2) - max(x1, x2), 0)
    height = max(min(y1 + height1, y2 + height2) - max(y1, y2), 0)
    return width * height / max(width1 * height1, width2 * height2)


def _measure_shift(old_geometry: dict, new_geometry: dict, row: Row) -> float:
    """Return the 95th percentile of the distance between two stored geometries over the row's crop, in photo pixels."""
    import numpy as np  # Deferred, so that commands that change no pair start quickly.

    from uhdm_tools.geometry.box import Box
    from uhdm_tools.geometry.mapping import Geometry

    points = Box(*_get_crop(row)).make_grid(_SHIFT_GRID_SIZE)
    source_points = Geometry.from_json(new_geometry).photo_to_source(points)
    offsets = Geometry.from_json(old_geometry).source_to_photo(source_points) - points
    return float(np.quantile(np.hypot(*offsets.T), 0.95))
