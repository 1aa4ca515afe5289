"""Leakage within one dataset, including through the sources of earlier splits."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.splitting.source_groups import find_leaks, group_sources
from uhdm_tools.splitting.versions import read_split_version

_PLACEHOLDER_ID_PREFIX = "~"  # Sorts after every row ID, so that a group with a real row takes its ID from one.


class SourceGroups(NamedTuple):
    group_ids: dict[str, str]
    """By row ID."""
    past_splits: dict[str, str]
    """By group ID: "train" if one of its sources has ever been in train, else "test" if one has been in test."""


class Leakage(NamedTuple):
    current: list[list[Row]]
    """The rows of each group that is in more than one split."""
    past: list[list[Row]]
    """The test rows of each other group that has a source that was in train earlier."""


def get_train_sources(dataset: Dataset) -> dict[str, str]:
    """Return the path by digest of each source that has been in train since the latest `split --fresh`."""
    rows = dataset.manifest.read_rows().values()
    current_sources = {row.source_hash: row.source for row in rows if row.split == "train" and row.source_hash}
    return dataset.manifest.history.get_train_sources() | current_sources


def group_with_history(dataset: Dataset, rows: Sequence[Row]) -> SourceGroups:
    """Group `rows` together with every source that has been in train or test, even if no row has it any more."""
    train_sources = get_train_sources(dataset)
    past_splits = dict.fromkeys(read_split_version(dataset).source_hashes, "test") | dict.fromkeys(
        train_sources, "train"
    )
    row_ids = {row.source_hash: row.id for row in rows}
    # A dropped pair's ground truth substitutes for a source that has been deleted.
    all_rows = sorted(dataset.manifest.read_rows().values(), key=lambda row: row.has_pair)
    rows_by_hash = {row.source_hash: row for row in all_rows}
    placeholders = []
    for source_hash in past_splits.keys() - row_ids.keys():
        row = rows_by_hash.get(source_hash) or Row(
            "", source=train_sources.get(source_hash, ""), source_hash=source_hash
        )
        row_ids[source_hash] = _PLACEHOLDER_ID_PREFIX + source_hash
        placeholders.append(row._replace(id=row_ids[source_hash], status="drop"))
    group_ids = group_sources(dataset, [*rows, *placeholders])
    past_splits_by_group: dict[str, str] = {}
    for source_hash, split in past_splits.items():
        if past_splits_by_group.get(group_id := group_ids[row_ids[source_hash]]) != "train":
            past_splits_by_group[group_id] = split
    return SourceGroups({row.id: group_ids[row.id] for row in rows}, past_splits_by_group)


def group_around_frozen_test(dataset: Dataset, rows: Sequence[Row]) -> SourceGroups:
    """Like `group_with_history`, but omit the new rows that would join a test source to a training source."""
    groups = group_with_history(dataset, rows)
    leaked_groups = {groups.group_ids[row.id] for row in _list_leaked_test_rows(rows, groups)}
    new_ids = {row.id for row in rows if not row.split and groups.group_ids[row.id] in leaked_groups}
    if not new_ids:
        return groups
    return group_with_history(dataset, [row for row in rows if row.id not in new_ids])


def find_leakage(dataset: Dataset) -> Leakage:
    """Return the leakage among the kept pairs that have a split."""
    rows = [row for row in dataset.kept() if row.split]
    if all(row.split == "train" for row in rows):
        return Leakage([], [])
    if not get_train_sources(dataset) and len({row.split for row in rows}) == 1:
        return Leakage([], [])
    return list_leaks(rows, group_with_history(dataset, rows))


def list_leaks(rows: Sequence[Row], groups: SourceGroups) -> Leakage:
    """Return the leakage among `rows`, given their groups."""
    current = find_leaks(rows, groups.group_ids)
    current_ids = {row.id for leak in current for row in leak}
    past = defaultdict(list)
    for row in _list_leaked_test_rows(rows, groups):
        if row.id not in current_ids:
            past[groups.group_ids[row.id]].append(row)
    return Leakage(current, list(past.values()))


def list_leakage(directory: Path, split: str) -> list[str]:
    """Return a clause for each way in which training sources are in `split`. An external dataset is not checked."""
    dataset = Dataset(directory)
    if split == "train" or not dataset.manifest.path.is_file():
        return []
    leakage = find_leakage(dataset)
    train_leaks = [leak for leak in leakage.current if any(row.split == "train" for row in leak)]
    return [
        f"the source of {format_count(count, f'{split} pair')}, or a near-duplicate, {clause}"
        for leaks, clause in ((train_leaks, "is also in train"), (leakage.past, "was in train earlier"))
        if (count := sum(row.split == split for leak in leaks for row in leak))
    ]


def _list_leaked_test_rows(rows: Sequence[Row], groups: SourceGroups) -> list[Row]:
    return [row for row in rows if row.split == "test" and groups.past_splits.get(groups.group_ids[row.id]) == "train"]
