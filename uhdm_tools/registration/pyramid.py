"""Gaussian pyramids of one channel. Pixel i of level k lies at pixel i * 2**k of the full-size image."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from uhdm_tools.geometry.box import Size, get_size
from uhdm_tools.geometry.mapping import Geometry

_ENCODED = np.arange(256) / 255
_LINEAR = np.where(_ENCODED <= 0.04045, _ENCODED / 12.92, ((_ENCODED + 0.055) / 1.055) ** 2.4)  # IEC 61966-2-1
SRGB_TO_LINEAR = (255 * _LINEAR).astype(np.float32)
"""A lookup table from 8-bit sRGB to linear intensity, scaled from 0 to 255."""
_SRGB_TO_LINEAR_UINT16 = np.rint(SRGB_TO_LINEAR * 256).astype(np.uint16)

_STRIP_ROWS = 128  # One strip fits in the CPU cache.
_FILTER_RADIUS = 2  # Of cv2.pyrDown's kernel.
_MIN_SAMPLE_SPACING = 0.85  # In pixels of the level that is sampled. A coarser level would lose detail.
_TARGET_BLUR_VARIANCE = 0.4  # Of a warped image, in squared output pixels.
_MIN_BLUR_SIGMA = 0.4  # A smaller Gaussian has no visible effect.
_KERNEL_RADIUS_SIGMAS = 2.2
_BOUNDARY_RAMP_WIDTH = 2.2  # In output pixels.


class Pyramid:
    """A Gaussian pyramid whose levels are float32, from 0 to 255, and computed on demand."""

    def __init__(self, plane: np.ndarray, size: Size | None = None, first_level: int = 0) -> None:
        """`plane` is level `first_level` of an image whose full size is `size`. No finer level is available."""
        self.size = size or get_size(plane)
        self.first_level = first_level
        self._levels: dict[int, np.ndarray] = {first_level: plane.astype(np.float32, copy=False)}
        self._blurred_levels: dict[tuple[int, float], np.ndarray] = {}

    @classmethod
    def from_linear_green(cls, rgb: np.ndarray, first_level: int = 0) -> Pyramid:
        """Return the pyramid of a full-size uint8 image's green channel in linear intensity, for fine registration.

        Green is the middle subpixel, and the channel to which lenses are corrected. Lens blur is linear in
        intensity, so on gamma-encoded values every edge would appear shifted toward its darker region.
        """
        if first_level == 0:
            return cls(cv2.LUT(cv2.extractChannel(rgb, 1), SRGB_TO_LINEAR))

        def halve_green(strip: np.ndarray) -> np.ndarray:
            # uint16 is precise enough, at half the memory traffic of float32.
            return cv2.pyrDown(cv2.LUT(cv2.extractChannel(strip, 1), _SRGB_TO_LINEAR_UINT16))

        plane = downsample(_halve_in_strips(rgb, halve_green), first_level - 1)
        return cls(np.multiply(plane, np.float32(1 / 256), dtype=np.float32), get_size(rgb), first_level)

    @classmethod
    def from_gray(cls, downsampled_rgb: np.ndarray, size: Size, first_level: int) -> Pyramid:
        """Return the pyramid of the channel mean, for retrieval and coarse registration.

        Chromatic moiré mostly cancels in the mean. `downsampled_rgb` is level `first_level` of an image of `size`.
        """
        return cls(average_channels(downsampled_rgb.astype(np.float32)), size, first_level)

    def get_level(self, level: int) -> np.ndarray:
        if level not in self._levels:
            self._levels[level] = cv2.pyrDown(self.get_level(level - 1))
        return self._levels[level]

    def warp(self, geometry: Geometry, xs: np.ndarray, ys: np.ndarray, step: int, on_black: bool = False) -> np.ndarray:
        """Sample this source on a grid of photo pixels, antialiased to match the photo's pyramid level.

        Args:
            geometry: The mapping from the photo to this source.
            xs: The grid's columns, in full-size photo pixels.
            ys: The grid's rows, in full-size photo pixels.
            step: The spacing of adjacent samples, in full-size photo pixels.
            on_black: Fill the area outside the source with 0. By default its border is replicated.

        Returns:
            A float32 array of shape (len(ys), len(xs)).
        """
        spacing = geometry.compute_scale() * step
        level = max(self.first_level, math.floor(math.log2(spacing / _MIN_SAMPLE_SPACING)))
        # A downsampled level is blurred by a variance of 1/3, and bilinear sampling adds 1/6.
        existing_variance = 0.5 if level else 0.25
        missing_variance = _TARGET_BLUR_VARIANCE * (spacing / 2**level) ** 2 - existing_variance
        sigma = round(math.sqrt(max(missing_variance, 0)), 1)
        sampler = geometry.make_sampler(xs, ys, 2**level)
        warped = sampler.warp(self._get_blurred_level(level, sigma))
        if on_black and len(geometry.get_visible_points(4)) < 4 * 4:
            # The edge of a downsampled level is up to half of one of its pixels from the source's boundary.
            top_left = np.subtract((0, 0), 0.5) / 2**level
            bottom_right = np.subtract(geometry.source_size, 0.5) / 2**level
            warped *= sampler.compute_coverage(top_left, bottom_right, _BOUNDARY_RAMP_WIDTH * spacing / 2**level)
        return warped

    def _get_blurred_level(self, level: int, sigma: float) -> np.ndarray:
        plane = self.get_level(level)
        if sigma < _MIN_BLUR_SIGMA:
            return plane
        if (level, sigma) not in self._blurred_levels:
            kernel_size = 2 * math.ceil(_KERNEL_RADIUS_SIGMAS * sigma) + 1
            self._blurred_levels[level, sigma] = cv2.GaussianBlur(plane, (kernel_size, kernel_size), sigma)
        return self._blurred_levels[level, sigma]


def compute_quantization_step(intensity: np.ndarray) -> np.ndarray:
    """Return the linear intensity that one 8-bit sRGB code spans at `intensity` (0 to 255).

    This is the derivative of a 2.27 power law, with an offset that bounds it from below near black.
    """
    return 2.27 * (np.maximum(intensity, 0) / 255 + 0.01) ** 0.56


def select_level(pixel_count: float, max_pixel_count: float) -> int:
    """Return the finest level at which a full-size area of `pixel_count` has at most `max_pixel_count` pixels."""
    return max(0, math.ceil(math.log(pixel_count / max_pixel_count, 4)))


def downsample(image: np.ndarray, level_count: int) -> np.ndarray:
    """Apply `cv2.pyrDown` to an image of any channel count `level_count` times."""

    def halve_channels(strip: np.ndarray) -> np.ndarray:
        # OpenCV is faster on one channel at a time.
        return cv2.merge([cv2.pyrDown(plane) for plane in cv2.split(strip)])

    for _ in range(level_count):
        image = cv2.pyrDown(image) if image.ndim == 2 else _halve_in_strips(image, halve_channels)
    return image


def average_channels(rgb: np.ndarray) -> np.ndarray:
    """Return the (height, width) mean of the three channels, in the dtype of `rgb`."""
    if rgb.dtype == np.uint8:  # For uint8, OpenCV vectorizes only three-to-three-channel transforms.
        return cv2.extractChannel(cv2.transform(rgb, np.full((3, 3), 1 / 3)), 0)
    return cv2.transform(rgb, np.full((1, 3), 1 / 3))


def _halve_in_strips(image: np.ndarray, halve: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply `halve` to horizontal strips that overlap by the filter's radius, and concatenate the results."""
    strips = []
    for top in range(0, len(image), _STRIP_ROWS):
        top_overlap = min(top, _FILTER_RADIUS)
        halved = halve(image[top - top_overlap : top + _STRIP_ROWS + _FILTER_RADIUS])
        strips.append(halved[top_overlap // 2 :][: _STRIP_ROWS // 2])
    return np.concatenate(strips)
