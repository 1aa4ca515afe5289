"""Name the most likely cause of a region that differs from the source."""

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.quality.fault import Cause, Fault, make_fault, scale_box
from uhdm_tools.quality.measurements import PairMeasurements
from uhdm_tools.registration.pyramid import average_channels

_MAX_POINTER_FRACTION = 0.1  # Of the pair's longer edge.
_MAX_POINTER_ASPECT_RATIO = 2.4
_BORDER_FRACTION = 0.03  # Of the pair's longer edge. A nearer box touches the border.
_MARGIN_PX = 3  # Around the box, in coarse pixels, to include an object's outline.
_CORE_QUANTILE = 0.6  # Of the residual in the box. Pixels above it show the object.

# An edge is foreign if the source has none there. Sharpness is its gradient per coarse pixel, over the contrast.
_SOURCE_EDGE_ALLOWANCE = 1.3
_FOREIGN_EDGE_QUANTILE = 0.98
_CONTRAST_QUANTILE = 0.95
_MIN_SHARPNESS = 0.28

_MAX_PANEL_ASPECT_RATIO = 3.3
_MAX_PANEL_AREA_FRACTION = 0.25
# A panel changes most of its box, whereas even bold text leaves much of its background unchanged.
_PANEL_CONTRAST_QUANTILE = 0.3
_MIN_PANEL_CONTRAST = 12
_MIN_SKIN_RED_GREEN_RATIO = 1.15
_MAX_SHADOW_HUE_CHANGE = 0.17  # The spread of the channels' log gains.
_MIN_SIGN_CONSISTENCY = 0.7  # The mean residual over its mean magnitude.
_MIN_SHADOW_GAIN = 0.45
_LOG_OFFSET = 10


def diagnose_region(pair: PairMeasurements, box: Box, is_sharp: bool = False) -> Fault:
    """Return the fault for `box`, in the pair's pixels. `is_sharp` states that the difference is in fine detail."""
    return make_fault(_select_cause(pair, box, is_sharp), box, pair.size)


def _select_cause(pair: PairMeasurements, box: Box, is_sharp: bool) -> Cause:
    length = max(pair.size)
    is_at_border = min(box.x, box.y, *np.subtract(pair.size, box[:2]) - box.size) < _BORDER_FRACTION * length
    aspect_ratio = max(box.size) / min(box.size)
    is_pointer_sized = max(box.size) <= _MAX_POINTER_FRACTION * length and aspect_ratio < _MAX_POINTER_ASPECT_RATIO
    if is_sharp and is_pointer_sized:
        return "pointer"

    coarse_size = get_size(pair.residual)
    inner = scale_box(box, coarse_size[0] / pair.size[0], coarse_size)
    padded = scale_box(Box(*np.subtract(inner[:2], _MARGIN_PX), *np.add(inner.size, 2 * _MARGIN_PX)), 1, coarse_size)
    observed = padded.crop(pair.coarse_rgb.photo).astype(np.float32)
    residual = padded.crop(pair.residual)
    expected = observed - residual
    magnitude = average_channels(np.abs(residual))
    is_core = magnitude >= np.quantile(magnitude, _CORE_QUANTILE)
    observed_color, expected_color = (np.median(rgb[is_core], axis=0) + _LOG_OFFSET for rgb in (observed, expected))
    log_gains = np.log(observed_color / expected_color)
    red, green, blue = observed_color
    is_skin = red > _MIN_SKIN_RED_GREEN_RATIO * green and green > blue

    # Light and shade on a skin-colored source change its brightness, but not its hue.
    has_one_sign = abs(residual[is_core].mean()) > _MIN_SIGN_CONSISTENCY * magnitude[is_core].mean()
    is_illumination = np.ptp(log_gains) < _MAX_SHADOW_HUE_CHANGE and has_one_sign
    if is_at_border and is_skin and not is_illumination:
        return "finger"
    contrast = np.quantile(magnitude, _CONTRAST_QUANTILE)
    if is_sharp or _measure_foreign_edges(observed, expected) > _MIN_SHARPNESS * contrast:
        if is_pointer_sized and not is_at_border:
            return "pointer"
        is_opaque = np.quantile(np.abs(inner.crop(pair.residual)), _PANEL_CONTRAST_QUANTILE) > _MIN_PANEL_CONTRAST
        is_panel = is_opaque or aspect_ratio < _MAX_PANEL_ASPECT_RATIO
        is_local = box.area < _MAX_PANEL_AREA_FRACTION * np.prod(pair.size)
        return "notification" if is_panel and is_local else "changed content"
    if log_gains.mean() > 0:
        return "glare"
    is_dimmed = is_illumination and log_gains.mean() > np.log(_MIN_SHADOW_GAIN)
    return "shadow" if is_dimmed or not is_at_border else "finger"


def _measure_foreign_edges(observed: np.ndarray, expected: np.ndarray) -> float:
    """Return the strength of the photo's own edges. A finger, a shadow and glare are out of focus, and have none."""
    kernel = np.ones((3, 3))
    observed_edges, expected_edges = (
        cv2.morphologyEx(average_channels(rgb), cv2.MORPH_GRADIENT, kernel) / 2 for rgb in (observed, expected)
    )
    foreign = observed_edges - _SOURCE_EDGE_ALLOWANCE * expected_edges
    return float(np.quantile(foreign, _FOREIGN_EDGE_QUANTILE))
