"""Predict a photo from its ground truth with everything that a real screen and phone do, so that only faults remain.

`ColorModel` is a global transform, which is safe to apply to a written ground truth. This model adds the effects that
it leaves in the residual: gamut mapping, local tone mapping, backlight glow and viewing-angle falloff. Each
regressor is a function of the source or a very smooth function of position, so none can take the shape of a fault.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from uhdm_tools.registration.pyramid import average_channels

_PIXEL_COUNT = 10_000
_ANTIALIAS_SIGMA_PX = 0.7
_SPREAD_SIGMA_PX = 1
_FIT_STRIDE = 2
_FIT_ITERATIONS = 6
_REGULARIZATION = 2e-4  # Per sample, for regressors of unit range.
_ROBUST_SIGMA_PX = 1.0  # Weights follow the smoothed residual, so that a region is rejected as a whole.
_ROBUST_SCALE_FACTOR = 5  # Times the median squared error.
_ROBUST_SCALE_FLOOR = 4  # In squared 8-bit levels.

_COLOR_CENTER_COUNT = 14
_COLOR_SIGMA = 0.16  # Of a radial basis function in the unit RGB cube.
_TONE_MAPPING_SIGMAS_PX = (1.5, 5, 14)
_GLOW_LEVEL = 0.25  # Light added in linear intensity is visible below this encoded value.


@dataclass(frozen=True)
class DevicePrediction:
    """A photo and its prediction at about 10,000 pixels, as float32 RGB in 8-bit levels."""

    observed: np.ndarray
    predicted: np.ndarray

    @cached_property
    def residual(self) -> np.ndarray:
        return self.observed - self.predicted

    @cached_property
    def residual_components(self) -> tuple[np.ndarray, np.ndarray]:
        """(H, W) each: the residual's signed brightness, and the magnitude of its chroma."""
        brightness = average_channels(self.residual)
        return brightness, np.sqrt(3 * average_channels(np.square(self.residual - brightness[..., None])))

    @cached_property
    def spread(self) -> float:
        """The median magnitude of the smoothed brightness residual."""
        return float(np.median(np.abs(cv2.GaussianBlur(self.residual_components[0], (0, 0), _SPREAD_SIGMA_PX))))

    @cached_property
    def brightness(self) -> np.ndarray:
        """(H, W): the channel mean of `predicted`."""
        return average_channels(self.predicted)


def predict_photo(photo: np.ndarray, ground_truth: np.ndarray, mapped: np.ndarray) -> DevicePrediction:
    """Fit the model by ridge regression, reweighted with the Geman-McClure loss (IRLS).

    Args:
        photo: (H, W, 3), downsampled.
        ground_truth: The same size.
        mapped: `ground_truth` after the `ColorModel`.
    """
    observed, source, baseline = (_reduce_image(rgb) for rgb in (photo, ground_truth, mapped))
    regressors = _make_regressors(source / 255, baseline / 255)
    sampled = regressors[:, ::_FIT_STRIDE, ::_FIT_STRIDE]
    grid_shape = sampled.shape[1:]
    basis = sampled.reshape(len(regressors), -1).astype(float)
    error = targets = (observed - baseline)[::_FIT_STRIDE, ::_FIT_STRIDE].reshape(-1, 3).astype(float)
    ridge = _REGULARIZATION * len(targets) * np.eye(len(basis))
    for _ in range(_FIT_ITERATIONS):
        squared_error = np.square(cv2.GaussianBlur(error.reshape(*grid_shape, 3), (0, 0), _ROBUST_SIGMA_PX)).mean(
            axis=2
        )
        robust_scale = _ROBUST_SCALE_FACTOR * np.median(squared_error) + _ROBUST_SCALE_FLOOR
        weighted = basis / np.square(1 + squared_error.ravel() / robust_scale)
        coefficients = np.linalg.solve(weighted @ basis.T + ridge, weighted @ targets)
        error = targets - basis.T @ coefficients
    correction = np.tensordot(regressors, coefficients.astype(np.float32), (0, 0))
    return DevicePrediction(observed, np.clip(baseline + correction, 0, 255))


def _reduce_image(rgb: np.ndarray) -> np.ndarray:
    scale = min(1.0, (_PIXEL_COUNT / (rgb.size / 3)) ** 0.5)
    reduced = cv2.resize(rgb.astype(np.float32), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(reduced, (0, 0), _ANTIALIAS_SIGMA_PX)


def _make_regressors(source: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Return (N, H, W) regressors from the ground truth before and after the `ColorModel`, both from 0 to 1."""
    brightness = average_channels(source)
    y, x = np.meshgrid(*(np.linspace(-1, 1, length, dtype=np.float32) for length in brightness.shape), indexing="ij")
    quadratic = [np.ones_like(x), x, y, x * y, x * x, y * y]
    regressors = [*cv2.split(source), *cv2.split(baseline), *_make_color_kernels(source)]

    # Vignetting and viewing-angle falloff are gains. Backlight glow is additive, and strongest in the corners.
    vignetting = np.square(x * x + y * y) / 4
    regressors += [brightness * term for term in (*quadratic, vignetting)]
    darkness = 1 / (1 + np.square(brightness / _GLOW_LEVEL))
    regressors += [darkness * term for term in quadratic]

    # Local tone mapping derives each pixel's gain and offset from its surroundings.
    for sigma in _TONE_MAPPING_SIGMAS_PX:
        detail = cv2.GaussianBlur(brightness, (0, 0), sigma) - brightness
        regressors += [detail, detail * brightness, np.abs(detail)]
    return np.stack(regressors)


def _make_color_kernels(source: np.ndarray) -> list[np.ndarray]:
    """Return Gaussian radial basis functions of color, centered by farthest point sampling of the source's colors."""
    channels = np.moveaxis(source, 2, 0).copy()
    center = channels.mean(axis=(1, 2))
    kernels, nearest = [], np.inf
    for _ in range(_COLOR_CENTER_COUNT):
        squared_distance = np.square(channels - center[:, None, None]).sum(axis=0)
        kernels.append(np.exp(squared_distance / np.float32(-2 * _COLOR_SIGMA**2)))
        nearest = np.minimum(nearest, squared_distance)
        center = channels.reshape(3, -1)[:, nearest.argmax()]
    return kernels
