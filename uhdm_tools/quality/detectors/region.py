"""Detect a region that the device model does not explain: glare, a shadow, a finger or a notification.

Each statistic is a map over the frame, divided by its threshold. Thresholds are in 8-bit levels, and most rise with
the residual's spread, which measures how strongly this phone processes its photos.
"""

from collections.abc import Callable
from functools import reduce

import cv2
import numpy as np

from uhdm_tools.geometry.box import get_size
from uhdm_tools.quality.color_model import RGB_TO_OPPONENT, make_unit_coordinates
from uhdm_tools.quality.detectors.diagnosis import diagnose_region
from uhdm_tools.quality.fault import CheckScores, Fault, find_dominant_component, scale_box
from uhdm_tools.quality.measurements import PairMeasurements
from uhdm_tools.registration.pyramid import average_channels

_HYSTERESIS = 0.7  # A fault's box extends to this fraction of the threshold,
_PEAK_FRACTION = 0.25  # or to this fraction of its peak.
_REGION_KERNEL = np.ones((3, 3))
_MOIRE_ALLOWANCE = 0.3  # Low-frequency moiré changes brightness by up to this fraction of its chroma.

# Thresholds are (constant, factor of the spread).
_DARKENING_THRESHOLD = (16, 4.8)
_DARKENING_SIGMA_PX = 2
_SHADOW_LEVEL_OFFSET = 100  # A shadow is a gain, so its residual is relative to the level, plus this.
_BRIGHTENING_THRESHOLD = (19, 4.2)
_BRIGHTENING_SIGMA_PX = 2.5
_GLOW_EXPONENT = 0.4  # Faint stray light is conspicuous in encoded shadows, so they are downweighted.
_GLOW_LEVEL_OFFSET = 30
_MID_LEVEL = 128
_EDGE_GLOW_ALLOWANCE = 0.45  # The threshold's relative increase at the border, where a backlight leaks.
_EDGE_GLOW_EXPONENT = 6
_DISCOLORATION_THRESHOLD = (44, 5)

# Stray light is measured in dark, flat regions away from the border, where tone mapping and glow cannot imitate it.
_STRAY_LIGHT_THRESHOLD = (8.2, 2.5)
_STRAY_LIGHT_SIGMAS_PX = (2, 8)
_STRAY_LIGHT_LEVEL = 50
_TEXTURE_SIGMA_PX = 1.5
_FLAT_TEXTURE = 4  # The texture at which a region's weight is halved.

_SATURATED_LEVEL = 245
_MAX_SATURATION_EXCESS = 11.0

# A finger enters at the border, where lower thresholds apply.
_BORDER_FRACTION = 0.04  # Of the longer edge.
_BORDER_KERNEL = np.ones((7, 7))
_BORDER_SMOOTHING = (5, 5)
_BORDER_THRESHOLDS = (13, 10, 10)  # Per opponent channel, because flicker affects only brightness.
_DEVIATION_QUANTILE = 0.75
_DEVIATION_GAIN = 5.5
_BORDER_MOIRE_ALLOWANCE = 0.3  # Per unit of `moire_strength`.
_MAX_BORDER_MOIRE_ALLOWANCE = 9
_MOIRE_PERIOD_KERNEL = np.ones((27, 27))
_DARK_LEVEL = 64
_MIN_DARK_WEIGHT = 0.5
_TEXTURE_WINDOW = (7, 7)
_TEXTURE_POWER_FLOOR = 0.5
_MAX_TEXTURE_LOSS = 0.66
_VISIBLE_TEXTURE_POWER = 8
_RETAINED_TEXTURE_DISCOUNT = 0.45


def check_regions(pair: PairMeasurements, scores: CheckScores) -> Fault | None:
    """Report the region in which any statistic exceeds its threshold most."""
    maps = {key: compute_map(pair) for key, compute_map in _STATISTICS.items()}
    scores.update({key: float(values.max()) for key, values in maps.items()})
    combined = reduce(np.maximum, maps.values())
    if combined.max() <= 1:
        return None
    mask = combined > max(_HYSTERESIS, _PEAK_FRACTION * combined.max())
    cell_box = find_dominant_component(cv2.dilate(mask.astype(np.uint8), _REGION_KERNEL), combined, 1)
    return diagnose_region(pair, scale_box(cell_box, pair.size[0] / combined.shape[1], pair.size))


def _compute_threshold(pair: PairMeasurements, terms: tuple[float, float]) -> float:
    return terms[0] + terms[1] * pair.device_prediction.spread


def _measure_darkening(pair: PairMeasurements) -> np.ndarray:
    brightness, chroma = pair.device_prediction.residual_components
    weight = (_MID_LEVEL + _SHADOW_LEVEL_OFFSET) / (pair.device_prediction.brightness + _SHADOW_LEVEL_OFFSET)
    darkening = cv2.GaussianBlur((-brightness - _MOIRE_ALLOWANCE * chroma) * weight, (0, 0), _DARKENING_SIGMA_PX)
    return darkening / _compute_threshold(pair, _DARKENING_THRESHOLD)


def _measure_brightening(pair: PairMeasurements) -> np.ndarray:
    brightness, chroma = pair.device_prediction.residual_components
    level = (pair.device_prediction.brightness + _GLOW_LEVEL_OFFSET) / (_MID_LEVEL + _GLOW_LEVEL_OFFSET)
    weighted = (brightness - _MOIRE_ALLOWANCE * chroma) * level**_GLOW_EXPONENT
    brightening = cv2.GaussianBlur(weighted, (0, 0), _BRIGHTENING_SIGMA_PX)
    vertical, horizontal = (np.abs(make_unit_coordinates(length)) ** _EDGE_GLOW_EXPONENT for length in brightness.shape)
    edge_factor = (1 + _EDGE_GLOW_ALLOWANCE * np.maximum.outer(vertical, horizontal)).astype(np.float32)
    return brightening / (edge_factor * _compute_threshold(pair, _BRIGHTENING_THRESHOLD))


def _measure_stray_light(pair: PairMeasurements) -> np.ndarray:
    """Find a faint reflection or haze, by a difference of Gaussians."""
    brightness, chroma = pair.device_prediction.residual_components
    level = pair.device_prediction.brightness
    narrow_sigma, wide_sigma = _STRAY_LIGHT_SIGMAS_PX
    texture = cv2.GaussianBlur(np.abs(level - cv2.GaussianBlur(level, (0, 0), _TEXTURE_SIGMA_PX)), (0, 0), narrow_sigma)
    weight = 2 * _STRAY_LIGHT_LEVEL / (level + _STRAY_LIGHT_LEVEL) / (1 + texture / _FLAT_TEXTURE)
    weighted = (brightness - _MOIRE_ALLOWANCE * chroma) * weight
    blobs = cv2.GaussianBlur(weighted, (0, 0), narrow_sigma) - cv2.GaussianBlur(weighted, (0, 0), wide_sigma)
    return blobs * _make_interior_mask(blobs) / _compute_threshold(pair, _STRAY_LIGHT_THRESHOLD)


def _make_interior_mask(plane: np.ndarray) -> np.ndarray:
    margin = max(1, round(_BORDER_FRACTION * max(plane.shape)))
    mask = np.zeros(plane.shape, bool)
    mask[margin:-margin, margin:-margin] = True
    return mask


def _measure_discoloration(pair: PairMeasurements) -> np.ndarray:
    """Return the residual that a whole region has in any channel, for an object of the source's brightness."""
    magnitude = cv2.erode(average_channels(np.abs(pair.device_prediction.residual)), _REGION_KERNEL)
    return magnitude / (_compute_threshold(pair, _DISCOLORATION_THRESHOLD) + pair.coarse_pattern_strength)


def _measure_saturation(pair: PairMeasurements) -> np.ndarray:
    """Find glare on a bright source, where the photo clips before the residual is large."""
    prediction = pair.device_prediction
    is_saturated = reduce(np.minimum, cv2.split(prediction.observed)) >= _SATURATED_LEVEL
    # Phones turn a color white once one channel clips, so every channel must be in excess.
    excess = np.where(is_saturated, reduce(np.minimum, cv2.split(prediction.residual)), 0)
    return cv2.erode(excess, _REGION_KERNEL) / _MAX_SATURATION_EXCESS


def _measure_border_occlusion(pair: PairMeasurements) -> np.ndarray:
    """Find a low-contrast region that touches the border, by its color or by the texture that it hides."""
    texture_loss, retained_texture = _compare_textures(pair)
    # Backlight glow discolors the border too, but the source's texture remains visible through it.
    deviation = _measure_color_deviation(pair) * (1 - _RETAINED_TEXTURE_DISCOUNT * retained_texture)
    score = cv2.erode(np.maximum(deviation, texture_loss / _MAX_TEXTURE_LOSS), _BORDER_KERNEL)
    return score * ~_make_interior_mask(score)


def _measure_color_deviation(pair: PairMeasurements) -> np.ndarray:
    """Return each pixel's color residual, where 1 is the most that this camera and this moiré explain."""
    prediction = pair.device_prediction
    unsmoothed = cv2.transform(prediction.residual, RGB_TO_OPPONENT)
    residual = cv2.blur(unsmoothed, _BORDER_SMOOTHING)
    spread = np.quantile(np.abs(residual[::2, ::2]), _DEVIATION_QUANTILE, axis=(0, 1))
    moire_allowance = min(_BORDER_MOIRE_ALLOWANCE * pair.moire_strength, _MAX_BORDER_MOIRE_ALLOWANCE)
    thresholds = np.maximum(_DEVIATION_GAIN * spread, _BORDER_THRESHOLDS) + moire_allowance

    # Moiré is mostly green-magenta, and each of its bands has one of opposite sign nearby, which is subtracted.
    green_magenta = residual[..., 2]
    local_minimum = cv2.erode(unsmoothed[..., 2], _MOIRE_PERIOD_KERNEL)
    local_maximum = cv2.dilate(unsmoothed[..., 2], _MOIRE_PERIOD_KERNEL)
    opposite = np.where(green_magenta > 0, -local_minimum, local_maximum)
    residual[..., 2] = np.maximum(np.abs(green_magenta) - np.maximum(opposite, 0), 0)

    # A dark region is downweighted unless it becomes much brighter: an LCD's black level is uneven.
    level = np.maximum(prediction.brightness, prediction.brightness + residual[..., 0])
    weight = np.clip(level / _DARK_LEVEL, _MIN_DARK_WEIGHT, 1)
    return (weight * np.linalg.norm(residual / thresholds, axis=2)).astype(np.float32)


def _compare_textures(pair: PairMeasurements) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of the local texture that the photo lacks, and the evidence (0 to 1) that it retains it."""
    prediction = pair.device_prediction
    observed, reference = pair.coarse_bandpass
    observed_power, reference_power, cross_power = (
        cv2.blur(cv2.resize(product, get_size(prediction.observed), interpolation=cv2.INTER_AREA), _TEXTURE_WINDOW)
        for product in (observed * observed, reference * reference, observed * reference)
    )
    loss = 1 - np.sqrt((observed_power + _TEXTURE_POWER_FLOOR) / (reference_power + _TEXTURE_POWER_FLOOR))
    is_unsaturated = prediction.brightness < _SATURATED_LEVEL
    return loss * is_unsaturated, np.clip(cross_power / (reference_power + _VISIBLE_TEXTURE_POWER), 0, 1)


# By the key under which the maximum is stored.
_STATISTICS: dict[str, Callable[[PairMeasurements], np.ndarray]] = {
    "darkening": _measure_darkening,
    "brightening": _measure_brightening,
    "stray_light": _measure_stray_light,
    "discoloration": _measure_discoloration,
    "saturation": _measure_saturation,
    "border_occlusion": _measure_border_occlusion,
}
