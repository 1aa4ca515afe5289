"""Decoded full-size sources."""

import numpy as np

from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.geometry.box import get_size
from uhdm_tools.imaging.read import read_source
from uhdm_tools.registration.pyramid import Pyramid, downsample, select_level
from uhdm_tools.retrieval.index import SourceIndex

_MAX_GRAY_PIXELS = 4_000_000


class SourceCache:
    """Decodes sources by their position in the index, and retains only the most recent one."""

    def __init__(self, dataset: Dataset, index: SourceIndex) -> None:
        self._dataset = dataset
        self._index = index
        self._images: dict[int, np.ndarray] = {}

    def get_rgb(self, source: int) -> np.ndarray:
        """Return the full-size source as (height, width, 3) uint8."""
        if source not in self._images:
            self._images.clear()
            self._images[source] = read_source(self._dataset.path(self._index.paths[source]))
        return self._images[source]

    def get_gray(self, source: int) -> Pyramid:
        """Return the source's gray pyramid from 4 MP or less, which is finer than that of its index entry."""
        rgb = self.get_rgb(source)
        level = select_level(rgb.size / 3, _MAX_GRAY_PIXELS)
        return Pyramid.from_gray(downsample(rgb, level), get_size(rgb), level)
