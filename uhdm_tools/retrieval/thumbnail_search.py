"""Poses from direct comparison of thumbnails, for sources that are too textureless or repetitive for features."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from uhdm_tools.geometry.box import Size, get_size, make_grid_points
from uhdm_tools.geometry.homography import make_resize_homography, make_similarity_homography, project_points
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.features import PoseHypothesis
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.retrieval.index import THUMBNAIL_SIZE, SourceIndex
from uhdm_tools.retrieval.verification import REGISTERED_POSE_ERROR_FRACTION

_THUMBNAIL_DIMENSIONS = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
_THUMBNAIL_POINTS = make_grid_points(np.arange(THUMBNAIL_SIZE), np.arange(THUMBNAIL_SIZE))
_MIN_CORRELATION_SAMPLES = 50
_CORRELATION_BATCH_SIZE = 256

# Search within a screen quadrilateral. Error fractions are of the domain's longer edge.
_MAX_LOG_ASPECT_DIFFERENCE = 0.3
_MIN_QUAD_CORRELATION = 0.4
_QUAD_POSE_COUNT = 2
_QUAD_POSE_ERROR_FRACTION = 0.01

# Search from a neighboring photo's pose.
_NEIGHBOR_POSE_COUNT = 2
_PRIOR_SOURCE_BONUS = 0.2
_ASSUMED_SCREEN_ASPECT = (16, 9)
_LOG_ASPECT_BINS_PER_UNIT = 50

# Sliding-window search. A patch fraction is the part of an image's shorter edge that the patch spans.
_PATCH_SIZE = 14
_TEMPLATE_PATCH_FRACTION = 0.85
_PATCH_FRACTIONS = (0.95, 0.82, 0.71, 0.61, 0.53, 0.45)
_SMALL_PATCH_FRACTIONS = (0.39, 0.33, 0.28)  # The most expensive, and needed only at extreme camera distances.
_MAX_SOURCES_FOR_SMALL_PATCHES = 100
_MAX_ASPECT_RATIO = 8
_SLIDING_POSE_COUNT = 3
_LOW_PASS_SIGMA = 0.6
_HIGH_PASS_SIGMA = 2.0

# Homography refinement.
_REFINEMENT_SIGMAS = (2.5, 2.5, 2.5, 1.5, 1.5, 1.5, 1.5, 0.8, 0.8, 0.8, 0.8)  # One per iteration.
_REFINEMENT_DAMPING = 0.3 * np.diag([1, 1, 0.3, 1, 1, 0.3, 3, 3])  # By homography element, in row-major order.
_REFINEMENT_STEP_SIZE = 1.5
_MIN_REFINEMENT_PIXELS = 200
_MIN_REFINED_CORRELATION = 0.3
_REFINED_POSE_ERROR_FRACTION = 0.02

SourcePose = tuple[int, PoseHypothesis]


class _ThumbnailMatch(NamedTuple):
    score: float
    source: int
    photo_to_thumbnail: np.ndarray


def search_within_quads(
    photo: MultiscaleImage, index: SourceIndex, quads: list[np.ndarray], sources: np.ndarray
) -> Iterator[SourcePose]:
    """Yield the best of `sources` and their poses, assuming that one of `quads` is the source's boundary."""
    matches = [match for quad in quads for match in _match_quad_rotations(photo, index, quad, sources)]
    matches = [match for match in matches if match.score > _MIN_QUAD_CORRELATION]
    yield from _refine_best_matches(photo, index, matches, _QUAD_POSE_COUNT)


def list_quad_poses(photo: MultiscaleImage, index: SourceIndex, quad: np.ndarray, source: int) -> list[PoseHypothesis]:
    """Return each pose that maps `quad` to the boundary of `source`, at any rotation that fits its aspect ratio.

    Scores are ignored, because a fine uniform texture has no detail in a thumbnail.
    """
    return [
        pose
        for match in _match_quad_rotations(photo, index, quad, np.array([source]))
        if (pose := _make_pose(photo, index, match, _QUAD_POSE_ERROR_FRACTION))
    ]


def search_sliding_window(photo: MultiscaleImage, index: SourceIndex, sources: Sequence[int]) -> Iterator[SourcePose]:
    """Yield the best of `sources` and their poses, by template matching over scales and 90 degree rotations.

    The photo's center is searched for in each source, and each source's center in the photo.
    """
    fractions = _PATCH_FRACTIONS + (_SMALL_PATCH_FRACTIONS if len(sources) <= _MAX_SOURCES_FOR_SMALL_PATCHES else ())
    photo_template = _PatchImage.from_rgb(photo.preview, photo.size, _TEMPLATE_PATCH_FRACTION)
    photo_scales = [_PatchImage.from_rgb(photo.preview, photo.size, fraction) for fraction in fractions]
    matches = []
    for source in sources:
        thumbnail, size = index.thumbnails[source], index.get_size(source)
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            continue
        source_to_thumbnail = make_resize_homography(size, _THUMBNAIL_DIMENSIONS)
        source_scales = (_PatchImage.from_rgb(thumbnail, size, fraction) for fraction in fractions)
        score, photo_to_source = _match_center_patch(photo_template, source_scales)
        matches.append(_ThumbnailMatch(score, source, source_to_thumbnail @ photo_to_source))
        source_template = _PatchImage.from_rgb(thumbnail, size, _TEMPLATE_PATCH_FRACTION)
        score, source_to_photo = _match_center_patch(source_template, photo_scales)
        matches.append(_ThumbnailMatch(score, source, source_to_thumbnail @ np.linalg.inv(source_to_photo)))
    yield from _refine_best_matches(photo, index, matches, _SLIDING_POSE_COUNT)


def search_from_neighbor_pose(
    photo: MultiscaleImage,
    index: SourceIndex,
    neighbor_geometry: Geometry,
    sources: np.ndarray,
    prior_sources: Sequence[int],
) -> Iterator[SourcePose]:
    """Yield the best of `sources` and their poses, assuming that the camera has not moved since a neighboring photo."""
    if neighbor_geometry.photo_size != photo.size:
        return
    matches = []
    for group in group_by_aspect_ratio(index, sources):
        size = index.get_size(group[0])
        for display_transform in list_display_transforms(neighbor_geometry.source_size, size):
            geometry = neighbor_geometry.compose(display_transform, size)
            if (homography := geometry.fit_homography()) is None:
                continue
            photo_to_thumbnail = make_resize_homography(size, _THUMBNAIL_DIMENSIONS) @ homography
            scores = _correlate_thumbnails(photo, index, group, photo_to_thumbnail)
            scores += _PRIOR_SOURCE_BONUS * np.isin(group, prior_sources)
            matches += [(scores[i], int(group[i]), geometry) for i in np.argsort(-scores)[:_NEIGHBOR_POSE_COUNT]]
    error_px = REGISTERED_POSE_ERROR_FRACTION * max(photo.size)
    for _, source, geometry in sorted(matches, key=lambda match: -match[0])[:_NEIGHBOR_POSE_COUNT]:
        yield source, PoseHypothesis(geometry.resize_source(index.get_size(source)), error_px)


def list_display_transforms(size: Size, other_size: Size) -> list[np.ndarray]:
    """Return the possible homographies between two images that are displayed in turn at the center of one screen.

    The first assumes that both are scaled to fit a 16:9 screen. The second, if different, assumes no scaling.
    """
    screen_width, screen_height = _ASSUMED_SCREEN_ASPECT
    zoom, other_zoom = (min(screen_width / width, screen_height / height) for width, height in (size, other_size))
    homographies = []
    for scale in dict.fromkeys((round(zoom / other_zoom, 4), 1.0)):
        x, y = (np.subtract(other_size, 1) - scale * np.subtract(size, 1)) / 2
        homographies.append(np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]]))
    return homographies


def group_by_aspect_ratio(index: SourceIndex, sources: np.ndarray) -> list[np.ndarray]:
    """Partition `sources` into bins of 2% in aspect ratio. A screen displays each bin in the same rectangle."""
    bins = np.round(np.log(index.sizes[sources, 0] / index.sizes[sources, 1]) * _LOG_ASPECT_BINS_PER_UNIT)
    return [sources[bins == value] for value in np.unique(bins)]


def _make_pose(
    photo: MultiscaleImage, index: SourceIndex, match: _ThumbnailMatch, error_fraction: float
) -> PoseHypothesis | None:
    size = index.get_size(match.source)
    photo_to_source = make_resize_homography(_THUMBNAIL_DIMENSIONS, size) @ match.photo_to_thumbnail
    geometry = Geometry.from_homography(photo_to_source, photo.size, size)
    return PoseHypothesis(geometry, error_fraction * max(geometry.domain.size)) if geometry else None


def _compress_contrast(values: np.ndarray, offset: float = 1) -> np.ndarray:
    """Apply a signed square root, linear below `offset`, so that one strong edge cannot dominate a correlation."""
    return values / np.sqrt(np.abs(values) + offset)


def _rectify_preview(photo: MultiscaleImage, photo_to_thumbnail: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the photo warped onto a thumbnail's pixels, and the mask of those that lie inside the photo."""
    supersampled_size = (2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE)
    homography = (
        make_resize_homography(_THUMBNAIL_DIMENSIONS, supersampled_size)
        @ photo_to_thumbnail
        @ make_resize_homography(get_size(photo.preview), photo.size)
    )
    supersampled = cv2.warpPerspective(photo.preview, homography, supersampled_size, borderMode=cv2.BORDER_REPLICATE)
    photo_points = project_points(np.linalg.inv(photo_to_thumbnail), _THUMBNAIL_POINTS)
    mask = (np.abs(photo_points / photo.size - 0.5) < 0.5).all(axis=2)
    return cv2.resize(supersampled, _THUMBNAIL_DIMENSIONS, interpolation=cv2.INTER_AREA), mask


def _correlate_thumbnails(
    photo: MultiscaleImage, index: SourceIndex, sources: np.ndarray, photo_to_thumbnail: np.ndarray
) -> np.ndarray:
    """Return the cosine similarity of the rectified photo's color gradients to those of each of `sources`."""
    rectified, mask = _rectify_preview(photo, photo_to_thumbnail)
    samples, next_samples = slice(2, -2, 2), slice(4, None, 2)
    mask = mask[samples, samples]
    if mask.sum() < _MIN_CORRELATION_SAMPLES:
        return np.zeros(len(sources))

    def compute_gradients(images: np.ndarray) -> np.ndarray:
        values = images[..., samples, samples, :].astype(np.float32)
        vertical = values - images[..., next_samples, samples, :]
        horizontal = values - images[..., samples, next_samples, :]
        gradients = np.stack([vertical, horizontal], axis=-1)[..., mask, :, :]
        return _compress_contrast(gradients.reshape(*images.shape[:-3], -1))

    observed, scores = compute_gradients(rectified), []
    for batch in np.array_split(sources, len(sources) // _CORRELATION_BATCH_SIZE + 1):
        references = compute_gradients(index.thumbnails[batch])
        scores.append(references @ observed / (np.linalg.norm(references, axis=1) * np.linalg.norm(observed) + 1e-6))
    return np.concatenate(scores)


def _match_quad_rotations(
    photo: MultiscaleImage, index: SourceIndex, quad: np.ndarray, sources: np.ndarray
) -> Iterator[_ThumbnailMatch]:
    """For each 90 degree rotation of `quad`, yield the best of the `sources` that have a similar aspect ratio."""
    thumbnail_corners = (np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * THUMBNAIL_SIZE - 0.5).astype(np.float32)
    aspect_ratios = index.sizes[sources, 0] / index.sizes[sources, 1]
    for rotation_count in range(4):
        corners = np.roll(quad, rotation_count, axis=0).astype(np.float32)
        top, right, bottom, left = np.linalg.norm(corners - np.roll(corners, -1, axis=0), axis=1)
        quad_aspect_ratio = (top + bottom) / (right + left)
        candidates = sources[np.abs(np.log(aspect_ratios / quad_aspect_ratio)) < _MAX_LOG_ASPECT_DIFFERENCE]
        if len(candidates):
            photo_to_thumbnail = cv2.getPerspectiveTransform(corners, thumbnail_corners)
            scores = _correlate_thumbnails(photo, index, candidates, photo_to_thumbnail)
            yield _ThumbnailMatch(float(scores.max()), int(candidates[scores.argmax()]), photo_to_thumbnail)


class _PatchImage(NamedTuple):
    """An image's band-passed detail at one scale, laid out for correlation with a patch by matrix product."""

    patch_rows: np.ndarray
    """(height, patch positions in x, 3 * patch size): every horizontal run of pixels as wide as a patch."""
    patch_norms: np.ndarray
    """(patch positions in y, patch positions in x)."""
    to_full_size: np.ndarray
    """The homography to the full-size image."""

    @classmethod
    def from_rgb(cls, rgb: np.ndarray, full_size: Size, patch_fraction: float) -> _PatchImage:
        """`rgb` is a reduced copy, of any aspect ratio, of an image of `full_size`."""
        width, height = (round(length * _PATCH_SIZE / (patch_fraction * min(full_size))) for length in full_size)
        resized = cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
        values = cv2.GaussianBlur(resized, (3, 3), _LOW_PASS_SIGMA).astype(np.float32)
        shading = cv2.GaussianBlur(values, (0, 0), _HIGH_PASS_SIGMA, borderType=cv2.BORDER_REPLICATE)
        detail = _compress_contrast(values - shading)
        rows = np.ascontiguousarray(sliding_window_view(detail.reshape(height, -1), 3 * _PATCH_SIZE, axis=1)[:, ::3])
        energies = sliding_window_view(np.einsum("yxk,yxk->yx", rows, rows), _PATCH_SIZE, axis=0).sum(axis=2)
        return cls(rows, np.sqrt(energies) + 1e-3, make_resize_homography((width, height), full_size))

    def make_patch_homography(self, top: int, left: int) -> np.ndarray:
        """Return the homography from the patch at (`left`, `top`) to the full-size image."""
        return self.to_full_size @ make_similarity_homography(1 + 0j, complex(left, top))


def _match_center_patch(image: _PatchImage, other_scales: Iterable[_PatchImage]) -> tuple[float, np.ndarray]:
    """Search another image, at each of its scales, for the central patch of `image` at each 90 degree rotation.

    Returns:
        The highest correlation, and its homography between the two full-size images.
    """
    top, left = (count // 2 for count in image.patch_norms.shape)
    patch = image.patch_rows[top : top + _PATCH_SIZE, left].reshape(_PATCH_SIZE, _PATCH_SIZE, 3)
    patch = patch / image.patch_norms[top, left]
    template_rows = np.stack([np.rot90(patch, -count) for count in range(4)], axis=1).reshape(4 * _PATCH_SIZE, -1)
    peaks = []
    for other in other_scales:
        row_products = template_rows @ other.patch_rows.reshape(-1, 3 * _PATCH_SIZE).T
        row_products = row_products.reshape(_PATCH_SIZE, 4, *other.patch_rows.shape[:2])
        scores = np.einsum("rtyxr->tyx", sliding_window_view(row_products, _PATCH_SIZE, axis=2)) / other.patch_norms
        location = [int(coordinate) for coordinate in np.unravel_index(scores.argmax(), scores.shape)]
        peaks.append((float(scores.max()), other, location))
    score, other, (rotation_count, y, x) = max(peaks, key=lambda peak: peak[0])
    rotation = np.linalg.matrix_power(np.array([[0, -1, _PATCH_SIZE - 1], [1, 0, 0], [0, 0, 1]]), rotation_count)
    return score, other.make_patch_homography(y, x) @ rotation @ np.linalg.inv(image.make_patch_homography(top, left))


def _refine_best_matches(
    photo: MultiscaleImage, index: SourceIndex, matches: list[_ThumbnailMatch], pose_count: int
) -> list[SourcePose]:
    """Refine the best 2 * `pose_count` of `matches`, and return the best `pose_count` of the results."""
    best_matches = sorted(matches, key=lambda match: -match.score)[: 2 * pose_count]
    refined = [_refine_homography(photo, index, match) for match in best_matches]
    refined = [match for match in refined if match.score > _MIN_REFINED_CORRELATION]
    poses = [
        (match.source, pose)
        for match in sorted(refined, key=lambda match: -match.score)
        if (pose := _make_pose(photo, index, match, _REFINED_POSE_ERROR_FRACTION))
    ]
    return poses[:pose_count]


def _refine_homography(photo: MultiscaleImage, index: SourceIndex, match: _ThumbnailMatch) -> _ThumbnailMatch:
    """Maximize the correlation of band-passed RGB thumbnails, by damped Gauss-Newton steps.

    Gradients are averaged over both images, as in efficient second-order minimization (Benhimane and Malis, 2004).
    """
    x, y = np.moveaxis(_THUMBNAIL_POINTS / (THUMBNAIL_SIZE / 2) - 1, -1, 0)[..., None].astype(np.float32)
    normalization = np.array([[2 / THUMBNAIL_SIZE, 0, -1], [0, 2 / THUMBNAIL_SIZE, -1], [0, 0, 1]])
    score, homography = 0.0, match.photo_to_thumbnail
    for sigma in _REFINEMENT_SIGMAS:
        rectified, mask = _rectify_preview(photo, homography)
        mask[[0, -1]] = mask[:, [0, -1]] = False
        if mask.sum() < _MIN_REFINEMENT_PIXELS:
            return _ThumbnailMatch(0.0, match.source, homography)
        observed = _extract_masked_detail(rectified, mask, sigma)
        reference = _extract_masked_detail(index.thumbnails[match.source], mask, sigma)
        score = float((observed * reference)[mask].sum())
        dy, dx = np.gradient((observed + reference) * (THUMBNAIL_SIZE / 4), axis=(0, 1))
        radial = -(dx * x + dy * y)
        jacobian = np.stack([dx * x, dx * y, dx, dy * x, dy * y, dy, radial * x, radial * y], -1)[mask].reshape(-1, 8)
        residual = (observed - reference)[mask].ravel()
        step = np.linalg.solve(jacobian.T @ jacobian + _REFINEMENT_DAMPING, jacobian.T @ residual)
        update = np.eye(3) + np.append(_REFINEMENT_STEP_SIZE * step, 0).reshape(3, 3)
        homography = np.linalg.inv(normalization) @ update @ normalization @ homography
    return _ThumbnailMatch(score, match.source, homography)


def _extract_masked_detail(rgb: np.ndarray, mask: np.ndarray, sigma: float) -> np.ndarray:
    """Return a compressed difference of Gaussians, by normalized convolution over `mask`, with unit norm there."""
    weights = np.repeat(mask[..., None], 3, axis=2).astype(np.float32)

    def blur_masked(blur_sigma: float) -> np.ndarray:
        total_weights = cv2.GaussianBlur(weights, (0, 0), blur_sigma) + 1e-3
        return cv2.GaussianBlur(rgb * weights, (0, 0), blur_sigma) / total_weights

    detail = _compress_contrast(blur_masked(sigma) - blur_masked(3 * sigma), offset=2)
    return detail / (np.linalg.norm(detail[mask]) + 1e-6)
