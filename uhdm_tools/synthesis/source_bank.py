"""Clean images in the training device's memory, and random crops of them."""

import math
from collections.abc import Iterable

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from uhdm_tools.synthesis.parameters import copy_to_device

MEMORY_BYTES = 2**30
# Each image is kept at these scales. Bilinear reduction aliases, as many users' resized photos do.
PYRAMID_LEVELS = ((1.0, cv2.INTER_AREA), (0.55, cv2.INTER_LINEAR), (0.4, cv2.INTER_AREA), (0.3, cv2.INTER_LINEAR))
MAGNIFIED_FRACTION = 0.3  # of crops that are enlarged and rotated, as content is in a photo at native resolution
MAX_MAGNIFICATION = 3.5
# Saturated color edges are rare in photographs, and a network that has seen few of them blurs them as moiré.
RECOLORED_FRACTION = 0.5
MAX_SATURATION = 5.0


class SourceBank:
    """Holds `image_count` RGB uint8 `images` on `device`, reducing large ones to fit in `MEMORY_BYTES`."""

    def __init__(self, images: Iterable[NDArray[np.uint8]], image_count: int, device: torch.device) -> None:
        max_pixels = MEMORY_BYTES / (3 * image_count * sum(scale**2 for scale, _ in PYRAMID_LEVELS))
        levels = [level for image in images for level in _build_pyramid(image, max_pixels)]
        self.device = device
        self.shapes = np.array([level.shape[:2] for level in levels])
        self.offsets = np.cumsum(self.shapes.prod(1)) - self.shapes.prod(1)
        self.values = torch.from_numpy(np.concatenate([level.ravel() for level in levels])).to(device)

    def sample_crops(self, rng: Generator, count: int, size: int, shard: slice = slice(None)) -> Tensor:
        """Return `shard` of `count` augmented crops, as float32 (N, 3, size, size) from 0 to 1."""
        level = rng.integers(len(self.shapes), size=count)
        shapes = self.shapes[level][..., None]
        # An image that is smaller than the crop is extended by reflection.
        indices = (rng.integers(np.maximum(shapes - size, 0) + 1) + np.arange(size)) % (2 * shapes)
        indices = np.minimum(indices, 2 * shapes - 1 - indices)
        indices = np.where(rng.random((count, 2, 1)) < 0.5, indices[..., ::-1], indices)
        indices[:, 0] = indices[:, 0] * shapes[:, 1] + self.offsets[level, None]
        indices = np.where(rng.random((count, 1, 1)) < 0.25, indices[:, ::-1], indices)  # transposes the crop
        rows = copy_to_device(torch.from_numpy((3 * indices[:, :1] + np.arange(3)[:, None])[shard]), self.device)
        columns = copy_to_device(torch.from_numpy(3 * indices[shard, 1]), self.device)
        crops = self.values.take(rows[..., None] + columns[:, None, None]) / 255
        color_transform = copy_to_device(torch.from_numpy(_sample_color_transforms(rng, count)[shard]), self.device)
        matrix, mean_matrix, bias = color_transform.split([3, 3, 1], dim=2)
        bias = torch.baddbmm(bias, mean_matrix, crops.mean((2, 3))[..., None])
        crops = torch.baddbmm(bias, matrix, crops.flatten(2)).clamp_(0, 1).view_as(crops)

        is_magnified = rng.random(count) < MAGNIFIED_FRACTION
        scale, angle = MAX_MAGNIFICATION ** -rng.uniform(0.1, 1, count), rng.normal(0, 0.08, count)
        cos, sin, zero = scale * np.cos(angle), scale * np.sin(angle), np.zeros(count)
        transforms = np.stack([cos, -sin, zero, sin, cos, zero], 1).reshape(-1, 2, 3).astype(np.float32)
        if (selected := np.flatnonzero(is_magnified[shard])).size:
            transform = copy_to_device(torch.from_numpy(transforms[shard][selected]), self.device)
            index = copy_to_device(torch.from_numpy(selected), self.device)
            grid = F.affine_grid(transform, [len(selected), 3, size, size], align_corners=False)
            crops[index] = F.grid_sample(crops[index], grid, "bicubic", "reflection", align_corners=False).clamp_(0, 1)
        return crops


def _sample_color_transforms(rng: Generator, count: int) -> NDArray[np.float32]:
    """Return (N, 3, 7) affine maps from a pixel's RGB, its crop's mean RGB and 1 to the new RGB."""
    saturation = MAX_SATURATION ** rng.random((count, 1, 1))
    permutation = np.eye(3)[rng.permuted(np.tile(np.arange(3), (count, 1)), axis=1)]
    # The color direction that luma maps to: gray, negated gray, or anything around them.
    luma_color = (
        rng.choice([1.2, 1.2, -1.2], (count, 1, 1)) + rng.normal(size=(count, 3, 1)) * rng.random((count, 1, 1)) * 1.5
    )
    matrix = saturation * (permutation - 1 / 3) + luma_color / 3
    mean_color = rng.uniform(0.35, 0.8, (count, 1, 1)) + rng.normal(0, 0.18, (count, 3, 1))
    is_recolored = rng.random((count, 1, 1)) < RECOLORED_FRACTION
    return np.where(is_recolored, np.concatenate([matrix, -matrix, mean_color], 2), np.eye(3, 7)).astype(np.float32)


def _build_pyramid(image: NDArray[np.uint8], max_pixels: float) -> list[np.ndarray]:
    height, width = image.shape[:2]
    reduction = min(1, math.sqrt(max_pixels / (height * width)))
    return [
        cv2.resize(
            image,
            (math.ceil(width * scale * reduction), math.ceil(height * scale * reduction)),
            interpolation=interpolation,
        )
        for scale, interpolation in PYRAMID_LEVELS
    ]
