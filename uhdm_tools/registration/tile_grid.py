"""The layout of the tiles in which shifts are measured."""

from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, make_grid_points
from uhdm_tools.registration.shift_estimation import invert_2x2

_RIDGE_FRACTION = 1e-3  # Of the structure tensor's trace.


class TileGrid(NamedTuple):
    """Square tiles on one pyramid level. Pixels in the gaps between tiles are never read."""

    xs: np.ndarray
    """The level's columns that the tiles cover."""
    ys: np.ndarray
    """The level's rows that the tiles cover."""
    centers: np.ndarray
    """(tile rows, tile columns, 2), in full-size pixels."""
    tile_size: int
    step: int
    """The stride between tiles in the array that `extract` returns, which has no gaps."""

    @classmethod
    def from_box(cls, box: Box, level: int, tile_size: int, spacing: int) -> TileGrid | None:
        """Return a grid centered on `box`, or None if no tile fits.

        `box` is in full-size pixels; `tile_size` and `spacing` are in pixels of `level`.
        """
        scale = 2**level
        indices_by_axis, centers_by_axis = [], []
        for start, length in ((box.x, box.width), (box.y, box.height)):
            low, high = -(-start // scale), (start + length - 1) // scale + 1
            if high - low < tile_size:
                return None
            # The window attenuates a tile's edges, so the outer tiles overhang the box, whose border is replicated.
            overhang = tile_size // 4
            first_start, last_start = low - overhang, high - tile_size + overhang
            starts = np.arange(first_start + (last_start - first_start) % spacing // 2, last_start + 1, spacing)
            if spacing > tile_size:
                indices = np.add.outer(starts, np.arange(tile_size)).ravel()
            else:
                indices = np.arange(starts[0], starts[-1] + tile_size)
            indices_by_axis.append(np.clip(indices, low, high - 1))
            centers_by_axis.append((starts + (tile_size - 1) / 2) * scale)
        xs, ys = indices_by_axis
        return cls(xs, ys, make_grid_points(*centers_by_axis), tile_size, min(tile_size, spacing))

    def extract(self, plane: np.ndarray) -> np.ndarray:
        """Return the (len(ys), len(xs)) pixels of a pyramid level that the tiles cover."""
        return plane[self.ys].take(self.xs, axis=1, mode="clip")  # "clip" skips the bounds check.

    def compute_edge_bias(self, extracted: np.ndarray) -> np.ndarray:
        """Return each tile's apparent shift if its bright regions were dilated by one pixel.

        This is the Lucas-Kanade solution with the gradient magnitude as the image difference.

        Args:
            extracted: A plane in the layout that `extract` returns.

        Returns:
            An array of shape (tile rows, tile columns, 2).
        """
        halved = cv2.resize(extracted, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        gradient_x, gradient_y = cv2.Sobel(halved, -1, 1, 0), cv2.Sobel(halved, -1, 0, 1)
        # Not cv2.magnitude, whose last bit depends on the arrays' memory alignment.
        magnitude = np.sqrt(gradient_x * gradient_x + gradient_y * gradient_y)
        row_windows = self._make_squared_windows(self.centers.shape[0], halved.shape[0])
        column_windows = self._make_squared_windows(self.centers.shape[1], halved.shape[1])

        def sum_tiles(values: np.ndarray) -> np.ndarray:
            return row_windows @ values @ column_windows.T

        xx = sum_tiles(gradient_x * gradient_x)
        xy = sum_tiles(gradient_x * gradient_y)
        yy = sum_tiles(gradient_y * gradient_y)
        ridge = _RIDGE_FRACTION * (xx + yy) + 1e-3
        structure = np.stack([xx + ridge, xy, xy, yy + ridge], axis=-1, dtype=float).reshape(*xx.shape, 2, 2)
        information_vector = [sum_tiles(gradient_x * magnitude), sum_tiles(gradient_y * magnitude)]
        return np.einsum("...ij,j...->...i", invert_2x2(structure), information_vector)

    def _make_squared_windows(self, tile_count: int, length: int) -> np.ndarray:
        """Return each tile's squared Hann window along one axis at half resolution, as (tile_count, length)."""
        positions = (2 * np.arange(length) + 1 - self.step * np.arange(tile_count)[:, None]) / self.tile_size
        return np.square(np.square(np.sin(np.pi * np.clip(positions, 0, 1)))).round(4).astype(np.float32)
