"""Properties of the split assignment, on rows without files."""

from collections import Counter, defaultdict
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.splitting.assignment import assign_splits
from uhdm_tools.splitting.settings import SplitSettings
from uhdm_tools.splitting.stratified_sampling import sample_stratified_groups

GROUP_SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=40)
OPTIONAL_COUNTS = st.none() | st.integers(0, 40)
OPTIONS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 9),
        **dict.fromkeys(SPLITS, OPTIONAL_COUNTS),
        "hold_out_camera": st.sampled_from([(), ("a",)]),
    }
)


def make_rows(group_sizes, get_camera=lambda row_index, group_index: "abc"[row_index % 3]):
    group_indices = [group_index for group_index, size in enumerate(group_sizes) for _ in range(size)]
    return [
        Row(f"p{index}", source=f"s{group_index}", camera=get_camera(index, group_index), screen="xy"[index // 3 % 2])
        for index, group_index in enumerate(group_indices)
    ]


def assign_rows(rows, **options):
    """Return the rows with their new splits, treating each source as one group."""
    splits = assign_splits(rows, {row.id: row.source for row in rows}, SplitSettings(**options)).splits
    return [row._replace(split=splits[row.id]) for row in rows]


def count_splits(rows):
    return Counter(row.split for row in rows)


def find_leaked_sources(rows):
    splits_by_source = defaultdict(set)
    for row in rows:
        splits_by_source[row.source].add(row.split)
    return [source for source, splits in splits_by_source.items() if len(splits - {""}) > 1]


@given(GROUP_SIZES, OPTIONS, st.randoms(use_true_random=False))
def test_result_has_no_leakage_for_any_previous_split_or_row_order(group_sizes, options, rng):
    rows = [row._replace(split=rng.choice(["", "", *SPLITS])) for row in make_rows(group_sizes)]
    result = assign_rows(rows, **options)
    assert not find_leaked_sources(result)
    if options["hold_out_camera"]:
        assert all((row.camera == "a") == (row.split == "test") for row in result if row.split)
    rng.shuffle(rows)
    assert sorted(assign_rows(rows, **options)) == sorted(result)


@given(GROUP_SIZES, OPTIONS, st.randoms(use_true_random=False))
def test_adding_rows_moves_no_assigned_pair(group_sizes, options, rng):
    rows = make_rows(group_sizes)
    first_result = assign_rows([row for row in rows if rng.random() < 0.6], **options)
    old_splits = {row.id: row.split for row in first_result if row.split}
    rows = [row._replace(split=old_splits.get(row.id, "")) for row in rows]
    new_splits = {row.id: row.split for row in assign_rows(rows, **options | {"seed": 77})}
    assert old_splits.items() <= new_splits.items()


@given(st.lists(st.integers(1, 30), min_size=2, max_size=9), st.integers(0, 9))
def test_default_test_count_is_the_subset_sum_nearest_to_ten_percent(group_sizes, seed):
    target_count = max(1, (sum(group_sizes) + 5) // 10)
    subsets = [subset for length in range(1, len(group_sizes)) for subset in combinations(group_sizes, length)]
    counts = count_splits(assign_rows(make_rows(group_sizes), seed=seed))
    assert abs(counts["test"] - target_count) == min(abs(sum(subset) - target_count) for subset in subsets)
    assert counts["train"] == sum(group_sizes) - counts["test"]
    assert counts["train"] > 0


@given(GROUP_SIZES, OPTIONS)
def test_requested_counts_are_never_exceeded(group_sizes, options):
    counts = count_splits(assign_rows(make_rows(group_sizes), **options))
    assert all(counts[split] <= options[split] for split in SPLITS if options[split] is not None)


@pytest.mark.parametrize("group_sizes", [[1] * 5000, [10] * 500, [3] * 1000 + [7] * 200 + [1] * 100 + [250] * 2])
@pytest.mark.parametrize("is_camera_per_group", [False, True])
def test_5000_pairs_give_a_stratified_split_of_4500_and_500(group_sizes, is_camera_per_group):
    rows = make_rows(
        group_sizes, lambda index, group_index: "aaabbc"[(group_index if is_camera_per_group else index) % 6]
    )
    result = assign_rows(rows)
    assert count_splits(result) == {"train": 4500, "test": 500}
    for column in ("camera", "screen"):
        expected_counts = {name: count / 10 for name, count in Counter(getattr(row, column) for row in rows).items()}
        test_counts = Counter(getattr(row, column) for row in result if row.split == "test")
        assert dict(test_counts) == pytest.approx(expected_counts, abs=7 if is_camera_per_group else 1)
    assert assign_rows(rows, seed=1) != result


def test_groups_are_trimmed_to_meet_exact_counts():
    counts = count_splits(assign_rows(make_rows([10] * 10), train=55, val=7, test=15))
    assert counts == {"train": 55, "val": 7, "test": 15, "": 23}


def test_single_source_goes_to_train():
    assert count_splits(assign_rows(make_rows([20]))) == {"train": 20}


def test_unreachable_row_count_is_rejected():
    rows = make_rows([4])
    with pytest.raises(ValueError, match="row_count=3"):
        sample_stratified_groups([rows[:2], rows[2:]], 3, [], rows)
