"""Detect the quadrilateral of the displayed image in a photo, by thresholding its brightness."""

import cv2
import numpy as np

from uhdm_tools.geometry.box import get_size
from uhdm_tools.geometry.homography import make_resize_homography, project_points
from uhdm_tools.registration.multiscale_image import MultiscaleImage

_BRIGHTNESS_THRESHOLDS = (16, 28, 45, 70, 100, 140, 190)
_MIN_AREA_FRACTION = 0.02  # Of the photo.
_MAX_AREA_FRACTION = 0.95
_MIN_FILL_FRACTION = 0.85  # Of a quadrilateral, by its contour.
_MAX_QUAD_COUNT = 3
_DUPLICATE_DISTANCE_PX = 5  # Distances are in pixels of the preview.
_CONTRAST_OFFSET_PX = 2.5
_SAMPLES_PER_EDGE = 10
_CONTRAST_FLOOR = 20  # In gray levels.
_AREA_EXPONENT = 0.25


def detect_screen_quads(photo: MultiscaleImage) -> list[np.ndarray]:
    """Return up to three candidates, most likely first, each as (4, 2) clockwise corners in photo pixels."""
    brightness = cv2.medianBlur(photo.preview.max(axis=2), 3)
    quads = [quad for threshold in _BRIGHTNESS_THRESHOLDS for quad in _find_quads(brightness > threshold)]
    scored_quads = sorted(((_score_quad(brightness, quad), quad) for quad in quads), key=lambda pair: -pair[0])
    distinct_quads: list[np.ndarray] = []
    for score, quad in scored_quads:
        distances = (np.abs(np.sort(quad, axis=0) - np.sort(other, axis=0)).max() for other in distinct_quads)
        if score > 0 and all(distance > _DUPLICATE_DISTANCE_PX for distance in distances):
            distinct_quads.append(quad)
    preview_to_photo = make_resize_homography(get_size(photo.preview), photo.size)
    return [project_points(preview_to_photo, quad) for quad in distinct_quads[:_MAX_QUAD_COUNT]]


def _find_quads(mask: np.ndarray) -> list[np.ndarray]:
    """Return the clockwise corners of each contour of `mask` that is nearly a quadrilateral."""
    opened = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    quads = []
    for contour in cv2.findContours(opened, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        hull = cv2.convexHull(contour)
        if len(hull) < 4 or not _MIN_AREA_FRACTION < cv2.contourArea(hull) / mask.size < _MAX_AREA_FRACTION:
            continue
        corners = cv2.approxPolyN(hull.astype(np.float32), 4).reshape(-1, 2)
        if len(corners) == 4 and cv2.contourArea(contour) > _MIN_FILL_FRACTION * cv2.contourArea(corners):
            quads.append(corners if cv2.contourArea(corners, oriented=True) > 0 else corners[::-1])
    return quads


def _score_quad(brightness: np.ndarray, corners: np.ndarray) -> float:
    """Return the mean Michelson contrast across the edges, weighted by area. It is positive for a brighter interior."""
    edge_points = np.linspace(corners, np.roll(corners, -1, axis=0), _SAMPLES_PER_EDGE + 2)[1:-1].reshape(-1, 2)
    outward = edge_points - corners.mean(axis=0)
    outward *= _CONTRAST_OFFSET_PX / np.linalg.norm(outward, axis=1, keepdims=True)

    def sample_brightness(points: np.ndarray) -> np.ndarray:
        coordinates = points[None].astype(np.float32)
        return cv2.remap(brightness, coordinates, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE).astype(float)

    inner, outer = sample_brightness(edge_points - outward), sample_brightness(edge_points + outward)
    contrast = ((inner - outer) / (inner + outer + _CONTRAST_FLOOR)).mean()
    return float(contrast * cv2.contourArea(corners) ** _AREA_EXPONENT)
