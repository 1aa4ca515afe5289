"""Choose between near-duplicate sources, by comparing the photo with them only where they differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.geometry.box import Size, get_size, make_grid_points
from uhdm_tools.geometry.homography import make_resize_homography, project_points
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.imaging.transforms import shrink_to_fit
from uhdm_tools.registration.features import Features, PoseHypothesis
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.pyramid import Pyramid, select_level
from uhdm_tools.retrieval.verification import REGISTERED_POSE_ERROR_FRACTION, PoseVerifier, SourceMatch

# Candidate selection. Thumbnail distances are mean absolute differences, in gray levels.
_MIN_CANDIDATES = 3
_MAX_CANDIDATES = 40
_CHANCE_VOTES = 3.0
_STRONG_CORRELATION = 0.8
_MIN_VOTE_FRACTION = 0.3  # Of the best match's votes.
_MIN_VOTE_FRACTION_IF_STRONG = 0.6
_THUMBNAIL_STRIDE = 7
_DUPLICATE_THUMBNAIL_DISTANCE = 1.5
_SIMILAR_THUMBNAIL_DISTANCE = 8.0
_ASPECT_RATIO_TOLERANCE = 0.005

# Comparison of band-passed gray images.
_COMPARISON_PIXELS = 800_000
_MASK_GRID_SIZE = 40
_BOUNDARY_MARGIN_PX = 8  # In pixels of the compared level.
_MIN_VISIBLE_DIFFERENCE = 3.0  # In gray levels. A smaller difference is compression noise.
_MIN_DIFFERING_PIXELS = 6
_SAME_STRUCTURE_CORRELATION = 0.8
_MAX_LOCAL_DIFFERENCE_FRACTION = 0.3  # Above this, a candidate needs its own registration.
_MIN_REGISTRATION_MIXING = 0.2  # The mixing coefficient from which that registration starts at the best match's pose.
_MIN_INLIERS = 12
_DECISIVE_SCORE_DIFFERENCE = 0.1
_MIN_RUNNER_UP_MIXING = 0.02

# Comparison of log chromaticities.
_LOG_OFFSET = 25.0  # Added to 8-bit values, to limit noise in the shadows.
_CHROMA_GRID_SIZE = 64
_CHROMA_IMAGE_SIZE = 96
_CHROMA_DIFFERENCE_QUANTILE = 0.995
_MIN_VISIBLE_CHROMA_DIFFERENCE = 0.06
_FULL_WEIGHT_BRIGHTNESS = 60
_MIN_BRIGHTNESS_WEIGHT = 0.01
_WHITE_BALANCE_DISCOUNT = 0.7


class ComparisonResult(NamedTuple):
    mixing_coefficient: float | None
    """The photo's position from the best match (0) to the candidate (1). None if their visible parts are equal."""
    differing_fraction: float = 0.0
    """The area in which the two sources differ, relative to the area with detail."""
    has_same_structure: bool = True
    """Only the contrast differs, as between an image and a recolored copy."""


class PairwiseComparison:
    """A photo and its best match so far, prepared for comparison with other candidates."""

    def __init__(self, photo: Pyramid, best_source: Pyramid, geometry: Geometry) -> None:
        level = max(photo.first_level, select_level(geometry.domain.area, _COMPARISON_PIXELS))
        x, y, width, height = geometry.domain
        self._step = 2**level
        columns = np.arange(x // self._step, (x + width) // self._step)
        rows = np.arange(y // self._step, (y + height) // self._step)
        self._xs, self._ys = columns * self._step, rows * self._step
        self._observed = _apply_band_pass(photo.get_level(level)[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
        self._geometry = geometry
        self._best_detail = self._warp_detail(best_source, geometry)
        self._best_mask = self._compute_interior_mask(geometry)

    def compare_with(self, candidate: Pyramid, geometry: Geometry) -> ComparisonResult:
        """Project the photo's residual onto the difference between `candidate` and the best match."""
        candidate_detail = self._warp_detail(candidate, geometry)
        mask = self._best_mask
        if geometry.coefficients is not self._geometry.coefficients:  # The candidate has its own registration.
            mask = mask & self._compute_interior_mask(geometry)
        is_different = (np.abs(candidate_detail - self._best_detail) > _MIN_VISIBLE_DIFFERENCE) & mask
        differing_count = np.count_nonzero(is_different)
        if differing_count < _MIN_DIFFERING_PIXELS:
            return ComparisonResult(None)
        detail_count = np.count_nonzero((np.abs(self._best_detail) > _MIN_VISIBLE_DIFFERENCE) & mask)

        # The gain comes from the full visible area, most of which the two sources have in common.
        gain = max(self._estimate_gain(self._best_detail, mask), self._estimate_gain(candidate_detail, mask), 1e-3)
        best_values, candidate_values = self._best_detail[is_different], candidate_detail[is_different]
        difference = candidate_values - best_values
        residual = self._observed[is_different] / gain - best_values
        min_product = _SAME_STRUCTURE_CORRELATION * np.linalg.norm(best_values) * np.linalg.norm(candidate_values)
        return ComparisonResult(
            mixing_coefficient=float(residual @ difference / (difference @ difference)),
            differing_fraction=differing_count / (detail_count + 1),
            has_same_structure=bool(best_values @ candidate_values > min_product),
        )

    def _warp_detail(self, source: Pyramid, geometry: Geometry) -> np.ndarray:
        return _apply_band_pass(source.warp(geometry, self._xs, self._ys, self._step))

    def _compute_interior_mask(self, geometry: Geometry) -> np.ndarray:
        xs, ys = (np.linspace(values[0], values[-1], _MASK_GRID_SIZE) for values in (self._xs, self._ys))
        margins = geometry.compute_source_margin(make_grid_points(xs, ys)) / (geometry.compute_scale() * self._step)
        return cv2.resize(margins.astype(np.float32), get_size(self._observed)) > _BOUNDARY_MARGIN_PX

    def _estimate_gain(self, detail: np.ndarray, mask: np.ndarray) -> float:
        observed, reference = (values[::2, ::2][mask[::2, ::2]] for values in (self._observed, detail))
        return float(observed @ reference / (reference @ reference + 1e-6))


@dataclass
class Disambiguator:
    """Compares a verified match with each similar source in turn, and retains the better of the two."""

    photo: MultiscaleImage
    verifier: PoseVerifier
    best_match: SourceMatch
    features: Features
    votes: np.ndarray
    prior_sources: Sequence[int]
    runner_up: int | None = None
    """The rejected near-duplicate that contributes most to the photo, as it would in a cross-fade."""
    _runner_up_mixing: float = _MIN_RUNNER_UP_MIXING

    def select_best_match(self) -> SourceMatch:
        """Return the match that remains after all comparisons, and set `runner_up`."""
        min_votes = self._compute_min_votes()
        thumbnails = self.verifier.index.gray_thumbnails[:, ::_THUMBNAIL_STRIDE]
        distances = np.abs(thumbnails.astype(np.int16) - thumbnails[self.best_match.source]).mean(axis=1)
        has_votes = self.votes > min_votes
        is_similar = distances < _SIMILAR_THUMBNAIL_DISTANCE
        is_candidate = has_votes | (distances < _DUPLICATE_THUMBNAIL_DISTANCE)
        if min_votes <= _CHANCE_VOTES:  # Too few votes to reveal a near-duplicate.
            nearest = np.argsort(distances, kind="stable")[:_MIN_CANDIDATES]
            is_candidate[nearest] |= is_similar[nearest]
        candidates = np.setdiff1d(np.flatnonzero(is_candidate), [self.best_match.source])
        candidates = candidates[np.lexsort((distances[candidates], -self.votes[candidates]))]

        comparison = None
        for candidate in candidates[:_MAX_CANDIDATES].tolist():
            if comparison is None:
                best_gray = self.verifier.index.get_entry(self.best_match.source).gray
                comparison = PairwiseComparison(self.verifier.photo, best_gray, self.best_match.geometry)
            if match := self._evaluate_candidate(comparison, candidate, is_similar[candidate], has_votes[candidate]):
                self.best_match, comparison = replace(match, stage=self.best_match.stage), None
        return self.best_match

    def _compute_min_votes(self) -> float:
        # If no source has more votes than chance gives, the few with the most still qualify.
        chance_votes = min(_CHANCE_VOTES, np.sort(np.append(self.votes, 0))[-_MIN_CANDIDATES - 1 :][0])
        is_strong = self.best_match.registration.correlation > _STRONG_CORRELATION
        fraction = _MIN_VOTE_FRACTION_IF_STRONG if is_strong else _MIN_VOTE_FRACTION
        return max(self.votes[self.best_match.source] * fraction, chance_votes)

    def _evaluate_candidate(
        self, comparison: PairwiseComparison, candidate: int, is_similar: bool, has_votes: bool
    ) -> SourceMatch | None:
        """Return the match of `candidate` if it is better than `best_match`."""
        best_match, index = self.best_match, self.verifier.index
        size = index.get_size(candidate)
        pose = None
        if is_similar and _has_same_aspect_ratio(size, best_match.geometry.source_size):
            geometry = best_match.geometry.resize_source(size)
            result = comparison.compare_with(index.get_entry(candidate).gray, geometry)
            if result.mixing_coefficient is None or result.differing_fraction < _MAX_LOCAL_DIFFERENCE_FRACTION:
                if not self._is_better(candidate, result, geometry):
                    return None
                registration = replace(best_match.registration, geometry=geometry)
                return SourceMatch(candidate, registration, best_match.peak_ratio)
            if result.mixing_coefficient > _MIN_REGISTRATION_MIXING or result.has_same_structure:
                pose = PoseHypothesis(geometry, REGISTERED_POSE_ERROR_FRACTION * max(self.photo.size))
        if pose is None and has_votes:
            pose = next(self.verifier.propose_poses(self.features, candidate, _MIN_INLIERS), None)
        # The candidate differs everywhere, as an adjacent video frame does, so it needs its own registration.
        match = self.verifier.verify_pose(candidate, pose) if pose else None
        if match is None:
            return None
        if abs(match.match_score - best_match.match_score) > _DECISIVE_SCORE_DIFFERENCE:
            return match if match.match_score > best_match.match_score else None
        result = comparison.compare_with(index.get_entry(candidate).gray, match.geometry)
        return match if self._is_better(candidate, result, match.geometry) else None

    def _is_better(self, candidate: int, result: ComparisonResult, geometry: Geometry) -> bool:
        """Decide by chromaticity, else by gray detail, which also updates `runner_up`, else by `_get_priority`."""
        if result.has_same_structure:
            chroma_mixing = self._estimate_chroma_mixing(candidate, geometry)
            if chroma_mixing is not None:
                return chroma_mixing > 0.5
        mixing = result.mixing_coefficient
        if mixing is None:
            return self._get_priority(candidate) > self._get_priority(self.best_match.source)
        is_better, minority_mixing = mixing > 0.5, min(mixing, 1 - mixing)
        if minority_mixing > self._runner_up_mixing:
            self.runner_up = self.best_match.source if is_better else candidate
            self._runner_up_mixing = minority_mixing
        return is_better

    def _estimate_chroma_mixing(self, candidate: int, geometry: Geometry) -> float | None:
        """Return the mixing coefficient in log chromaticity, or None if the two sources have the same colors."""
        points = self.best_match.geometry.get_visible_points(_CHROMA_GRID_SIZE)

        def sample_chroma(source: int, mapping: Geometry) -> np.ndarray:
            thumbnail = self.verifier.index.thumbnails[source]
            return _compute_log_chroma(_sample_colors(thumbnail, mapping.photo_to_source(points), mapping.source_size))

        best_chroma = sample_chroma(self.best_match.source, self.best_match.geometry)
        difference = sample_chroma(candidate, geometry) - best_chroma
        if np.quantile(np.abs(difference), _CHROMA_DIFFERENCE_QUANTILE) < _MIN_VISIBLE_CHROMA_DIFFERENCE:
            return None
        reduced_photo = shrink_to_fit(self.photo.preview, _CHROMA_IMAGE_SIZE, _CHROMA_IMAGE_SIZE)
        colors = _sample_colors(reduced_photo, points, self.photo.size)
        # Clipped shadows have no chromaticity.
        weights = np.clip(colors.min(axis=1) / _FULL_WEIGHT_BRIGHTNESS, _MIN_BRIGHTNESS_WEIGHT, 1) ** 2

        def apply_weights(offsets: np.ndarray) -> np.ndarray:
            # White balance shifts all chromaticities equally, so the mean offset is discounted.
            mean_offset = np.average(offsets, axis=0, weights=weights**2)
            return ((offsets - _WHITE_BALANCE_DISCOUNT * mean_offset) * weights[:, None]).ravel()

        residual, difference = apply_weights(_compute_log_chroma(colors) - best_chroma), apply_weights(difference)
        return float(residual @ difference / (difference @ difference))

    def _get_priority(self, source: int) -> tuple[bool, int, int]:
        """Among sources whose visible parts are equal, prefer a prior source, then the larger, then the first."""
        return source in self.prior_sources, int(np.prod(self.verifier.index.sizes[source])), -source


def _sample_colors(reduced_rgb: np.ndarray, points: np.ndarray, full_size: Size) -> np.ndarray:
    """Return the (n, 3) colors at full-size `points`, from a reduced copy of the image."""
    coordinates = project_points(make_resize_homography(full_size, get_size(reduced_rgb)), points).astype(np.float32)
    return cv2.remap(reduced_rgb, coordinates[None], None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)[0]


def _compute_log_chroma(colors: np.ndarray) -> np.ndarray:
    """Return the (n, 2) log ratios of red and of blue to green."""
    logs = np.log(colors + _LOG_OFFSET)
    return logs[:, ::2] - logs[:, 1:2]


def _apply_band_pass(plane: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(plane, (5, 5), 0) - cv2.blur(plane, (13, 13))


def _has_same_aspect_ratio(size: Size, other_size: Size) -> bool:
    return abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) < _ASPECT_RATIO_TOLERANCE
