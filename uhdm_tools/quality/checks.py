"""Run the fault checks on a registered pair.

Moiré, vignetting, flicker and color cast are the degradations that the dataset records. Any other difference between
the photo and the ground truth is a fault.

A check is a function `(PairMeasurements, CheckScores) -> Fault | None` that records its statistics in the scores. To
add one, list it in `_CONTENT_CHECKS`.
"""

import numpy as np

from uhdm_tools.geometry.box import Box
from uhdm_tools.quality.blur import measure_mtf_isotropy
from uhdm_tools.quality.detectors.color import check_color_mismatch
from uhdm_tools.quality.detectors.contrast import check_contrast_loss
from uhdm_tools.quality.detectors.cross_fade_blind import check_blind_cross_fade
from uhdm_tools.quality.detectors.region import check_regions
from uhdm_tools.quality.detectors.sliver import check_sliver
from uhdm_tools.quality.detectors.small_object import check_small_object
from uhdm_tools.quality.fault import CheckScores, Fault, describe_location, scale_box
from uhdm_tools.quality.measurements import PairMeasurements

MIN_PAIR_SIZE = 96

# The first of these to fail names the fault.
_CONTENT_CHECKS = (check_color_mismatch, check_regions, check_sliver, check_contrast_loss, check_small_object)
_MIN_GLOBAL_BLEND_EXTENT = 0.13  # Of the frame. A second image that covers more explains any local fault.

_MAX_COPY_MOIRE_STRENGTH = 0.8  # RMS in 8-bit levels.
_MAX_COPY_COLOR_SHIFT = 0.8  # CIE76.
_MISALIGNED_BOX_DIVISOR = 24  # The reported box's radius is the pair's longer edge over this.

# Blur thresholds are Gaussian sigmas in pixels. An 8 px defocus disk alone has 2.0, and 8 px of motion 2.3.
_MAX_BLUR_SIGMA = 1.9
_MAX_MOTION_SIGMA = 1.75
_IN_FOCUS_SIGMA = 1
_SECONDARY_BLUR_SIGMA = 1.2  # With this much of the other type of blur, the reason names both.
_LENS_LIMITED_SIZE_PX = 4700  # Sensors above 16 MP outresolve their lenses, so thresholds scale with the photo.
_MOTION_NULL_PERIOD_PX = 6.7
_MAX_SOURCE_FREQUENCY = 0.4  # In cycles per displayed pixel. The ground truth has no detail above 0.5.
_MIN_MTF_ISOTROPY = 0.45
_MOTION_LENGTH_PER_SIGMA = 12**0.5
_DISK_DIAMETER_PER_SIGMA = 4

# Strong fine moiré (RMS in 8-bit levels) shows that the lens is in focus, so the blur is that of a coarse screen.
_STRONG_PATTERN = 9.0
_STRONG_PATTERN_BLUR_FACTOR = 1.3
_DEFAULT_BLUR_FACTOR = 0.92
# Without fine moiré, sharpening may hide part of the blur. Saturated highlights clip its tails and hide more.
_WEAK_PATTERN = 3.0
_SHARPENED_BLUR_FACTOR = 0.85
_SATURATED_BLUR_FACTOR = 0.72
_SATURATED_LEVEL = 250
_MIN_SATURATED_FRACTION = 0.2


def find_faults(pair: PairMeasurements, max_error: float, photo_length: int, scores: CheckScores) -> list[Fault]:
    """Return the pair's faults, the most probable cause first.

    Args:
        max_error: The largest acceptable alignment error, in pixels.
        photo_length: The longer edge of the uncropped photo, in pixels.
        scores: Receives the statistics of each check that runs.
    """
    if min(pair.size) < MIN_PAIR_SIZE:
        width, height = pair.size
        return [Fault("small", f"the source covers only {width} x {height} px of the photo: move closer")]
    if pair.moire_strength < _MAX_COPY_MOIRE_STRENGTH and pair.color_shift < _MAX_COPY_COLOR_SHIFT:
        return [Fault("copy", "the file is a copy or screenshot of its source, not a photo of a screen: drop it")]
    # Blur alone would fail the content checks and add a false cause to the reason.
    fault = _check_blur(pair, photo_length, scores) or _check_content(pair, scores)
    return [fault for fault in (fault, _check_alignment(pair, max_error)) if fault]


def _check_content(pair: PairMeasurements, scores: CheckScores) -> Fault | None:
    fault = next(filter(None, (check(pair, scores) for check in _CONTENT_CHECKS)), None)
    if fault and fault.box is None:
        return fault
    blend_fault = check_blind_cross_fade(pair, scores)
    if blend_fault and (fault is None or scores["blend_extent"] > _MIN_GLOBAL_BLEND_EXTENT):
        return blend_fault
    return fault


def _check_blur(pair: PairMeasurements, photo_length: int, scores: CheckScores) -> Fault | None:
    if pair.blur_sigmas is None:
        return Fault("unmeasurable", "too little texture to verify focus and alignment: inspect the pair")
    scale = max(1.0, photo_length / _LENS_LIMITED_SIZE_PX)
    major, minor = np.divide(pair.blur_sigmas, scale).tolist()
    motion_sigma = (major**2 - minor**2) ** 0.5
    comparison = pair.alignment_error.comparison
    source_scale = pair.fit.geometry.compute_scale() if pair.fit else 1
    null_frequency = 2**pair.level * min(1 / (_MOTION_NULL_PERIOD_PX * scale), _MAX_SOURCE_FREQUENCY * source_scale)
    isotropy = measure_mtf_isotropy(comparison, null_frequency) if comparison else 1.0
    scores.update(blur=major, smear=motion_sigma, evenness=isotropy)

    is_elongated = motion_sigma > _MAX_MOTION_SIGMA and motion_sigma > minor
    if isotropy < _MIN_MTF_ISOTROPY or (is_elongated and (major > _MAX_BLUR_SIGMA or minor < _IN_FOCUS_SIGMA)):
        length = max(motion_sigma * _MOTION_LENGTH_PER_SIGMA, _MOTION_NULL_PERIOD_PX) * scale
        hint = "stabilize the camera" + (" and check its focus" if minor > _SECONDARY_BLUR_SIGMA else "")
        return Fault("blur", f"camera shake blurs the whole image by about {length:.0f} px: {hint}")
    if _is_defocused(pair, major, minor):
        diameter = major * _DISK_DIAMETER_PER_SIGMA * scale
        hint = "refocus, or pass --screen-resolution if the screen has fewer pixels than the source"
        if motion_sigma > _SECONDARY_BLUR_SIGMA:
            hint = f"avoid camera shake and {hint}"
        return Fault("blur", f"the whole image is out of focus, with a blur diameter near {diameter:.0f} px: {hint}")
    return None


def _is_defocused(pair: PairMeasurements, major_sigma: float, minor_sigma: float) -> bool:
    pattern_strength = pair.fine_pattern_strength
    factor = _STRONG_PATTERN_BLUR_FACTOR if pattern_strength > _STRONG_PATTERN else _DEFAULT_BLUR_FACTOR
    if major_sigma > _MAX_BLUR_SIGMA * factor:
        return True
    saturated_fraction = (pair.coarse_rgb.photo[..., 1] > _SATURATED_LEVEL).mean()
    factor = _SATURATED_BLUR_FACTOR if saturated_fraction > _MIN_SATURATED_FRACTION else _SHARPENED_BLUR_FACTOR
    return pattern_strength < _WEAK_PATTERN and minor_sigma > _MAX_BLUR_SIGMA * factor


def _check_alignment(pair: PairMeasurements, max_error: float) -> Fault | None:
    error_px, point = pair.alignment_error.error_px, pair.alignment_error.max_error_point
    if error_px is None or point is None:
        return Fault("unmeasurable", "too little texture to verify the alignment: inspect the pair")
    if error_px <= max_error:
        return None
    radius = max(pair.size) // _MISALIGNED_BOX_DIVISOR
    box = scale_box(Box(point[0] - radius, point[1] - radius, 2 * radius, 2 * radius), 1, pair.size)
    location = describe_location(box, pair.size)
    return Fault("misaligned", f"the estimated misalignment is {error_px:.2g} px, largest {location}", box)
