"""Coarse registration from 4 manually selected correspondences, of which one may be imprecise."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.geometry.box import get_size
from uhdm_tools.geometry.homography import make_resize_homography
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.coarse_to_fine import PLAUSIBLE_CORRELATION, CoarseRegistration, register_coarse
from uhdm_tools.registration.displacement_field import DisplacementObservations, recenter_geometry
from uhdm_tools.registration.features import PoseHypothesis, detect_features, match_features
from uhdm_tools.registration.pyramid import Pyramid, select_level

# Distances are fractions of the photo's longer edge.
_POINT_ERROR_FRACTION = 0.005  # The expected error of a selected point.
_POSE_ERROR_FRACTION = 0.03  # Extrapolation beyond the 4 points amplifies their error.
_MAX_POINT_ERROR_FRACTION = 0.03
_MIN_AGREEING_POINTS = 3
_CORRELATION_TOLERANCE = 0.01

_FEATURE_PIXELS = 600_000
_FEATURE_COUNT = 3000
_MIN_INLIERS = 8

_RECTIFIED_PIXELS = 150_000
_LAYOUT_BAND_SIGMAS = (4, 16)  # In pixels of the rectified images.
_DETAIL_BAND_SIGMAS = (0.7, 1.4)
_MIN_LAYOUT_CORRELATION = 0.5
_MAX_BLURRED_DETAIL_RATIO = 0.3


class _Candidate(NamedTuple):
    registration: CoarseRegistration
    point_error: float
    """The largest error of the 3 best-fitting correspondences."""


def register_from_points(
    photo: Pyramid, source: Pyramid, photo_points: np.ndarray, source_points: np.ndarray
) -> Geometry:
    """Return the best-correlated coarse registration that agrees with at least 3 of the 4 correspondences.

    From one imprecise point, a region can converge on the wrong line of text, where its tiles measure no error. Other
    initial poses are therefore tried too: those of feature matches, and those that omit one point.

    Args:
        photo: The gray pyramid of the photo, as `source` is that of the source.
        photo_points: (4, 2) array of (x, y), as is `source_points`.

    Raises:
        UserError: The points are degenerate, the images do not match at them, or the photo is too blurred.
    """
    geometry = None
    if photo_points.shape == source_points.shape == (4, 2):
        homography = cv2.getPerspectiveTransform(photo_points.astype(np.float32), source_points.astype(np.float32))
        geometry = Geometry.from_homography(homography, photo.size, source.size)
    if geometry is None:
        raise UserError(
            f"photo_points={photo_points.round().tolist()} and source_points={source_points.round().tolist()} give a "
            "mirrored or degenerate homography: select 4 widely separated points in the same order in both images."
        )

    candidates = []
    for pose in _iter_poses(photo, source, geometry, photo_points, source_points):
        for registration in _iter_registrations(photo, source, pose):
            errors_px = np.linalg.norm(registration.geometry.source_to_photo(source_points) - photo_points, axis=1)
            point_error = np.sort(errors_px)[_MIN_AGREEING_POINTS - 1] / max(photo.size)
            if point_error < _MAX_POINT_ERROR_FRACTION and registration.correlation >= PLAUSIBLE_CORRELATION:
                candidates.append(_Candidate(registration, point_error))
    if candidates:
        return _select_candidate(candidates).registration.geometry
    if _is_blurred_match(photo, source, geometry):
        raise UserError("The source and the points match, but the photo is too blurred to align: drop it and reshoot.")
    raise UserError(
        "The photo does not match the source at these points: check the source and the points, or drop the photo if "
        "it is badly blurred."
    )


def _select_candidate(candidates: list[_Candidate]) -> _Candidate:
    """Select by correlation, then by point error, which determines a pattern's period, then by uncertainty.

    Correlation alone does not suffice: it ignores a region that is too far displaced to be measured.
    """
    min_correlation = max(each.registration.correlation for each in candidates) - _CORRELATION_TOLERANCE
    candidates = [each for each in candidates if each.registration.correlation >= min_correlation]
    max_point_error = min(each.point_error for each in candidates) + _POINT_ERROR_FRACTION / 2
    candidates = [each for each in candidates if each.point_error <= max_point_error]
    return min(candidates, key=lambda each: each.registration.uncertainty)


def _iter_poses(
    photo: Pyramid, source: Pyramid, geometry: Geometry, photo_points: np.ndarray, source_points: np.ndarray
) -> Iterator[PoseHypothesis]:
    """Yield `geometry`, which fits all 4 points, then the poses of feature matches, then an affine fit to each 3."""
    point_error_px, pose_error_px = np.multiply((_POINT_ERROR_FRACTION, _POSE_ERROR_FRACTION), max(photo.size))
    observations = DisplacementObservations.from_matches(geometry, photo_points, source_points, point_error_px)
    yield PoseHypothesis(geometry, pose_error_px, keypoint_observations=observations)

    photo_features = detect_features(photo, _FEATURE_PIXELS, _FEATURE_COUNT, geometry.domain)
    source_features = detect_features(source, _FEATURE_PIXELS, _FEATURE_COUNT)
    yield from match_features(photo_features, source_features, photo.size, source.size, _MIN_INLIERS)

    for indices in map(list, combinations(range(4), 3)):
        affine = cv2.getAffineTransform(np.float32(photo_points[indices]), np.float32(source_points[indices]))
        if affine_geometry := Geometry.from_homography(np.vstack([affine, (0, 0, 1)]), photo.size, source.size):
            yield PoseHypothesis(affine_geometry, np.inf)


def _iter_registrations(photo: Pyramid, source: Pyramid, pose: PoseHypothesis) -> Iterator[CoarseRegistration]:
    """Yield the registration from `pose`, then that of a second pass, in which a distant region can converge."""
    if first := register_coarse(photo, source, pose.geometry, pose.error_px, pose.keypoint_observations):
        yield first
        recentered = recenter_geometry(first.geometry)  # The domain was derived from the imprecise pose.
        if recentered and (second := register_coarse(photo, source, recentered, np.inf)):
            yield second


def _is_blurred_match(photo: Pyramid, source: Pyramid, geometry: Geometry) -> bool:
    """Return whether the images agree at low frequencies under `geometry`, and the photo lacks the source's detail."""
    reference = source.get_level(max(source.first_level, select_level(math.prod(source.size), _RECTIFIED_PIXELS)))
    plane = photo.get_level(max(photo.first_level, select_level(geometry.domain.area, _RECTIFIED_PIXELS)))
    size = get_size(reference)
    homography = (
        make_resize_homography(source.size, size)
        @ geometry.homography
        @ make_resize_homography(get_size(plane), photo.size)
    )
    is_visible = cv2.warpPerspective(np.ones_like(plane), homography, size, flags=cv2.INTER_NEAREST) > 0
    observed = cv2.warpPerspective(plane, homography, size, borderMode=cv2.BORDER_REPLICATE)
    # The blurred surroundings of the screen extend into it.
    kernel = np.ones((4 * _LAYOUT_BAND_SIGMAS[0] + 1,) * 2, np.uint8)
    mask = cv2.erode(is_visible.astype(np.uint8), kernel, borderValue=0) > 0
    if not mask.any():
        return False

    def filter_band(image: np.ndarray, sigmas: tuple[float, float]) -> np.ndarray:
        fine, coarse = (cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma) for sigma in sigmas)
        return (fine - coarse)[mask]

    layouts = [filter_band(image, _LAYOUT_BAND_SIGMAS) for image in (observed, reference)]
    details = [filter_band(image, _DETAIL_BAND_SIGMAS) for image in (observed, reference)]
    with np.errstate(divide="ignore", invalid="ignore"):  # A uniform image gives NaN, and so False.
        layout_correlation = np.corrcoef(layouts)[0, 1]
        detail_ratio = (details[0].std() / layouts[0].std()) / (details[1].std() / layouts[1].std())
    return bool(layout_correlation > _MIN_LAYOUT_CORRELATION and detail_ratio < _MAX_BLURRED_DETAIL_RATIO)
