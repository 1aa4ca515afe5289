"""Detect a cross-fade to another indexed source.

Candidates are retrieved by correlating the pair's residual with the index's thumbnails. Each candidate's blend weight
is then estimated by regression on block DCT coefficients, in color and at two scales in gray.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, get_size, make_grid_points
from uhdm_tools.geometry.homography import make_resize_homography, project_points
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.quality.aligned_pair import AlignedPair
from uhdm_tools.quality.detectors.residual_anomaly import BLOCK_SIZE, compute_block_dct, dot_blocks
from uhdm_tools.quality.fault import Fault
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.pyramid import Pyramid, average_channels, select_level
from uhdm_tools.retrieval.index import THUMBNAIL_SIZE, SourceIndex
from uhdm_tools.retrieval.thumbnail_search import group_by_aspect_ratio, list_display_transforms

# The decision.
_MIN_ALPHA = 0.08
_MIN_Z_SCORE = 6.0
# Saturated highlights hide much of a fade, so `_MIN_ALPHA` falls in proportion to the z-score beyond this multiple.
_ALPHA_RELAXATION_START = 1.15
_MAX_ALPHA_RELAXATION = 2
_PRIMARY_FAULT_Z_SCORE = 1.5 * _MIN_Z_SCORE

# Retrieval of candidates.
_RESIDUAL_GAIN = 5  # Brings a typical fade to the contrast of a thumbnail.
_SEARCH_GRID_SIZE = 36
_MAX_SEARCH_GRADIENT = 25  # In 8-bit levels.
_MIN_SEARCH_CORRELATION = 0.12
_SEARCH_BATCH_SIZE = 64  # Thumbnails that fit in the CPU cache.
_GRAY_CANDIDATE_COUNT = 2
_CHROMA_CANDIDATE_COUNT = 1
_TEXT_CANDIDATE_COUNT = 2
_TEXT_SEARCH_RADIUS = 64  # Sources before and after the matched one, in file order.
_MAX_TEXT_GRADIENT = 12  # In 8-bit levels.
_MAX_TEXT_CENTER_OFFSET = 0.48  # Relative to the crop's size, which excludes a 2% border.
_MIN_TEXT_SAMPLES = 100

# Recognition of recolored copies.
_LUMA_WEIGHTS = (0.3, 0.59, 0.11)
_MIN_RECOLORED_CHROMA_STD = 2  # In 8-bit levels.
_MIN_RECOLORED_CORRELATION = 0.97

# Estimation of the blend weight.
_COLOR_GRID_SIZE = 96
_GRAY_PIXEL_COUNTS = (300_000, 20_000)  # Text is resolved at the first scale, and smooth content at the second.
_BLOCK_POWER_FLOOR = 10
_TEXTURED_QUANTILE = 0.75
_PEAK_QUANTILE = 0.995
_MIN_TEXTURED_PEAK_FRACTION = 0.05
_MIN_ORTHOGONAL_POWER_FRACTION = 0.3  # A block in which the candidate resembles the matched source is excluded.
_BLOCK_VARIANCE_FLOOR = 0.3


class CrossFadeEstimate(NamedTuple):
    """The contribution of a second source to a photo."""

    source_index: int
    alpha: float
    """The blend weight, from 0 to 1."""
    z_score: float

    @property
    def is_significant(self) -> bool:
        relative_z_score = self.z_score / _MIN_Z_SCORE
        relaxation = float(np.clip(relative_z_score / _ALPHA_RELAXATION_START, 1, _MAX_ALPHA_RELAXATION))
        return relative_z_score > 1 and self.alpha > _MIN_ALPHA / relaxation


class _FadeCandidate(NamedTuple):
    source_index: int
    display_transform: np.ndarray
    """The (3, 3) homography from the matched source to this one."""


def check_indexed_cross_fade(
    pair: AlignedPair,
    photo: MultiscaleImage,
    index: SourceIndex,
    source_index: int,
    near_duplicate: tuple[int, Pyramid] | None = None,
) -> AlignedPair:
    """Return `pair` with the scores of this check, and with a `cross-fade` fault if it fails.

    Args:
        photo: The uncropped photo.
        source_index: The matched source, in `index`.
        near_duplicate: The index and full-resolution gray pyramid of a source that is nearly the same as the match.
    """
    estimates = _estimate_candidates(pair, photo.gray, index, source_index)
    if near_duplicate:
        estimates.append(_estimate_near_duplicate(pair, *near_duplicate))
    # A camera's color response always has some component toward a recolored copy.
    estimates = [item for item in estimates if not _is_recolored_copy(index, source_index, item.source_index)]
    best = max(estimates, key=lambda estimate: (estimate.is_significant, estimate.z_score), default=None)
    if best is None:
        return pair
    pair = replace(pair, scores=pair.scores | {"fade_share": best.alpha, "fade_certainty": best.z_score})
    if not best.is_significant:
        return pair
    name = Path(index.paths[best.source_index]).name
    reason = f"a cross-fade blends {best.alpha:.0%} of {name} into the whole image: wait for the transition to end"
    fault = Fault("cross-fade", reason)
    # Among thousands of sources, one may correlate weakly with a notification, so a marginal result is listed last.
    is_primary = best.z_score > _PRIMARY_FAULT_Z_SCORE
    return replace(pair, faults=[fault, *pair.faults] if is_primary else [*pair.faults, fault])


def _is_recolored_copy(index: SourceIndex, source_index: int, other_index: int) -> bool:
    thumbnails = index.thumbnails[[source_index, other_index]].astype(np.float32)
    if (thumbnails[0] - thumbnails[1]).std(axis=2).mean() <= _MIN_RECOLORED_CHROMA_STD:
        return False
    first, second = np.diff(thumbnails @ _LUMA_WEIGHTS).reshape(2, -1)
    return bool(first @ second > _MIN_RECOLORED_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))


def _estimate_near_duplicate(pair: AlignedPair, other_index: int, other: Pyramid) -> CrossFadeEstimate:
    """Estimate at the finest level: the sources may differ by one line of small text, which no thumbnail resolves."""
    fine_rgb, step = pair.measurements.fine_rgb, 2**pair.measurements.level
    region = Box(0, 0, *(length // BLOCK_SIZE * BLOCK_SIZE for length in get_size(fine_rgb.photo)))
    xs = pair.crop.x + step * np.arange(region.width)
    ys = pair.crop.y + step * np.arange(region.height)
    geometry = pair.geometry.compose(list_display_transforms(pair.geometry.source_size, other.size)[0], other.size)
    planes = [average_channels(region.crop(rgb)).astype(np.float32) for rgb in fine_rgb]
    planes.append(other.warp(geometry, xs, ys, step, on_black=True))
    observed, matched, candidate = (compute_block_dct(plane).coefficients for plane in planes)
    # Blur makes any two lines of text similar, so the camera's MTF is applied to both sources.
    mtf = (observed * matched).sum(axis=(0, 1)) / (np.square(matched).sum(axis=(0, 1)) + 1)
    return _estimate_blend(other_index, observed, matched * mtf, candidate * mtf)


def _estimate_candidates(
    pair: AlignedPair, gray_photo: Pyramid, index: SourceIndex, source_index: int
) -> list[CrossFadeEstimate]:
    candidates = [*_search_all_sources(pair, index, source_index), *_search_adjacent_sources(pair, index, source_index)]
    if not candidates:
        return []
    geometries = [(other, pair.geometry.compose(transform, index.get_size(other))) for other, transform in candidates]
    estimates = [_estimate_in_color(pair, other, index.thumbnails[other], geometry) for other, geometry in geometries]
    crop = pair.crop
    for pixel_count in _GRAY_PIXEL_COUNTS:
        level = max(gray_photo.first_level, select_level(crop.area, pixel_count))
        step = 2**level
        # Complete blocks, at least 1 px inside the crop.
        xs = crop.x // step + 1 + np.arange((crop.width // step - 2) // BLOCK_SIZE * BLOCK_SIZE)
        ys = crop.y // step + 1 + np.arange((crop.height // step - 2) // BLOCK_SIZE * BLOCK_SIZE)
        if min(len(xs), len(ys)) < 2 * BLOCK_SIZE:
            continue
        observed = compute_block_dct(gray_photo.get_level(level)[ys[0] : ys[-1] + 1, xs[0] : xs[-1] + 1]).coefficients
        matched = _warp_to_block_dct(index.get_entry(source_index).gray, pair.geometry, xs * step, ys * step)
        for other, geometry in geometries:
            candidate = _warp_to_block_dct(index.get_entry(other).gray, geometry, xs * step, ys * step)
            estimates.append(_estimate_blend(other, observed, matched, candidate))
    return estimates


def _warp_to_block_dct(source: Pyramid, geometry: Geometry, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    return compute_block_dct(source.warp(geometry, xs, ys, xs[1] - xs[0], on_black=True)).coefficients


def _estimate_in_color(
    pair: AlignedPair, other_index: int, thumbnail: np.ndarray, geometry: Geometry
) -> CrossFadeEstimate:
    """Estimate from a thumbnail, for a source that may differ only in hue. The gray blocks determine the gain."""
    centers = _make_cell_centers(pair.crop, _COLOR_GRID_SIZE)
    coordinates = geometry.resize_source(get_size(thumbnail)).photo_to_source(centers).astype(np.float32)
    size = _COLOR_GRID_SIZE, _COLOR_GRID_SIZE
    images = [cv2.resize(rgb, size, interpolation=cv2.INTER_AREA) for rgb in pair.measurements.coarse_rgb]
    images.append(cv2.remap(thumbnail, coordinates[..., 0], coordinates[..., 1], cv2.INTER_LINEAR))
    planes = [np.vstack([rgb.mean(axis=2, dtype=np.float32), _compute_red_blue(rgb)]) for rgb in images]
    return _estimate_blend(other_index, *(compute_block_dct(plane).coefficients for plane in planes))


def _estimate_blend(
    other_index: int, observed: np.ndarray, matched: np.ndarray, candidate: np.ndarray
) -> CrossFadeEstimate:
    """Regress `observed` on `candidate` by weighted least squares, after projecting `matched` out of each block.

    The arrays are (rows, columns, F) block DCT coefficients of the photo and of the two sources.
    """
    power = dot_blocks(matched, matched) + _BLOCK_POWER_FLOOR
    min_power = max(
        np.quantile(power, _TEXTURED_QUANTILE), _MIN_TEXTURED_PEAK_FRACTION * np.quantile(power, _PEAK_QUANTILE)
    )
    block_gains = dot_blocks(observed, matched) / power
    matched_gain = float(np.median(block_gains[power >= min_power]))
    residual = observed - block_gains[..., None] * matched
    orthogonal = candidate - (dot_blocks(candidate, matched) / power)[..., None] * matched

    frequency_variance = np.square(residual).mean(axis=(0, 1)) + 1
    block_variance = dot_blocks(residual / frequency_variance, residual) / len(frequency_variance)
    is_distinct = dot_blocks(orthogonal, orthogonal) > _MIN_ORTHOGONAL_POWER_FRACTION * dot_blocks(candidate, candidate)
    weights = is_distinct / (block_variance + _BLOCK_VARIANCE_FLOOR)
    whitened = orthogonal / frequency_variance
    cross_power = weights * dot_blocks(residual, whitened)
    reference_power = weights * dot_blocks(orthogonal, whitened)
    total_power = reference_power.sum()
    if total_power < 1 or matched_gain <= 0:
        return CrossFadeEstimate(other_index, 0.0, 0.0)
    gain = float(cross_power.sum() / total_power)
    # The empirical (sandwich) variance over blocks, plus the model's.
    standard_error = np.sqrt(np.square(cross_power - gain * reference_power).sum() + total_power) / total_power
    alpha = max(gain, 0) / (matched_gain + max(gain, 0))
    return CrossFadeEstimate(other_index, alpha, float(gain / standard_error))


def _search_all_sources(pair: AlignedPair, index: SourceIndex, source_index: int) -> list[_FadeCandidate]:
    """Return the sources whose thumbnails correlate best with the residual, in gray and in red-blue."""
    grid_size = _SEARCH_GRID_SIZE, _SEARCH_GRID_SIZE
    residual = _RESIDUAL_GAIN * cv2.resize(pair.measurements.residual, grid_size, interpolation=cv2.INTER_AREA)
    source_points = pair.geometry.photo_to_source(_make_cell_centers(pair.crop, _SEARCH_GRID_SIZE))
    gray_results: list[tuple[float, _FadeCandidate]] = []
    chroma_results: list[tuple[float, _FadeCandidate]] = []
    channels = (
        (gray_results, residual.mean(axis=2), index.gray_thumbnails),
        (chroma_results, _compute_red_blue(residual), index.red_blue_thumbnails),
    )
    for group in group_by_aspect_ratio(index, np.delete(np.arange(len(index.paths)), source_index)):
        size = index.get_size(group[0])
        for transform in list_display_transforms(pair.geometry.source_size, size):
            cells = np.floor((project_points(transform, source_points) + 0.5) / size * THUMBNAIL_SIZE).astype(int)
            is_inside = ((cells >= 0) & (cells < THUMBNAIL_SIZE)).all(axis=2)
            pixel_indices = np.where(is_inside, cells @ (1, THUMBNAIL_SIZE), -1).ravel()
            for results, plane, thumbnails in channels:
                correlations = _correlate_gradients(plane, thumbnails, group, pixel_indices)
                other = int(group[correlations.argmax()])
                candidate = _FadeCandidate(other, make_resize_homography(size, index.get_size(other)) @ transform)
                results.append((correlations.max(), candidate))
    for results in (gray_results, chroma_results):
        results.sort(key=lambda result: -result[0])
    best = gray_results[:_GRAY_CANDIDATE_COUNT] + chroma_results[:_CHROMA_CANDIDATE_COUNT]
    return [candidate for correlation, candidate in best if correlation > _MIN_SEARCH_CORRELATION]


def _correlate_gradients(
    plane: np.ndarray, thumbnails: np.ndarray, group: np.ndarray, pixel_indices: np.ndarray
) -> np.ndarray:
    """Return the normalized correlation of the gradients of `plane` with those of each thumbnail in `group`.

    `pixel_indices` gives the flat thumbnail index of each cell of `plane`, or -1 outside the thumbnail.
    """
    observed = _compute_clipped_gradients(plane.ravel())
    correlations = []
    for batch in np.array_split(group, len(group) // _SEARCH_BATCH_SIZE + 1):
        sampled = thumbnails[batch].take(pixel_indices, axis=1).astype(np.int16)
        sampled *= pixel_indices >= 0
        reference = _compute_clipped_gradients(sampled)
        norms = np.sqrt(np.vecdot(reference, reference) * (observed @ observed))
        correlations.append(reference @ observed / (norms + 1e-6))
    return np.concatenate(correlations)


def _compute_clipped_gradients(grids: np.ndarray) -> np.ndarray:
    """Return the horizontal and vertical differences of search grids, which are flattened for contiguous access."""
    width = _SEARCH_GRID_SIZE
    horizontal = grids[..., 1:] - grids[..., :-1]
    horizontal[..., width - 1 :: width] = 0  # These differences span two rows.
    gradients = np.concatenate([horizontal, grids[..., width:] - grids[..., :-width]], axis=-1)
    limit = gradients.dtype.type(_MAX_SEARCH_GRADIENT)
    return np.clip(gradients, -limit, limit, out=gradients).astype(np.float32)


def _search_adjacent_sources(pair: AlignedPair, index: SourceIndex, source_index: int) -> list[_FadeCandidate]:
    """Search at the thumbnails' full resolution, which is needed to distinguish pages of text.

    Only sources near `source_index` in file order are compared, since the next slide is usually among them.
    """
    start, stop = max(0, source_index - _TEXT_SEARCH_RADIUS), min(len(index.paths), source_index + _TEXT_SEARCH_RADIUS)
    group = next(group for group in group_by_aspect_ratio(index, np.arange(start, stop)) if source_index in group)
    crop, residual = pair.crop, pair.measurements.residual
    size, axis = (THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.arange(THUMBNAIL_SIZE)
    pair_points = pair.geometry.resize_source(size).source_to_photo(make_grid_points(axis, axis)) - crop[:2]
    is_visible = (np.abs(pair_points / crop.size - 0.5) < _MAX_TEXT_CENTER_OFFSET).all(axis=2)
    is_visible = is_visible[:, 1:] & is_visible[:, :-1]
    if len(group) == 1 or is_visible.sum() < _MIN_TEXT_SAMPLES:
        return []

    coordinates = project_points(make_resize_homography(crop.size, get_size(residual)), pair_points).astype(np.float32)
    residual_thumbnail = cv2.remap(cv2.blur(residual.mean(axis=2), (3, 3)), coordinates, None, cv2.INTER_LINEAR)
    planes = [_RESIDUAL_GAIN * residual_thumbnail, *index.gray_thumbnails[group].reshape(-1, *size)]
    gradients = np.clip(np.diff(np.array(planes, np.float32)), -_MAX_TEXT_GRADIENT, _MAX_TEXT_GRADIENT)[:, is_visible]
    matched = gradients[1 + np.searchsorted(group, source_index)]
    gradients = gradients - np.outer(gradients @ matched / (matched @ matched + 1), matched)
    observed, references = gradients[0], gradients[1:]
    z_scores = references @ observed / (np.linalg.norm(references, axis=1) * observed.std() + 1)
    best = [int(group[n]) for n in np.argsort(-z_scores)[:_TEXT_CANDIDATE_COUNT] if z_scores[n] > _MIN_Z_SCORE]
    return [
        _FadeCandidate(other, list_display_transforms(pair.geometry.source_size, index.get_size(other))[0])
        for other in best
        if other != source_index
    ]


def _compute_red_blue(rgb: np.ndarray) -> np.ndarray:
    """Return the red-blue opponent channel. Green-magenta is not used, because moiré dominates it."""
    return (rgb[..., 0].astype(np.float32) - rgb[..., 2]) / 2


def _make_cell_centers(crop: Box, cell_count: int) -> np.ndarray:
    """Return the (cell_count, cell_count, 2) photo coordinates of a regular grid over `crop`."""
    centers = np.arange(cell_count) + 0.5
    xs = crop.x + centers * crop.width / cell_count - 0.5
    ys = crop.y + centers * crop.height / cell_count - 0.5
    return make_grid_points(xs, ys)
