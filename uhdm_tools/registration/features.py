"""RootSIFT features on small contrast-normalized images, and pose hypotheses from their matches.

References: SIFT (Lowe, 2004), RootSIFT (Arandjelović and Zisserman, 2012), MAGSAC++ (Barath et al., 2020).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, Size, get_size
from uhdm_tools.geometry.homography import make_resize_homography, project_points
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.displacement_field import DisplacementObservations, fit_field
from uhdm_tools.registration.pyramid import Pyramid

DESCRIPTOR_LENGTH = 128

# Detection. The standard sigma oversamples each scale: the smaller one finds the same features in 40% of the pixels.
_STANDARD_SIFT_SIGMA = 1.6
_SIFT_SIGMA = 1.0
_SIFT_CONTRAST_THRESHOLD = 0.015
_MIN_IMAGE_SIZE = 8
_DESCRIPTOR_SCALE = 512  # From a unit vector to uint8.
_SIZE_RANKING_EXPONENT = 1.5
_NORMALIZATION_KERNEL = (25, 25)
_CONTRAST_FLOOR = 3  # In gray levels.
_MAX_NORMALIZED_CONTRAST = 3.5
_NORMALIZED_CONTRAST_GAIN = 36  # Maps that range onto uint8.

# Matching.
_MIN_KEYPOINTS = 3
_MAX_MATCHES = 300
_SIMILARITY_CEILING = 1.01  # Quantized descriptors are only approximately of unit length.
_ZERO_WEIGHT_RATIO = 1.15  # A match's weight is this minus its distance ratio, clipped to the range below.
_MATCH_WEIGHT_RANGE = (0.1, 0.5)
_MAX_CLUSTERS = 3
_MIN_CLUSTER_FRACTION = 0.4  # Of the largest earlier cluster.
_POSITION_TOLERANCE_FRACTION = 0.25  # Of the predicted distance between two matches.
_POSITION_TOLERANCE_SIZES = 0.5  # In keypoint sizes, added to that.
_SCALE_ROTATION_TOLERANCE = 0.4  # Relative.

# Pose estimation. Fractions are of the photo's longer edge.
_MIN_HOMOGRAPHY_INLIERS = 10
_MAX_RANSAC_ITERATIONS = 500
_HOMOGRAPHY_TOLERANCE_FRACTION = 0.006
_SIMILARITY_TOLERANCE_FACTOR = 4  # A similarity transform cannot model perspective.
_KEYPOINT_ERROR_FRACTION = 0.0015
_POSE_DEGREE = 3


class Features(NamedTuple):
    """Keypoints and their descriptors, with the largest and strongest first."""

    keypoints: np.ndarray
    """(n, 4) float32: x, y and size in full-size pixels, and the angle in radians."""
    descriptors: np.ndarray
    """(n, 128) uint8 RootSIFT."""

    def get_unit_descriptors(self) -> np.ndarray:
        return self.descriptors.astype(np.float32) / _DESCRIPTOR_SCALE


class PoseHypothesis(NamedTuple):
    """An unverified estimate of the mapping from a photo to a source."""

    geometry: Geometry
    error_px: float
    """Its expected error, in photo pixels."""
    inlier_count: int = 0
    """The number of distinct feature matches that agree with it."""
    keypoint_observations: DisplacementObservations | None = None


def detect_features(gray: Pyramid, pixel_count: int, max_count: int, region: Box | None = None) -> Features:
    """Detect features on a downscaled image. At full size, most features would be moiré.

    Args:
        gray: The image.
        pixel_count: The image area on which standard SIFT would find features of the same scales.
        max_count: The number of strongest features to retain.
        region: The part of the image to search, in full-size pixels. By default all of it.
    """
    region = region or Box(0, 0, *gray.size)
    pixel_count = round(pixel_count * (_SIFT_SIGMA / _STANDARD_SIFT_SIGMA) ** 2)
    level = max(gray.first_level, math.floor(math.log(region.area / pixel_count, 4)))
    level_region = Box(*(math.ceil(value / 2**level) for value in region))
    plane = level_region.crop(gray.get_level(level))
    scale = min(1.0, math.sqrt(pixel_count / plane.size))
    width, height = (max(_MIN_IMAGE_SIZE, round(length * scale)) for length in get_size(plane))
    resized = cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA)
    sift = cv2.SIFT.create(
        nfeatures=max_count,
        nOctaveLayers=3,
        contrastThreshold=_SIFT_CONTRAST_THRESHOLD,
        edgeThreshold=10,
        sigma=_SIFT_SIGMA,
        descriptorType=cv2.CV_32F,
        enable_precise_upscale=True,
    )
    detections, descriptors = sift.detectAndCompute(_normalize_local_contrast(resized), None)
    if not detections or descriptors is None:
        return Features(np.zeros((0, 4), np.float32), np.zeros((0, DESCRIPTOR_LENGTH), np.uint8))

    keypoints = np.array([(*point.pt, point.size, math.radians(point.angle)) for point in detections])
    resized_to_plane = make_resize_homography((width, height), get_size(plane))
    keypoints[:, :2] = project_points(resized_to_plane, keypoints[:, :2]) + level_region[:2]
    keypoints[:, 2] /= scale
    keypoints[:, :3] *= 2**level
    root_sift = np.sqrt(descriptors / np.maximum(descriptors.sum(axis=1, keepdims=True), 1))
    quantized = np.minimum(np.rint(root_sift * _DESCRIPTOR_SCALE), 255).astype(np.uint8)
    order = np.argsort([-point.response * point.size**_SIZE_RANKING_EXPONENT for point in detections], kind="stable")
    return Features(keypoints[order].astype(np.float32), quantized[order])


def match_features(
    photo: Features, source: Features, photo_size: Size, source_size: Size, min_inliers: int
) -> Iterator[PoseHypothesis]:
    """Yield up to three poses with at least `min_inliers` matches, from the best cluster of matches downward.

    A periodic pattern has several plausible poses, and that of a textureless image may have very few matches.
    """
    if min(len(photo.keypoints), len(source.keypoints)) < _MIN_KEYPOINTS:
        return
    photo_indices, source_indices, distance_ratios = _match_descriptors(photo, source)
    photo_keypoints = photo.keypoints[photo_indices].astype(float)
    source_keypoints = source.keypoints[source_indices].astype(float)
    is_consistent = _compute_pairwise_consistency(photo_keypoints, source_keypoints)
    weights = np.clip(_ZERO_WEIGHT_RATIO - distance_ratios, *_MATCH_WEIGHT_RANGE).astype(np.float32)
    # A homography can have more inliers than its cluster has matches.
    min_cluster_size: float = min(min_inliers, _MIN_HOMOGRAPHY_INLIERS)
    for _ in range(_MAX_CLUSTERS):
        cluster = is_consistent[(is_consistent @ weights).argmax()].copy()
        if cluster.sum() < min_cluster_size:
            break
        min_cluster_size = max(min_cluster_size, _MIN_CLUSTER_FRACTION * cluster.sum())
        pose = _estimate_pose(
            photo_keypoints[:, :2], source_keypoints[:, :2], cluster, photo_size, source_size, min_inliers
        )
        if pose is not None and pose.inlier_count >= min_inliers:
            yield pose
        is_consistent[:, cluster] = False


def _normalize_local_contrast(plane: np.ndarray) -> np.ndarray:
    """Return a uint8 image in which faint texture, such as clouds, has as much contrast as strong texture."""

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        return cv2.blur(cv2.blur(values, _NORMALIZATION_KERNEL), _NORMALIZATION_KERNEL)

    detail = plane - compute_local_mean(plane)
    normalized = detail / (compute_local_mean(np.abs(detail)) + _CONTRAST_FLOOR)
    normalized = np.clip(normalized, -_MAX_NORMALIZED_CONTRAST, _MAX_NORMALIZED_CONTRAST)
    return cv2.convertScaleAbs(normalized, alpha=_NORMALIZED_CONTRAST_GAIN, beta=128)


def _match_descriptors(photo: Features, source: Features) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the photo indices, source indices and Lowe distance ratios of one-to-one matches, best ratio first."""
    similarities = photo.get_unit_descriptors() @ source.get_unit_descriptors().T
    rows = np.arange(len(similarities))
    nearest = similarities.argmax(axis=1)
    nearest_distances = np.maximum(_SIMILARITY_CEILING - similarities[rows, nearest], 0)
    similarities[rows, nearest] = -1
    second_distances = np.maximum(_SIMILARITY_CEILING - similarities.max(axis=1), 1e-6)
    ratios = np.sqrt(nearest_distances / second_distances)
    order = np.argsort(ratios, kind="stable")
    first_occurrences = np.unique(nearest[order], return_index=True)[1]
    order = order[np.sort(first_occurrences)][:_MAX_MATCHES]
    return order, nearest[order], ratios[order]


def _compute_pairwise_consistency(photo_keypoints: np.ndarray, source_keypoints: np.ndarray) -> np.ndarray:
    """Return an (n, n) mask: does match j fit the similarity transform that the keypoints of match i imply?"""
    photo_points = (photo_keypoints[:, 0] + 1j * photo_keypoints[:, 1]).astype(np.complex64)
    source_points = (source_keypoints[:, 0] + 1j * source_keypoints[:, 1]).astype(np.complex64)
    scales = source_keypoints[:, 2] / photo_keypoints[:, 2]
    scale_rotations = (scales * np.exp(1j * (source_keypoints[:, 3] - photo_keypoints[:, 3]))).astype(np.complex64)
    predicted_offsets = scale_rotations[:, None] * (photo_points - photo_points[:, None])
    position_errors = np.abs(source_points - source_points[:, None] - predicted_offsets)
    position_tolerances = (
        _POSITION_TOLERANCE_FRACTION * np.abs(predicted_offsets) + _POSITION_TOLERANCE_SIZES * source_keypoints[:, 2:3]
    )
    scale_rotation_errors = np.abs(scale_rotations - scale_rotations[:, None])
    scale_rotation_tolerances = _SCALE_ROTATION_TOLERANCE * np.abs(scale_rotations)[:, None]
    return (position_errors <= position_tolerances) & (scale_rotation_errors < scale_rotation_tolerances)


def _estimate_pose(
    photo_points: np.ndarray,
    source_points: np.ndarray,
    cluster: np.ndarray,
    photo_size: Size,
    source_size: Size,
    min_inliers: int,
) -> PoseHypothesis | None:
    """Robustly fit a homography to the matches in the `cluster` mask or, failing that, a similarity transform."""
    tolerance_px = _HOMOGRAPHY_TOLERANCE_FRACTION * max(photo_size)

    def make_pose(source_to_photo: np.ndarray, inliers: np.ndarray) -> PoseHypothesis | None:
        planar = Geometry.from_homography(np.linalg.inv(source_to_photo), photo_size, source_size)
        return None if planar is None else _fit_pose(planar, photo_points[inliers], source_points[inliers])

    if cluster.sum() >= _MIN_HOMOGRAPHY_INLIERS:
        homography, _ = cv2.findHomography(
            source_points[cluster],
            photo_points[cluster],
            cv2.USAC_MAGSAC,
            tolerance_px,
            maxIters=_MAX_RANSAC_ITERATIONS,
        )
        if homography is not None and abs(np.linalg.det(homography)) > 1e-9:
            is_inlier = np.hypot(*(project_points(homography, source_points) - photo_points).T) < tolerance_px
            if is_inlier.sum() >= _MIN_HOMOGRAPHY_INLIERS and (pose := make_pose(homography, is_inlier)):
                return pose
    similarity, inlier_mask = cv2.estimateAffinePartial2D(
        source_points[cluster], photo_points[cluster], ransacReprojThreshold=_SIMILARITY_TOLERANCE_FACTOR * tolerance_px
    )
    if similarity is None or inlier_mask.sum() < min_inliers or abs(np.linalg.det(similarity[:, :2])) < 1e-6:
        return None
    return make_pose(np.vstack([similarity, [0, 0, 1]]), np.flatnonzero(cluster)[inlier_mask.ravel() > 0])


def _fit_pose(planar: Geometry, photo_points: np.ndarray, source_points: np.ndarray) -> PoseHypothesis:
    """Add a low-degree displacement field to `planar`, fitted to the inlier matches."""
    keypoint_error_px = _KEYPOINT_ERROR_FRACTION * max(planar.photo_size)
    observations = DisplacementObservations.from_matches(planar, photo_points, source_points, keypoint_error_px)
    fit = fit_field(planar, observations, iteration_count=2, degree=_POSE_DEGREE)
    distinct_count = len(np.unique(photo_points.round(), axis=0))
    return PoseHypothesis(fit.geometry, 2 * fit.typical_uncertainty, distinct_count, observations)
