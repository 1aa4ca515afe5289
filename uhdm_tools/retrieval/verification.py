"""Dense verification of one pose hypothesis for one source."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.coarse_to_fine import (
    GOOD_CORRELATION,
    PLAUSIBLE_CORRELATION,
    CoarseRegistration,
    register_coarse,
)
from uhdm_tools.registration.displacement_field import recenter_geometry
from uhdm_tools.registration.features import Features, PoseHypothesis, match_features
from uhdm_tools.registration.periodic_patterns import find_correlation_peak
from uhdm_tools.registration.pyramid import Pyramid
from uhdm_tools.retrieval.index import SourceIndex

CLEAR_PEAK_RATIO = 1.9
"""Below this `SourceMatch.peak_ratio`, the position of a periodic source is ambiguous."""
REGISTERED_POSE_ERROR_FRACTION = 0.003
"""The expected error of a pose derived from another registration, relative to the photo's longer edge."""

_GRID_SIZE = 12  # Points per axis at which overlaps and pose differences are sampled.
_FULL_SCORE_OVERLAP = 0.5  # As a fraction of the photo or of the source.
_CLEAR_PEAK_SCORE_FACTOR = 0.5  # At a peak ratio of CLEAR_PEAK_RATIO.
_MIN_CORRECTION_PEAK_RATIO = 0.75 * CLEAR_PEAK_RATIO
# Coarse registration is repeated after an imprecise pose or a large update.
_CONVERGED_CORRELATION = 0.85
_IMPRECISE_POSE_ERROR_FRACTION = 0.004  # Of the photo's longer edge.
_MAX_UPDATE_ERROR_RATIO = 3  # Of the update to the pose's expected error.


@dataclass(frozen=True)
class SourceMatch:
    """A source that has been coarsely registered to a photo."""

    source: int
    """Its position in the index."""
    registration: CoarseRegistration
    peak_ratio: float = np.inf
    """For a periodic source: the correlation peak at this position over the next highest peak."""
    stage: str = ""
    """The name of the cascade stage that proposed the pose, even if disambiguation then chose a near-duplicate."""

    @property
    def geometry(self) -> Geometry:
        return self.registration.geometry

    @cached_property
    def match_score(self) -> float:
        """The correlation, discounted for a low `peak_ratio` and for a small overlap, as of two crops of a texture."""
        geometry = self.geometry
        photo_area, source_area = np.prod(geometry.photo_size), np.prod(geometry.source_size)
        visible_fraction = len(geometry.get_visible_points(_GRID_SIZE)) / _GRID_SIZE**2
        photo_overlap = visible_fraction * geometry.domain.area / photo_area
        source_overlap = photo_overlap * photo_area * geometry.compute_scale() ** 2 / source_area
        overlap_factor = float(min(1.0, max(photo_overlap, source_overlap) / _FULL_SCORE_OVERLAP))
        # An ambiguous match scores below GOOD_CORRELATION, so the search continues: another pattern may fit as well.
        relative_ratio = self.peak_ratio / CLEAR_PEAK_RATIO
        peak_factor = min(1.0, relative_ratio * (GOOD_CORRELATION if relative_ratio < 1 else _CLEAR_PEAK_SCORE_FACTOR))
        return self.registration.correlation * overlap_factor * peak_factor

    def agrees_with(self, pose: PoseHypothesis) -> bool:
        """Return whether `pose` equals this match's geometry to within `pose.error_px`."""
        return bool(_measure_pose_differences(pose, self.geometry).mean() < pose.error_px)


@dataclass
class PoseVerifier:
    """Verifies hypotheses against one photo, each at most once."""

    photo: Pyramid
    index: SourceIndex
    best_correlations: dict[int, float] = field(default_factory=dict)
    """By source."""
    _attempts: set[tuple[int, bytes]] = field(default_factory=set)

    def propose_poses(self, features: Features, source: int, min_inliers: int) -> Iterator[PoseHypothesis]:
        """Match the photo's `features` to the indexed features of `source`."""
        source_features = self.index.get_entry(source).features
        return match_features(features, source_features, self.photo.size, self.index.get_size(source), min_inliers)

    def verify_pose(self, source: int, pose: PoseHypothesis) -> SourceMatch | None:
        """Register `source` from `pose` and, if it is periodic, move to the period that correlates best.

        Returns:
            None if the correlation is below `PLAUSIBLE_CORRELATION`, or this pose has been tried before.
        """
        match, entry = self._register_pose(source, pose), self.index.get_entry(source)
        if match is None or not entry.periods:
            return match
        peak = find_correlation_peak(self.photo, entry.gray, match.geometry)
        if peak.correction is not None and peak.peak_ratio > _MIN_CORRECTION_PEAK_RATIO:
            geometry = recenter_geometry(match.geometry.compose(peak.correction, entry.gray.size))
            error_px = REGISTERED_POSE_ERROR_FRACTION * max(self.photo.size)
            if geometry and (corrected := self._register_pose(source, PoseHypothesis(geometry, error_px))):
                match = corrected
                peak = find_correlation_peak(self.photo, entry.gray, match.geometry)
        return replace(match, peak_ratio=peak.peak_ratio if peak.correction is None else 1.0)

    def _register_pose(self, source: int, pose: PoseHypothesis) -> SourceMatch | None:
        attempt = (source, pose.geometry.homography.tobytes())
        if attempt in self._attempts:
            return None
        self._attempts.add(attempt)
        source_gray = self.index.get_entry(source).gray
        registration = register_coarse(
            self.photo, source_gray, pose.geometry, pose.error_px, pose.keypoint_observations
        )
        if registration is None:
            return None
        if registration.correlation > PLAUSIBLE_CORRELATION and self._needs_second_pass(pose, registration):
            second_pass = register_coarse(self.photo, source_gray, registration.geometry, np.inf)
            if second_pass and second_pass.correlation > registration.correlation:
                registration = second_pass
        self.best_correlations[source] = max(registration.correlation, self.best_correlations.get(source, 0))
        return SourceMatch(source, registration) if registration.correlation >= PLAUSIBLE_CORRELATION else None

    def _needs_second_pass(self, pose: PoseHypothesis, registration: CoarseRegistration) -> bool:
        """From a distant pose, a region may not have converged, or may have converged on the wrong line of text."""
        is_imprecise = pose.error_px > _IMPRECISE_POSE_ERROR_FRACTION * max(self.photo.size)
        if is_imprecise and registration.correlation < _CONVERGED_CORRELATION:
            return True
        update_px = _measure_pose_differences(pose, registration.geometry).max(initial=0)
        return bool(update_px > _MAX_UPDATE_ERROR_RATIO * pose.error_px)


def _measure_pose_differences(pose: PoseHypothesis, geometry: Geometry) -> np.ndarray:
    """Return the (n, 2) absolute differences between two mappings on a grid of visible points, in photo pixels."""
    points = geometry.get_visible_points(_GRID_SIZE)
    differences = pose.geometry.photo_to_source(points) - geometry.photo_to_source(points)
    return np.abs(differences) / pose.geometry.compute_scale()
