"""Near-duplicate detection: resized, cropped or mirrored copies, steps of a slide build, and adjacent video frames.

Different pages share a layout, so global similarity is no evidence. Two images are registered with view hashes or
ORB features, and are near-duplicates only if their gradients then correlate tile by tile. A tile counts as
textured only if its gradient varies along both axes, which excludes rules, banners and the lines of a text block.
"""

import math
from collections.abc import Iterator

import cv2
import numpy as np
import simplejpeg

from uhdm_tools.splitting.signatures import COLOR_GRID_SIZE, Signature, unpack_descriptors, unpack_keypoints
from uhdm_tools.splitting.view_hashes import VIEW_COUNT, VIEW_SCALE_STEP, compute_hash_distances

MIN_DUPLICATE_OVERLAP = 0.55
"""Two images are near-duplicates if each has at least this fraction of its textured tiles in the other."""
MIN_CONTAINED_OVERLAP = 0.75
"""An image is contained in another if at least this fraction of its textured tiles is in it."""
MAX_VIEW_DISTANCE = 64
"""The largest Hamming distance of two view hashes at which a central crop is considered. Chance gives about 128."""

# Changing a constant in this module requires a new cache name in signature_cache.py.
_MAX_SAME_FRAME_COLOR_DISTANCE = 64  # Between color hashes, in bits.
_MAX_SMOOTH_VIEW_DISTANCE = 48  # For a crop with too little texture for tile comparison.
_MIN_BAND_PASS_CORRELATION = 0.8
_BAND_PASS_SIGMAS_PX = (1.5, 5.0)
_MAX_CROP_AREA_FRACTION = 0.9

# Tile comparison.
_TILE_SIZE_PX = 12
_TILE_BLUR_SIGMA_PX = 1.1
_MIN_GRADIENT_VARIANCE = 0.6  # In (gray levels per pixel) squared, along each axis.
_MIN_GRADIENT_CORRELATION = 0.72
_MIN_TILE_COVERAGE = 0.99
_MIN_MATCHING_TILE_COUNT = 5

# Color comparison, for images with fewer textured tiles than this.
_MIN_TEXTURED_TILE_COUNT = 20
_MAX_RELATIVE_COLOR_DIFFERENCE = 0.12  # RMS difference over the first image's RMS contrast.
_COLOR_NOISE_LEVELS = 1.5
_MIN_COLOR_STEP_LEVELS = 2  # Median difference of adjacent grid cells, below which an image counts as uniform.

# Registration.
_MAX_HAMMING_DISTANCE = 56
_MIN_MATCH_COUNT = 10
_RANSAC_THRESHOLD_PX = 3.0
_RANSAC_ITERATION_COUNT = 300
_MAX_AREA_RATIO = 10
_MIN_COMMON_AREA_FRACTION = 0.4
_MAX_UNFILTERED_SCALE = 1.2  # Stronger downscaling needs an antialiasing filter.
_ANTIALIASING_SIGMA_PER_SCALE = 0.4
_MIN_FLOW_OVERLAP = 0.05
_MIN_FLOW_SIZE_PX = 64

Overlaps = tuple[float, float]
"""For each of two images, the fraction of its textured tiles that match the other image."""


def measure_overlaps(first: Signature, second: Signature) -> Overlaps:
    """Return the highest overlaps of two images: resized to one frame, as a central crop, or registered."""
    first_gray, second_gray = (simplejpeg.decode_jpeg(image.gray_jpeg, "GRAY")[..., 0] for image in (first, second))
    overlaps = 0.0, 0.0
    for overlaps_of_hypothesis in _iter_overlaps(first, second, first_gray, second_gray):
        overlaps = max(overlaps, overlaps_of_hypothesis, key=sum)
        if min(overlaps) >= MIN_DUPLICATE_OVERLAP:
            break
    return overlaps


def match_keypoints(first_descriptors: np.ndarray, second_descriptors: np.ndarray) -> tuple[list[int], list[int]]:
    """Return the indices of the mutual nearest neighbors among (N, 32) and (M, 32) uint8 ORB descriptors."""
    if not (len(first_descriptors) and len(second_descriptors)):
        return [], []
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(first_descriptors, second_descriptors)
    matches = [match for match in matches if match.distance <= _MAX_HAMMING_DISTANCE]
    return [match.queryIdx for match in matches], [match.trainIdx for match in matches]


def fit_homography(first_points: np.ndarray, second_points: np.ndarray) -> np.ndarray | None:
    """Return the (3, 3) homography between (N, 2) matched thumbnail points, or None if there is no plausible one."""
    if len(first_points) < _MIN_MATCH_COUNT:
        return None
    homography, inlier_mask = cv2.findHomography(
        first_points, second_points, cv2.USAC_FAST, _RANSAC_THRESHOLD_PX, maxIters=_RANSAC_ITERATION_COUNT
    )
    if homography is None or inlier_mask.sum() < _MIN_MATCH_COUNT:
        return None
    area_ratio = np.linalg.det(homography[:2, :2])
    return homography if 1 / _MAX_AREA_RATIO < area_ratio < _MAX_AREA_RATIO and np.linalg.det(homography) > 0 else None


def _iter_overlaps(
    first: Signature, second: Signature, first_gray: np.ndarray, second_gray: np.ndarray
) -> Iterator[Overlaps]:
    """Yield the overlaps under each plausible transform, cheapest first."""
    color_distance = (int.from_bytes(first.color_hash) ^ int.from_bytes(second.color_hash)).bit_count()
    if color_distance <= _MAX_SAME_FRAME_COLOR_DISTANCE:
        yield _measure_resized_overlaps(first, second, first_gray, second_gray)
    view_distance, central_transform = _estimate_central_transform(first, second, first_gray.shape, second_gray.shape)
    if view_distance <= MAX_VIEW_DISTANCE:
        yield _measure_registered_overlaps(first_gray, second_gray, central_transform, view_distance)
    first_indices, second_indices = match_keypoints(
        *(unpack_descriptors(image.descriptors) for image in (first, second))
    )
    homography = fit_homography(unpack_keypoints(first)[first_indices], unpack_keypoints(second)[second_indices])
    if homography is not None:
        yield _measure_registered_overlaps(first_gray, second_gray, homography)


def _measure_resized_overlaps(
    first: Signature, second: Signature, first_gray: np.ndarray, second_gray: np.ndarray
) -> Overlaps:
    size = min(first_gray.shape, second_gray.shape, key=max)[::-1]
    first_gray, second_gray = (
        cv2.resize(gray, size, interpolation=cv2.INTER_AREA) for gray in (first_gray, second_gray)
    )
    matching_count, *textured_counts = _count_tiles(first_gray, second_gray, np.ones_like(first_gray))
    if min(textured_counts) < _MIN_TEXTURED_TILE_COUNT and _have_same_colors(first, second, max(textured_counts) > 0):
        return 1.0, 1.0
    return _compute_overlaps(matching_count, *textured_counts)


def _estimate_central_transform(
    first: Signature, second: Signature, first_shape: tuple[int, ...], second_shape: tuple[int, ...]
) -> tuple[int, np.ndarray]:
    """Return the lowest distance of either image's largest view to a view of the other, and the (3, 3) transform."""
    distances = compute_hash_distances(unpack_descriptors(first.view_hashes), unpack_descriptors(second.view_hashes))
    # Index VIEW_COUNT - 1 + k is the hypothesis that the second image is view k of the first.
    profile = np.concatenate([distances[0, :0:-1], distances[:, 0]])
    index = int(profile.argmin())
    step_count = float(index - (VIEW_COUNT - 1))
    if 0 < index < len(profile) - 1:
        before, lowest, after = profile[index - 1 : index + 2]
        step_count += (before - after) / (2 * max(before - lowest, after - lowest, 1))  # The vertex of a V-shaped fit.
    scale = min(second_shape) / (min(first_shape) * VIEW_SCALE_STEP**step_count)
    transform = np.diag([scale, scale, 1.0])
    transform[:2, 2] = (np.array(second_shape[::-1]) - 1) / 2 - scale * (np.array(first_shape[::-1]) - 1) / 2
    return int(profile[index]), transform


def _have_same_colors(first: Signature, second: Signature, has_texture: bool) -> bool:
    """Compare the color grids of images with too little texture for tile comparison, such as skies and gradients."""
    first_colors, second_colors = (
        np.frombuffer(image.color_grid, np.uint8).reshape(-1, 3).astype(np.float32) for image in (first, second)
    )
    rms_difference = np.sqrt(np.mean((first_colors - second_colors) ** 2))
    max_difference = _MAX_RELATIVE_COLOR_DIFFERENCE * np.sqrt(first_colors.var(axis=0).mean())
    if not has_texture:
        return bool(rms_difference < max(_COLOR_NOISE_LEVELS, max_difference))
    # Colors cannot identify a uniform slide with a few words, because different words barely change them.
    steps = np.abs(np.diff(first_colors.reshape(COLOR_GRID_SIZE, COLOR_GRID_SIZE, 3), axis=1)).max(axis=2)
    return bool(np.median(steps) >= _MIN_COLOR_STEP_LEVELS and rms_difference < max_difference)


def _measure_registered_overlaps(
    first_gray: np.ndarray, second_gray: np.ndarray, first_to_second: np.ndarray, view_distance: float = math.inf
) -> Overlaps:
    """Return the overlaps of two (H, W) uint8 images after warping one onto the other.

    Args:
        view_distance: The Hamming distance of the view hashes that gave `first_to_second`, if they did.
    """
    # Compare in the frame where the content is smaller, so that both images have the same resolution.
    if abs(np.linalg.det(first_to_second[:2, :2])) >= 1:
        return _measure_warped_overlaps(first_gray, second_gray, first_to_second, view_distance)
    return _measure_warped_overlaps(second_gray, first_gray, np.linalg.inv(first_to_second), view_distance)[::-1]


def _measure_warped_overlaps(
    reference: np.ndarray, moving: np.ndarray, reference_to_moving: np.ndarray, view_distance: float
) -> Overlaps:
    scale = abs(np.linalg.det(reference_to_moving[:2, :2])) ** 0.5
    if scale > _MAX_UNFILTERED_SCALE:
        moving = cv2.GaussianBlur(moving, (0, 0), _ANTIALIASING_SIGMA_PER_SCALE * scale)
    size = reference.shape[::-1]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    valid_mask = cv2.warpPerspective(np.ones_like(moving), reference_to_moving, size, flags=flags)
    common_area, areas = np.count_nonzero(valid_mask), (reference.size, moving.size / scale**2)
    if common_area < _MIN_COMMON_AREA_FRACTION * min(areas):
        return 0.0, 0.0
    warped = np.where(valid_mask, cv2.warpPerspective(moving, reference_to_moving, size, flags=flags), reference)
    matching_count, *textured_counts = _count_tiles(reference, warped, valid_mask)
    is_crop = view_distance <= _MAX_SMOOTH_VIEW_DISTANCE and common_area < _MAX_CROP_AREA_FRACTION * max(areas)
    is_smooth = min(textured_counts) < _MIN_TEXTURED_TILE_COUNT
    if is_crop and is_smooth and _correlate_band_pass(reference, warped, valid_mask) >= _MIN_BAND_PASS_CORRELATION:
        return 1.0, 1.0
    overlaps = _compute_overlaps(matching_count, *textured_counts)
    if min(overlaps) >= MIN_DUPLICATE_OVERLAP or max(overlaps) < _MIN_FLOW_OVERLAP or min(size) < _MIN_FLOW_SIZE_PX:
        return overlaps
    compensated = _compensate_motion(reference, warped)
    return max(overlaps, _compute_overlaps(*_count_tiles(reference, compensated, valid_mask)), key=sum)


def _correlate_band_pass(first_gray: np.ndarray, second_gray: np.ndarray, valid_mask: np.ndarray) -> float:
    """Return the normalized correlation of two images' differences of Gaussians, in the rectangle of `valid_mask`."""
    left, top, width, height = cv2.boundingRect(valid_mask)
    responses = []
    for gray in (first_gray, second_gray):
        region = gray[top + 1 : top + height - 1, left + 1 : left + width - 1].astype(np.float32)
        fine, coarse = (cv2.GaussianBlur(region, (0, 0), sigma) for sigma in _BAND_PASS_SIGMAS_PX)
        responses.append(fine - coarse)
    return cv2.matchTemplate(responses[0], responses[1], cv2.TM_CCOEFF_NORMED).item()


def _compensate_motion(reference: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Warp `moving` onto `reference` with DIS optical flow (Kroeger et al., ECCV 2016).

    This undoes object motion between video frames. The patches are too large to deform one word into another.
    """
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(1)
    estimator.setPatchSize(16)
    estimator.setPatchStride(8)
    flow = estimator.calc(reference, moving, None)  # type: ignore[call-overload]
    grid = np.dstack(np.meshgrid(*(np.arange(length, dtype=np.float32) for length in reference.shape[::-1])))
    return cv2.remap(moving, grid + flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def _compute_overlaps(matching_count: int, first_textured_count: int, second_textured_count: int) -> Overlaps:
    if matching_count < _MIN_MATCHING_TILE_COUNT:
        return 0.0, 0.0
    first_overlap = min(1.0, matching_count / max(first_textured_count, 1))
    second_overlap = min(1.0, matching_count / max(second_textured_count, 1))
    return first_overlap, second_overlap


def _count_tiles(first_gray: np.ndarray, second_gray: np.ndarray, valid_mask: np.ndarray) -> tuple[int, int, int]:
    """Return the number of tiles with matching texture, then the number of textured tiles in each image."""
    row_count, column_count = (length // _TILE_SIZE_PX for length in first_gray.shape)

    def average_tiles(values: np.ndarray) -> np.ndarray:
        tiled_region = values[: row_count * _TILE_SIZE_PX, : column_count * _TILE_SIZE_PX]
        return cv2.resize(tiled_region, (column_count, row_count), interpolation=cv2.INTER_AREA)

    blurred = [
        cv2.GaussianBlur(gray.astype(np.float32), (7, 7), _TILE_BLUR_SIGMA_PX) for gray in (first_gray, second_gray)
    ]
    is_first_textured = is_second_textured = is_matching = (
        average_tiles(valid_mask.astype(np.float32)) > _MIN_TILE_COVERAGE
    )
    for dx, dy in ((1, 0), (0, 1)):
        first_gradient, second_gradient = (cv2.Sobel(image, cv2.CV_32F, dx, dy, scale=1 / 8) for image in blurred)
        # Each tile's mean gradient is removed, because a linear ramp is not texture.
        first_mean, second_mean = average_tiles(first_gradient), average_tiles(second_gradient)
        first_variance = average_tiles(first_gradient * first_gradient) - first_mean**2
        second_variance = average_tiles(second_gradient * second_gradient) - second_mean**2
        covariance = average_tiles(first_gradient * second_gradient) - first_mean * second_mean
        min_covariance = _MIN_GRADIENT_CORRELATION * np.sqrt(np.abs(first_variance * second_variance))
        is_first_textured = is_first_textured & (first_variance > _MIN_GRADIENT_VARIANCE)
        is_second_textured = is_second_textured & (second_variance > _MIN_GRADIENT_VARIANCE)
        is_matching = is_matching & (covariance > min_covariance)
    matching_count = int((is_matching & (is_first_textured | is_second_textured)).sum())
    return matching_count, int(is_first_textured.sum()), int(is_second_textured.sum())
