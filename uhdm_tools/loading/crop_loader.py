"""Batches of training crops, prefetched on a thread pool in the order that `crop_sampler` defines."""

import itertools
import math
import os
import statistics
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from uhdm_tools.loading.crop_sampler import CropRequest, iter_batch_requests
from uhdm_tools.loading.fingerprints import compute_fingerprints
from uhdm_tools.loading.pairs import PairFiles, get_usable_size, read_pair, sample_crop

MEMORY_BUDGET_BYTES = 2**30  # for the decoded training set if it fits, else for the buffered crops
MAX_CROPS_PER_DECODE = 16
MAX_OPEN_GROUPS = 256
MAX_DEFAULT_THREADS = 8
BYTES_PER_PIXEL = 6  # uint8 RGB, in the photo and in the ground truth


class CropLoader:
    """A `BatchSource` of square crops at uniformly random positions, without resampling or augmentation.

    Args:
        crops_per_decode: Crops extracted each time a pair is decoded. Default: see `select_crops_per_decode`.
        thread_count: Decoding threads. Default: one per core, up to `MAX_DEFAULT_THREADS`.
    """

    def __init__(
        self, pairs: Sequence[PairFiles], *, crops_per_decode: int | None = None, thread_count: int | None = None
    ) -> None:
        self.pairs = pairs
        self.sizes = [get_usable_size(pair) for pair in pairs]
        self.thread_count = thread_count or min(MAX_DEFAULT_THREADS, os.cpu_count() or 1)
        self._crops_per_decode = crops_per_decode
        self._areas = [width * height for width, height in self.sizes]
        self._fits_in_memory = sum(self._areas) * BYTES_PER_PIXEL <= MEMORY_BUDGET_BYTES
        self._read_pair = cache(read_pair) if self._fits_in_memory else read_pair

    @property
    def epoch_size(self) -> int:
        return len(self.pairs)

    @cached_property
    def fingerprints(self) -> dict[str, int]:
        return compute_fingerprints(self.pairs)

    def select_crops_per_decode(self, crop_size: int, epoch_count: float = math.inf) -> int:
        """Return the requested value if there is one, and 1 if all pairs are cached.

        Otherwise the result is at most the number of crops that tile the median pair, and at most `epoch_count`, so
        that the run reads every pair.
        """
        if self._crops_per_decode or self._fits_in_memory:
            return self._crops_per_decode or 1
        crops_per_pair = statistics.median(self._areas) / crop_size**2
        return max(1, int(min(MAX_CROPS_PER_DECODE, crops_per_pair, epoch_count)))

    def iter_batches(
        self,
        crop_size: int,
        batch_size: int,
        seed: int,
        *,
        start: int = 0,
        rank: int = 0,
        world_size: int = 1,
        epoch_count: float = math.inf,
    ) -> Generator[Tensor, None, None]:
        """Yield CPU batches, as `BatchSource.iter_batches` specifies. Close the generator to stop its threads."""
        crops_per_decode = self.select_crops_per_decode(crop_size, epoch_count)
        # On average, an open group holds (crops_per_decode + 1) / 2 crops.
        group_bytes = (crops_per_decode + 1) * BYTES_PER_PIXEL * crop_size**2 // 2
        max_open_groups = min(MAX_OPEN_GROUPS, MEMORY_BUDGET_BYTES // group_bytes)
        batch_requests = iter_batch_requests(len(self.pairs), batch_size, crops_per_decode, max_open_groups, seed)
        batch_requests = itertools.islice(batch_requests, start, None)
        shard_size = batch_size // world_size
        shard = slice(rank * shard_size, (rank + 1) * shard_size)

        crops_by_group: dict[int, Future[list[np.ndarray]]] = {}
        pending_batches: deque[tuple[list[CropRequest], int]] = deque()  # with the number of decodes that each started
        executor = ThreadPoolExecutor(self.thread_count, "decode")
        try:
            while True:
                # Prefetch until each thread has a pair to decode, in addition to those of the next batch.
                while sum(count for _, count in itertools.islice(pending_batches, 1, None)) < self.thread_count:
                    requests = next(batch_requests)[shard]
                    new_requests = [request for request in requests if request.group_id not in crops_by_group]
                    for request in new_requests:
                        future = executor.submit(self._extract_crops, request, crop_size, seed)
                        crops_by_group[request.group_id] = future
                    pending_batches.append((requests, len(new_requests)))
                requests, _ = pending_batches.popleft()
                crops = np.stack([crops_by_group[request.group_id].result().pop() for request in requests])
                for request in requests:
                    if request.is_last_in_group:
                        del crops_by_group[request.group_id]
                yield torch.from_numpy(crops)
        finally:
            executor.shutdown(cancel_futures=True)

    def _extract_crops(self, request: CropRequest, crop_size: int, seed: int) -> list[np.ndarray]:
        """Return a group's remaining crops. They are consumed from the end, so a resumed group yields the same ones."""
        pair = self.pairs[request.pair_index]
        images = self._read_pair(pair)
        rng = np.random.default_rng([seed, request.group_id])
        return [sample_crop(pair, images, crop_size, rng) for _ in range(request.crop_count - request.crop_index)]
