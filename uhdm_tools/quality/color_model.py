"""A model of the camera's color response, and measures of how a photo differs from its ground truth.

Images are (H, W, 3) uint8 RGB, and the two images of a pair have the same size.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from uhdm_tools.geometry.box import get_size

# The rows are brightness, red-blue and green-magenta.
RGB_TO_OPPONENT = np.array([[1 / 3, 1 / 3, 1 / 3], [1 / 2, 0, -1 / 2], [-1 / 3, 2 / 3, -1 / 3]])

_MID_LEVEL = 127.5
_FIT_SAMPLE_COUNT = 3000
_FIT_ITERATIONS = 4
_COLOR_REGULARIZATION = 0.3
_SHADING_REGULARIZATION = 1e4
_ROBUST_SCALE_FACTOR = 4  # Times the median squared error.
_ROBUST_SCALE_FLOOR = 4  # In squared 8-bit levels.
_MIN_SHADING_GAIN = 0.2
_SHADING_DEGREE = 4
# Legendre orders in (x, y): all up to total degree 2, and the even ones of degree 4, for vignetting.
_SHADING_ORDERS = [(0, 1), (0, 2), (0, 4), (1, 0), (1, 1), (2, 0), (2, 2), (4, 0)]
_STRIP_PIXELS = 60_000  # Bounds the size of the design matrices.

_HUE_GRID_SIZE = (32, 24)  # Small enough to average out moiré.
_PATCH_MARGIN_PX = 5  # Context for the blur filters.
_PATCH_BLUR_SIGMAS_PX = (1.1, 2.2)
_PATCH_REGULARIZATION = 50


@dataclass(frozen=True)
class ColorModel:
    """A cubic color transform, multiplied by a smooth gain field per channel.

    It has too few parameters to fit moiré, an occlusion or glare, so those remain in the residual.
    """

    color_coefficients: np.ndarray
    """(13, 3)"""
    shading_coefficients: np.ndarray
    """(8, 3)"""

    @classmethod
    def fit(cls, photo: np.ndarray, ground_truth: np.ndarray) -> Self:
        """Fit a downsampled pair by alternating ridge regressions, reweighted with the Geman-McClure loss (IRLS)."""
        stride = max(1, round(np.sqrt(photo.size / 3 / _FIT_SAMPLE_COUNT)))
        xs, ys = (make_unit_coordinates(length)[::stride] for length in get_size(photo))
        color_basis = _make_color_basis(ground_truth[::stride, ::stride]).astype(float)
        shading_basis = _make_shading_basis(xs, ys)
        observed = photo[::stride, ::stride].reshape(-1, 3).astype(float)
        # Regularizing toward the identity leaves colors unchanged if the image does not contain them.
        identity = np.zeros((color_basis.shape[1], 3))
        identity[0] = _MID_LEVEL
        identity[1:4] = _MID_LEVEL * np.eye(3)
        weights, gain = np.ones(len(observed)), np.ones_like(observed)
        for _ in range(_FIT_ITERATIONS):
            color_error = observed / gain - color_basis @ identity
            color = identity + _solve_ridge(color_basis, color_error, weights, _COLOR_REGULARIZATION)
            mapped = color_basis @ color
            channel_shadings = [
                _solve_ridge(shading_basis * values[:, None], error, weights, _SHADING_REGULARIZATION)
                for values, error in zip(mapped.T, (observed - mapped).T, strict=True)
            ]
            shading = np.stack(channel_shadings, axis=1)
            gain = np.maximum(1 + shading_basis @ shading, _MIN_SHADING_GAIN)
            squared_error = np.square(observed - mapped * gain).mean(axis=1)
            robust_scale = _ROBUST_SCALE_FACTOR * np.median(squared_error) + _ROBUST_SCALE_FLOOR
            weights = 1 / (1 + squared_error / robust_scale) ** 2
        return cls(color.astype(np.float32), shading.astype(np.float32))

    def apply(self, ground_truth: np.ndarray) -> np.ndarray:
        """Return `ground_truth`, at any resolution, in the camera's colors and shading."""
        xs, ys = (make_unit_coordinates(length) for length in get_size(ground_truth))
        output = np.empty_like(ground_truth)
        strip_height = max(1, _STRIP_PIXELS // len(xs))
        for top in range(0, len(ys), strip_height):
            rows = slice(top, top + strip_height)
            output[rows] = self.apply_at(ground_truth[rows], xs, ys[rows]) + 0.5
        return output

    def apply_at(self, rgb: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        """Map the pixels at columns `xs` and rows `ys`, from `make_unit_coordinates`. The result is float32."""
        gain = np.maximum(1 + _make_shading_basis(xs, ys) @ self.shading_coefficients, _MIN_SHADING_GAIN)
        return np.clip(_make_color_basis(rgb) @ self.color_coefficients * gain, 0, 255).reshape(rgb.shape)


def _make_color_basis(rgb: np.ndarray) -> np.ndarray:
    """Return (H * W, 13) terms: the constant, and each channel, square, product with another channel, and cube."""
    channels = rgb.reshape(-1, 3).T.astype(np.float32) / _MID_LEVEL - 1
    products = channels * np.roll(channels, 1, axis=0)
    return np.concatenate([np.ones_like(channels[:1]), channels, channels**2, products, channels**2 * channels]).T


def _make_shading_basis(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    basis_x = np.polynomial.legendre.legvander(xs, _SHADING_DEGREE).astype(np.float32)
    basis_y = np.polynomial.legendre.legvander(ys, _SHADING_DEGREE).astype(np.float32)
    return np.stack([np.outer(basis_y[:, j], basis_x[:, i]).ravel() for i, j in _SHADING_ORDERS], axis=1)


def make_unit_coordinates(pixel_count: int) -> np.ndarray:
    """Return pixel centers scaled to (-1, 1)."""
    return (np.arange(pixel_count) + 0.5) * 2 / pixel_count - 1


def _solve_ridge(basis: np.ndarray, targets: np.ndarray, weights: np.ndarray, regularization: float) -> np.ndarray:
    weighted = basis.T * weights
    return np.linalg.solve(weighted @ basis + regularization * np.eye(basis.shape[1]), weighted @ targets)


def measure_color_shift(photo: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the mean CIE76 color difference of a downsampled pair."""
    difference = _convert_to_lab(photo[::2, ::2]) - _convert_to_lab(ground_truth[::2, ::2])
    return float(np.linalg.norm(difference, axis=2).mean())


def measure_hue_shift(photo: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the median distance in the CIELAB a*b* plane, at a scale that averages out moiré."""
    observed, reference = (
        _convert_to_lab(cv2.resize(rgb, _HUE_GRID_SIZE, interpolation=cv2.INTER_AREA)) for rgb in (photo, ground_truth)
    )
    return float(np.median(np.linalg.norm((observed - reference)[..., 1:], axis=2)))


def _convert_to_lab(rgb: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)


def measure_pattern_strength(
    photo: np.ndarray, ground_truth: np.ndarray, patch_size: int, patches_per_axis: int
) -> float:
    """Return the strength of moiré and noise, as the median RMS residual of a grid of patches, in 8-bit levels.

    Each patch of `photo` is regressed on sharp and blurred copies of `ground_truth` and on two linear ramps.
    """
    padded_size = min(patch_size + 2 * _PATCH_MARGIN_PX, *photo.shape[:2])
    margin = min(_PATCH_MARGIN_PX, padded_size // 4)
    inner = slice(margin, padded_size - margin)
    tops, lefts = (np.linspace(0, length - padded_size, patches_per_axis).astype(int) for length in photo.shape[:2])

    def stack_patches(image: np.ndarray) -> np.ndarray:
        patches = [image[top : top + padded_size, left : left + padded_size] for top in tops for left in lefts]
        return np.concatenate(patches).astype(np.float32)

    def flatten_patches(stacked: np.ndarray) -> np.ndarray:
        patches = stacked.reshape(-1, padded_size, padded_size, 3)[:, inner, inner]
        return patches.transpose(0, 3, 1, 2).reshape(len(patches), 3, -1)

    reference = stack_patches(ground_truth)
    narrow_blur, wide_blur = (cv2.GaussianBlur(reference, (0, 0), sigma) for sigma in _PATCH_BLUR_SIGMAS_PX)
    basis_images = map(flatten_patches, (reference, narrow_blur, wide_blur, narrow_blur * narrow_blur / 255))
    ramps = np.indices((padded_size - 2 * margin,) * 2, np.float32).reshape(2, -1)
    basis = np.stack(np.broadcast_arrays(*basis_images, *ramps), axis=2)  # (patches, channels, terms, pixels)
    basis = basis - basis.mean(axis=-1, keepdims=True)
    observed = flatten_patches(stack_patches(photo))[:, :, None]
    observed = observed - observed.mean(axis=-1, keepdims=True)
    gram = basis @ basis.mT + _PATCH_REGULARIZATION * np.eye(basis.shape[2])
    coefficients = np.linalg.solve(gram, basis @ observed.mT)
    residual = observed - coefficients.mT.astype(np.float32) @ basis
    return float(np.median(np.sqrt(np.square(residual).mean(axis=(1, 2, 3)))))
