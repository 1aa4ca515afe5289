"""Training crops together with their reduced frames, for networks that set `context_size`.

Each sample is packed into one uint8 vector, so that a batch stays a single tensor for mixing, transfer and
accumulation: the crop's box as four float32 values, then the pair of crops, then the pair of reduced frames.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from uhdm_tools.loading.crop_loader import BYTES_PER_PIXEL, CropLoader
from uhdm_tools.loading.crop_sampler import CropRequest
from uhdm_tools.loading.pairs import PairFiles, crop_scored_region

_BOX_BYTES = 16


class FrameLoader(CropLoader):
    """A `CropLoader` whose batches are packed samples. See `unpack_samples`."""

    def __init__(self, pairs: Sequence[PairFiles], context_size: int, **options: int | None) -> None:
        super().__init__(pairs, **options)
        self.context_size = context_size

    def _extract_crops(self, request: CropRequest, crop_size: int, seed: int) -> list[np.ndarray]:
        pair = self.pairs[request.pair_index]
        frames = [
            crop_scored_region(pair, image) if pair.origin == "tip2018" else image for image in self._read_pair(pair)
        ]
        # Bilinear without antialiasing, as the network reduces a frame at inference.
        thumbnails = [cv2.resize(frame, (self.context_size,) * 2, interpolation=cv2.INTER_LINEAR) for frame in frames]
        height, width = frames[0].shape[:2]
        rng = np.random.default_rng([seed, request.group_id])
        samples = []
        for _ in range(request.crop_count - request.crop_index):
            left, top = rng.integers([width - crop_size, height - crop_size], endpoint=True)
            box = np.array([left, top, left + crop_size, top + crop_size]) / [width, height, width, height]
            crops = [frame[top : top + crop_size, left : left + crop_size] for frame in frames]
            samples.append(np.concatenate([box.astype(np.float32).view(np.uint8), *crops, *thumbnails], axis=None))
        return samples


def unpack_samples(batch: Tensor, context_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the crops and the reduced frames, each uint8 (N, 2, size, size, 3), and the float32 (N, 4) boxes."""
    thumbnail_bytes = BYTES_PER_PIXEL * context_size**2
    crop_bytes = batch.shape[1] - _BOX_BYTES - thumbnail_bytes
    crop_size = math.isqrt(crop_bytes // BYTES_PER_PIXEL)
    boxes, crops, thumbnails = batch.split([_BOX_BYTES, crop_bytes, thumbnail_bytes], dim=1)
    return (
        crops.reshape(-1, 2, crop_size, crop_size, 3),
        thumbnails.reshape(-1, 2, context_size, context_size, 3),
        boxes.flatten().clone().view(torch.float32).view(-1, 4),
    )
