"""An RGB image with cached derivatives at the resolutions that retrieval and registration use."""

from functools import cached_property

import cv2
import numpy as np

from uhdm_tools.geometry.box import get_size
from uhdm_tools.imaging.transforms import shrink_to_fit
from uhdm_tools.registration.pyramid import Pyramid, downsample, select_level

_MAX_GRAY_PIXELS = 2_000_000
_PREVIEW_SIZE = 256
_COVARIANCE_SAMPLE_SIZE = 500
_HIGH_PASS_KERNEL = (15, 15)
_RIDGE_FRACTION = 0.01  # Of the channel covariance's trace.
_MAX_VARIANCE_RATIO = 0.85  # Of the optimal channel mix to the channel mean, for the mix to be worth trying.


class MultiscaleImage:
    """A (height, width, 3) uint8 sRGB image, with pyramids that are computed on demand."""

    def __init__(self, rgb: np.ndarray) -> None:
        self.rgb = rgb
        self.size = get_size(rgb)
        self._gray_level = select_level(rgb.size / 3, _MAX_GRAY_PIXELS)
        self._levels = [rgb]
        self._linear_green_pyramids: dict[int, Pyramid] = {}

    def get_level(self, level: int) -> np.ndarray:
        """Return the RGB image downsampled by 2**level."""
        while len(self._levels) <= level:
            self._levels.append(downsample(self._levels[-1], 1))
        return self._levels[level]

    def get_linear_green(self, first_level: int) -> Pyramid:
        """Return the cached result of `Pyramid.from_linear_green`."""
        if first_level not in self._linear_green_pyramids:
            self._linear_green_pyramids[first_level] = Pyramid.from_linear_green(self.rgb, first_level)
        return self._linear_green_pyramids[first_level]

    @cached_property
    def preview(self) -> np.ndarray:
        """The RGB image at 256 px or less. Unlike a source's square thumbnail, it keeps the aspect ratio."""
        return shrink_to_fit(self.get_level(self._gray_level), _PREVIEW_SIZE, _PREVIEW_SIZE)

    @cached_property
    def gray(self) -> Pyramid:
        """The pyramid of the channel mean, from 2 MP or less."""
        return Pyramid.from_gray(self.get_level(self._gray_level), self.size, self._gray_level)

    def make_moire_suppressed_gray(self) -> Pyramid | None:
        """Return the channel mix with the least high-frequency variance, or None if it is little better than `gray`.

        The weights sum to 1, so achromatic detail is preserved while chromatic moiré cancels.
        """
        rgb = self.get_level(self._gray_level)
        sample = shrink_to_fit(rgb, _COVARIANCE_SAMPLE_SIZE, _COVARIANCE_SAMPLE_SIZE).astype(np.float32)
        detail = (sample - cv2.blur(sample, _HIGH_PASS_KERNEL))[::2, ::2].reshape(-1, 3)
        covariance = detail.T @ detail / len(detail)
        ridge = _RIDGE_FRACTION * np.trace(covariance) + 1e-3
        weights = np.linalg.solve(covariance + ridge * np.eye(3), np.ones(3))
        weights /= weights.sum()
        if weights @ covariance @ weights > _MAX_VARIANCE_RATIO * covariance.mean():
            return None
        return Pyramid(cv2.transform(rgb.astype(np.float32), weights[None]), self.size, self._gray_level)
