"""Detect a reflection, or a cross-fade to an image that is not among the sources, from the spectrum of the residual.

In-camera processing follows the source's edges, so regression on filtered copies of the ground truth removes it. Of
what remains, moiré is narrowband and noise is white, whereas a natural image has energy at all low frequencies and far
less at high ones.
"""

import math
from functools import lru_cache

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from uhdm_tools.geometry.box import Box
from uhdm_tools.quality.color_model import RGB_TO_OPPONENT
from uhdm_tools.quality.fault import CheckScores, Fault, find_dominant_component, make_fault, scale_box
from uhdm_tools.quality.measurements import PairMeasurements

_MAX_PIXELS = 75_000
_ANTIALIAS_SIGMA_PX = 0.4  # In output pixels.
_TILE_SIZE = 24

# In cycles per tile.
_MAX_SIGNAL_FREQUENCY = 4
_MIN_NOISE_FREQUENCY = 5.5
_MAX_FREQUENCY = 8
_RAY_FREQUENCIES = np.arange(2, 8)
_RAY_COUNT = 12
_REFERENCE_FREQUENCY = 4  # Amplitudes are weighted by their frequency over this.

_NARROW_BLUR_SIGMA_PX = 1.1
_WIDE_BLUR_SIGMA_PX = 2.5
_REGULARIZATION = 0.1
_IRLS_ITERATIONS = 2
_CAUCHY_SCALE_FACTOR = 3  # Times the tile's median residual power.

# A tile's evidence is the amplitude of its texture and of its edges, less an allowance per unit of each other cause.
_EDGE_WEIGHT = 0.55
_RED_BLUE_WEIGHT = 0.2
_SOURCE_TEXTURE_ALLOWANCE = 0.025
_COLOR_MOIRE_ALLOWANCE = 0.45  # Of the green-magenta amplitude.
_GRAY_MOIRE_ALLOWANCE = 0.27  # Of the strongest single frequency.
_NOISE_ALLOWANCE = 1.25

_SCORED_TILE_FRACTION = 0.06
_MAX_SCORE = 0.3
_MAX_REFLECTION_EXTENT = 0.35  # Of the tiles.
_MAX_REFLECTION_SHARPNESS = 0.27  # The amplitude at high frequencies over that at low ones.


def check_blind_cross_fade(pair: PairMeasurements, scores: CheckScores) -> Fault | None:
    """Detect broadband low-frequency residual over a large part of the frame."""
    scale = min(1.0, (_MAX_PIXELS / (pair.residual.size / 3)) ** 0.5)
    photo, ground_truth, residual = (_resize_to_opponent(rgb, scale) for rgb in (*pair.coarse_rgb, pair.residual))
    if min(residual.shape[1:]) < _TILE_SIZE:
        return None
    planes = np.concatenate([residual, _make_basis_images(ground_truth[0], photo - residual)])
    step = _TILE_SIZE // 2
    tiles = sliding_window_view(planes, (_TILE_SIZE, _TILE_SIZE), axis=(1, 2))[:, ::step, ::step]
    dft_matrix, frequency = _make_dft_matrix()
    spectra = (tiles.reshape(len(planes), -1, _TILE_SIZE**2) @ dft_matrix).swapaxes(0, 1)  # (tiles, planes, 2 * F)
    residual_spectra, basis_spectra = spectra[:, :3], spectra[:, 3:]
    amplitudes = _compute_amplitudes(_regress_out(residual_spectra, basis_spectra))
    brightness, red_blue, green_magenta = np.moveaxis(amplitudes, 1, 0)

    def compute_low_band_median(values: np.ndarray) -> np.ndarray:
        return np.median(values[:, frequency <= _MAX_SIGNAL_FREQUENCY], axis=1)

    def measure_edges(values: np.ndarray) -> np.ndarray:
        # An edge has energy along a whole ray of the spectrum, whereas moiré has a few isolated peaks.
        return np.sort(values[:, _find_ray_bins()], axis=2)[..., 1].max(axis=1)

    texture = compute_low_band_median(brightness)
    noise = np.median(brightness[:, frequency > _MIN_NOISE_FREQUENCY], axis=1)
    evidence = texture + _EDGE_WEIGHT * measure_edges(brightness) + _RED_BLUE_WEIGHT * compute_low_band_median(red_blue)
    evidence -= _SOURCE_TEXTURE_ALLOWANCE * measure_edges(_compute_amplitudes(basis_spectra[:, 0]))
    evidence -= _COLOR_MOIRE_ALLOWANCE * compute_low_band_median(green_magenta)
    evidence -= _GRAY_MOIRE_ALLOWANCE * brightness.max(axis=1) + _NOISE_ALLOWANCE * noise
    strongest = np.argsort(-evidence)[: math.ceil(_SCORED_TILE_FRACTION * len(evidence))]
    scores["blend"] = float(evidence[strongest].mean())
    scores["blend_extent"] = float((evidence > _MAX_SCORE / 2).mean())
    scores["blend_sharpness"] = float(np.median(noise[strongest] / (texture[strongest] + 1e-3)))
    if scores["blend"] <= _MAX_SCORE:
        return None
    if scores["blend_sharpness"] > _MAX_REFLECTION_SHARPNESS or scores["blend_extent"] > _MAX_REFLECTION_EXTENT:
        return Fault("cross-fade", "another image is blended into the whole image, probably by a cross-fade")
    evidence_map = evidence.reshape(tiles.shape[1:3])
    tile_box = find_dominant_component(evidence_map > _MAX_SCORE / 2, evidence_map, _MAX_SCORE)
    cell_box = Box(tile_box.x, tile_box.y, tile_box.width + 1, tile_box.height + 1)  # Tiles overlap by half.
    return make_fault("reflection", scale_box(cell_box, step * pair.size[0] / residual.shape[2], pair.size), pair.size)


def _list_frequencies() -> np.ndarray:
    """Return the (F, 2) frequencies that are analyzed, as (y, x) in cycles per tile."""
    frequencies = np.mgrid[-_MAX_FREQUENCY : _MAX_FREQUENCY + 1, 1 : _MAX_FREQUENCY + 1].reshape(2, -1).T
    radius = np.hypot(*frequencies.T)
    return frequencies[(radius > 1) & (radius <= _MAX_FREQUENCY)]


@lru_cache(maxsize=1)
def _find_ray_bins() -> np.ndarray:
    """Return the (rays, radii) indices of the frequencies nearest to rays from the origin."""
    angles = np.pi * ((np.arange(_RAY_COUNT) + 0.5) / _RAY_COUNT - 0.5)
    points = np.outer(np.exp(1j * angles), _RAY_FREQUENCIES)
    return np.abs(points[..., None] - _list_frequencies() @ (1j, 1)).argmin(axis=2)


@lru_cache(maxsize=1)
def _make_dft_matrix() -> tuple[np.ndarray, np.ndarray]:
    """Return a (pixels, 2 * F) Hann-windowed DFT matrix, cosines then sines, and its F radial frequencies.

    Columns are weighted by frequency, which flattens the 1/f amplitude spectrum of a natural image.
    """
    ky, kx = _list_frequencies().T[..., None, None]
    frequency = np.hypot(kx, ky)
    coordinates = (np.arange(_TILE_SIZE) + 0.5) / _TILE_SIZE
    hann = np.sin(np.pi * coordinates) ** 2
    kernels = np.exp(2j * np.pi * (ky * coordinates[:, None] + kx * coordinates))
    kernels = kernels * np.outer(hann, hann) * frequency / (_REFERENCE_FREQUENCY * _TILE_SIZE)
    kernels = (kernels - kernels.mean(axis=(1, 2), keepdims=True)).reshape(len(kernels), -1)
    return np.concatenate([kernels.real, kernels.imag]).T.astype(np.float32), frequency.ravel()


def _resize_to_opponent(rgb: np.ndarray, scale: float) -> np.ndarray:
    """Return (3, H, W) brightness, red-blue and green-magenta planes, resized by `scale`."""
    opponent = cv2.transform(rgb.astype(np.float32), RGB_TO_OPPONENT)
    blurred = cv2.GaussianBlur(opponent, (0, 0), _ANTIALIAS_SIGMA_PX / scale)
    return np.moveaxis(cv2.resize(blurred, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), 2, 0)


def _make_basis_images(source_brightness: np.ndarray, mapped_planes: np.ndarray) -> np.ndarray:
    """Return regressors for tone curves, blur and subpixel shifts. The color-mapped brightness is first."""
    brightness = mapped_planes[0]
    # The divisors keep each regressor near the range of 8-bit levels.
    squared = brightness * brightness / 128
    cubed = squared * brightness / 256
    blurred = [cv2.GaussianBlur(plane, (0, 0), _NARROW_BLUR_SIGMA_PX) for plane in (*mapped_planes, squared)]
    wide_blur = cv2.GaussianBlur(brightness, (0, 0), _WIDE_BLUR_SIGMA_PX)
    gradients = [cv2.Sobel(blurred[0], -1, dx, 1 - dx) / 4 for dx in (0, 1)]
    return np.stack([*mapped_planes, source_brightness, squared, cubed, *blurred, wide_blur, *gradients])


def _regress_out(spectra: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return each tile's residual after regression on `basis`. IRLS downweights the frequencies of moiré."""
    weighted_basis = basis
    ridge = _REGULARIZATION * np.eye(basis.shape[1], dtype=np.float32)
    for _ in range(_IRLS_ITERATIONS):
        coefficients = np.linalg.solve(weighted_basis @ basis.mT + ridge, weighted_basis @ spectra.mT)
        residual = spectra - coefficients.mT @ basis
        power = np.square(_compute_amplitudes(residual)).mean(axis=1, keepdims=True)
        robust_scale = _CAUCHY_SCALE_FACTOR * np.median(power, axis=2, keepdims=True) + 1e-3
        weighted_basis = basis / np.tile(1 + power / robust_scale, 2)
    return residual


def _compute_amplitudes(spectra: np.ndarray) -> np.ndarray:
    return np.hypot(*np.split(spectra, 2, axis=-1))
