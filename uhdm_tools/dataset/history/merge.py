"""Three-way merge of a manifest file that another program saved, possibly from an outdated copy.

Each row of the file names the revision that it was copied from. A cell that differs from that base version is an edit.
Every other cell takes its latest value from the history.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uhdm_tools.dataset.history.database import EXTERNAL_EDIT, History, Version
from uhdm_tools.dataset.manifest import COLUMNS, ParsedManifest, Row, infer_decider

# Only commands can compute these, so an empty cell is not an edit.
_COMPUTED_COLUMNS = ("source_hash", "pair_hash", "inputs", "align_options")


class MergeResult(NamedTuple):
    rows: dict[str, Row]
    """All rows after the merge."""
    changes: dict[str, Row | None]
    """The rows that the file's edits change; None for a deleted one."""
    revisions: dict[str, int]
    """The revision of each row before those changes."""
    outdated_count: int
    """The number of rows that the file lacks, or has in an outdated version."""


class _ConflictError(Exception):
    """The file and a later command changed the same cell. The message describes both changes."""


def merge_manifest(parsed: ParsedManifest, history: History) -> MergeResult:
    """Merge the edits in `parsed` into the latest versions in `history`.

    Raises:
        UserError: An edit conflicts with a later change.
    """
    latest = history.get_latest_versions()
    removed_ids = history.get_removed_ids()
    versions = history.get_versions(
        row_id
        for row_id, row in parsed.rows.items()
        if row_id in latest and (row != latest[row_id].row or parsed.revisions[row_id] != latest[row_id].revision)
    )
    commands = {entry.id: entry.command for entry in history.list_entries()} if versions else {}
    rows: dict[str, Row] = {}
    changes: dict[str, Row | None] = {}
    outdated_count = newest_entry_id = 0
    for index, (row_id, file_row) in enumerate(parsed.rows.items()):
        row, revision = None if row_id in removed_ids else file_row, parsed.revisions[row_id]
        base_version = latest.get(row_id)
        if row_id in versions:
            base_version, *later_versions = _select_versions(versions[row_id], file_row, revision)
            outdated_count += bool(later_versions)
            try:
                row = _merge_row(file_row, base_version.row, later_versions, parsed.table.header, commands)
            except _ConflictError as error:
                raise parsed.table.make_error(index, f"pair {row_id} has a conflict: {error}") from error
        if base_version and revision is not None:
            newest_entry_id = max(newest_entry_id, base_version.entry_id)
        if row is not None:
            rows[row_id] = row
            if row_id not in latest or row != latest[row_id].row:
                changes[row_id] = row

    # The copy was made after the newest entry that it contains. A row that is not newer was in it, and was deleted.
    missing_rows = [row for row_id, (*_, row) in latest.items() if row and row_id not in parsed.rows]
    for row in sorted(missing_rows, key=lambda row: (row.capture, row.id)):
        if latest[row.id].entry_id <= newest_entry_id:
            changes[row.id] = None
        else:
            rows[row.id] = row
            outdated_count += 1
    revisions = {row_id: version.revision for row_id, version in latest.items()}
    return MergeResult(rows, changes, revisions, outdated_count)


def get_cells(row: Row) -> dict[str, Any]:
    """Return the row's values by column name, including the non-empty cells of user-defined columns."""
    return dict(zip(COLUMNS, row, strict=False)) | dict(row.extra)


def find_changed_cells(old_row: Row, new_row: Row) -> dict[str, Any]:
    """Return the cells of `new_row` that differ from those of `old_row`, by column name."""
    old_cells = get_cells(old_row)
    new_cells = dict.fromkeys(old_cells, "") | get_cells(new_row)
    return {name: value for name, value in new_cells.items() if value != old_cells.get(name, "")}


def replace_cells(row: Row, cells: Mapping[str, Any]) -> Row:
    """Return `row` with `cells`, by column name, and with `decided_by` consistent with its status."""
    values = get_cells(row) | dict(cells)
    values["decided_by"] = infer_decider(values["status"], values["verdict"], values["decided_by"])
    standard_values = [values.pop(name) for name in COLUMNS]
    return Row._make((*standard_values, tuple(sorted(item for item in values.items() if item[1]))))


def _select_versions(versions: Sequence[Version], file_row: Row, revision: int | None) -> Sequence[Version]:
    """Return the versions from `revision` on. If it is None, start at the latest of those nearest to `file_row`."""
    if revision is None:
        distances = [(len(find_changed_cells(row, file_row)), -number) for _, number, row in versions if row]
        revision = -min(distances)[1]
    return versions[max(sum(version.revision <= revision for version in versions) - 1, 0) :]


def _merge_row(
    file_row: Row, base_row: Row | None, versions: Sequence[Version], header: Sequence[str], commands: Mapping[int, str]
) -> Row | None:
    """Return the latest version of a row, with the edits that turned `base_row` into `file_row`.

    Args:
        versions: Those after `base_row`, oldest first.
    """
    latest_row = versions[-1].row if versions else base_row
    if base_row is None:
        return file_row if latest_row is None else latest_row
    if latest_row is None:
        return None
    edits = {
        name: value
        for name, value in find_changed_cells(base_row, file_row).items()
        if (name in header or name not in COLUMNS) and (value or name not in _COMPUTED_COLUMNS)
    }
    later_versions = [(commands[entry_id], row) for entry_id, _, row in versions if row]
    previous_row = base_row
    for command, row in later_versions:
        if command == EXTERNAL_EDIT:  # Saving one copy twice must not repeat its earlier edits.
            edits = dict(edits.items() - find_changed_cells(previous_row, row).items())
        previous_row = row
    if edits and later_versions:
        _check_conflicts(edits, base_row, latest_row, later_versions)
    return replace_cells(latest_row, edits) if edits else latest_row


def _check_conflicts(
    edits: Mapping[str, Any], base_row: Row, latest_row: Row, later_versions: Sequence[tuple[str, Row]]
) -> None:
    later_cells = find_changed_cells(base_row, latest_row)
    if latest_row.decided_by == "auto" and edits.get("status") == "drop":  # A drop overrides any automatic result.
        later_cells.pop("status", None)
        later_cells.pop("reason", None)
    conflicts = {name: name for name in edits if later_cells.get(name, edits[name]) != edits[name]}
    conflicts.pop("decided_by", None)
    if edits.get("status") == "keep" and "source_hash" in later_cells:
        conflicts.setdefault("status", "source_hash")
    for edited_name, later_name in conflicts.items():
        later_value = later_cells[later_name]
        command = next(command for command, row in later_versions if get_cells(row).get(later_name, "") == later_value)
        raise _ConflictError(
            f"{edited_name} was edited to {edits[edited_name]!r} in an outdated copy, but `{command}` has since set "
            f"{later_name} to {later_value!r}. Set {edited_name} back to {get_cells(base_row).get(edited_name, '')!r} "
            "and run `uhdm status`, which merges the other edits; then reopen the file if you need to edit that cell"
        )
