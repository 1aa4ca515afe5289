"""Undo of one history entry. The undo is itself an entry, so it can be undone in turn."""

from typing import NamedTuple

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_bytes
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.database import EXTERNAL_EDIT, Change
from uhdm_tools.dataset.history.merge import find_changed_cells, get_cells, replace_cells
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.manifest_store import SPLIT_OPTIONS_NAME
from uhdm_tools.dataset.pair_files import back_up_pair, get_backup, install_pair, remove_replaced_files

# A decision is about one pair, so it is restored only if these columns are also as the entry left them.
_DECISION_CONTEXT = ("source_hash", "verdict")


class UndoResult(NamedTuple):
    entry_id: int | None
    """The entry that records the undo, or None if no row could be restored."""
    rows: list[Row]
    """The restored rows."""
    skipped_ids: list[str]
    """The rows that were not restored: they have changed since, the entry added them, or their old files are gone."""


def undo_entry(dataset: Dataset, entry_id: int, command: str = "undo") -> UndoResult:
    """Restore the cells that an entry changed, in each row where they still have the values that it wrote.

    The split's links are not updated. `command` is recorded in the history.

    Raises:
        UserError: There is no entry `entry_id`.
    """
    history = dataset.manifest.history
    restored_rows, skipped_ids, reinstalled_rows = [], [], []
    with dataset.manifest.edit(command) as rows:
        if (entry := history.get_entry(entry_id)) is None:
            raise UserError(f"There is no history entry {entry_id}: `uhdm history` lists them.")
        for row_id, change in history.get_changes(entry_id).items():
            current_row = rows.get(row_id)
            row = _revert_change(current_row, change)
            if row and current_row and row.pair_hash != current_row.pair_hash and entry.command != EXTERNAL_EDIT:
                if (backup := get_backup(dataset, row)) is None:
                    row = None
                else:
                    back_up_pair(dataset, current_row)
                    install_pair(dataset, backup, row)
                    reinstalled_rows.append(row)
            if row is None:
                skipped_ids.append(row_id)
            else:
                rows[row_id] = row
                restored_rows.append(row)
        rows.undone_id = entry_id
        previous_generation = history.get_generation(entry_id)
        is_current = history.get_current_generation() == entry.generation
        if previous_generation != entry.generation and is_current and not skipped_ids:
            rows.generation = previous_generation
        if restored_rows and not skipped_ids and (options := history.get_replaced_options(entry_id)) is not None:
            if options:
                write_bytes(dataset.root / SPLIT_OPTIONS_NAME, options, durable=True)
            else:
                (dataset.root / SPLIT_OPTIONS_NAME).unlink(missing_ok=True)
    for row in reinstalled_rows:
        remove_replaced_files(dataset, row)
    return UndoResult(rows.entry_id, restored_rows, skipped_ids)


def _revert_change(current_row: Row | None, change: Change) -> Row | None:
    """Return `current_row` without `change`, or None if that is not possible."""
    before, after = change
    if before is None or after is None or current_row is None:
        return before if after is current_row is None else None
    old_cells = find_changed_cells(after, before)
    is_decision = not old_cells.keys().isdisjoint(("status", "decided_by"))
    names = [*old_cells, "status", *_DECISION_CONTEXT] if is_decision else old_cells
    current_cells, written_cells = get_cells(current_row), get_cells(after)
    if any(current_cells.get(name, "") != written_cells.get(name, "") for name in names):
        return None
    return replace_cells(current_row, old_cells)
