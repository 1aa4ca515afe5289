"""Subpixel shifts between two images, per tile, by weighted least squares on the cross-power spectrum's phase.

Moiré occupies only a few frequencies of any one tile, so weighting each frequency by its inverse noise power rejects
it and recovers texture that is far fainter, as in maximum-likelihood generalized cross-correlation (Knapp and Carter,
1976). Blur and gain change amplitudes while shifts change phases, so neither biases the other.

The model of each bin is `photo = tile gain * transfer function * shifted reference + noise`.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.registration.pyramid import compute_quantization_step
from uhdm_tools.registration.windowed_dft import DftBasis, SpectralProducts, compute_spectral_products, make_dft_basis

MAX_FREQUENCY = 0.36
"""In cycles per pixel. After downsampling, higher frequencies are mostly aliased."""

_HANN_NOISE_BANDWIDTH = 1.5  # In bins, per axis.
_WINDOW_REDUNDANCY = 3.8  # A Hann window spreads each independent frequency over this many bins.
_MIN_WINDOW_WEIGHT = 1e-3

# The noise model.
_NOISE_FLOOR = 0.02  # RMS, on the scale from 0 to 255.
_INITIAL_NOISE_FRACTION = 0.1  # Of the reference's power.
_MIN_NOISE_FRACTION = 1e-3  # Of the reference's power. Without it, a saturated tile would appear noise-free.
_MODEL_ERROR_FRACTION = 0.1  # Of a bin's amplitude.
_NOISE_SIGMA_TILES = 0.8  # The neighborhood that has a common noise spectrum.
_TRANSFER_MARGIN = 1.5  # Standard errors subtracted from the transfer function before it is used as a weight.

# The gain model.
_GAIN_SIGMA_TILES = 2.5  # The neighborhood whose gain is a tile's prior mean.
_GAIN_PRIOR_FRACTION = 0.3  # The prior's standard deviation, relative to its mean.
_GAIN_OUTLIER_Z_SCORE = 3

_APERTURE_EIGENVALUE_RATIO = 0.01  # Below this ratio of eigenvalues, a tile is a single straight edge.
_APERTURE_RAMP_START = 0.3  # Of that ratio.
_SYSTEMATIC_ERROR_PX = 0.03  # Tone curves and subpixel layouts can shift even a sharp tile by this much.
_FULL_WEIGHT_SNR = 10  # The expected SNR at which a tile counts fully in the mean correlation.
_CORRELATION_PSEUDOCOUNT = 5  # Uncorrelated tiles added to that mean.


@dataclass(frozen=True)
class TileComparison:
    """The result of `estimate_tile_shifts`. Per-tile arrays are indexed by tile row and column."""

    shift: np.ndarray
    """(rows, columns, 2), in pixels: the photo at p matches the reference at p + shift."""
    information: np.ndarray
    """(rows, columns, 2, 2): the inverse covariance of each shift."""
    correlation: float
    """The mean of `tile_correlations`, weighted by expected SNR."""
    tile_correlations: np.ndarray
    """(rows, columns): the noise-weighted correlation of each tile."""
    detail: np.ndarray
    """(rows, columns): the reference's RMS detail, in 8-bit sRGB codes if it was given in linear intensity."""
    structure: np.ndarray
    """(rows, columns, 2, 2): the reference's structure tensor."""
    frequencies: np.ndarray
    """(bins, 2), in cycles per pixel."""
    transfer: np.ndarray
    """(bins,): the modulation transfer function from the reference to the photo."""
    transfer_error: np.ndarray
    """(bins,): its standard error."""


class _AmplitudeModel(NamedTuple):
    weights: np.ndarray
    """(bins, tiles): the inverse noise power, or 0 for unusable tiles."""
    transfer: np.ndarray
    transfer_error: np.ndarray
    transfer_lower_bound: np.ndarray
    cross_power: np.ndarray
    """Per tile: the weighted in-phase power."""
    snr: np.ndarray
    """Per tile: the signal-to-noise ratio at unit gain, summed over bins."""
    gain: np.ndarray
    weighting_gain: np.ndarray
    """`gain`, or 0 where it is indistinguishable from noise."""


def estimate_tile_shifts(
    photo: np.ndarray,
    reference: np.ndarray,
    is_usable: np.ndarray,
    tile_size: int,
    step: int,
    max_frequency: float = MAX_FREQUENCY,
) -> TileComparison:
    """Estimate each tile's shift and its inverse covariance. The estimate is linearized, so shifts must be small.

    Args:
        photo: A float32 plane, scaled from 0 to 255.
        reference: The warped source, of the same size and scale.
        is_usable: A (tile rows, tile columns) mask. Other tiles get zero information.
        tile_size: The edge length of a tile, in pixels.
        step: The stride between tiles, in pixels.
        max_frequency: The highest frequency used, in cycles per pixel.
    """
    basis, grid_shape = make_dft_basis(tile_size, max_frequency), is_usable.shape
    products = compute_spectral_products(photo, reference, basis, step)
    redundancy = _WINDOW_REDUNDANCY * max(1.0, (0.5 * tile_size / step) ** 2)  # Overlapping tiles add to it.
    model = _fit_amplitude_model(products, is_usable, basis, tile_size, step, redundancy)
    shift, information, structure = _solve_shifts(products, model, redundancy)

    weighted_photo_power = _sum_products(products.photo_power, model.weights).reshape(grid_shape)
    tile_correlations = model.cross_power / np.sqrt(model.snr * weighted_photo_power + 1e-12)
    # A tile counts if its detail should be visible in the photo, whether or not it is.
    typical_gain = np.average(model.gain, weights=np.maximum(tile_correlations, 1e-6) ** 2)
    tile_weights = np.minimum(model.snr * typical_gain**2 / _FULL_WEIGHT_SNR, 1)
    correlation = (tile_correlations * tile_weights).sum() / (tile_weights.sum() + _CORRELATION_PSEUDOCOUNT)

    center_values = reference[tile_size // 2 :: step, tile_size // 2 :: step][: grid_shape[0], : grid_shape[1]]
    amplitude = np.sqrt(products.reference_power.sum(axis=0).reshape(grid_shape) * (2 / _HANN_NOISE_BANDWIDTH**2))
    return TileComparison(
        shift=shift,
        information=information,
        correlation=float(correlation),
        tile_correlations=tile_correlations,
        detail=amplitude / compute_quantization_step(np.maximum(center_values, amplitude)),
        structure=structure,
        frequencies=basis.frequencies,
        transfer=model.transfer,
        transfer_error=model.transfer_error,
    )


def sum_gaussian_window(values: np.ndarray, sigma: float) -> np.ndarray:
    """Sum over neighbors along the first two axes, with Gaussian weights that peak at 1 and zero padding."""
    row_count, column_count = values.shape[:2]
    vertical_sums = _make_gaussian_matrix(row_count, sigma) @ values.reshape(row_count, -1)
    sums = _make_gaussian_matrix(column_count, sigma) @ vertical_sums.reshape(row_count, column_count, -1)
    return sums.reshape(values.shape)


def invert_2x2(matrices: np.ndarray) -> np.ndarray:
    """Invert (..., 2, 2) matrices in closed form, which avoids the per-matrix overhead of `np.linalg.inv`."""
    (a, b), (c, d) = np.moveaxis(matrices, (-2, -1), (0, 1))
    return np.stack([d, -b, -c, a], axis=-1).reshape(matrices.shape) / (a * d - b * c)[..., None, None]


def _fit_amplitude_model(
    products: SpectralProducts, is_usable: np.ndarray, basis: DftBasis, tile_size: int, step: int, redundancy: float
) -> _AmplitudeModel:
    """Estimate the noise, the transfer function and the gains in two passes.

    The first pass treats the photo's entire power as noise. The second uses the residual of the first.
    """
    mask, grid_shape = is_usable.astype(np.float32), is_usable.shape
    steps_per_tile = tile_size / step
    noise_floor = np.float32((_NOISE_FLOOR / tile_size) ** 2)

    # The arithmetic is memory-bound, so the (bins, tiles) arrays are reused through `out`.
    power_buffer = np.float32(_INITIAL_NOISE_FRACTION) * products.reference_power
    power_buffer += products.photo_power
    cross_buffer = np.empty_like(power_buffer)

    def fit_pass(noise: np.ndarray, initial_gain: np.ndarray) -> _AmplitudeModel:
        noise += noise_floor
        weights = np.divide(mask.ravel(), noise, out=noise)
        weighted_cross_power = np.multiply(products.in_phase, weights, out=cross_buffer)
        weighted_power = np.multiply(products.reference_power, weights, out=power_buffer)
        transfer, error = _estimate_transfer(weighted_cross_power, weighted_power, initial_gain, basis, redundancy)
        lower_bound = np.maximum(transfer - _TRANSFER_MARGIN * error, 0)
        cross_power = (lower_bound @ weighted_cross_power).reshape(grid_shape)
        snr = (lower_bound**2 @ weighted_power).reshape(grid_shape)
        gain, weighting_gain = _estimate_gains(cross_power, snr, steps_per_tile, redundancy)
        return _AmplitudeModel(weights, transfer, error, lower_bound, cross_power, snr, gain, weighting_gain)

    model = fit_pass(basis.narrow_smoothing @ power_buffer, np.ones(mask.size, np.float32))

    # |photo - amplitude * reference|^2 = (amplitude * reference_power - 2 * in_phase) * amplitude + photo_power
    amplitude = np.multiply(model.transfer_lower_bound[:, None], model.gain.ravel(), out=model.weights)
    explained_power = np.multiply(amplitude, products.reference_power, out=power_buffer)
    residual_power = np.multiply(products.in_phase, np.float32(-2), out=cross_buffer)
    residual_power += explained_power
    residual_power *= amplitude
    residual_power += products.photo_power
    explained_power *= amplitude
    noise = _estimate_noise(np.abs(residual_power, out=residual_power), mask, basis, steps_per_tile, noise_floor)
    cv2.scaleAdd(explained_power, _MODEL_ERROR_FRACTION**2, noise, noise)
    cv2.scaleAdd(products.reference_power, _MIN_NOISE_FRACTION, noise, noise)
    return fit_pass(noise, model.gain.ravel())


def _solve_shifts(
    products: SpectralProducts, model: _AmplitudeModel, redundancy: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each tile's shift, information matrix and structure tensor. Overwrites `products.quadrature`."""
    grid_shape = model.gain.shape
    phase_gradients = (products.phase_gradient_x, products.phase_gradient_y)
    weighted_quadrature = products.quadrature
    weighted_quadrature *= model.weights
    weighted_quadrature *= model.transfer_lower_bound[:, None]
    information_vector = np.stack(
        [_sum_products(weighted_quadrature, gradient).reshape(grid_shape) for gradient in phase_gradients], axis=-1
    )
    information_vector *= (2 / redundancy * model.weighting_gain)[..., None]

    weighted_power = np.multiply(products.reference_power, model.weights, out=weighted_quadrature)
    weighted_power *= np.square(model.transfer_lower_bound)[:, None]
    gradient_product = np.empty_like(weighted_power)
    information, structure = np.empty((2, *grid_shape, 2, 2))
    for i, j in ((0, 0), (0, 1), (1, 1)):
        np.multiply(phase_gradients[i], phase_gradients[j], out=gradient_product)
        for moments, power in ((information, weighted_power), (structure, products.reference_power)):
            moments[..., i, j] = moments[..., j, i] = _sum_products(power, gradient_product).reshape(grid_shape)
    information *= (2 / redundancy * model.weighting_gain**2)[..., None, None]

    shift = np.einsum("...ij,...j->...i", invert_2x2(information + 1e-6 * np.eye(2)), information_vector)
    information = _remove_information_along_edges(information, structure)
    # Adds the systematic error to the covariance, without inverting a matrix that may be singular.
    information = information @ invert_2x2(np.eye(2) + _SYSTEMATIC_ERROR_PX**2 * information)
    return shift, information, structure


def _estimate_transfer(
    cross_power: np.ndarray, reference_power: np.ndarray, gain: np.ndarray, basis: DftBasis, redundancy: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's transfer function and its standard error, from noise-weighted (bins, tiles) powers."""
    precision = basis.wide_smoothing @ (reference_power @ gain**2) + 1e-9
    transfer = basis.wide_smoothing @ (cross_power @ gain) / precision
    return transfer, np.sqrt(redundancy / 4 / precision)


def _estimate_gains(
    cross_power: np.ndarray, snr: np.ndarray, steps_per_tile: float, redundancy: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each tile's gain, shrunk toward its neighborhood's, and the gain by which its shift is weighted.

    The gain of a textureless tile alone is noise, and weighting by it would bias the shift toward zero.
    """
    sigma = _GAIN_SIGMA_TILES * steps_per_tile
    neighborhood_snr = sum_gaussian_window(snr, sigma) + 1e-9
    standard_error = np.sqrt(redundancy / 4 / neighborhood_snr)
    prior_gain = np.maximum(sum_gaussian_window(cross_power, sigma) / neighborhood_snr - standard_error, 0)
    regularization = redundancy / 2 / (_GAIN_PRIOR_FRACTION * prior_gain + 1e-3) ** 2
    gain = np.maximum((cross_power + regularization * prior_gain) / (snr + regularization), 0)
    # Clipped shadows and highlights have zero gain. A tile with a significantly higher gain is not shrunk toward them.
    exceeds_prior = cross_power - _GAIN_OUTLIER_Z_SCORE * np.sqrt(redundancy / 2 * snr) > gain * snr
    gain = np.where(exceeds_prior, cross_power / (snr + 1e-9), gain)
    return gain.astype(np.float32), np.where(exceeds_prior | (prior_gain > 0), gain, 0)


def _estimate_noise(
    residual_power: np.ndarray, mask: np.ndarray, basis: DftBasis, steps_per_tile: float, noise_floor: np.float32
) -> np.ndarray:
    """Return the neighborhood's mean residual spectrum, scaled to each tile's power. Overwrites `residual_power`."""
    tile_power = np.sqrt(residual_power).mean(axis=0) ** 2 + noise_floor
    residual_power *= mask.ravel() / tile_power
    vertical, horizontal = (_make_gaussian_matrix(count, _NOISE_SIGMA_TILES * steps_per_tile) for count in mask.shape)
    row_sums = (residual_power.reshape(-1, len(horizontal)) @ horizontal).reshape(-1, *mask.shape)
    np.matmul(vertical, row_sums, out=residual_power.reshape(row_sums.shape))
    noise = np.matmul(basis.narrow_smoothing, residual_power, out=row_sums.reshape(residual_power.shape))
    noise *= tile_power / np.maximum(vertical @ mask @ horizontal, _MIN_WINDOW_WEIGHT).ravel()
    return noise


def _remove_information_along_edges(information: np.ndarray, structure: np.ndarray) -> np.ndarray:
    """Reduce the smaller eigenvalue of tiles that contain a single straight edge (the aperture problem).

    Quantization noise in the reference would otherwise appear to constrain the shift along the edge.
    """
    min_information, max_information = _compute_eigenvalues(information)
    min_structure, max_structure = _compute_eigenvalues(structure)
    isotropy = min_structure / (_APERTURE_EIGENVALUE_RATIO * max_structure + 1e-12)
    retained = np.maximum(min_information - _APERTURE_EIGENVALUE_RATIO * max_information, 0)
    retained = retained * np.clip(isotropy - _APERTURE_RAMP_START, 0, 1)
    along_edge = max_information[..., None, None] * np.eye(2) - information
    reduction = (min_information - retained) / (max_information - min_information + 1e-12)
    return information - along_edge * reduction[..., None, None]


def _compute_eigenvalues(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the smaller and the larger eigenvalue of symmetric (..., 2, 2) matrices."""
    (a, b), (_, d) = np.moveaxis(matrices, (-2, -1), (0, 1))
    mean, half_gap = (a + d) / 2, np.hypot((a - d) / 2, b)
    return mean - half_gap, mean + half_gap


def _sum_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the per-tile dot product of two (bins, tiles) arrays."""
    return np.einsum("kn,kn->n", first, second)


@lru_cache(maxsize=64)
def _make_gaussian_matrix(count: int, sigma: float) -> np.ndarray:
    weights = np.exp(-(np.subtract.outer(np.arange(count), np.arange(count)) ** 2) / (2 * sigma**2))
    weights[weights < _MIN_WINDOW_WEIGHT] = 0
    return weights.astype(np.float32)
