"""`uhdm split`: assign the kept pairs to train, val and test, and write the split directories."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.database import describe_command
from uhdm_tools.dataset.locks import get_split_lock
from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.splitting.assignment import Assignment, Constraints, assign_splits, is_held_out
from uhdm_tools.splitting.leakage import SourceGroups, group_around_frozen_test, group_with_history
from uhdm_tools.splitting.links import assign_numbers, write_links
from uhdm_tools.splitting.settings import SplitSettings
from uhdm_tools.splitting.source_groups import find_leaks, group_sources
from uhdm_tools.splitting.state import apply_stored_options, is_split_current, read_split_settings, write_split_state
from uhdm_tools.splitting.versions import SplitVersion, compute_rows_digest, read_split_version, write_split_version

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitSummary(Summary):
    counts: dict[str, int]
    """The number of pairs in each of train, val and test."""
    unassigned_count: int
    """Kept pairs that are in no split."""
    moved_count: int
    """Pairs that had a split and now have another, or none."""
    group_count: int
    """Distinct sources, counting near-duplicates as one."""
    test_digest: str | None
    """Identifies the test pairs by content; None if there are none."""
    is_frozen: bool
    """Whether the test split has been exported or scored, so that new pairs do not join it."""
    notes: list[str]
    """The constraints that were relaxed, with their causes, and any warnings."""
    next_command: str

    def describe(self) -> str:
        sources = format_count(self.group_count, "distinct source")
        headline = f"Split: {format_split_counts(self.counts)}, from {sources}."
        if self.test_digest:
            headline += f" Test digest: {self.test_digest}."
        return "\n".join([headline, *self.notes])

    def as_json(self) -> dict[str, Any]:
        return {
            "counts": self.counts,
            "unassigned": self.unassigned_count,
            "moved": self.moved_count,
            "sources": self.group_count,
            "test_digest": self.test_digest,
            "frozen": self.is_frozen,
            "notes": self.notes,
        }

    def get_next_command(self) -> str:
        return self.next_command


def format_split_counts(counts: dict[str, int]) -> str:
    """Return text such as "90 train, 10 test". An empty validation split is omitted."""
    return ", ".join(f"{count} {split}" for split, count in counts.items() if count or split != "val")


def split_dataset(settings: SplitSettings) -> SplitSummary:
    """Split the kept pairs so that no source or near-duplicate is in two splits. Assigned pairs keep their split."""
    dataset = Dataset.open(settings.dataset)
    _validate_settings(settings, dataset.kept())
    return update_split(dataset, settings, describe_command("split", settings))


def ensure_split(dataset_directory: Path) -> SplitSummary | None:
    """Split again with the previous options, and log the summary, if the kept pairs or their sources have changed.

    Returns:
        None if nothing was done: the split is current, or every kept pair has the split that it was imported with.
    """
    dataset = Dataset.open(dataset_directory)
    kept_rows = dataset.kept()
    if is_split_current(dataset, kept_rows) or all(row.origin and row.split for row in kept_rows):
        return None
    summary = update_split(dataset, SplitSettings(dataset=dataset_directory), "split (automatic)")
    log.info("The split was missing or out of date, so `uhdm split` ran first.\n%s", summary.describe())
    return summary


def refresh_links(dataset: Dataset) -> None:
    """Make train/, val/ and test/ match the manifest, without assigning any pair."""
    with get_split_lock(dataset):
        write_links(dataset, dataset.kept())


def update_split(dataset: Dataset, request: SplitSettings, command: str) -> SplitSummary:
    """Split with the options in `request` and the stored ones. `command` names the change in the history."""
    with get_split_lock(dataset):
        settings = apply_stored_options(dataset, request)
        old_version = read_split_version(dataset)
        frozen_ids = None if _requests_new_test_split(dataset, request) else old_version.frozen_ids
        # Grouping is slow, so it runs before the manifest is locked, and again only if the rows change meanwhile.
        grouped_rows = dataset.kept()
        groups = _group_rows(dataset, grouped_rows, settings, frozen_ids is not None)
        with dataset.manifest.edit(command) as rows:
            old_rows = [row for row in rows.values() if row.is_kept]
            if old_rows != grouped_rows:
                groups = _group_rows(dataset, old_rows, settings, frozen_ids is not None)
            assignment = _assign_rows(old_rows, groups, settings, frozen_ids)
            _check_holdout(request, assignment)
            # Both files are saved before the manifest, so that a kill between the writes cannot lose a constraint.
            version = old_version.with_test_sources(rows.values())
            write_split_version(dataset, version if frozen_ids or settings.fresh else version.without_freeze())
            _apply_assignment(rows, assignment)
            rows.resets_train_sources = settings.fresh
            new_rows = [rows[row.id] for row in old_rows]
            if new_rows != old_rows or settings != read_split_settings(dataset):
                write_split_state(dataset, settings, None)
        test_digest = compute_rows_digest(dataset, [row for row in new_rows if row.split == "test"])
        version = SplitVersion() if settings.fresh else version
        if frozen_ids is None and (request.unfreeze or test_digest != version.frozen_digest):
            version = version.without_freeze()
        write_split_version(dataset, version.with_test_sources(new_rows))
        write_links(dataset, new_rows)
        write_split_state(dataset, settings, new_rows)
    counts = Counter(assignment.splits.values())
    moved_count = sum(row.split not in ("", assignment.splits[row.id]) for row in old_rows)
    is_frozen = version.frozen_ids is not None
    notes = [
        *_describe_changes(settings, old_rows, assignment, moved_count),
        *_describe_version(settings, old_version, test_digest, is_frozen),
        *_describe_count_deviations(settings, assignment, groups.group_ids, is_frozen),
        *_iter_warnings(dataset, settings, new_rows, groups.group_ids),
    ]
    return SplitSummary(
        counts={split: counts[split] for split in SPLITS},
        unassigned_count=counts[""],
        moved_count=moved_count,
        group_count=len(set(groups.group_ids.values())),
        test_digest=test_digest,
        is_frozen=is_frozen,
        notes=notes,
        next_command=settings.format_command("train"),
    )


def _requests_new_test_split(dataset: Dataset, request: SplitSettings) -> bool:
    """Return whether the options that the user gave ask for a test split other than the frozen one."""
    stored = read_split_settings(dataset)
    holdouts = [(item.hold_out_camera, item.hold_out_screen) for item in (request, stored)]
    has_new_holdout = any(holdouts[0]) and holdouts[0] != holdouts[1]
    # Repeating the command that made the split, as a recipe does, is not such a request.
    return request.fresh or request.unfreeze or request.test not in (None, stored.test) or has_new_holdout


def _group_rows(dataset: Dataset, rows: list[Row], settings: SplitSettings, is_frozen: bool) -> SourceGroups:
    if settings.fresh:
        return SourceGroups(group_sources(dataset, rows), {})
    if is_frozen and not settings.random:
        return group_around_frozen_test(dataset, rows)
    return group_with_history(dataset, rows)


def _assign_rows(
    rows: list[Row], groups: SourceGroups, settings: SplitSettings, frozen_ids: frozenset[str] | None
) -> Assignment:
    """Assign the `rows` that have a group. The others get no split."""
    if settings.random:
        return assign_splits(rows, {row.id: row.id for row in rows}, settings, Constraints(frozen_ids=frozen_ids))
    grouped_rows = [row for row in rows if row.id in groups.group_ids]
    assignment = assign_splits(grouped_rows, groups.group_ids, settings, Constraints(groups.past_splits, frozen_ids))
    return dataclasses.replace(assignment, splits={row.id: assignment.splits.get(row.id, "") for row in rows})


def _check_holdout(request: SplitSettings, assignment: Assignment) -> None:
    has_holdout = request.hold_out_camera or request.hold_out_screen
    if has_holdout and not request.fresh and request.test != 0 and "test" not in assignment.splits.values():
        raise UserError(
            "The holdout leaves no test pair, because the sources of the held-out pairs have been in train: "
            "add --fresh, and retrain models that used the current split."
        )


def _describe_version(
    settings: SplitSettings, old_version: SplitVersion, test_digest: str | None, is_frozen: bool
) -> Iterator[str]:
    if old_version.frozen_digest not in (None, test_digest):
        yield (
            f"The test split is no longer the one that was exported or scored ({old_version.frozen_digest}), so "
            "earlier scores are not comparable."
        )
    if is_frozen:
        command = settings.format_command("split --unfreeze")
        yield f"The test split is frozen, because it has been exported or scored: `{command}` lets new pairs join it."


def _apply_assignment(rows: dict[str, Row], assignment: Assignment) -> None:
    for row in list(rows.values()):
        # An imported pair keeps its published split while it is flagged or dropped.
        split = assignment.splits.get(row.id, row.split if row.origin else "")
        if split != row.split:
            rows[row.id] = row._replace(split=split)
    assign_numbers(rows)


def _validate_settings(settings: SplitSettings, kept_rows: list[Row]) -> None:
    if not kept_rows:
        raise UserError(f"There are no kept pairs to split: `{settings.format_command('status')}` shows why.")
    requested_count = sum(count or 0 for count in (settings.train, settings.val, settings.test))
    if requested_count > len(kept_rows):
        raise UserError(
            f"--train, --val and --test request {requested_count} pairs, but only {len(kept_rows)} are kept: "
            f"reduce them by {requested_count - len(kept_rows)}, or keep more pairs."
        )
    for column, names in (("camera", settings.hold_out_camera), ("screen", settings.hold_out_screen)):
        known_names = {getattr(row, column) for row in kept_rows}
        if unknown_names := set(names) - known_names:
            choices = ", ".join(map(repr, sorted(known_names - {""}))) or "none"
            raise UserError(
                f"No kept pair has the held-out {column} {min(unknown_names)!r} (available: {choices}): "
                f"correct --hold-out-{column}."
            )
    if all(is_held_out(row, settings) for row in kept_rows):
        raise UserError(
            "--hold-out-camera and --hold-out-screen match every kept pair, which leaves no training data: "
            "hold out fewer devices."
        )


def _describe_changes(
    settings: SplitSettings, old_rows: Sequence[Row], assignment: Assignment, moved_count: int
) -> Iterator[str]:
    held_out = ", ".join(settings.hold_out_camera + settings.hold_out_screen)
    if held_out:
        yield f"Held out for test: {held_out}."
    if moved_count:
        change = f"{format_count(moved_count, 'pair')} changed split"
        if settings.fresh:
            yield f"{change}. Models trained earlier may have been trained on test pairs."
        elif held_out:
            yield f"{change} to enforce the holdout and prevent leakage."
        else:
            yield f"{change} to prevent leakage."
    elif all(row.split for row in old_rows) and not settings.fresh:
        yield "Every pair already had a split, and none changed: use --fresh to reassign them."
    if any(row.origin and row.split not in ("", assignment.splits[row.id]) for row in old_rows):
        yield "The published split has changed, so scores are not comparable with published ones."


def _describe_count_deviations(
    settings: SplitSettings, assignment: Assignment, group_ids: dict[str, str], is_frozen: bool
) -> Iterator[str]:
    counts = Counter(assignment.splits.values())
    uses_holdout = bool(settings.hold_out_camera or settings.hold_out_screen)
    max_group_size = max(Counter(group_ids.values()).values(), default=1)
    causes = []
    if assignment.retained_count:
        causes.append("assigned pairs keep their split")
    if is_frozen:
        causes.append("the test split is frozen")
    if uses_holdout:
        causes.append("test contains only held-out pairs")
    if max_group_size > 1 and not settings.random:
        causes.append(f"the pairs of a source and its near-duplicates (up to {max_group_size}) stay in one split")
    cause = ", and ".join(causes) or "train needs at least one pair"
    for split, target_count in assignment.target_counts.items():
        if counts[split] != target_count:
            pairs = format_count(counts[split], "pair")
            yield f"The {split} split has {pairs} instead of {target_count:,}, because {cause}."
    if counts[""]:
        purposes = ["to prevent leakage"] if uses_holdout or is_frozen else []
        if any(count is not None for count in (settings.train, settings.val, settings.test)):
            purposes.append("to meet the requested counts, which --reset-counts discards")
        yield f"Unassigned: {format_count(counts[''], 'kept pair')}, {' or '.join(purposes)}."


def _iter_warnings(
    dataset: Dataset, settings: SplitSettings, new_rows: Sequence[Row], group_ids: dict[str, str]
) -> Iterator[str]:
    if leaks := find_leaks(new_rows, group_ids):
        sources = format_count(len(leaks), "source")
        yield f"Leakage: --random put {sources} in several splits, which inflates test scores. --fresh discards it."
    if flagged_count := sum(row.status == "review" for row in dataset.manifest.read_rows().values()):
        flagged = format_count(flagged_count, "flagged pair")
        yield f"Not included: {flagged}. Keep or drop them with `{settings.format_command('review')}`."
