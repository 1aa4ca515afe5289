"""Lazily computed measurements of a registered pair, shared by the checks."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, Size, get_size
from uhdm_tools.quality.alignment_error import AlignmentError, compare_tiles, measure_alignment_error
from uhdm_tools.quality.blur import BlurSigmas, estimate_blur_sigmas
from uhdm_tools.quality.color_model import ColorModel, measure_color_shift, measure_pattern_strength
from uhdm_tools.quality.device_model import DevicePrediction, predict_photo
from uhdm_tools.registration.displacement_field import FieldFit
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.pyramid import Pyramid, average_channels, downsample, select_level
from uhdm_tools.registration.shift_estimation import TileComparison

_MAX_COARSE_PIXELS = 90_000
_BLUR_LEVEL_COUNT = 3
_MAX_RELIABLE_BLUR_SIGMA = 1.7  # In a level's pixels. A wider blur is measured again on the next level.
_BANDPASS_KERNELS = (3, 3), (9, 9)


class Paired[T](NamedTuple):
    """The same representation of a pair's two images."""

    photo: T
    ground_truth: T


@dataclass
class PairMeasurements:
    """A photo's crop and its ground truth, both (H, W, 3) uint8 RGB. Each property is computed on first use."""

    photo: np.ndarray
    ground_truth: np.ndarray
    level: int
    """The finest pyramid level that is measured."""
    linear_green: Paired[Pyramid]
    fine_rgb: Paired[np.ndarray]
    """At `level`."""
    fit: FieldFit | None
    """The fit that produced `ground_truth`, if any."""

    @classmethod
    def from_crop(
        cls, photo: MultiscaleImage, crop: Box, ground_truth: np.ndarray, level: int, fit: FieldFit | None = None
    ) -> Self:
        """Reuse the pyramid of the uncropped `photo`. The origin of `crop` must be a multiple of `2**level`."""
        level_crop = Box(*(-(-value // 2**level) for value in crop))
        linear_green = Paired(
            Pyramid(level_crop.crop(photo.get_linear_green(level).get_level(level)), crop.size, level),
            Pyramid.from_linear_green(ground_truth, level),
        )
        fine_rgb = Paired(level_crop.crop(photo.get_level(level)), downsample(ground_truth, level))
        return cls(crop.crop(photo.rgb), ground_truth, level, linear_green, fine_rgb, fit)

    @property
    def size(self) -> Size:
        return get_size(self.photo)

    @cached_property
    def coarse_rgb(self) -> Paired[np.ndarray]:
        """Both images, downsampled for the checks of large regions."""
        level_count = select_level(self.fine_rgb.photo.size / 3, _MAX_COARSE_PIXELS)
        return Paired(*(downsample(image, level_count) for image in self.fine_rgb))

    @cached_property
    def alignment_error(self) -> AlignmentError:
        return measure_alignment_error(*self.linear_green, self.level, self.fit)

    @cached_property
    def blur_sigmas(self) -> BlurSigmas | None:
        """The blur in full-resolution pixels, from the finest level that resolves it. None if no level does."""
        result = None
        for level in range(self.level, self.level + _BLUR_LEVEL_COUNT):
            comparison = self._compare_level(level)
            if comparison and (sigmas := estimate_blur_sigmas(comparison)):
                result = BlurSigmas(sigmas.major * 2**level, sigmas.minor * 2**level)
                if sigmas.major < _MAX_RELIABLE_BLUR_SIGMA:
                    break
        return result

    def _compare_level(self, level: int) -> TileComparison | None:
        if level == self.level:
            return self.alignment_error.comparison
        result = compare_tiles(*self.linear_green, level)
        return result[0] if result else None

    @cached_property
    def color_model(self) -> ColorModel:
        return ColorModel.fit(*self.coarse_rgb)

    @cached_property
    def residual(self) -> np.ndarray:
        """The coarse photo minus the color-mapped ground truth: float32 RGB in 8-bit levels."""
        photo, ground_truth = self.coarse_rgb
        return cv2.subtract(photo, self.color_model.apply(ground_truth), dtype=cv2.CV_32F)

    @cached_property
    def device_prediction(self) -> DevicePrediction:
        return predict_photo(*self.coarse_rgb, self.coarse_rgb.photo - self.residual)

    @cached_property
    def coarse_bandpass(self) -> Paired[np.ndarray]:
        """Band-passed brightness of the coarse photo and of the color-mapped ground truth."""
        observed = average_channels(self.coarse_rgb.photo.astype(np.float32))
        reference = observed - average_channels(self.residual)
        narrow, wide = _BANDPASS_KERNELS
        return Paired(*(cv2.blur(plane, narrow) - cv2.blur(plane, wide) for plane in (observed, reference)))

    @cached_property
    def fine_pattern_strength(self) -> float:
        """The RMS of moiré and noise at full resolution, in 8-bit levels."""
        return measure_pattern_strength(self.photo, self.ground_truth, patch_size=24, patches_per_axis=8)

    @cached_property
    def coarse_pattern_strength(self) -> float:
        """The RMS of low-frequency moiré, in 8-bit levels."""
        return measure_pattern_strength(*self.coarse_rgb, patch_size=16, patches_per_axis=6)

    @cached_property
    def moire_strength(self) -> float:
        """The manifest's `moire_strength`."""
        return float(np.hypot(self.fine_pattern_strength, self.coarse_pattern_strength))

    @cached_property
    def color_shift(self) -> float:
        """The manifest's `colour_shift`."""
        return measure_color_shift(*self.coarse_rgb)
