"""The order of training crops: a pure function of the seed, independent of the process count and of interruptions.

Decoding a 12 MP pair for a single crop discards 95% of the pixels. A *decode group* therefore decodes a pair once and
extracts several crops from it. Dozens of groups are open at a time and each contributes one crop per round, so the
crops of one pair are spread over hundreds of samples and never share a batch. With one crop per group, this reduces
to the usual per-epoch shuffle.
"""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple


class CropRequest(NamedTuple):
    """Crop `crop_index` of the `crop_count` that decode group `group_id` extracts from pair `pair_index`."""

    pair_index: int
    group_id: int
    crop_index: int
    crop_count: int

    @property
    def is_last_in_group(self) -> bool:
        return self.crop_index + 1 == self.crop_count


def iter_batch_requests(
    pair_count: int, batch_size: int, crops_per_decode: int, max_open_groups: int, seed: int
) -> Iterator[list[CropRequest]]:
    """Yield an infinite sequence of batches, each of `batch_size` requests.

    A decode group stays at one batch index, so only one rank ever decodes it.

    Args:
        max_open_groups: Limit on the decode groups that are in use at a time, raised to `batch_size` if lower.
    """
    rng = random.Random(seed)
    pair_queue = _PairQueue(pair_count, rng)
    group_ids = itertools.count()
    batches_per_round = max(1, min(max_open_groups, pair_count) // batch_size) if crops_per_decode > 1 else 1

    def open_initial_group() -> CropRequest:
        # Staggered lengths spread later decoding evenly over time, and halve the number of buffered crops.
        group_id = next(group_ids)
        return CropRequest(pair_queue.acquire_pair(), group_id, 0, crops_per_decode - group_id % crops_per_decode)

    def advance_request(request: CropRequest) -> CropRequest:
        if request.is_last_in_group:
            return CropRequest(pair_queue.acquire_pair(), next(group_ids), 0, crops_per_decode)
        return request._replace(crop_index=request.crop_index + 1)

    # One column per batch index, and one row per batch of the round.
    columns = [[open_initial_group() for _ in range(batches_per_round)] for _ in range(batch_size)]
    while True:
        for column in columns:
            rng.shuffle(column)
        yield from map(list, zip(*columns, strict=True))
        requests = itertools.chain.from_iterable(columns)
        pair_queue.in_use = {request.pair_index for request in requests if not request.is_last_in_group}
        columns = [[advance_request(request) for request in column] for column in columns]


class _PairQueue:
    """Consecutive shuffles of the pair indices. An index in `in_use` keeps its queue position until it is released."""

    def __init__(self, pair_count: int, rng: random.Random) -> None:
        self.in_use: set[int] = set()
        self._pair_count = pair_count
        self._rng = rng
        self._pending: deque[int] = deque()

    def acquire_pair(self) -> int:
        if len(self.in_use) == self._pair_count:  # There are fewer pairs than the batch size, so some must repeat.
            self.in_use.clear()
        while (pair_index := self._find_available_pair()) is None:
            self._pending.extend(self._rng.sample(range(self._pair_count), self._pair_count))
        self._pending.remove(pair_index)
        self.in_use.add(pair_index)
        return pair_index

    def _find_available_pair(self) -> int | None:
        return next((index for index in self._pending if index not in self.in_use), None)
