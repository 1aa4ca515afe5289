"""The interface between the training loop and its data."""

import math
from collections.abc import Generator, Mapping
from typing import Protocol

from torch import Tensor


class BatchSource(Protocol):
    """A deterministic, infinite stream of training batches. `CropLoader` implements it for pairs on disk."""

    @property
    def epoch_size(self) -> int:
        """The number of crops in one epoch."""

    @property
    def fingerprints(self) -> Mapping[str, int]:
        """A content fingerprint for each training item, by name. A resumed run compares them with its checkpoint's."""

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
        """Yield one rank's shard of each batch. The batches must not depend on `start` or `world_size`.

        Args:
            crop_size: Edge length of the square crops, in pixels.
            batch_size: Crops in one batch over all ranks; a multiple of `world_size`.
            seed: Seed of the order and the content of the crops.
            start: Index of the first batch, for resuming.
            rank: Index of the contiguous shard to yield.
            world_size: Number of shards.
            epoch_count: Expected length of the run. It does not end the stream.

        Yields:
            uint8 RGB of shape (batch_size / world_size, 2, crop_size, crop_size, 3), on any device. Axis 1 is the
            moiré photo and its ground truth.
        """
