"""Registration of periodic patterns, which fit almost equally well at any multiple of their period.

Only the aperiodic part of a pattern determines the true offset. Periods are complex numbers x + iy, in full-size
pixels.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.geometry.box import Size, get_size, make_grid_points
from uhdm_tools.geometry.homography import make_similarity_homography
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.patch_matching import PatchMatch, match_patch
from uhdm_tools.registration.pyramid import Pyramid, select_level

_HIGH_PASS_KERNEL = (41, 41)

# Period detection by autocorrelation.
_WINDOW_SIZE = 330
_MIN_WINDOW_SIZE = 30
_MIN_CONTRAST = 1.5  # The standard deviation, in gray levels.
_MIN_PEAK_SIMILARITY = 0.72
_SECONDARY_PEAK_FRACTION = 0.8
_MAX_HALF_PERIOD_SIMILARITY = 0.4
_MAX_PERIOD_COUNT = 8
_MAX_PERIOD_RATIO = 1.3  # To the shortest period.

# Patch matching.
_PATCH_RADIUS_PERIODS = 1.5

# Phase correlation.
_CORRELATION_PIXELS = 160_000
_PEAK_SUPPRESSION_RADIUS = 3
_INVERSE_MAP_GRID_SIZE = 48
_TAPER_KERNELS_PER_EDGE = 9
_SPECTRAL_ENVELOPE_KERNEL = (21, 21)
_NOTCH_AMPLITUDE_RATIO = 2  # A frequency this far above the spectral envelope is attenuated by half.


class CorrelationPeak(NamedTuple):
    correction: np.ndarray | None
    """The source-to-source homography that moves the photo to the highest peak, or None if it is at that peak."""
    peak_ratio: float
    """The height of the highest peak over that of the second."""


def find_periods(image: Pyramid) -> list[complex]:
    """Return the shortest translations that leave the image's center nearly unchanged. Most images have none."""
    for level in (image.first_level + 1, image.first_level):
        if periods := _find_plane_periods(image.get_level(level)):
            return [period * 2**level for period in periods]
    return []


def match_pattern(
    photo: Pyramid, photo_periods: list[complex], source: Pyramid, source_periods: list[complex]
) -> PatchMatch:
    """Match the photo's center to the source's, mapping the photo's shortest period to each of `source_periods`."""
    scale_rotations = [period / photo_periods[0] for period in source_periods]
    radius = _PATCH_RADIUS_PERIODS * abs(photo_periods[0])
    return match_patch(photo, _get_center(photo), radius, source, _get_center(source), scale_rotations)


def find_correlation_peak(photo: Pyramid, source: Pyramid, geometry: Geometry) -> CorrelationPeak:
    """Find the best translation and 90 degree rotation of a registered photo on its source.

    This is phase correlation (Kuglin and Hines, 1975), with the pattern's own frequencies suppressed.
    """
    level = max(source.first_level, select_level(math.prod(source.size), _CORRELATION_PIXELS))
    reference, scale = source.get_level(level), 2**level
    observed = _rectify_photo(photo, geometry, get_size(reference), scale)
    dft_size = cv2.getOptimalDFTSize(max(reference.shape) * 5 // 4)
    reference_spectrum = _compute_whitened_spectrum(_taper_detail(reference, np.ones(reference.shape, bool)), dft_size)
    suppression_offsets = np.arange(-_PEAK_SUPPRESSION_RADIUS, _PEAK_SUPPRESSION_RADIUS + 1)
    peaks = []
    for rotation_count in range(4):
        observed_spectrum = _compute_whitened_spectrum(np.rot90(observed, rotation_count), dft_size)
        scores = np.fft.irfft2(reference_spectrum * observed_spectrum.conj(), (dft_size, dft_size))
        for _ in range(2):
            y, x = np.unravel_index(scores.argmax(), scores.shape)
            shift = (np.array([x, y]) + dft_size // 2) % dft_size - dft_size // 2
            peaks.append((float(scores[y, x]), rotation_count, shift))
            scores[np.ix_((y + suppression_offsets) % dft_size, (x + suppression_offsets) % dft_size)] = 0

    peaks.sort(key=lambda peak: -peak[0])
    (best_score, rotation_count, shift), (second_score, _, _) = peaks[:2]
    peak_ratio = best_score / second_score if second_score > 0 else 1.0
    if rotation_count == 0 and np.abs(shift).max() <= 1:
        return CorrelationPeak(None, peak_ratio)
    width, height = get_size(reference)
    rotated_origin = (0, 1j * (width - 1), complex(width - 1, height - 1), height - 1)[rotation_count]
    translation = scale * (rotated_origin + complex(*shift))
    return CorrelationPeak(make_similarity_homography((-1j) ** rotation_count + 0j, translation), peak_ratio)


def _get_center(image: Pyramid) -> complex:
    return complex(*image.size) / 2


def _find_plane_periods(plane: np.ndarray) -> list[complex]:
    """Return the periods of one pyramid level in its own pixels, shortest first."""
    top, left = (max(0, (length - _WINDOW_SIZE) // 2) for length in plane.shape)
    window = plane[top : top + _WINDOW_SIZE, left : left + _WINDOW_SIZE]
    if min(window.shape) < _MIN_WINDOW_SIZE:
        return []
    window = window - cv2.blur(window, _HIGH_PASS_KERNEL)
    max_shift = min(window.shape) // 3
    template = window[max_shift:-max_shift, max_shift:-max_shift]
    if template.std() < _MIN_CONTRAST:
        return []
    similarity = 1 - cv2.matchTemplate(window, template, cv2.TM_SQDIFF) / (2 * np.square(template).sum())
    is_local_maximum = similarity >= cv2.dilate(similarity, np.ones((3, 3)))
    ys, xs = np.nonzero((similarity > _SECONDARY_PEAK_FRACTION * _MIN_PEAK_SIMILARITY) & is_local_maximum)
    # A straight edge matches itself at every shift along it, whereas a pattern does not at half its period.
    half_period_similarities = similarity[(ys + max_shift) // 2, (xs + max_shift) // 2]
    peak_similarities = np.where(half_period_similarities < _MAX_HALF_PERIOD_SIMILARITY, similarity[ys, xs], 0)
    best_similarity = peak_similarities.max(initial=0)
    if not best_similarity > _MIN_PEAK_SIMILARITY:
        return []
    # Moiré can raise a long period above the threshold while the shortest ones stay just below it.
    threshold = min(_MIN_PEAK_SIMILARITY, _SECONDARY_PEAK_FRACTION * best_similarity)
    periods = (xs - max_shift + 1j * (ys - max_shift))[peak_similarities > threshold]
    periods = periods[np.argsort(np.abs(periods), kind="stable")][:_MAX_PERIOD_COUNT]
    return periods[np.abs(periods) < _MAX_PERIOD_RATIO * abs(periods[0])].tolist()


def _rectify_photo(photo: Pyramid, geometry: Geometry, size: Size, scale: int) -> np.ndarray:
    """Return the photo's tapered detail on the pixels of the source downsampled by `scale`, and 0 outside the photo."""
    cell_centers = np.arange(_INVERSE_MAP_GRID_SIZE) + 0.5
    xs, ys = ((cell_centers * length / _INVERSE_MAP_GRID_SIZE - 0.5) * scale for length in size)
    grid_coordinates = np.nan_to_num(geometry.source_to_photo(make_grid_points(xs, ys)))
    coordinates = cv2.resize(grid_coordinates.astype(np.float32), size)
    level = max(photo.first_level, round(np.log2(scale / geometry.compute_scale())))
    rectified = cv2.remap(
        photo.get_level(level), coordinates / 2**level, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return _taper_detail(rectified, cv2.inRange(coordinates, (0, 0), photo.size) > 0)


def _taper_detail(plane: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """High-pass filter `plane`, and fade it smoothly to 0 at the boundary of `mask`.

    With a sharper window, the pattern's spectral leakage would cause a false peak where the two boundaries coincide.
    """
    kernel_size = max(3, int(np.sqrt(mask.sum()) / _TAPER_KERNELS_PER_EDGE)) | 1
    erosion_kernel = np.ones((3 * kernel_size, 3 * kernel_size))
    window = cv2.erode(mask.astype(np.float32), erosion_kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0)
    for _ in range(3):
        window = cv2.blur(window, (kernel_size, kernel_size), borderType=cv2.BORDER_CONSTANT)
    return (plane - cv2.blur(plane, _HIGH_PASS_KERNEL)) * window


def _compute_whitened_spectrum(plane: np.ndarray, dft_size: int) -> np.ndarray:
    """Return the spectrum divided by its envelope, with notches at the peaks that the pattern causes."""
    spectrum = np.fft.rfft2(plane, (dft_size, dft_size))
    amplitude = np.abs(spectrum) + np.float32(1e-3)
    envelope = np.exp(cv2.blur(np.log(amplitude), _SPECTRAL_ENVELOPE_KERNEL))
    relative_amplitude = cv2.blur(amplitude, (3, 3)) / envelope
    return spectrum / (envelope * (1 + (relative_amplitude / _NOTCH_AMPLITUDE_RATIO) ** 4))
