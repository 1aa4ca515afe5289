"""Detect a gray, tinted or recolored copy of the source, on the screen or among the sources.

A camera's cast is a function of brightness and a smooth function of position, so both are removed. What remains is how
hue differs between neighboring objects, which a camera preserves and a monochrome copy does not.
"""

import cv2
import numpy as np

from uhdm_tools.quality.color_model import RGB_TO_OPPONENT, measure_hue_shift
from uhdm_tools.quality.fault import CheckScores, Fault
from uhdm_tools.quality.measurements import PairMeasurements
from uhdm_tools.registration.pyramid import average_channels

_MAX_HUE_SHIFT = 45.0  # In CIELAB units. Real photos of a laptop reach 36.

# The gain of chroma relative to that of brightness. Real screens and phones give 0.6 to 1.5.
_CHROMA_GAIN_RANGE = (0.42, 1.95)
_GAIN_GRID_SIZE = (48, 48)  # Small enough to average out most moiré.
_GAIN_HIGHPASS_SIGMA = 5
_MIN_CHROMA_RMS = 2.5  # In 8-bit levels. The gain of a less colorful source is not measured.

# Hue edges, in percent of a ratio between channels.
_EDGE_PIXEL_COUNT = 14_000
_EDGE_HIGHPASS_SIGMA = 2.5
_EDGE_WINDOW_SIGMA = 3
_EDGE_FOLD_SIZE = 4
_LOG_OFFSET = 30  # In 8-bit levels, so that noise in shadows has no hue.
_BRIGHTNESS_POWER_FLOOR = 4
_MIN_EXPLAINED_FRACTION = 0.05  # Of the photo's chroma power.
_MAX_HUE_EDGE_GAIN = 2.5
_MAX_FOREIGN_HUE_EDGES = 0.4


def check_color_mismatch(pair: PairMeasurements, scores: CheckScores) -> Fault | None:
    """Detect a global color change that the color model would otherwise absorb."""
    hue_shift, chroma_gain = measure_hue_shift(*pair.coarse_rgb), _measure_chroma_gain(pair)
    foreign_hue_edges = _measure_foreign_hue_edges(pair)
    scores.update(hue_shift=hue_shift, hues_kept=chroma_gain, foreign_hues=foreign_hue_edges)
    min_gain, max_gain = _CHROMA_GAIN_RANGE
    if chroma_gain > max_gain or foreign_hue_edges > _MAX_FOREIGN_HUE_EDGES:
        return Fault("mismatch", "the photo has colors that the source lacks: the source is a gray or tinted copy")
    if chroma_gain < min_gain:
        return Fault("mismatch", "the photo lacks the source's colors: a gray or tinted copy was displayed")
    if hue_shift > _MAX_HUE_SHIFT:
        return Fault("mismatch", "the colors of the whole image differ from the source: a tinted copy was displayed")
    return None


def _apply_highpass(image: np.ndarray, sigma: float) -> np.ndarray:
    return image - cv2.GaussianBlur(image, (0, 0), sigma)


def _extract_chroma_detail(chroma: np.ndarray, brightness: np.ndarray, sigma: float) -> np.ndarray:
    """High-pass the channels of `chroma`, and regress out any smooth function of `brightness` (0 to 255)."""
    unit = brightness / 255
    cast_terms = np.dstack([np.sqrt(unit), unit, unit**2, unit**3])
    basis = _apply_highpass(cast_terms, sigma).reshape(unit.size, -1).astype(float)
    detail = _apply_highpass(chroma, sigma).reshape(unit.size, -1)
    coefficients = np.linalg.solve(basis.T @ basis + 1e-6 * np.eye(basis.shape[1]), basis.T @ detail)
    return (detail - basis @ coefficients).reshape(chroma.shape).astype(np.float32)


def _measure_chroma_gain(pair: PairMeasurements) -> float:
    """Return the regression gain of the photo's chroma on the source's, or 1 if the source is nearly monochrome."""
    photo, source = (
        cv2.transform(
            cv2.resize(rgb, _GAIN_GRID_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32), RGB_TO_OPPONENT
        )
        for rgb in pair.coarse_rgb
    )
    chroma = _extract_chroma_detail(np.dstack([photo[..., 1:], source[..., 1:]]), source[..., 0], _GAIN_HIGHPASS_SIGMA)
    observed, reference = chroma[..., :2], chroma[..., 2:]
    chroma_power = np.square(reference).sum(axis=2).mean()
    if chroma_power < _MIN_CHROMA_RMS**2:
        return 1.0
    chroma_gain = (observed * reference).sum(axis=2).mean() / chroma_power
    # Exposure and contrast scale chroma too. An image with little contrast in brightness has a gain near 1.
    observed, reference = (_apply_highpass(image[..., 0], _GAIN_HIGHPASS_SIGMA) for image in (photo, source))
    brightness_gain = ((observed * reference).mean() + chroma_power) / (np.square(reference).mean() + chroma_power)
    return float(chroma_gain / max(brightness_gain, _CHROMA_GAIN_RANGE[0]))


def _measure_foreign_hue_edges(pair: PairMeasurements) -> float:
    """Return the RMS change of hue across the source's edges that the photo has and the source does not.

    Moiré multiplies each channel by a pattern that is independent of the source, so it changes no log ratio at an edge.
    """
    scale = min(1.0, (_EDGE_PIXEL_COUNT / (pair.coarse_rgb.photo.size / 3)) ** 0.5)
    photo, source = (
        cv2.resize(rgb.astype(np.float32), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        for rgb in pair.coarse_rgb
    )
    photo, source = (cv2.GaussianBlur(rgb, (3, 3), 0.6) for rgb in (photo, source))
    log_ratios = np.dstack(
        [cv2.transform(np.log(rgb + _LOG_OFFSET), 100 * RGB_TO_OPPONENT[1:]) for rgb in (photo, source)]
    )
    brightness = average_channels(source)
    edges = _apply_highpass(brightness, _EDGE_HIGHPASS_SIGMA)
    chroma = _extract_chroma_detail(log_ratios, brightness, _EDGE_HIGHPASS_SIGMA)
    products = chroma * edges[..., None]

    # The product of two folds' local regressions is the explained power, without the bias that noise adds to a square.
    rows, columns = np.indices(edges.shape) // _EDGE_FOLD_SIZE
    first_fold = products * ((rows + columns) % 2 == 0)[..., None]
    first, second, edge_power = (
        cv2.GaussianBlur(image, (0, 0), _EDGE_WINDOW_SIGMA) for image in (first_fold, products - first_fold, edges**2)
    )
    explained_power = (4 * first * second / (edge_power[..., None] + _BRIGHTNESS_POWER_FLOOR)).mean(axis=(0, 1))
    observed, reference = np.sqrt(np.maximum(explained_power, 0).reshape(2, 2).sum(axis=1))
    # Strong moiré correlates with lines of text by chance, but they explain little of it.
    if observed**2 < _MIN_EXPLAINED_FRACTION * np.square(chroma[..., :2]).sum(axis=2).mean():
        return 0.0
    return float(observed - _MAX_HUE_EDGE_GAIN * reference)
