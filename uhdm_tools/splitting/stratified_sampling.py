"""Sampling of indivisible groups of rows, with an exact total and the population's camera, screen and content mix."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from uhdm_tools.dataset.manifest import Row

Stratum = tuple[str, ...]
"""An attribute's name followed by its values, such as ("camera", "iPhone 13")."""
Histogram = tuple[int, ...]
"""A row count for each stratum."""

_MAX_STRATUM_COUNT = 64  # Only the most frequent strata are balanced.
# Cameras and screens take priority over their combinations and over the content type.
_STRATUM_WEIGHTS = {"camera": 1.0, "screen": 1.0, "rig": 0.4, "content": 0.4}
_DISTANCE_DECIMALS = 6  # Distances are rounded, so that ties break identically on every machine.


def list_subset_sums(group_sizes: Sequence[int]) -> list[int]:
    """Return every sum of a subset of `group_sizes`, in ascending order, starting with 0."""
    bitset = _compute_prefix_subset_sums(sorted(Counter(group_sizes).items()))[-1]
    return [total for total, bit in enumerate(reversed(f"{bitset:b}")) if bit == "1"]


def sample_stratified_groups(
    groups: Sequence[Sequence[Row]], row_count: int, assigned_rows: Sequence[Row], population: Sequence[Row]
) -> list[int]:
    """Return the sorted indices of `groups` whose sizes sum to `row_count`.

    Groups are selected greedily so that, with `assigned_rows`, their camera, screen and content distribution
    approximates that of `population`. Ties select the lower index, so the caller shuffles `groups`.

    Raises:
        ValueError: `row_count` is not a subset sum of the group sizes.
    """
    if row_count == 0:
        return []
    group_counts = _allocate_group_counts(Counter(map(len, groups)), row_count)
    frequencies = Counter(stratum for row in population for stratum in _get_strata(row))
    strata = sorted(frequencies, key=lambda stratum: (-frequencies[stratum], stratum))[:_MAX_STRATUM_COUNT]
    stratum_indices = {stratum: index for index, stratum in enumerate(strata)}
    weights = np.array([_STRATUM_WEIGHTS[stratum[0]] for stratum in strata])

    def compute_histogram(rows: Sequence[Row]) -> Histogram:
        counts = [0] * len(strata)
        for row in rows:
            for stratum in _get_strata(row):
                if stratum in stratum_indices:
                    counts[stratum_indices[stratum]] += 1
        return tuple(counts)

    indices_by_size: dict[int, dict[Histogram, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, group in enumerate(groups):
        indices_by_size[len(group)][compute_histogram(group)].append(index)
    buckets = {size: _SizeBucket(indices, weights) for size, indices in indices_by_size.items()}
    ideal_counts = np.array(compute_histogram(population)) * (row_count + len(assigned_rows)) / len(population)
    target = (ideal_counts - compute_histogram(assigned_rows)) * weights

    selections = []
    selected_histogram = np.zeros(len(strata))
    selected_row_count = 0
    for size, group_count in group_counts.items():
        bucket = buckets[size]
        for _ in range(group_count):
            selected_row_count += size
            histogram_index = bucket.select_nearest(target * selected_row_count / row_count - selected_histogram)
            selected_histogram += bucket.histograms[histogram_index]
            selections.append((bucket, histogram_index))
    # One pass of coordinate descent: an early selection was made without knowing what later buckets could supply.
    for bucket, histogram_index in selections:
        selected_histogram -= bucket.histograms[histogram_index]
        bucket.selected_counts[histogram_index] -= 1
        selected_histogram += bucket.histograms[bucket.select_nearest(target - selected_histogram)]
    return sorted(index for bucket in buckets.values() for index in bucket.iter_selected_indices())


def _get_strata(row: Row) -> tuple[Stratum, ...]:
    return ("camera", row.camera), ("screen", row.screen), ("rig", row.camera, row.screen), ("content", row.content)


class _SizeBucket:
    """The groups of one size. Groups with the same histogram are interchangeable, so they are only counted."""

    def __init__(self, indices_by_histogram: dict[Histogram, list[int]], weights: np.ndarray) -> None:
        self._group_indices = list(indices_by_histogram.values())
        self._available_counts = np.array([len(indices) for indices in self._group_indices])
        self.histograms = np.array(list(indices_by_histogram)) * weights
        self._squared_norms = (self.histograms**2).sum(axis=1)
        self.selected_counts = np.zeros_like(self._available_counts)

    def select_nearest(self, deficit: np.ndarray) -> int:
        """Select the available group whose histogram is nearest to `deficit`, and return its index in `histograms`."""
        distances = np.round(self._squared_norms - 2 * self.histograms @ deficit, _DISTANCE_DECIMALS)
        histogram_index = int(np.argmin(np.where(self.selected_counts < self._available_counts, distances, np.inf)))
        self.selected_counts[histogram_index] += 1
        return histogram_index

    def iter_selected_indices(self) -> Iterator[int]:
        for indices, selected_count in zip(self._group_indices, self.selected_counts, strict=True):
            yield from indices[:selected_count]


def _compute_prefix_subset_sums(size_counts: list[tuple[int, int]]) -> list[int]:
    """Return, for each prefix of the (size, count) list, a bitset in which bit n is set if n is a subset sum.

    This is the bounded subset-sum dynamic program, with each count split into powers of two.
    """
    bitsets = [1]
    for size, count in size_counts:
        bitset = bitsets[-1]
        multiplier = 1
        while count:
            multiplier = min(multiplier, count)
            bitset |= bitset << size * multiplier
            count -= multiplier
            multiplier *= 2
        bitsets.append(bitset)
    return bitsets


def _allocate_group_counts(counts_by_size: Counter[int], row_count: int) -> dict[int, int]:
    """Return how many groups of each size to select, largest first, as proportionally as `row_count` allows."""
    size_counts = sorted(counts_by_size.items())
    *prefix_sums, all_sums = _compute_prefix_subset_sums(size_counts)
    if not all_sums >> row_count & 1:
        raise ValueError(f"row_count={row_count} is not a subset sum of the (size, count) list {size_counts}.")
    remaining_row_count = sum(size * count for size, count in size_counts)
    allocation = {}
    for (size, count), smaller_sums in zip(reversed(size_counts), reversed(prefix_sums), strict=True):
        proportional_count = count * row_count / remaining_row_count
        candidates = range(min(count, row_count // size) + 1)
        feasible = [candidate for candidate in candidates if smaller_sums >> (row_count - candidate * size) & 1]
        _, allocation[size] = min((abs(candidate - proportional_count), candidate) for candidate in feasible)
        row_count -= allocation[size] * size
        remaining_row_count -= count * size
    return allocation
