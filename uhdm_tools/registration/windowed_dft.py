"""Hann-windowed DFTs of the tiles of two images, reduced to the spectral products that shift estimation uses.

Arrays are indexed by frequency bin and then by tile, so that arithmetic runs along the longer axis.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_BATCH_PIXELS = 130_000  # One batch of tiles fits in the CPU cache.
_NARROW_SIGMA_BINS = 0.7
_WIDE_SIGMA_BINS = 1.2
_MIN_SMOOTHING_WEIGHT = 1e-3


class DftBasis(NamedTuple):
    """A separable real DFT, restricted to a half plane of low frequencies."""

    kernels: np.ndarray
    """(2 * frequencies per axis, tile size): the windowed cosines, then the windowed negated sines."""
    derivative_kernels: np.ndarray
    """The same sinusoids under the window's derivative."""
    product_indices: np.ndarray
    """(4, bins of the first quadrant): the indices of each bin's cos-cos, cos-sin, sin-cos and sin-sin products."""
    mirrored_count: int
    """The number of leading bins that lie on neither axis, and so have a mirror image in the next quadrant."""
    frequencies: np.ndarray
    """(bins, 2), in cycles per pixel."""
    narrow_smoothing: np.ndarray
    """(bins, bins): a normalized Gaussian average over adjacent bins."""
    wide_smoothing: np.ndarray
    """(bins, bins): a wider Gaussian sum whose weights peak at 1."""


class SpectralProducts(NamedTuple):
    """Arrays of shape (bins, tiles)."""

    photo_power: np.ndarray
    reference_power: np.ndarray
    in_phase: np.ndarray
    """The real part of the cross-power spectrum."""
    quadrature: np.ndarray
    """Its imaginary part."""
    phase_gradient_x: np.ndarray
    phase_gradient_y: np.ndarray
    """The derivative of each bin's phase with respect to a shift of the reference under the window.

    This is the reassigned frequency (Auger and Flandrin, 1995). Much of a bin's power is spectral leakage. With the
    nominal frequency, a straight edge would appear to constrain the shift along itself, and a smooth ramp any shift,
    so both would bias the estimate toward the current alignment.
    """


@lru_cache
def make_dft_basis(tile_size: int, max_frequency: float) -> DftBasis:
    """Return the basis of the bins up to `max_frequency`, in cycles per pixel."""
    max_bin = int(max_frequency * tile_size)
    count_per_axis = max_bin + 1
    positions = np.arange(tile_size) - (tile_size - 1) / 2
    window = np.cos(np.pi * positions / tile_size) ** 2 * (2 / tile_size)
    window_derivative = -np.sin(2 * np.pi * positions / tile_size) * (2 * np.pi / tile_size**2)
    angles = 2 * np.pi * np.outer(np.arange(count_per_axis), positions) / tile_size
    sinusoids = np.concatenate([np.cos(angles), -np.sin(angles)])

    # The window leaks the tile's mean into bins 0 and 1, which are excluded.
    quadrant = [k for k in np.ndindex(count_per_axis, count_per_axis) if max(k) > 1 and np.hypot(*k) <= max_bin + 0.5]
    kx, ky = np.transpose(sorted(quadrant, key=lambda k: min(k) == 0))
    product_indices = np.stack(
        [(kx + x * count_per_axis) * len(sinusoids) + ky + y * count_per_axis for x, y in np.ndindex(2, 2)]
    )
    mirrored_count = int(np.count_nonzero(kx * ky))
    bins = np.concatenate([np.c_[kx, ky], np.c_[kx, -ky][:mirrored_count]])
    narrow_smoothing = _make_bin_smoothing(bins, _NARROW_SIGMA_BINS)
    return DftBasis(
        kernels=(window * sinusoids).astype(np.float32),
        derivative_kernels=(window_derivative * sinusoids).astype(np.float32),
        product_indices=product_indices,
        mirrored_count=mirrored_count,
        frequencies=(bins / tile_size).astype(np.float32),
        narrow_smoothing=narrow_smoothing / narrow_smoothing.sum(axis=1, keepdims=True),
        wide_smoothing=_make_bin_smoothing(bins, _WIDE_SIGMA_BINS),
    )


def compute_spectral_products(photo: np.ndarray, reference: np.ndarray, basis: DftBasis, step: int) -> SpectralProducts:
    """Return the products for tiles `step` pixels apart in two float32 planes of one size, in row-major order."""
    tile_size = basis.kernels.shape[1]
    photo_strips = sliding_window_view(photo, tile_size, axis=0)[::step].mT
    reference_strips = sliding_window_view(reference, tile_size, axis=0)[::step].mT
    row_count, column_count = len(reference_strips), (photo.shape[1] - tile_size) // step + 1
    products = np.empty((len(SpectralProducts._fields), len(basis.frequencies), row_count * column_count), np.float32)
    nominal_x, nominal_y = 2 * np.float32(np.pi) * basis.frequencies.T[..., None]

    def transform_vertically(kernels: np.ndarray, strips: np.ndarray) -> np.ndarray:
        lines = sliding_window_view(kernels @ strips, tile_size, axis=2)[:, :, ::step]
        return lines.swapaxes(0, 1).reshape(-1, tile_size).T

    batch_rows = max(1, _BATCH_PIXELS // (column_count * tile_size**2))
    for top in range(0, row_count, batch_rows):
        rows = slice(top, top + batch_rows)
        output = SpectralProducts(*products[..., rows.start * column_count : rows.stop * column_count])
        photo_lines = transform_vertically(basis.kernels, photo_strips[rows])
        photo_spectra = _transform_horizontally(basis, basis.kernels, photo_lines)
        reference_lines = transform_vertically(basis.kernels, reference_strips[rows])
        reference_spectra = _transform_horizontally(basis, basis.kernels, reference_lines)
        output.photo_power[:] = np.add(*np.square(photo_spectra))
        output.in_phase[:] = np.add(*(photo_spectra * reference_spectra))
        output.quadrature[:] = np.subtract(*(photo_spectra[::-1] * reference_spectra))
        output.reference_power[:] = reference_power = np.add(*np.square(reference_spectra))

        reference_spectra *= 1 / (reference_power + np.float32(1e-12))
        derivative_lines = transform_vertically(basis.derivative_kernels, reference_strips[rows])
        for phase_gradient, nominal, kernels, lines in (
            (output.phase_gradient_x, nominal_x, basis.derivative_kernels, reference_lines),
            (output.phase_gradient_y, nominal_y, basis.kernels, derivative_lines),
        ):
            correction = np.subtract(*(_transform_horizontally(basis, kernels, lines) * reference_spectra[::-1]))
            np.add(correction, nominal, out=phase_gradient)
    return SpectralProducts(*products)


def _make_bin_smoothing(bins: np.ndarray, sigma: float) -> np.ndarray:
    """Return Gaussian weights between all (n, 2) `bins`. A bin and its negation are equivalent for a real image."""
    direct = ((bins[:, None] - bins) ** 2).sum(axis=2)
    negated = ((bins[:, None] + bins) ** 2).sum(axis=2)
    weights = np.exp(-np.minimum(direct, negated) / (2 * sigma**2)).astype(np.float32)
    weights[weights < _MIN_SMOOTHING_WEIGHT] = 0
    return weights


def _transform_horizontally(basis: DftBasis, kernels: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Return the real and imaginary parts as (2, bins, tiles). Mirrored bins reuse products, which halves the work."""
    cos_cos, cos_sin, sin_cos, sin_sin = (kernels @ lines).reshape(len(kernels) ** 2, -1)[basis.product_indices]
    real, imaginary = spectra = np.empty((2, len(basis.frequencies), cos_cos.shape[1]), np.float32)
    quadrant_count, mirrored_count = len(cos_cos), basis.mirrored_count
    np.subtract(cos_cos, sin_sin, out=real[:quadrant_count])
    np.add(sin_cos, cos_sin, out=imaginary[:quadrant_count])
    np.add(cos_cos[:mirrored_count], sin_sin[:mirrored_count], out=real[quadrant_count:])
    np.subtract(sin_cos[:mirrored_count], cos_sin[:mirrored_count], out=imaginary[quadrant_count:])
    return spectra
