"""Assignment of each kept pair to a split. The priorities are no leakage, then stability, then exact counts."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.splitting.settings import SplitSettings
from uhdm_tools.splitting.stratified_sampling import list_subset_sums, sample_stratified_groups

_DEFAULT_TEST_PERCENT = 10


@dataclass(frozen=True)
class Assignment:
    splits: dict[str, str]
    """By row ID; empty for a pair that is in no split."""
    target_counts: dict[str, int]
    """The requested or default pair count of each split that has one."""
    retained_count: int
    """The number of pairs that keep the split that they already had."""


@dataclass(frozen=True)
class Constraints:
    """What earlier splits require of this one."""

    past_splits: Mapping[str, str] = field(default_factory=dict)
    """By group ID: "train" if one of its sources has ever been in train, else "test" if one has been in test."""
    frozen_ids: Collection[str] | None = None
    """If the test split is frozen, the only rows that may join it."""


def is_held_out(row: Row, settings: SplitSettings) -> bool:
    """Return whether the row's camera or screen is reserved for the test split."""
    return row.camera in settings.hold_out_camera or row.screen in settings.hold_out_screen


def assign_splits(
    rows: Sequence[Row], group_ids: dict[str, str], settings: SplitSettings, constraints: Constraints | None = None
) -> Assignment:
    """Assign `rows` so that no group is in two splits. The result does not depend on the order of `rows`.

    Args:
        rows: The kept rows, each with its current split, if any.
        group_ids: The group of each row, by row ID.
    """
    return _Assigner(rows, group_ids, settings, constraints or Constraints()).assign_rows()


class _Assigner:
    def __init__(
        self, rows: Sequence[Row], group_ids: dict[str, str], settings: SplitSettings, constraints: Constraints
    ) -> None:
        self._settings = settings
        self._frozen_ids = constraints.frozen_ids
        self._uses_holdout = bool(settings.hold_out_camera or settings.hold_out_screen)
        self._requested_counts = {"train": settings.train, "val": settings.val, "test": settings.test}
        self._rows = sorted(rows, key=lambda row: self._compute_shuffle_key(row.id))
        groups = defaultdict(list)
        for row in self._rows:
            groups[group_ids[row.id]].append(row)
        self._rows_by_split: dict[str, list[Row]] = {split: [] for split in SPLITS}
        self._free_groups: list[list[Row]] = []
        # Groups are shuffled by their own ID: ordering by the first member would favor large groups.
        for group_id in sorted(groups, key=self._compute_shuffle_key):
            if split := self._find_required_split(groups[group_id], constraints.past_splits.get(group_id, "")):
                self._rows_by_split[split] += self._filter_eligible(groups[group_id], split)
            else:
                self._free_groups.append(groups[group_id])

    def assign_rows(self) -> Assignment:
        target_counts = {split: count for split, count in self._requested_counts.items() if count is not None}
        if self._frozen_ids is None:
            self._fill_split("test", target_counts.setdefault("test", self._compute_default_test_count()))
        self._fill_split("val", target_counts.get("val", 0))
        for group in self._free_groups:
            self._rows_by_split["train"] += self._filter_eligible(group, "train")
        splits = dict.fromkeys((row.id for row in self._rows), "")
        for split in SPLITS:
            splits.update((row.id, split) for row in self._trim_split(split))
        retained_count = sum(self._is_retained(row, splits[row.id]) for row in self._rows if row.split)
        return Assignment(splits, target_counts, retained_count)

    def _compute_shuffle_key(self, identifier: str) -> bytes:
        return hashlib.sha256(f"{self._settings.seed or 0} {identifier}".encode()).digest()

    def _filter_eligible(self, rows: Sequence[Row], split: str) -> list[Row]:
        """Return the rows that the holdout and a frozen test split allow in `split`."""
        if split == "test" and self._frozen_ids is not None:
            rows = [row for row in rows if row.split == "test" or row.id in self._frozen_ids]
        return [row for row in rows if not self._uses_holdout or is_held_out(row, self._settings) == (split == "test")]

    def _is_retained(self, row: Row, split: str) -> bool:
        return row.split == split and not self._settings.fresh

    def _find_required_split(self, group: list[Row], past_split: str) -> str:
        """Return the split that leakage, stability or the holdout requires for `group`, or an empty string."""
        # A group in several splits goes to the first, which models have been trained on, so that test has no leakage.
        splits = SPLITS if self._frozen_ids is None else ("train", "test", "val")
        for split in ("train", "val") if past_split == "train" else splits:
            if any(self._is_retained(row, split) for row in self._filter_eligible(group, split)):
                return split
        return past_split or ("" if self._filter_eligible(group, "train") else "test")

    def _compute_default_test_count(self) -> int:
        settings = self._settings
        default_count = max(1, (len(self._rows) * _DEFAULT_TEST_PERCENT + 50) // 100)
        if self._uses_holdout:
            # A free group also has training rows, which are lost if it goes to test, so use at most half.
            optional_count = sum(len(self._filter_eligible(group, "test")) for group in self._free_groups)
            required_count = len(self._rows_by_split["test"])
            return max(required_count, min(default_count, required_count + (optional_count + 1) // 2))
        if settings.train is None:
            return default_count
        val_count = len(self._rows_by_split["val"]) if settings.val is None else settings.val
        return max(0, len(self._rows) - settings.train - val_count)

    def _fill_split(self, split: str, target_count: int) -> None:
        """Move free groups into `split` until its size is as near to `target_count` as their sizes allow."""
        assigned_rows = self._rows_by_split[split]
        deficit = target_count - len(assigned_rows)
        if deficit <= 0:
            return
        candidates = {
            index: rows
            for index, group in enumerate(self._free_groups)
            if (rows := self._filter_eligible(group, split))
        }
        row_count = self._select_row_count(split, deficit, [len(rows) for rows in candidates.values()])
        population = self._filter_eligible(self._rows, split)
        sample = sample_stratified_groups(list(candidates.values()), row_count, assigned_rows, population)
        free_indices = list(candidates)
        selected_indices = {free_indices[index] for index in sample}
        assigned_rows += [row for index in sorted(selected_indices) for row in candidates[index]]
        self._free_groups = [group for index, group in enumerate(self._free_groups) if index not in selected_indices]

    def _select_row_count(self, split: str, deficit: int, group_sizes: list[int]) -> int:
        """Return the subset sum of `group_sizes` to add to `split`, which is `deficit` rows short."""
        totals = list_subset_sums(group_sizes)
        if (
            len(group_sizes) == len(self._free_groups)
            and not self._rows_by_split["train"]
            and self._settings.train != 0
        ):
            totals = totals[:-1] or [0]  # Leave at least one group for training.
        if not self._rows_by_split[split]:
            totals = totals[1:] or [0]  # An oversized split is better than an empty one.
        nearest_total = min(totals, key=lambda total: (abs(total - deficit), -total))
        if self._requested_counts[split] is None:
            return nearest_total
        # An excess can be trimmed to the exact count, if the other splits do not need those rows.
        max_excess = self._count_spare_rows(split, deficit)
        return next((total for total in totals if 0 <= total - deficit <= max_excess), nearest_total)

    def _count_spare_rows(self, split: str, deficit: int) -> int:
        """Return how many free rows may be left unassigned to give `split` an exact count."""
        spare_count = sum(map(len, self._free_groups)) - deficit
        for later_split in ("train", "val") if split == "test" else ("train",):
            spare_count -= max(0, (self._requested_counts[later_split] or 0) - len(self._rows_by_split[later_split]))
        return spare_count // 2 if self._settings.train is None else spare_count

    def _trim_split(self, split: str) -> list[Row]:
        """Return the rows of `split`, reduced to the requested count by omitting newly assigned rows only."""
        rows = self._rows_by_split[split]
        requested_count = self._requested_counts[split]
        if requested_count is None or len(rows) <= requested_count:
            return rows
        retained_rows = [row for row in rows if self._is_retained(row, split)]
        new_rows = [row for row in rows if not self._is_retained(row, split)]
        row_count = max(0, requested_count - len(retained_rows))
        population = self._filter_eligible(self._rows, split)
        sample = sample_stratified_groups([[row] for row in new_rows], row_count, retained_rows, population)
        return retained_rows + [new_rows[index] for index in sample]
