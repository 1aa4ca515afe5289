"""A `torch.utils.data.Dataset` of pairs, for users' own training code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from uhdm_tools.core.errors import UserError
from uhdm_tools.loading.pairs import PairFiles, get_usable_size, list_pairs, read_pair, read_test_pair, sample_crop

PairTransform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class PairDataset(Dataset[tuple[Any, ...]]):
    """Items are `(moire, gt)`, each float32 (3, H, W) RGB in [0, 1].

    `pairs[index]` has the item's name, files, camera, screen and content.

    Args:
        dataset: A dataset directory, or a published dataset as downloaded.
        split: "train", "val" or "test".
        crop: Edge length in pixels of a square crop at a uniformly random position. The position comes from torch's
            generator, so `torch.manual_seed` and DataLoader workers behave as usual. Without `crop`, an item is the
            region that `uhdm eval` scores.
        transform: Called as `transform(moire, gt)` after cropping, and returns the two images. It receives both, so
            that a random transform keeps them aligned.
        return_metadata: Items are `(moire, gt, metadata)`. The last is a dict of strings and a boolean, which a
            DataLoader can collate: name, moire_path, gt_path, source, camera, screen, content and realigned.
    """

    def __init__(
        self,
        dataset: Path | str = "dataset",
        split: str = "train",
        *,
        crop: int | None = None,
        transform: PairTransform | None = None,
        return_metadata: bool = False,
    ) -> None:
        self.pairs: list[PairFiles] = list_pairs(Path(dataset), split)
        self.crop = crop
        self.transform = transform
        self.return_metadata = return_metadata
        if not self.pairs:
            raise UserError(f"{dataset} has no {split!r} pairs: run `uhdm split`, or choose train, val or test.")
        if crop is not None:
            max_crop_size, smallest_path = min((min(get_usable_size(pair)), pair.moire) for pair in self.pairs)
            if not 0 < crop <= max_crop_size:
                raise UserError(f"crop={crop} does not fit {smallest_path}: use a value from 1 to {max_crop_size}.")

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        pair = self.pairs[index]
        if self.crop is None:
            images = np.stack(read_test_pair(pair))
        else:
            rng = np.random.default_rng(int(torch.randint(2**62, ())))
            images = sample_crop(pair, read_pair(pair), self.crop, rng)
        moire, gt = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255
        if self.transform is not None:
            result = self.transform(moire, gt)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise UserError(f"transform returned a {type(result).__name__}: return the two images, (moire, gt).")
            moire, gt = result
        return (moire, gt, _get_metadata(pair)) if self.return_metadata else (moire, gt)


def _get_metadata(pair: PairFiles) -> dict[str, str | bool]:
    return {
        "name": pair.name,
        "moire_path": str(pair.moire),
        "gt_path": str(pair.gt),
        "source": pair.source,
        "camera": pair.camera,
        "screen": pair.screen,
        "content": pair.content,
        "realigned": pair.realigned,
    }
