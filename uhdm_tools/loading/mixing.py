"""Batch sources that combine or augment other batch sources."""

import itertools
import math
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

import numpy as np
import torch
from torch import Tensor

from uhdm_tools.loading.batch_source import BatchSource

SOURCE_SEED_STRIDE = 2**33  # above every run's seed, so that no two sources share a random stream
DIHEDRAL_GROUP_ORDER = 8


class MixedSource:
    """Takes each batch from one of `sources`, in proportion to the positive `weights`.

    An epoch lasts until the first source has given one epoch of its own.
    """

    def __init__(self, sources: Sequence[BatchSource], weights: Sequence[float]) -> None:
        self.sources = sources
        self.fractions = [weight / sum(weights) for weight in weights]
        self.epoch_size = math.ceil(sources[0].epoch_size / self.fractions[0])

    @property
    def fingerprints(self) -> dict[str, int]:
        """Those of all sources. A name that an earlier source uses is prefixed with the source's index."""
        merged: dict[str, int] = {}
        for index, source in enumerate(self.sources):
            merged |= {
                f"{index}:{name}" if name in merged else name: size for name, size in source.fingerprints.items()
            }
        return merged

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
        """Yield batches, as `BatchSource.iter_batches` specifies."""
        source_indices = self._iter_source_indices()
        consumed_counts = Counter(itertools.islice(source_indices, start))
        with ExitStack() as exit_stack:
            streams = []
            for index, (source, fraction) in enumerate(zip(self.sources, self.fractions, strict=True)):
                stream = source.iter_batches(
                    crop_size,
                    batch_size,
                    seed + index * SOURCE_SEED_STRIDE,
                    start=consumed_counts[index],
                    rank=rank,
                    world_size=world_size,
                    epoch_count=epoch_count * self.epoch_size * fraction / source.epoch_size,
                )
                streams.append(exit_stack.enter_context(closing(stream)))
            for index in source_indices:
                yield next(streams[index])

    def _iter_source_indices(self) -> Iterator[int]:
        """Smooth weighted round-robin: the source that is furthest behind its fraction goes next."""
        deficits = [0.0] * len(self.sources)
        while True:
            deficits = [deficit + fraction for deficit, fraction in zip(deficits, self.fractions, strict=True)]
            index = deficits.index(max(deficits))
            deficits[index] -= 1
            yield index


class AugmentedSource:
    """Applies a random flip and rotation by a multiple of 90 degrees to each pair of crops from `source`."""

    def __init__(self, source: BatchSource) -> None:
        self.source = source
        self.epoch_size = source.epoch_size

    @property
    def fingerprints(self) -> Mapping[str, int]:
        return self.source.fingerprints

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
        """Yield batches, as `BatchSource.iter_batches` specifies."""
        batches = self.source.iter_batches(
            crop_size, batch_size, seed, start=start, rank=rank, world_size=world_size, epoch_count=epoch_count
        )
        with closing(batches):
            for index, batch in enumerate(batches, start):
                # The third word separates this stream from that of the crop positions.
                rng = np.random.default_rng([seed, index, 1])
                transforms = rng.integers(DIHEDRAL_GROUP_ORDER, size=(world_size, len(batch)))[rank].tolist()
                yield torch.stack(list(map(_apply_dihedral_transform, batch, transforms)))


def _apply_dihedral_transform(pair: Tensor, transform: int) -> Tensor:
    """`pair` is (2, S, S, 3), and `transform` is from 0 to 7."""
    return (pair.transpose(1, 2) if transform >= 4 else pair).rot90(transform % 4, (1, 2))
