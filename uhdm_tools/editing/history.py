"""`uhdm history`: list the changes to a dataset's manifest, or undo one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count, replace_unprintable
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.database import BASELINE, REMOVAL, Change, Entry, History
from uhdm_tools.dataset.history.merge import find_changed_cells, get_cells
from uhdm_tools.dataset.history.undo import undo_entry
from uhdm_tools.dataset.locks import get_split_lock
from uhdm_tools.editing.row_selection import RowSelector
from uhdm_tools.editing.settings import LAST_ENTRY, HistorySettings
from uhdm_tools.splitting.run import refresh_links

_BATCHED_COMMANDS = ("align", "import")  # One run of these writes several entries.
_IRREVERSIBLE_COMMANDS = (*_BATCHED_COMMANDS, "merge", REMOVAL, BASELINE)
_INTERNAL_COLUMNS = ("decided_by", "number", "inputs", "source_hash", "pair_hash")
_MAX_LISTED_KINDS = 5
_MAX_LISTED_IDS = 10


class HistoryItem(NamedTuple):
    """An entry, or consecutive entries of one `align` or `import` command."""

    entry: Entry
    """The last of them."""
    changes: dict[str, Change]
    is_undone: bool

    def as_json(self) -> dict[str, Any]:
        return {
            "entry": self.entry.id,
            "time": self.entry.time,
            "command": self.entry.command,
            "undone": self.is_undone,
            "rows": len(self.changes),
            "summary": _summarize_changes(self.changes),
        }


@dataclass(frozen=True)
class HistorySummary(Summary):
    """The listed entries, oldest first. After `--undo`, the entry that records it."""

    items: list[HistoryItem]
    settings: HistorySettings
    notes: Sequence[str] = ()
    skipped_ids: Sequence[str] = ()
    """The rows that `--undo` did not restore, because they have changed since."""

    @property
    def _is_detailed(self) -> bool:
        return self.settings.entry is not None or self.settings.pair is not None

    def describe(self) -> str:
        return "\n".join(map(replace_unprintable, [*self._iter_lines(), *self.notes])) or "The history is empty."

    def get_next_command(self) -> str | None:
        if self.settings.undo:
            return self.settings.format_command("status")
        return None if self._is_detailed or not self.items else self.settings.format_command("history --entry NUMBER")

    def as_json(self) -> dict[str, Any]:
        entries = [item.as_json() for item in self.items]
        for entry, item in zip(entries, self.items, strict=True):
            if self._is_detailed:
                entry["changes"] = {row_id: _list_cell_changes(change) for row_id, change in item.changes.items()}
        return {"entries": entries, "skipped": list(self.skipped_ids)}

    def _iter_lines(self) -> Iterator[str]:
        for entry, changes, is_undone in self.items:
            time = datetime.fromisoformat(entry.time).astimezone().strftime("%Y-%m-%d %H:%M")
            yield f"{entry.id:>5}  {time}  {entry.command}" + (" (undone)" if is_undone else "")
            if self._is_detailed:
                yield from (f"       {row_id} {_describe_change(change)}" for row_id, change in changes.items())
            elif changes:
                yield f"       {_summarize_changes(changes)}"


def show_history(settings: HistorySettings) -> HistorySummary:
    """List the manifest's changes with the commands that made them, or undo the entry `settings.undo`."""
    dataset = Dataset.open(settings.dataset)
    dataset.manifest.read_rows()  # Records an edit that was made in another program.
    history = dataset.manifest.history
    entries = history.list_entries()
    undone_ids = _find_undone_ids(entries)
    if settings.undo:
        return _undo_entry(dataset, settings, entries, undone_ids)
    if settings.pair is not None:
        return HistorySummary(_list_row_changes(dataset, settings.pair, entries, undone_ids), settings)
    groups = _group_entries(entries)
    if settings.entry is not None:
        entry = _find_entry(entries, settings.entry)
        groups = [group for group in groups if entry in group]
    items = (
        HistoryItem(group[-1], _combine_changes(history, group), group[-1].id in undone_ids) for group in groups[::-1]
    )
    # An entry has no changes if its rows have been removed.
    listed_items = (item for item in items if item.changes or item.entry.command == REMOVAL or settings.entry)
    return HistorySummary(list(islice(listed_items, settings.limit))[::-1], settings)


def _undo_entry(
    dataset: Dataset, settings: HistorySettings, entries: list[Entry], undone_ids: set[int]
) -> HistorySummary:
    history = dataset.manifest.history
    if settings.undo == LAST_ENTRY:
        candidates = (entry for entry in entries[::-1] if entry.id not in undone_ids and entry.undone_id is None)
        entry = next((entry for entry in candidates if _is_reversible(entry) and history.get_changes(entry.id)), None)
        if entry is None:
            raise UserError("--undo last found no decision, split or edit to undo: `uhdm history` lists the changes.")
    else:
        entry = _find_entry(entries, int(str(settings.undo)))
    if entry.id in undone_ids:
        refresh_links(dataset)
        return HistorySummary([], settings, [f"Entry {entry.id} is already undone."])
    if not _is_reversible(entry):
        raise UserError(
            f"Entry {entry.id} (`{entry.command}`) cannot be undone, only a decision, split or edit can: to reverse an "
            "`align` option, give its earlier value; to exclude pairs, drop them."
        )
    with get_split_lock(dataset):
        result = undo_entry(dataset, entry.id, f"history --undo {entry.id}")
    if result.entry_id is None:
        raise UserError(
            f"Nothing was undone: the rows of entry {entry.id} have changed since. Undo the later entries first; "
            "`uhdm history --pair ID` lists those of one row."
        )
    refresh_links(dataset)
    notes = [f"Undid entry {entry.id} (`{entry.command}`) in {format_count(len(result.rows), 'row')}."]
    if skipped_ids := result.skipped_ids:
        examples = ", ".join(skipped_ids[:_MAX_LISTED_IDS]) + (
            " (--json lists all)" * (len(skipped_ids) > _MAX_LISTED_IDS)
        )
        notes.append(f"Not restored, because they were added by it or have changed since: {examples}.")
    train_sources = history.get_train_sources()
    if leak_count := sum(row.split == "test" and row.source_hash in train_sources for row in result.rows):
        pairs = format_count(leak_count, "restored test pair")
        notes.append(f"The sources of {pairs} have been in train, so the next `uhdm split` moves them out of test.")
    item = HistoryItem(
        _find_entry(history.list_entries(), result.entry_id), history.get_changes(result.entry_id), False
    )
    return HistorySummary([item], settings, notes, skipped_ids)


def _is_reversible(entry: Entry) -> bool:
    return not any(f"{entry.command} ".startswith(f"{command} ") for command in _IRREVERSIBLE_COMMANDS)


def _find_entry(entries: list[Entry], entry_id: int) -> Entry:
    if (entry := next((entry for entry in entries if entry.id == entry_id), None)) is None:
        raise UserError(f"There is no history entry {entry_id}: `uhdm history` lists them.")
    return entry


def _find_undone_ids(entries: list[Entry]) -> set[int]:
    """Return the IDs of the entries whose undo has not itself been undone."""
    undone_ids: set[int] = set()
    for entry in reversed(entries):
        if entry.undone_id is not None and entry.id not in undone_ids:
            undone_ids.add(entry.undone_id)
    return undone_ids


def _group_entries(entries: list[Entry]) -> list[list[Entry]]:
    def get_group_key(entry: Entry) -> object:
        is_batched = entry.command.partition(" ")[0] in _BATCHED_COMMANDS
        return (entry.command, datetime.fromisoformat(entry.time).astimezone().date()) if is_batched else entry.id

    return [list(group) for _, group in groupby(entries, get_group_key)]


def _combine_changes(history: History, entries: list[Entry]) -> dict[str, Change]:
    changes: dict[str, Change] = {}
    for entry in entries:
        for row_id, change in history.get_changes(entry.id).items():
            changes[row_id] = Change(changes.get(row_id, change).before, change.after)
    return {row_id: change for row_id, change in changes.items() if change.before != change.after}


def _list_row_changes(dataset: Dataset, target: str, entries: list[Entry], undone_ids: set[int]) -> list[HistoryItem]:
    if not (rows := RowSelector(dataset).select_rows(target, is_recursive=True)):
        raise UserError(f"--pair {target} is not the id, photo or source of any row: check it in the manifest.")
    changes: dict[int, dict[str, Change]] = {}
    for row_id, versions in dataset.manifest.history.get_versions(row.id for row in rows).items():
        for version, (before, after) in zip(versions, pairwise([None, *(item.row for item in versions)]), strict=True):
            changes.setdefault(version.entry_id, {})[row_id] = Change(before, after)
    return [HistoryItem(entry, changes[entry.id], entry.id in undone_ids) for entry in entries if entry.id in changes]


def _list_cell_changes(change: Change) -> dict[str, list[Any]]:
    """Return the old and new value by column. An added or deleted row is shown by its status."""
    before, after = change
    if before is None or after is None:
        return {"status": [before and before.status, after and after.status]}
    old_cells = get_cells(before)
    return {name: [old_cells.get(name, ""), value] for name, value in find_changed_cells(before, after).items()}


def _describe_change(change: Change) -> str:
    before, after = change
    if after is None:
        return f"{before and before.capture}: deleted"
    if before is None:
        return f"{after.capture}: added as {after.status}"
    cells = (f"{name} {old!r} -> {new!r}" for name, (old, new) in _list_cell_changes(change).items())
    return f"{after.capture}: {', '.join(cells)}"


def _summarize_changes(changes: Mapping[str, Change]) -> str:
    """Return text such as "3 rows: status review -> drop 2, reason 1"."""
    kinds = Counter(kind for change in changes.values() for kind in _classify_change(change))
    listed_kinds = [f"{kind} ({count:,})" for kind, count in kinds.most_common(_MAX_LISTED_KINDS)]
    subject = next(iter(changes)) if len(changes) == 1 else format_count(len(changes), "row")
    return f"{subject}: " + ", ".join(listed_kinds + ["..."] * (len(kinds) > _MAX_LISTED_KINDS))


def _classify_change(change: Change) -> list[str]:
    before, after = change
    if before is None or after is None:
        return [f"added as {after.status}" if after else "deleted"]
    cells = _list_cell_changes(change)
    kinds = [
        f"{name} {cells[name][0] or 'none'} -> {cells[name][1] or 'none'}"
        for name in ("status", "split")
        if name in cells
    ]
    if before.pair_hash != after.pair_hash:
        return ["redone", *kinds]
    return kinds + [name for name in cells if name not in ("status", "split", *_INTERNAL_COLUMNS)] or list(cells)
