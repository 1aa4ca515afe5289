"""Perceptual hashes of an image's central square at a series of scales, which identify a central crop of any shape.

Each hash is the signs of 16 x 16 DCT coefficients, as in pHash (Zauner, 2010). Coefficients that are constant along
an axis are omitted, so banners and the lines of a text block do not contribute.
"""

from functools import cache

import cv2
import numpy as np

HASH_BYTES = 32
VIEW_COUNT = 32
VIEW_SCALE_STEP = 2 ** (-1 / 16)
"""The side of each view over that of the previous one. View 0 is the largest central square."""

_SQUARE_SIZE_PX = 128
_FREQUENCY_COUNT = 16
_REFLECTION_SIGNS = np.tile(np.array([-1, 1], np.float32), _FREQUENCY_COUNT // 2)  # Odd frequencies are negated.
_MIN_COEFFICIENT_LEVELS = 1e-3  # A view with a lower mean coefficient is uniform, and its hash is all zeros.
_MAX_SEPARABILITY = 0.55  # Above this a view has a single spot or corner, as many do, and counts as uniform.
_UNIFORM_DISTANCE = 8 * HASH_BYTES


def compute_view_hashes(gray: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (VIEW_COUNT, 32) uint8 hashes of an (H, W) uint8 image, and those of its horizontal reflection."""
    height, width = gray.shape
    side = min(height, width)
    square = cv2.getRectSubPix(gray, (side, side), ((width - 1) / 2, (height - 1) / 2), patchType=cv2.CV_32F)
    size = min(side, _SQUARE_SIZE_PX)
    square = cv2.resize(square, (size, size), interpolation=cv2.INTER_AREA)
    bases = _make_bases(size)
    coefficients = (bases.reshape(-1, size) @ square).reshape(bases.shape) @ bases.transpose(0, 2, 1)
    coefficients[np.abs(coefficients).mean(axis=(1, 2)) < _MIN_COEFFICIENT_LEVELS] = 0
    coefficients[_measure_separability(np.sign(coefficients)) > _MAX_SEPARABILITY] = 0
    mirrored_coefficients = coefficients * _REFLECTION_SIGNS
    return _pack_signs(coefficients), _pack_signs(mirrored_coefficients)


def compute_hash_distances(hashes: np.ndarray, other_hashes: np.ndarray) -> np.ndarray:
    """Return the (N, M) Hamming distances between (N, 32) and (M, 32) uint8 hashes. A uniform view matches nothing."""
    distances = np.bitwise_count(hashes.view("<u8")[:, None] ^ other_hashes.view("<u8")).sum(axis=2, dtype=np.int32)
    return np.where(hashes.any(axis=1)[:, None] & other_hashes.any(axis=1), distances, _UNIFORM_DISTANCE)


def _measure_separability(signs: np.ndarray) -> np.ndarray:
    """Return the mean squared correlation of the rows of each (16, 16) matrix: 1 for rank 1, about 0.12 if random."""
    return ((signs @ signs.transpose(0, 2, 1) / _FREQUENCY_COUNT) ** 2).mean(axis=(1, 2))


def _pack_signs(coefficients: np.ndarray) -> np.ndarray:
    return np.packbits(coefficients.reshape(VIEW_COUNT, -1) > 0, axis=1)


@cache
def _make_bases(size: int) -> np.ndarray:
    """Return the (VIEW_COUNT, 16, size) DCT basis of each view, integrated over each pixel and zero outside it."""
    view_sides = size * VIEW_SCALE_STEP ** np.arange(VIEW_COUNT)
    pixel_edges = np.clip((np.arange(size + 1) - size / 2) / view_sides[:, None, None] + 0.5, 0, 1)
    frequencies = np.pi * np.arange(1, _FREQUENCY_COUNT + 1)[:, None]
    return np.diff(np.sin(frequencies * pixel_edges) / frequencies).astype(np.float32)
