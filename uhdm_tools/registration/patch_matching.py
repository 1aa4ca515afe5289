"""Poses from template matching of one small patch: an isolated blob, or a few periods of a pattern.

Points are complex numbers x + iy, in full-size pixels.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box
from uhdm_tools.geometry.homography import make_similarity_homography
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.coarse_to_fine import COARSEST_PIXELS, SMALL_TILE_SIZE, measure_tile_shifts
from uhdm_tools.registration.displacement_field import COARSE_DEGREE, fit_field
from uhdm_tools.registration.pyramid import Pyramid, select_level

_TEMPLATE_RADIUS = 20  # In template pixels. The search window in the source is twice as wide.

# Region growing.
_MAX_DETAIL_SPACING = 8  # In pixels of the level used.
_INITIAL_RADIUS_TILES = 0.8
_MAX_OVERLAPPING_RADIUS_TILES = 6
_RADIUS_GROWTH = 1.4
_ITERATIONS_PER_RADIUS = 2
_MIN_TILES = 3

# Blob detection and matching.
_BLOB_SEARCH_PIXELS = 70_000
_BACKGROUND_KERNEL_SIZE = 41
_BACKGROUND_QUANTILE = 0.9
_MIN_BLOB_CONTRAST_RATIO = 2.5  # To that quantile of the image's contrast.
_MIN_BLOB_CONTRAST = 4  # In gray levels, added to that.
_BLOB_THRESHOLD_FRACTION = 0.4  # Of the peak contrast.
_BLOB_PATCH_RADII = 2.5
_BLOB_SCALES = (0.8, 1, 1.25)
_BLOB_REFINEMENT_STEP = 0.08


class PatchMatch(NamedTuple):
    """A similarity transform that maps the photo near `photo_point` to the source near `source_point`."""

    correlation: float = 0.0
    photo_point: complex = 0j
    source_point: complex = 0j
    scale_rotation: complex = 1 + 0j

    def refine_scale_rotation(self, photo: Pyramid, radius: float, source: Pyramid, step: float) -> PatchMatch:
        """Return the best match on a 3 x 3 grid of log scales and angles, `step` apart, around this one."""
        scale_rotations = [
            self.scale_rotation * np.exp(step * complex(scale_offset, angle_offset))
            for scale_offset in (-1, 0, 1)
            for angle_offset in (-1, 0, 1)
        ]
        return match_patch(photo, self.photo_point, radius, source, self.source_point, scale_rotations)

    def grow_registration(self, photo: Pyramid, source: Pyramid, detail_spacing_px: float) -> Geometry | None:
        """Extend this match to the full photo by region growing, so that new tiles stay within the capture range.

        Args:
            detail_spacing_px: The typical distance between details in the photo, which selects the pyramid level.

        Returns:
            None if this match is not a plausible camera view.
        """
        translation = self.source_point - self.scale_rotation * self.photo_point
        similarity = make_similarity_homography(self.scale_rotation, translation)
        if (geometry := Geometry.from_homography(similarity, photo.size, source.size)) is None:
            return None
        detail_level = math.ceil(math.log2(detail_spacing_px / _MAX_DETAIL_SPACING))
        level = max(photo.first_level, min(detail_level, select_level(geometry.domain.area, COARSEST_PIXELS)))
        tile_size_px = SMALL_TILE_SIZE * 2**level
        corner_distance = np.abs(geometry.domain.make_grid(2) @ (1, 1j) - self.photo_point).max()
        radius = _INITIAL_RADIUS_TILES * tile_size_px
        while radius < _RADIUS_GROWTH * corner_distance:
            is_small_region = radius < _MAX_OVERLAPPING_RADIUS_TILES * tile_size_px
            spacing = SMALL_TILE_SIZE // 2 if is_small_region else SMALL_TILE_SIZE
            for _ in range(_ITERATIONS_PER_RADIUS):
                measurements = measure_tile_shifts(
                    photo, source, geometry, level, SMALL_TILE_SIZE, spacing, center=self.photo_point, radius=radius
                )
                if measurements is None or len(measurements.observations.points) < _MIN_TILES:
                    return geometry
                fit = fit_field(geometry, measurements.observations, iteration_count=2, degree=COARSE_DEGREE)
                geometry = fit.geometry
            radius *= _RADIUS_GROWTH
        return geometry


class Blob(NamedTuple):
    center: complex
    radius: float
    """That of a disk with the same area."""


def match_patch(
    photo: Pyramid,
    photo_point: complex,
    radius: float,
    source: Pyramid,
    source_point: complex,
    scale_rotations: Iterable[complex],
) -> PatchMatch:
    """Match the photo within `radius` of `photo_point` to the source near `source_point`.

    Returns:
        The match with the highest normalized cross-correlation over `scale_rotations`.
    """
    photo_step = radius / _TEMPLATE_RADIUS
    template = _extract_patch(photo, photo_point, photo_step, _TEMPLATE_RADIUS)
    best_match = PatchMatch()
    for scale_rotation in scale_rotations:
        source_step = photo_step * scale_rotation
        search_window = _extract_patch(source, source_point, source_step, 2 * _TEMPLATE_RADIUS)
        _, correlation, _, top_left = cv2.minMaxLoc(cv2.matchTemplate(search_window, template, cv2.TM_CCOEFF_NORMED))
        if correlation > best_match.correlation:
            offset = source_step * (complex(*top_left) - _TEMPLATE_RADIUS * (1 + 1j))
            best_match = PatchMatch(correlation, photo_point, source_point + offset, scale_rotation)
    return best_match


def find_isolated_blob(image: Pyramid) -> Blob | None:
    """Return the highest-contrast blob of an otherwise textureless image, or None if the image is not like that."""
    level = max(image.first_level, select_level(math.prod(image.size), _BLOB_SEARCH_PIXELS))
    plane = cv2.blur(image.get_level(level), (3, 3))
    contrast = np.abs(plane - cv2.medianBlur(cv2.convertScaleAbs(plane), _BACKGROUND_KERNEL_SIZE))
    _, peak, _, (x, y) = cv2.minMaxLoc(contrast)
    if peak < _MIN_BLOB_CONTRAST_RATIO * np.quantile(contrast, _BACKGROUND_QUANTILE) + _MIN_BLOB_CONTRAST:
        return None
    mask = (contrast > _BLOB_THRESHOLD_FRACTION * peak).astype(np.uint8)
    _, labels, statistics, centroids = cv2.connectedComponentsWithStats(mask)
    label = labels[y, x]
    area = statistics[label, cv2.CC_STAT_AREA]
    return Blob(complex(*centroids[label]) * 2**level, (area / np.pi) ** 0.5 * 2**level)


def match_isolated_blob(photo: Pyramid, photo_blob: Blob, source: Pyramid) -> PatchMatch:
    """Match `photo_blob` to the source's isolated blob, at every multiple of 90 degrees."""
    if (source_blob := find_isolated_blob(source)) is None:
        return PatchMatch()
    radius = _BLOB_PATCH_RADII * photo_blob.radius
    radius_ratio = source_blob.radius / photo_blob.radius
    scale_rotations = [radius_ratio * scale * 1j**rotation for scale in _BLOB_SCALES for rotation in range(4)]
    match = match_patch(photo, photo_blob.center, radius, source, source_blob.center, scale_rotations)
    return match.refine_scale_rotation(photo, radius, source, _BLOB_REFINEMENT_STEP)


def _extract_patch(image: Pyramid, center: complex, step: complex, radius: int) -> np.ndarray:
    """Return a square of 2 * `radius` + 1 samples around `center`. `step` is the offset between adjacent columns."""
    size = 2 * radius + 1
    patch_to_image = make_similarity_homography(step, center - step * radius * (1 + 1j))
    geometry = Geometry((size, size), image.size, patch_to_image, Box(0, 0, size, size))
    return image.warp(geometry, np.arange(size), np.arange(size), 1)
