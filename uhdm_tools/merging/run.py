"""`uhdm merge`: add another dataset's pairs, decisions and split, and resolve the leakage between the two."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.database import describe_command
from uhdm_tools.dataset.history.identity import get_id_digest
from uhdm_tools.dataset.locks import get_split_lock, lock_pair_files
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.merging.files import copy_rows
from uhdm_tools.merging.settings import MergeSettings
from uhdm_tools.splitting.leakage import get_train_sources
from uhdm_tools.splitting.run import SplitSummary, update_split
from uhdm_tools.splitting.settings import SplitSettings
from uhdm_tools.splitting.versions import SplitVersion, read_split_version, write_split_version

_CREDITS_NAME = "credits.csv"
_MAX_LISTED_IDS = 5


@dataclass(frozen=True)
class MergeSummary(Summary):
    added_count: int
    """The rows that were copied, whatever their status."""
    shared_count: int
    """The rows of the other dataset whose photo this one already had."""
    decision_count: int
    """The shared rows that took the other dataset's manual decision."""
    conflicting_ids: list[str]
    """The shared rows whose manual decision in the other dataset was not taken."""
    split: SplitSummary | None
    """None if neither dataset has a split."""
    notes: list[str]
    next_command: str

    def describe(self) -> str:
        lines = [f"Added {format_count(self.added_count, 'row')}."]
        if self.shared_count:
            decisions = format_count(self.decision_count, "manual decision")
            lines.append(f"Already in this dataset: {format_count(self.shared_count, 'photo')}; {decisions} taken.")
        if self.conflicting_ids:
            lines.append(
                f"Unchanged: {format_count(len(self.conflicting_ids), 'pair')} with a different decision in the other "
                f"dataset ({_format_ids(self.conflicting_ids)})."
            )
        return "\n".join([*lines, *self.notes, *([self.split.describe()] if self.split else [])])

    def get_next_command(self) -> str:
        return self.next_command


def merge_datasets(settings: MergeSettings) -> MergeSummary:
    """Copy the rows, pair files and sources of `settings.other` into the dataset, which is created if necessary.

    A photo that is in both keeps this dataset's pair and manual decision. A source that has been in either train split
    goes to train. A frozen test split does not grow.
    """
    if not Dataset(settings.other).manifest.path.is_file():
        raise UserError(f"{settings.other} has no manifest: name a dataset, or add a published one with `uhdm import`.")
    dataset, other = Dataset(settings.dataset), Dataset(settings.other)
    if dataset.root == other.root:
        raise UserError(f"{settings.other} is the dataset itself: name another one, or change --dataset.")
    command = describe_command("merge", settings)
    with lock_pair_files(dataset):
        own_rows = dict(dataset.manifest.read_rows())
        removed_ids = dataset.manifest.history.get_removed_ids()
        other_ids = set(other.manifest.read_rows())
        identified_rows = _identify_photos(dataset, other, own_rows.keys() | removed_ids)
        other_rows = [row for row in identified_rows if row.id not in removed_ids]
        # A row without a pair, such as a failed registration, is replaced by the other dataset's pair.
        new_rows = [
            row
            for row in other_rows
            if row.id not in own_rows or (row.id in other_ids and _supersedes(row, own_rows[row.id]))
        ]
        copied_rows = {row.id: row for row in copy_rows(dataset, other, new_rows)}
        with get_split_lock(dataset):
            frozen_ids = _merge_records(dataset, other).frozen_ids
            with dataset.manifest.edit(command) as rows:
                used_numbers = {row.number for row in rows.values()}
                decision_count = 0
                for row in other_rows:
                    own_row = rows.get(row.id)
                    merged_row = copied_rows.get(row.id) or (own_row and _merge_decision(own_row, row))
                    if merged_row:
                        decision_count += row.id not in copied_rows and merged_row != own_row
                        rows[row.id] = _merge_split(merged_row, own_row, row, used_numbers, frozen_ids)
    split = None
    if any(row.split for row in (*own_rows.values(), *other_rows)) and dataset.kept():
        split = update_split(dataset, SplitSettings(dataset=settings.dataset), f"split (after {command})")
    final_rows = dataset.manifest.read_rows()
    conflicting_ids = [
        row.id for row in other_rows if row.decided_by == "person" and final_rows.get(row.id, row).status != row.status
    ]
    return MergeSummary(
        added_count=len(copied_rows),
        shared_count=len(other_rows) - len(copied_rows),
        decision_count=decision_count,
        conflicting_ids=conflicting_ids,
        split=split,
        notes=list(_iter_notes(settings, other, final_rows, identified_rows, removed_ids)),
        next_command=settings.format_command("verify"),
    )


def _identify_photos(dataset: Dataset, other: Dataset, known_ids: set[str]) -> list[Row]:
    """Return `other`'s rows. A photo that differs from one of `known_ids` only in its metadata gets that ID."""
    content_digests = other.manifest.history.get_content_digests() | dataset.manifest.history.get_content_digests()

    def get_data_digest(row_id: str) -> str:
        return content_digests.get(get_id_digest(row_id), row_id).partition("-")[0]

    rows = other.manifest.read_rows()
    ids_by_digest = {get_data_digest(row_id): row_id for row_id in sorted(known_ids - rows.keys())}
    return [
        row
        if row.id in known_ids or row.origin
        else row._replace(id=ids_by_digest.get(get_data_digest(row.id), row.id))
        for row in rows.values()
    ]


def _supersedes(other_row: Row, own_row: Row) -> bool:
    return other_row.has_pair and not own_row.has_pair and own_row.decided_by == "auto"


def _merge_records(dataset: Dataset, other: Dataset) -> SplitVersion:
    """Add what `other` remembers about earlier splits and removals, and return the dataset's new `SplitVersion`."""
    history, other_history = dataset.manifest.history, other.manifest.history
    history.add_content_digests(other_history.get_content_digests())
    history.add_train_sources(
        {
            digest: path and dataset.to_manifest_path(other.path(path))
            for digest, path in get_train_sources(other).items()
        }
    )
    if new_ids := other_history.get_removed_ids() - history.get_removed_ids() - dataset.manifest.read_rows().keys():
        dataset.manifest.erase(new_ids)
    own_version = read_split_version(dataset).with_test_sources(dataset.kept("test"))
    other_version = read_split_version(other).with_test_sources(other.kept("test"))
    freeze = own_version if own_version.source_hashes else other_version
    version = SplitVersion(
        own_version.source_hashes | other_version.source_hashes, freeze.frozen_ids, freeze.frozen_digest
    )
    write_split_version(dataset, version)
    return version


def _merge_decision(own_row: Row, other_row: Row) -> Row:
    """Return `own_row` with the other row's manual decision, if it has none itself and that decision applies to it."""
    if own_row.decided_by == "person" or other_row.decided_by != "person":
        return own_row
    if other_row.status == "drop" or other_row.pair_hash == own_row.pair_hash:
        return own_row.with_decision(other_row.status)._replace(reason=other_row.reason)
    return own_row


def _merge_split(
    row: Row, own_row: Row | None, other_row: Row, used_numbers: set[int | None], frozen_ids: frozenset[str] | None
) -> Row:
    """Return `row` with its split and number in this dataset, or else those in the other that are available."""
    if own_row and own_row.number is not None:
        return row._replace(split=own_row.split, number=own_row.number)
    is_excluded = other_row.split == "test" and frozen_ids is not None and row.id not in frozen_ids
    is_excluded |= not (row.is_kept or row.origin)
    return row._replace(
        split=(own_row and own_row.split) or ("" if is_excluded else other_row.split),
        number=None if other_row.number in used_numbers else other_row.number,
    )


def _iter_notes(
    settings: MergeSettings, other: Dataset, rows: Mapping[str, Row], other_rows: list[Row], removed_ids: set[str]
) -> Iterator[str]:
    test_rows = [rows[row.id] for row in other_rows if row.is_kept and row.split == "test" and row.id in rows]
    splits = Counter(row.split for row in test_rows if row.is_kept)
    if moved_count := splits["train"] + splits["val"]:
        yield f"To prevent leakage, {format_count(moved_count, 'test pair')} of {settings.other} left the test split."
    if splits[""]:
        yield f"Not in this dataset's test split: {format_count(splits[''], 'test pair')} of {settings.other}."
    if skipped_count := sum(row.id in removed_ids for row in other_rows):
        yield f"Skipped: {format_count(skipped_count, 'pair')} that `uhdm remove` erased from this dataset."
    if remaining_ids := sorted(other.manifest.history.get_removed_ids() & rows.keys()):
        yield (
            f"Erased from {settings.other}, but still in this dataset: {_format_ids(remaining_ids)}. "
            f"`{settings.format_command('remove ID')}` erases a pair."
        )
    for directory in (other.root, other.sources_dir):
        if (credits_path := directory / _CREDITS_NAME).is_file():
            yield f"The credits in {credits_path} were not copied: add its rows to this dataset's {_CREDITS_NAME}."


def _format_ids(row_ids: list[str]) -> str:
    return ", ".join(row_ids[:_MAX_LISTED_IDS] + ["..."] * (len(row_ids) > _MAX_LISTED_IDS))
