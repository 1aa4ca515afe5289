"""Image sizes and integer pixel rectangles."""

from typing import NamedTuple

import numpy as np

Size = tuple[int, int]
"""(width, height) in pixels."""


class Box(NamedTuple):
    """An integer rectangle: columns x to x + width - 1, rows y to y + height - 1."""

    x: int
    y: int
    width: int
    height: int

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def area(self) -> int:
        return self.width * self.height

    def crop(self, image: np.ndarray) -> np.ndarray:
        """Return the view of `image` that this box covers."""
        return image[self.y : self.y + self.height, self.x : self.x + self.width]

    def make_grid(self, count: int) -> np.ndarray:
        """Return (count * count, 2) evenly spaced (x, y) points that include the four corner pixels."""
        xs = np.linspace(self.x, self.x + self.width - 1, count)
        ys = np.linspace(self.y, self.y + self.height - 1, count)
        return make_grid_points(xs, ys).reshape(-1, 2)


def get_size(image: np.ndarray) -> Size:
    """Return the (width, height) of an array of shape (height, width, ...)."""
    return image.shape[1], image.shape[0]


def make_grid_points(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Return every (x, y) combination, with shape (len(ys), len(xs), 2)."""
    return np.stack(np.meshgrid(xs, ys), axis=-1)
