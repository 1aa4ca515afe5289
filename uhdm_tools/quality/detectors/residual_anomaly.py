"""Score small differences between a photo and its ground truth, such as a pointer or a changed line of text.

The block DCT of the residual is compared, frequency by frequency, with that of neighboring blocks. Moiré is narrowband
and varies slowly between blocks, whereas a pointer is broadband and localized.
"""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.registration.pyramid import SRGB_TO_LINEAR, compute_quantization_step, downsample
from uhdm_tools.registration.shift_estimation import sum_gaussian_window

BLOCK_SIZE = 16
_DCT_ORDER_COUNT = 10  # Along each axis: up to 0.3 cycles per pixel.
_LEAKAGE_SIGMA_BINS = 1.5
_MIN_LEAKAGE = 1e-3
_UNIFORM_LEAKAGE = 0.15

# A block's power is its sum of squared DCT coefficients, in 8-bit levels.
_TEXTURED_POWER = 1e3  # Also the weight of the prior on a block's gain.
_TEXTURED_QUANTILE = 0.9
_GAIN_SIGMA_BLOCKS = 3.0
_GAIN_PRIOR_WEIGHT = 0.05
_MIN_LOCAL_GAIN = 0.3
_RELATIVE_GAIN_RANGE = (0.75, 1.33)

# The residual power that imperfect modeling leaves, as a fraction of the ground truth's.
_DEFAULT_MODEL_ERROR = 0.05
_MODEL_ERROR_RANGE = (0.035, 0.1)
_BACKGROUND_SIGMA_BLOCKS = 2.0
_LOG_POWER_FLOOR = 0.3
_ARITHMETIC_PER_GEOMETRIC_MEAN = 3.56  # For a chi-squared variable with 1 degree of freedom.
_MIN_VISIBLE_AMPLITUDE = 2.5

# Rescoring of the most anomalous blocks.
_MIN_CANDIDATE_SCORE = 0.45
_MAX_CANDIDATE_COUNT = 200
_CONTEXT_PX = 4
_BASIS_BLUR_SIGMAS_PX = (0.8, 1.6)
_REGULARIZATION = 1e-3
_MIN_CHROMA_POWER_RATIO = 8  # Of a block whose edges are mostly in hue.
_CHROMA_MODEL_ERROR = 0.01
_MAX_MISSING_GAIN = 0.35
_MIN_MISSING_POWER = 3e3


class BlockDct(NamedTuple):
    """The orthonormal DCT-II of each block of a plane."""

    coefficients: np.ndarray
    """(rows, columns, F), without the mean and the two lowest frequencies."""
    means: np.ndarray
    """(rows, columns)"""


class _DctTables(NamedTuple):
    matrix: np.ndarray
    """(orders, BLOCK_SIZE)"""
    bin_indices: np.ndarray
    """The F retained bins of the flattened 2-D transform."""
    leakage: np.ndarray
    """(F, F) Gaussian smoothing between nearby frequencies."""


@lru_cache(maxsize=1)
def _make_dct_tables() -> _DctTables:
    coordinates, orders = np.arange(BLOCK_SIZE) + 0.5, np.arange(_DCT_ORDER_COUNT)
    norms = np.sqrt(np.where(orders, 2, 1) / BLOCK_SIZE)
    matrix = np.cos(np.pi * np.outer(orders, coordinates) / BLOCK_SIZE) * norms[:, None]
    bins = np.indices((_DCT_ORDER_COUNT, _DCT_ORDER_COUNT)).reshape(2, -1).T
    indices = np.flatnonzero((bins.sum(axis=1) > 1) & (np.hypot(*bins.T) < _DCT_ORDER_COUNT))
    leakage = np.exp(-((bins[indices, None] - bins[indices]) ** 2).sum(axis=2) / (2 * _LEAKAGE_SIGMA_BINS**2))
    leakage[leakage < _MIN_LEAKAGE] = 0
    return _DctTables(matrix.astype(np.float32), indices, (leakage / leakage.sum(axis=0)).astype(np.float32))


def compute_block_dct(plane: np.ndarray) -> BlockDct:
    """Transform an (H, W) plane. A partial last row or column of blocks overlaps its neighbor, to cover the border."""
    matrix, bin_indices, _ = _make_dct_tables()
    height, width = plane.shape
    rows, columns = -(-height // BLOCK_SIZE), -(-width // BLOCK_SIZE)
    complete_rows, remainder = height // BLOCK_SIZE, width % BLOCK_SIZE
    vertical = np.empty((rows, _DCT_ORDER_COUNT, columns * BLOCK_SIZE), np.result_type(matrix, plane))
    strips = plane[: complete_rows * BLOCK_SIZE].reshape(complete_rows, BLOCK_SIZE, width)
    np.matmul(matrix, strips, out=vertical[:complete_rows, :, :width])
    vertical[complete_rows:, :, :width] = matrix @ plane[-BLOCK_SIZE:]
    if remainder:
        vertical[..., -BLOCK_SIZE:] = vertical[..., width - BLOCK_SIZE : width]
    spectra = (vertical.reshape(-1, BLOCK_SIZE) @ matrix.T).reshape(rows, _DCT_ORDER_COUNT, columns, _DCT_ORDER_COUNT)
    spectra = spectra.transpose(0, 2, 1, 3).reshape(rows, columns, -1)
    return BlockDct(spectra.take(bin_indices, axis=2), spectra[..., 0] / BLOCK_SIZE)


def dot_blocks(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (rows, columns) dot products of two (rows, columns, F) arrays."""
    return np.einsum("ijk,ijk->ij", first, second)


def compute_anomaly_map(
    photo: np.ndarray, ground_truth: np.ndarray, ground_truth_rgb: np.ndarray, level: int
) -> np.ndarray:
    """Return each block's mean of log(1 + residual power / expected power) over frequencies.

    Args:
        photo: (H, W) linear intensity.
        ground_truth: (H, W) linear intensity.
        ground_truth_rgb: uint8 sRGB, `2**level` times as large.

    Returns:
        (ceil(H / BLOCK_SIZE), ceil(W / BLOCK_SIZE)) scores.
    """
    observed, means = compute_block_dct(photo)
    reference = compute_block_dct(ground_truth).coefficients
    # Moiré and noise grow with linear intensity, but are nearly uniform in 8-bit levels.
    quantization_step = compute_quantization_step(means)[..., None]
    observed /= quantization_step
    reference /= quantization_step

    reference_power, relative_gain = _match_gains(observed, reference)
    residual = observed - reference
    residual_power = np.square(residual)
    expected_power = _predict_residual_power(residual_power, reference, reference_power)
    anomaly = np.log(1 + residual_power / expected_power).mean(axis=2)

    min_score = max(_MIN_CANDIDATE_SCORE, np.sort(anomaly, axis=None)[-_MAX_CANDIDATE_COUNT:][0])
    candidates = np.nonzero(anomaly > min_score)
    if len(candidates[0]):
        origins = np.minimum(np.multiply(candidates, BLOCK_SIZE).T, np.subtract(ground_truth.shape, BLOCK_SIZE))
        basis = _make_basis_spectra(ground_truth_rgb, level, origins)
        # The brightness that a camera gives to an edge in hue alone is hard to predict, so more error is expected.
        chroma_power = np.square((basis[:, 1:3] - basis[:, :1]) / quantization_step[candidates][:, None]).mean(axis=1)
        is_chroma_edge = chroma_power.sum(axis=1) > _MIN_CHROMA_POWER_RATIO * reference_power[candidates]
        chroma_error = _CHROMA_MODEL_ERROR * is_chroma_edge[:, None] * (chroma_power @ _make_dct_tables().leakage)
        rescored = _score_after_regression(residual[candidates], expected_power[candidates] + chroma_error, basis)
        # The regression would also explain texture that is absent from the photo, so those blocks keep their score.
        is_textured = reference_power[candidates] > _MIN_MISSING_POWER
        is_missing = (relative_gain[candidates] < _MAX_MISSING_GAIN) & is_textured & ~is_chroma_edge
        anomaly[candidates] = np.where(is_missing, anomaly[candidates], rescored)
    return anomaly


def _match_gains(observed: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale `reference` in place: per frequency for blur and sharpening, then per block for shading and tone.

    Returns:
        Each block's reference power after the first scaling, and its unclipped gain relative to its neighbors'.
    """
    weights = 1 / (dot_blocks(observed, observed) + dot_blocks(reference, reference) + _TEXTURED_POWER)
    weighted = reference * weights[..., None]
    reference *= np.einsum("ijk,ijk->k", observed, weighted) / (np.einsum("ijk,ijk->k", reference, weighted) + 1e-9)

    cross_power, reference_power = dot_blocks(observed, reference), dot_blocks(reference, reference)
    local_cross_power = sum_gaussian_window(cross_power * weights, _GAIN_SIGMA_BLOCKS) + _GAIN_PRIOR_WEIGHT
    local_power = sum_gaussian_window(reference_power * weights, _GAIN_SIGMA_BLOCKS) + _GAIN_PRIOR_WEIGHT
    local_gain = np.maximum(local_cross_power / local_power, _MIN_LOCAL_GAIN)
    relative_gain = (cross_power + _TEXTURED_POWER * local_gain) / (reference_power + _TEXTURED_POWER) / local_gain
    reference *= (np.clip(relative_gain, *_RELATIVE_GAIN_RANGE) * local_gain)[..., None]
    return reference_power, relative_gain


def _predict_residual_power(
    residual_power: np.ndarray, reference: np.ndarray, reference_power: np.ndarray
) -> np.ndarray:
    """Return the (rows, columns, F) power expected without a fault: background, model error and a visibility floor."""
    leakage = _make_dct_tables().leakage
    texture_power = np.square(reference) @ (leakage + np.float32(_UNIFORM_LEAKAGE / len(leakage)))
    is_textured = reference_power >= max(float(np.quantile(reference_power, _TEXTURED_QUANTILE)), _TEXTURED_POWER)
    model_error = _DEFAULT_MODEL_ERROR
    if is_textured.any():
        model_error = float(np.median(residual_power[is_textured].sum(axis=1) / texture_power[is_textured].sum(axis=1)))
    texture_power *= np.float32(np.clip(model_error, *_MODEL_ERROR_RANGE))

    # The geometric mean is robust to the few blocks that a fault covers.
    log_sum = sum_gaussian_window(np.log(residual_power + np.float32(_LOG_POWER_FLOOR)), _BACKGROUND_SIGMA_BLOCKS)
    window_sum = sum_gaussian_window(np.ones_like(reference_power), _BACKGROUND_SIGMA_BLOCKS)
    background_power = np.exp(log_sum / window_sum[..., None]) * np.float32(_ARITHMETIC_PER_GEOMETRIC_MEAN)
    return background_power + texture_power + np.float32(_MIN_VISIBLE_AMPLITUDE**2)


def _make_basis_spectra(rgb: np.ndarray, level: int, origins: np.ndarray) -> np.ndarray:
    """Return (N, 10, F) regressors for the blocks at (N, 2) `origins`, each (y, x) in pixels of `level`.

    They are green, red and blue, followed by terms for blur, tone curves and subpixel shifts.
    """
    scale, padded_size = 2**level, BLOCK_SIZE + 2 * _CONTEXT_PX
    offsets = np.arange(-_CONTEXT_PX * scale, (BLOCK_SIZE + _CONTEXT_PX) * scale)
    ys, xs = (np.clip(origins[:, [axis]] * scale + offsets, 0, rgb.shape[axis] - 1) for axis in (0, 1))
    stacked_patches = rgb[ys[:, :, None], xs[:, None]].reshape(-1, len(offsets), 3)
    red, green, blue = cv2.split(downsample(cv2.LUT(stacked_patches, SRGB_TO_LINEAR), level))
    narrow_blur, wide_blur = (cv2.GaussianBlur(green, (0, 0), sigma) for sigma in _BASIS_BLUR_SIGMAS_PX)
    tone_curves = np.sqrt(green), np.sqrt(narrow_blur), green * green
    gradients = [cv2.Sobel(narrow_blur, -1, dx, 1 - dx) for dx in (0, 1)]
    planes = np.stack([green, red, blue, narrow_blur, wide_blur, *tone_curves, *gradients])
    blocks = planes.reshape(-1, padded_size, padded_size)[:, _CONTEXT_PX:-_CONTEXT_PX, _CONTEXT_PX:-_CONTEXT_PX]
    coefficients = compute_block_dct(blocks.reshape(-1, BLOCK_SIZE)).coefficients
    return coefficients.reshape(len(planes), len(origins), -1).swapaxes(0, 1)


def _score_after_regression(residual: np.ndarray, expected_power: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return each block's anomaly score after regressing out `basis`, which cannot represent a pointer."""
    target = (residual / np.sqrt(expected_power)).astype(float)[..., None]
    basis = basis / np.sqrt(expected_power)[:, None]
    basis = basis / (np.linalg.norm(basis, axis=2, keepdims=True) + 1e-3).astype(float)
    coefficients = np.linalg.solve(basis @ basis.mT + _REGULARIZATION * np.eye(basis.shape[1]), basis @ target)
    return np.log1p(np.square(target - basis.mT @ coefficients)).mean(axis=(1, 2))
