"""An infinite, seeded stream of synthetic training batches."""

import itertools
import math
from collections.abc import Generator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.imaging.discovery import find_images
from uhdm_tools.imaging.read import read_source
from uhdm_tools.synthesis.capture import CaptureRenderer
from uhdm_tools.synthesis.parameters import sample_parameters
from uhdm_tools.synthesis.source_bank import SourceBank

EPOCH_SIZE = 4500  # crops; that of UHDM's training set, so that the papers' epoch counts keep their meaning
FINGERPRINT_PREFIX = "synthetic:"


class SyntheticSource:
    """A `BatchSource` that renders pairs on `device` from the clean images under `directories`."""

    epoch_size = EPOCH_SIZE

    def __init__(self, directories: Sequence[Path], device: torch.device) -> None:
        self.device = device
        self.paths: list[Path] = []
        self.fingerprints: dict[str, int] = {}
        for index, directory in enumerate(directories):
            paths = find_images(directory).paths if directory.is_dir() else []
            if not paths:
                raise UserError(f"--synthetic {directory} contains no images: name a directory of clean images.")
            for path in paths:
                self.paths.append(path)
                name = f"{FINGERPRINT_PREFIX}{index}/{path.relative_to(directory).as_posix()}"
                self.fingerprints[name] = path.stat().st_size

    @cached_property
    def bank(self) -> SourceBank:
        """The decoded images. The first batch loads them, so an invalid option fails before that."""
        return SourceBank(map_in_threads(read_source, self.paths, "Loading sources"), len(self.paths), self.device)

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
        """Yield batches on `device`, as `BatchSource.iter_batches` specifies. Each depends on `seed` and its index."""
        renderer = CaptureRenderer().to(self.device)
        noise_generator = torch.Generator(self.device)
        shard_size = batch_size // world_size
        shard = slice(rank * shard_size, (rank + 1) * shard_size)
        for index in itertools.count(start):
            rng = np.random.default_rng([seed, index])
            crops = self.bank.sample_crops(rng, batch_size, crop_size, shard)
            moire, isp = sample_parameters(rng, batch_size)
            noise_generator.manual_seed(int(rng.integers(2**63)))
            noise = torch.randn(batch_size, 4, crop_size, crop_size, generator=noise_generator, device=self.device)
            yield renderer(crops, noise[shard], moire.select(shard, self.device), isp.select(shard, self.device))
