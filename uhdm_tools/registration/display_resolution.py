"""Measure the resolution at which a source was displayed, from the screen's pixel grid in the photo.

A grid with a pitch of p source pixels is a pair of sinusoids along the source's axes. The geometry predicts their
frequencies in each patch of the photo, including aliasing, so one scan over p finds even a grid that is invisible. The
spectrum's cutoff alone is never used, because it cannot distinguish a coarse screen from defocus.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from uhdm_tools.geometry.box import Size, get_size, make_grid_points
from uhdm_tools.geometry.mapping import Geometry

_PATCH_SIZE = 128
_PATCH_COUNT = 12
_MIN_PATCH_COUNT = 6
_CANDIDATE_GRID_SIZE = 9
_BACKGROUND_KERNEL = (11, 11)  # In frequency bins.
_JPEG_BLOCK_SIZE = 8

# Grid frequencies, in cycles per photo pixel.
_FREQUENCY_RANGE = (0.08, 1.3)
_FREQUENCY_COUNT = 1400

# Prominence is the natural logarithm of a bin's power over that of its neighbors, averaged over the patches.
_MIN_PROMINENCE = 1.3  # Along the weaker axis.
_MIN_TOTAL_PROMINENCE = 4  # Of both axes.
_MAX_PATCH_PROMINENCE = 6  # A few patches with a strong peak cannot decide.
_RIVAL_PROMINENCE_RATIO = 0.75
_PEAK_RADIUS = 0.05  # Relative to the pitch.
_PEAK_CENTROID_LEVEL = 0.6  # Relative to the maximum.
_MEAN_SHIFT_ITERATIONS = 4
_MAX_HARMONIC = 6
_FUNDAMENTAL_PROMINENCE_RATIO = 0.95  # Relative to the strongest harmonic.
_MIN_PITCH = 1.1  # In source pixels. A finer grid removes no visible detail.

_SNAP_TOLERANCE = 0.015  # Relative to the pitch.
# The most common first.
_STANDARD_RESOLUTIONS = (
    (1920, 1080), (2560, 1440), (3840, 2160), (1920, 1200), (2560, 1600), (1366, 768), (1280, 720), (1280, 800),
    (1440, 900), (1600, 900), (1680, 1050), (1280, 1024), (2880, 1800), (3440, 1440), (5120, 2880),
)  # fmt: skip

# Bands of the source's spectrum, in cycles per screen pixel. The screen's Nyquist frequency is 0.5.
_PASSBAND = (0.1, 0.3)
_STOPBAND = (0.8, 1.5)
_MAX_STOPBAND_GAIN = 0.25  # Relative to the passband.
_MIN_STOPBAND_Z_SCORE = 4


@dataclass(frozen=True)
class _PatchSpectra:
    """The Hann-windowed DFTs of the green channel in patches of the photo, and of the source warped onto them."""

    photo: np.ndarray
    """(patches, size, size), complex."""
    source: np.ndarray
    jacobians: np.ndarray
    """(patches, 2, 2): the derivative of source coordinate i by photo coordinate j."""

    @classmethod
    def extract(cls, photo: np.ndarray, source: np.ndarray, geometry: Geometry) -> Self | None:
        """Return None if too few patches lie inside both images."""
        half = _PATCH_SIZE // 2
        centers = geometry.get_visible_points(_CANDIDATE_GRID_SIZE).round().astype(int)
        is_inside = ((centers >= half) & (centers <= np.subtract(geometry.photo_size, half))).all(axis=1)
        centers = centers[is_inside & (geometry.compute_source_margin(centers) > half * geometry.compute_scale())]
        if len(centers) < _MIN_PATCH_COUNT:
            return None
        # The grid modulates the emitted light, so it is absent from black and from saturated regions.
        samples = [photo[y - half : y + half : 8, x - half : x + half : 8, 1].astype(float) for x, y in centers]
        exposure = np.array([np.mean(sample * (255 - sample)) for sample in samples])
        centers = centers[np.argsort(-exposure, kind="stable")[:_PATCH_COUNT]]

        offsets = np.array([-half, half - 1])
        corners = geometry.photo_to_source(centers[:, None, None] + make_grid_points(offsets, offsets))
        differences = np.diff(corners, axis=2).mean(axis=(1, 2)), np.diff(corners, axis=1).mean(axis=(1, 2))
        jacobians = np.stack(differences, axis=2) / (_PATCH_SIZE - 1)
        patch_corners = make_grid_points(offsets + half, offsets + half).reshape(4, 2).astype(np.float32)
        photo_patches, source_patches = [], []
        for (x, y), source_corners in zip(centers, corners.reshape(-1, 4, 2).astype(np.float32), strict=True):
            homography = cv2.getPerspectiveTransform(source_corners, patch_corners)
            photo_patches.append(photo[y - half : y + half, x - half : x + half, 1])
            source_patches.append(cv2.warpPerspective(source, homography, (_PATCH_SIZE, _PATCH_SIZE))[..., 1])
        return cls(_compute_spectra(photo_patches), _compute_spectra(source_patches), jacobians)


def _compute_spectra(patches: list[np.ndarray]) -> np.ndarray:
    window = cv2.createHanningWindow((_PATCH_SIZE, _PATCH_SIZE), cv2.CV_32F) ** 2  # OpenCV returns the square root.
    stacked = np.array(patches, np.float32)
    stacked -= stacked.mean(axis=(1, 2), keepdims=True)
    spectra = np.array([cv2.dft(patch * window, flags=cv2.DFT_COMPLEX_OUTPUT) for patch in stacked])
    return spectra.view(np.complex64)[..., 0]


def measure_display_size(photo: np.ndarray, source: np.ndarray, geometry: Geometry) -> Size | None:
    """Return the size of `source` in screen pixels, or None if no grid is found or the source was not reduced.

    A coarse `geometry` suffices. Confirm the result with `has_detail_beyond_display` once the geometry is refined.

    Args:
        photo: (H, W, 3) uint8, uncropped.
        source: (H, W, 3) uint8, at full resolution.
    """
    scale = geometry.compute_scale()
    if (spectra := _PatchSpectra.extract(photo, source, geometry)) is None:
        return None
    pitches = scale / np.geomspace(*_FREQUENCY_RANGE, _FREQUENCY_COUNT)
    # Text lines and table cells are periodic too, so peaks that the source has are discounted.
    prominence = _compute_prominence(spectra.photo) - np.maximum(_compute_prominence(spectra.source) - 1, 0)
    block_harmonics = slice(None, None, _PATCH_SIZE // _JPEG_BLOCK_SIZE)
    prominence[:, block_harmonics, block_harmonics] = 0
    axis_scores = _sample_grid_frequencies(prominence, spectra.jacobians, pitches)
    if (pitch := _select_pitch(pitches, axis_scores)) is None or pitch < _MIN_PITCH:
        return None
    return _snap_to_standard_resolution(geometry.source_size, pitch)


def _compute_prominence(spectra: np.ndarray) -> np.ndarray:
    log_power = np.log(spectra.real**2 + spectra.imag**2 + np.float32(_PATCH_SIZE**2 / 100))
    margin = _BACKGROUND_KERNEL[0] // 2
    padded = np.pad(log_power, ((0, 0), (margin, margin), (margin, margin)), "wrap")
    background = cv2.blur(padded.reshape(-1, padded.shape[2]), _BACKGROUND_KERNEL).reshape(padded.shape)
    return log_power - background[:, margin:-margin, margin:-margin]


def _sample_grid_frequencies(prominence: np.ndarray, jacobians: np.ndarray, pitches: np.ndarray) -> np.ndarray:
    """Return the (2 axes, pitches) mean prominence. Indices wrap around, as aliased frequencies do."""
    total = np.zeros((2, len(pitches)), np.float32)
    for plane, jacobian in zip(prominence, jacobians, strict=True):
        bins = (jacobian[:, None] * (_PATCH_SIZE / pitches[:, None]) % _PATCH_SIZE).astype(np.float32)
        sampled = cv2.remap(plane, bins, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
        total += np.minimum(sampled, _MAX_PATCH_PROMINENCE)
    return total / len(prominence)


def _select_pitch(pitches: np.ndarray, axis_scores: np.ndarray) -> float | None:
    """Return the fundamental pitch. Of two that alias to the same peaks, the finer is chosen, which retains detail."""
    total = axis_scores.sum(axis=0)
    is_significant = (axis_scores.min(axis=0) >= _MIN_PROMINENCE) & (total >= _MIN_TOTAL_PROMINENCE)
    if not is_significant.any():
        return None
    is_rival = is_significant & (total >= _RIVAL_PROMINENCE_RATIO * total[is_significant].max())
    pitch = float(pitches[is_rival].min())
    for _ in range(_MEAN_SHIFT_ITERATIONS):
        peak = np.where(np.abs(pitches / pitch - 1) < _PEAK_RADIUS, total, 0)
        pitch = float(np.average(pitches, weights=np.maximum(peak - _PEAK_CENTROID_LEVEL * peak.max(), 0)))
    # This may be a harmonic. Its subharmonics can include the alias of another, which is weaker than the fundamental.
    subharmonics = pitch * np.arange(1, _MAX_HARMONIC + 1)
    indices = np.abs(pitches - subharmonics[subharmonics <= pitches[0], None]).argmin(axis=1)
    strengths = total[indices] * is_significant[indices]
    if not strengths.any():
        return pitch
    return float(subharmonics[np.flatnonzero(strengths >= _FUNDAMENTAL_PROMINENCE_RATIO * strengths.max())[-1]])


def _snap_to_standard_resolution(source_size: Size, pitch: float) -> Size:
    """Use the exact pitch of a full-screen image if one is near, so that the reduction has the screen's pixel phase."""
    resolutions = np.concatenate([_STANDARD_RESOLUTIONS, np.fliplr(_STANDARD_RESOLUTIONS)])
    standard_pitches = (source_size / resolutions).max(axis=1)
    nearby = standard_pitches[np.abs(standard_pitches / pitch - 1) < _SNAP_TOLERANCE]
    pitch = nearby[0] if len(nearby) else pitch
    return max(1, round(source_size[0] / pitch)), max(1, round(source_size[1] / pitch))


def has_detail_beyond_display(photo: np.ndarray, source: np.ndarray, geometry: Geometry, display_size: Size) -> bool:
    """Return whether the photo shows detail of `source` that `display_size` cannot, so that the size is wrong.

    In a frontal view, moiré can imitate the grid of a coarser screen. `geometry` must be accurate to under a pixel,
    and may map to a resized copy of `source`.
    """
    geometry = geometry.resize_source(get_size(source))
    if (spectra := _PatchSpectra.extract(photo, source, geometry)) is None:
        return False
    axis = np.fft.fftfreq(_PATCH_SIZE)
    pitch = geometry.source_size[0] / display_size[0]
    to_screen = np.linalg.inv(spectra.jacobians.mean(axis=0)) * pitch
    frequency = np.abs(make_grid_points(axis, axis) @ to_screen).max(axis=2)
    cross_power = (spectra.photo * spectra.source.conj()).real
    source_power = np.square(np.abs(spectra.source))
    passband, stopband = ((low <= frequency) & (frequency < high) for low, high in (_PASSBAND, _STOPBAND))
    passband_gain, stopband_gain = (
        cross_power[:, band].sum() / (source_power[:, band].sum() + 1) for band in (passband, stopband)
    )
    terms = cross_power[:, stopband]
    is_significant = terms.sum() > _MIN_STOPBAND_Z_SCORE * np.sqrt(4 * np.square(terms, dtype=float).sum())
    return bool(is_significant and stopband_gain > _MAX_STOPBAND_GAIN * passband_gain)
