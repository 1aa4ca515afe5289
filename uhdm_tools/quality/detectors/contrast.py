"""Detect texture that has lost its contrast, as under glare on a page that is already white."""

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box
from uhdm_tools.quality.detectors.diagnosis import diagnose_region
from uhdm_tools.quality.fault import CheckScores, Fault, find_dominant_component, make_fault, scale_box
from uhdm_tools.quality.measurements import PairMeasurements
from uhdm_tools.registration.pyramid import downsample, select_level
from uhdm_tools.registration.shift_estimation import sum_gaussian_window

# Contrast loss. A cell's contrast is the regression gain of the band-passed photo on the band-passed ground truth.
_MAX_CONTRAST_PIXELS = 1_000_000
_CELL_SIZE = 12
_LOWPASS_KERNEL = (3, 3)  # Excludes the finest texture, which in-camera denoising removes.
_HIGHPASS_KERNEL = (13, 13)
_MIN_TEXTURE_RMS = 10.0  # In 8-bit levels.
_MIN_TEXTURED_CELLS = 10
_LOST_CONTRAST = 0.15  # Relative to the median.
_LOSS_SIGMA_CELLS = 1.5
_LOSS_PSEUDOCOUNT = 2
_DISCOLORED_RESIDUAL = 18.0  # In 8-bit levels.
_DISCOLORED_LOSS_WEIGHT = 1.5
_MAX_LOST_FRACTION = 0.62
_LOSS_HYSTERESIS = 0.4
_MIN_REPLACED_TEXTURE = 0.75  # Relative to the expected texture. Above it, the content has changed, not vanished.

# Veiling glare.
_MIN_MEDIAN_CONTRAST = 0.01
_VEIL_SIGMA_CELLS = 2.5
_VEIL_PSEUDOCOUNT = 4  # Cells without loss, so that a few outliers cannot decide.
_MAX_RELATIVE_CONTRAST = 1.2
_MIN_VEIL_BRIGHTENING = 6  # In 8-bit levels, as are the next two.
_MAX_VEIL_BRIGHTENING = 40
_BRIGHTENING_PER_SCORE = 180
_MAX_VEIL_SCORE = 0.67
_VEIL_THRESHOLD_OFFSET = 1.3
_LOW_CONTRAST_QUANTILE = 0.15
_VEIL_HYSTERESIS = 0.6


def check_contrast_loss(pair: PairMeasurements, scores: CheckScores) -> Fault | None:
    """Compare the contrast of each textured cell with the median."""
    level_count = select_level(pair.fine_rgb.photo.size / 3, _MAX_CONTRAST_PIXELS)
    observed, reference = (_apply_bandpass(downsample(rgb, level_count)) for rgb in pair.fine_rgb)
    grid_size = max(1, observed.shape[1] // _CELL_SIZE), max(1, observed.shape[0] // _CELL_SIZE)
    region = Box(0, 0, grid_size[0] * _CELL_SIZE, grid_size[1] * _CELL_SIZE)

    def average_cells(rgb: np.ndarray) -> np.ndarray:
        return cv2.resize(region.crop(rgb), grid_size, interpolation=cv2.INTER_AREA).mean(axis=2)

    reference_power = average_cells(reference * reference)
    is_textured = reference_power > _MIN_TEXTURE_RMS**2
    if is_textured.sum() < _MIN_TEXTURED_CELLS:
        return None
    contrast = np.where(is_textured, average_cells(observed * reference) / np.maximum(reference_power, 1), 0)
    median_contrast = np.median(contrast[is_textured])
    is_lost = is_textured & (contrast < _LOST_CONTRAST * median_contrast)
    textured_count = sum_gaussian_window(is_textured.astype(np.float32), _LOSS_SIGMA_CELLS) + _LOSS_PSEUDOCOUNT
    lost_fraction = sum_gaussian_window(is_lost.astype(np.float32), _LOSS_SIGMA_CELLS) / textured_count
    residual = cv2.resize(pair.residual, grid_size, interpolation=cv2.INTER_AREA)
    # Moiré and saturated highlights can also remove some texture, but they leave the mean color unchanged.
    lost_fraction[np.linalg.norm(cv2.blur(residual, (3, 3)), axis=2) > _DISCOLORED_RESIDUAL] *= _DISCOLORED_LOSS_WEIGHT
    scores["washed_out"] = float(lost_fraction.max())
    if lost_fraction.max() <= _MAX_LOST_FRACTION:
        relative_contrast = contrast / max(median_contrast, _MIN_MEDIAN_CONTRAST)
        return _check_veiling_glare(pair, relative_contrast, is_textured, residual.mean(axis=2), scores)

    mask = lost_fraction > _LOSS_HYSTERESIS * _MAX_LOST_FRACTION
    cell_box = find_dominant_component(mask, lost_fraction, _MAX_LOST_FRACTION)
    box = scale_box(cell_box, _CELL_SIZE * 2 ** (pair.level + level_count), pair.size)
    level_box = Box(*np.multiply(cell_box, _CELL_SIZE))
    if level_box.crop(observed).std() > _MIN_REPLACED_TEXTURE * median_contrast * level_box.crop(reference).std():
        return diagnose_region(pair, box, is_sharp=True)
    return diagnose_region(pair, box)


def _apply_bandpass(rgb: np.ndarray) -> np.ndarray:
    lowpass = cv2.blur(rgb, _LOWPASS_KERNEL)
    return cv2.subtract(lowpass, cv2.blur(lowpass, _HIGHPASS_KERNEL), dtype=cv2.CV_32F)


def _check_veiling_glare(
    pair: PairMeasurements,
    relative_contrast: np.ndarray,
    is_textured: np.ndarray,
    brightness_residual: np.ndarray,
    scores: CheckScores,
) -> Fault | None:
    """Detect a partial loss of contrast. A defocused corner also loses contrast, so the region must be brighter too."""
    textured_count = sum_gaussian_window(is_textured.astype(np.float32), _VEIL_SIGMA_CELLS) + _VEIL_PSEUDOCOUNT

    def average_textured_cells(values: np.ndarray) -> np.ndarray:
        return sum_gaussian_window(values * is_textured, _VEIL_SIGMA_CELLS) / textured_count

    loss = average_textured_cells(1 - np.minimum(relative_contrast, _MAX_RELATIVE_CONTRAST))
    brightening = average_textured_cells(brightness_residual)
    veil = loss + np.minimum(brightening, _MAX_VEIL_BRIGHTENING) / _BRIGHTENING_PER_SCORE
    veil = np.where(brightening > _MIN_VEIL_BRIGHTENING, veil, 0)
    # Local tone mapping varies the contrast everywhere, so the threshold follows its spread.
    low_contrast = float(np.quantile(relative_contrast[is_textured], _LOW_CONTRAST_QUANTILE))
    threshold = min(_MAX_VEIL_SCORE, _VEIL_THRESHOLD_OFFSET - low_contrast)
    scores.update(veil=float(veil.max()), veil_limit=threshold)
    if veil.max() <= threshold:
        return None
    cell_box = find_dominant_component(veil > _VEIL_HYSTERESIS * threshold, veil, threshold)
    box = scale_box(cell_box, pair.size[0] / veil.shape[1], pair.size)
    return make_fault("glare", box, pair.size)
