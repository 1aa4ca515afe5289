from collections import Counter, defaultdict
from itertools import chain, islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from uhdm_tools.loading.crop_sampler import iter_batch_requests


def list_pair_indices(batches):
    return [request.pair_index for request in chain.from_iterable(batches)]


@given(st.integers(1, 60), st.integers(1, 8), st.integers(1, 16), st.integers(1, 40), st.integers(0, 99))
def test_sampling_is_balanced_and_batches_have_distinct_pairs(
    pair_count, batch_size, crops_per_decode, max_open_groups, seed
):
    stream = iter_batch_requests(pair_count, batch_size, crops_per_decode, max_open_groups, seed)
    batches = list(islice(stream, 8 * pair_count * crops_per_decode // batch_size + 1))
    uses_by_group = defaultdict(list)
    for requests in batches:
        assert len(requests) == batch_size
        for batch_index, request in enumerate(requests):
            uses_by_group[request.group_id].append((request.pair_index, batch_index, request.crop_index))
    for uses in uses_by_group.values():
        pair_index, batch_index, _ = uses[0]
        assert uses == [(pair_index, batch_index, crop_index) for crop_index in range(len(uses))]

    crop_counts = Counter(list_pair_indices(batches))
    assert len(crop_counts) == pair_count
    if pair_count >= batch_size:
        assert {len({request.pair_index for request in requests}) for requests in batches} == {batch_size}
        assert max(crop_counts.values()) - min(crop_counts.values()) <= 3 * crops_per_decode


def test_one_crop_per_decode_shuffles_each_epoch():
    order = list_pair_indices(islice(iter_batch_requests(10, 1, 1, 99, seed=0), 20))
    assert sorted(order[:10]) == list(range(10))
    assert sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]


def test_crops_of_one_pair_are_spread_over_many_batches():
    order = list_pair_indices(islice(iter_batch_requests(4500, 2, 16, 35, seed=0), 1000))
    assert np.mean([len(set(order[start : start + 16])) for start in range(len(order) - 16)]) > 15
