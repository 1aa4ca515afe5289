"""Estimate a photo's blur from its modulation transfer function (MTF) relative to the ground truth."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from uhdm_tools.registration.shift_estimation import TileComparison

# Frequencies are in cycles per pixel.
_MAX_GAUSSIAN_FREQUENCY = 0.25  # Below this, the MTF of any blur is approximately Gaussian.
_MAX_BASELINE_FREQUENCY = 0.09

_SIGMA_GRID_PX = np.append(np.arange(0, 2.6, 0.05), 3.0)
_TEMPLATE_ANGLE_COUNT = 8
_MIN_LOG_MTF = -20  # Prevents float32 underflow.
_MIN_TEMPLATE_Z_SCORE = 12.0
_MTF_ERROR_FLOOR = 0.03  # Relative to the MTF's maximum.

_WEDGE_COUNT = 12
_WEDGE_MIN_COSINE = 0.94  # Within 20 degrees.
_WEDGE_RELATIVE_BANDWIDTH = 1 / 6
_WEDGE_VARIANCE_INFLATION = 8
_WEDGE_MARGIN_STDS = 2
_MIN_WEDGE_MTF = 0.4  # Of the best direction, relative to the low-frequency baseline.


class BlurSigmas(NamedTuple):
    """The standard deviations of an anisotropic Gaussian blur along its principal axes, in pixels."""

    major: float
    minor: float


def estimate_blur_sigmas(comparison: TileComparison) -> BlurSigmas | None:
    """Fit a Gaussian MTF by matched filtering. The result is in the compared images' pixels.

    Returns:
        None if the signal is too weak. A coarser pyramid level may then succeed.
    """
    is_low = np.hypot(*comparison.frequencies.T) < _MAX_GAUSSIAN_FREQUENCY
    mtf, mtf_error = comparison.transfer[is_low], comparison.transfer_error[is_low]
    sigmas, templates = _make_gaussian_templates(comparison.frequencies[is_low].tobytes())
    weights = _compute_mtf_weights(mtf, mtf_error).astype(np.float32)
    z_scores = templates @ (weights * mtf) / np.sqrt(np.square(templates) @ weights + 1e-12)
    return BlurSigmas(*sigmas[z_scores.argmax()].tolist()) if z_scores.max() > _MIN_TEMPLATE_Z_SCORE else None


def measure_mtf_isotropy(comparison: TileComparison, frequency: float) -> float:
    """Return an upper bound on the ratio of the lowest to the highest directional MTF near `frequency` (cycles/px).

    Linear motion blur has an MTF zero at the inverse of its length, which in-camera sharpening cannot restore. The
    result is 1 if the signal is too weak.
    """
    frequency_x, frequency_y = comparison.frequencies.T
    radius, angle = np.hypot(frequency_x, frequency_y), np.arctan2(frequency_y, frequency_x)
    mtf = comparison.transfer
    weights = _compute_mtf_weights(mtf, comparison.transfer_error)
    baseline = np.average(mtf, weights=weights * (radius < _MAX_BASELINE_FREQUENCY))

    wedge_angles = np.arange(_WEDGE_COUNT)[:, None] * np.pi / _WEDGE_COUNT
    is_in_direction = np.abs(np.cos(angle - wedge_angles)) > _WEDGE_MIN_COSINE
    wedge_weights = weights * is_in_direction * (np.abs(radius / frequency - 1) < _WEDGE_RELATIVE_BANDWIDTH)
    total_weights = wedge_weights.sum(axis=1) + 1e-9
    wedge_mtf = wedge_weights @ mtf / total_weights
    margin = _WEDGE_MARGIN_STDS * np.sqrt(_WEDGE_VARIANCE_INFLATION / total_weights)
    lowest, highest = (wedge_mtf + margin).min(), (wedge_mtf - margin).max()
    return float(lowest / highest) if highest > _MIN_WEDGE_MTF * baseline > 0 else 1.0


@lru_cache(maxsize=1)
def _make_gaussian_templates(frequency_bytes: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, 2) major and minor sigmas, and their (N, F) MTFs at F frequencies, passed as bytes to be hashable."""
    frequency_x, frequency_y = np.frombuffer(frequency_bytes, np.float32).reshape(-1, 2).T
    angles = np.arange(_TEMPLATE_ANGLE_COUNT) * np.pi / _TEMPLATE_ANGLE_COUNT
    grid = np.stack(np.meshgrid(_SIGMA_GRID_PX, _SIGMA_GRID_PX[::2], angles), axis=-1).reshape(-1, 3)
    grid = grid[grid[:, 0] >= grid[:, 1]].astype(np.float32)
    major, minor, angle = grid.T[..., None]
    major_frequency = frequency_x * np.cos(angle) + frequency_y * np.sin(angle)
    minor_frequency = frequency_y * np.cos(angle) - frequency_x * np.sin(angle)
    log_mtf = -2 * np.pi**2 * ((major * major_frequency) ** 2 + (minor * minor_frequency) ** 2)
    return grid[:, :2], np.exp(np.maximum(log_mtf, _MIN_LOG_MTF))


def _compute_mtf_weights(mtf: np.ndarray, mtf_error: np.ndarray) -> np.ndarray:
    """Return inverse variances, with a floor on the error so that no single frequency dominates."""
    return 1 / (mtf_error**2 + (_MTF_ERROR_FLOOR * mtf.max()) ** 2)
