"""Detect a small, sharp difference, such as a mouse pointer or a changed word."""

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.quality.detectors.diagnosis import diagnose_region
from uhdm_tools.quality.detectors.patch_regression import PATCH_SIZE, measure_unexplained_contrast
from uhdm_tools.quality.detectors.residual_anomaly import BLOCK_SIZE, compute_anomaly_map
from uhdm_tools.quality.fault import CheckScores, Fault, find_dominant_component, scale_box
from uhdm_tools.quality.measurements import PairMeasurements
from uhdm_tools.registration.pyramid import SRGB_TO_LINEAR, average_channels, downsample

_BORDER_PX = 2  # Content beyond the crop bleeds into the photo's border, but not into the ground truth's.

# The anomaly threshold is affine in the background score, and clipped.
_BACKGROUND_QUANTILE = 0.99
_ANOMALY_THRESHOLD_OFFSET = 0.5
_ANOMALY_THRESHOLD_SLOPE = 1.3
_ANOMALY_THRESHOLD_RANGE = (1.2, 2.4)

# A candidate's evidence is its anomaly over the threshold, times its unexplained contrast in 8-bit levels.
_MIN_RELATIVE_ANOMALY = 0.85
_MAX_CANDIDATE_COUNT = 5
_MAX_EVIDENCE = 57

_HYSTERESIS = 0.6  # Relative to the candidate's anomaly.
_TEXT_LINE_KERNEL = np.ones((3, 5))  # Joins the words of a changed line.


def check_small_object(pair: PairMeasurements, scores: CheckScores) -> Fault | None:
    """Find the most anomalous blocks, and confirm them by regression, which rejects moiré, sharpening and fine dust."""
    anomaly, threshold = _compute_two_scale_anomaly(pair)
    remaining = anomaly.copy()
    best_evidence, best_block = 0.0, (0, 0)
    for _ in range(_MAX_CANDIDATE_COUNT):
        row, column = map(int, np.unravel_index(remaining.argmax(), remaining.shape))
        if (relative_anomaly := float(remaining[row, column]) / threshold) < _MIN_RELATIVE_ANOMALY:
            break
        remaining[max(0, row - 1) : row + 2, max(0, column - 1) : column + 2] = 0
        center = np.multiply((column, row), BLOCK_SIZE) + _BORDER_PX + BLOCK_SIZE // 2
        max_origin = np.subtract(get_size(pair.fine_rgb.photo), PATCH_SIZE)
        x, y = np.maximum(np.minimum(center - PATCH_SIZE // 2, max_origin), 0).tolist()
        evidence = relative_anomaly * measure_unexplained_contrast(*pair.fine_rgb, Box(x, y, PATCH_SIZE, PATCH_SIZE))
        if evidence > best_evidence:
            best_evidence, best_block = evidence, (row, column)
    scores.update(intruder=float(anomaly.max()), intruder_limit=threshold, intruder_evidence=best_evidence)
    if best_evidence <= _MAX_EVIDENCE:
        return None

    is_anomalous = anomaly >= max(_HYSTERESIS * anomaly[best_block], 0.99 * _MIN_RELATIVE_ANOMALY * threshold)
    mask = cv2.morphologyEx(is_anomalous.astype(np.uint8), cv2.MORPH_CLOSE, _TEXT_LINE_KERNEL)
    seed = np.zeros_like(anomaly)
    seed[best_block] = 1
    box = scale_box(find_dominant_component(mask, seed, 0), BLOCK_SIZE * 2**pair.level, pair.size)
    return diagnose_region(pair, box, is_sharp=True)


def _compute_two_scale_anomaly(pair: PairMeasurements) -> tuple[np.ndarray, float]:
    """Return each block's anomaly, and its threshold. Moiré is anomalous at one scale, and an object at two."""
    photo, ground_truth = (rgb[_BORDER_PX:-_BORDER_PX, _BORDER_PX:-_BORDER_PX] for rgb in pair.fine_rgb)
    observed, reference = (cv2.LUT(average_channels(rgb), SRGB_TO_LINEAR) for rgb in (photo, ground_truth))
    fine = compute_anomaly_map(observed, reference, ground_truth, level=0)
    coarse = compute_anomaly_map(downsample(observed, 1), downsample(reference, 1), ground_truth, level=1)
    upsampled = coarse.repeat(2, axis=0).repeat(2, axis=1)[: fine.shape[0], : fine.shape[1]]
    background = np.quantile(fine, _BACKGROUND_QUANTILE) + np.quantile(coarse, _BACKGROUND_QUANTILE)
    threshold = np.clip(_ANOMALY_THRESHOLD_OFFSET + _ANOMALY_THRESHOLD_SLOPE * background, *_ANOMALY_THRESHOLD_RANGE)
    return fine + cv2.dilate(upsampled, np.ones((3, 3))), float(threshold)
