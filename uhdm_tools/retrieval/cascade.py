"""Identify the source that a photo shows, and coarsely register it.

Each stage of a cascade proposes candidates, and dense registration verifies them. The stages are listed at the end
of this module, from the cheapest and most general, and the search stops after the first that yields a good match.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from uhdm_tools.geometry.box import Box
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.coarse_to_fine import GOOD_CORRELATION, PLAUSIBLE_CORRELATION
from uhdm_tools.registration.features import Features, PoseHypothesis, detect_features
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.patch_matching import PatchMatch, find_isolated_blob, match_isolated_blob
from uhdm_tools.registration.periodic_patterns import find_periods, match_pattern
from uhdm_tools.retrieval.color_ranking import rank_by_color
from uhdm_tools.retrieval.disambiguation import Disambiguator
from uhdm_tools.retrieval.index import IndexEntry, SourceIndex
from uhdm_tools.retrieval.screen_detection import detect_screen_quads
from uhdm_tools.retrieval.thumbnail_search import (
    SourcePose,
    list_quad_poses,
    search_from_neighbor_pose,
    search_sliding_window,
    search_within_quads,
)
from uhdm_tools.retrieval.verification import (
    CLEAR_PEAK_RATIO,
    REGISTERED_POSE_ERROR_FRACTION,
    PoseVerifier,
    SourceMatch,
)

log = logging.getLogger(__name__)

_CONCLUSIVE_SCORE = 0.55  # At this match score, the remaining candidates of a stage are skipped.
_FAST_STAGE_COUNT = 4
_SHORTLIST_LENGTH = 8
_MEDIUM_LIST_LENGTH = 16
_LONG_LIST_LENGTH = 300
_SLIDING_WINDOW_VOTE_LIST_LENGTH = 3

# Feature matching.
_DEFAULT_MIN_INLIERS = 12
_WEAK_MIN_INLIERS = 4
_STRONG_INLIER_COUNT = 25  # A pose with this many inliers is verified at once.
_MAX_WEAK_CANDIDATES = 3
_MIN_VOTE_RATIO = 2  # A source needs this times the top vote count, divided by the list's length.
_SCREEN_AREA_RANGE = (0.02, 0.6)  # The fraction of the photo for which features are detected again on the screen.

# Patch matching.
_MIN_PATCH_CORRELATION = 0.6
_COLOR_RANK_PENALTY = 0.015  # Per rank, subtracted from a patch correlation.
_MAX_PENALIZED_RANK = 4
_PATCH_POSE_ERROR_FRACTION = 1 / 8  # Of the detail spacing.
_BLOB_DETAIL_SPACING_RADII = 1.5

# Re-registration of a weakly constrained match.
_MAX_UNCERTAINTY_FRACTION = 0.0006  # Of the photo's longer edge.
_QUAD_TOLERANCE_FACTOR = 10
_MIN_SCORE_FRACTION = 0.9


class _Detection(NamedTuple):
    """The arguments of `detect_features`."""

    pixel_count: int
    max_count: int


_DEFAULT_DETECTION = _Detection(200_000, 1000)
_SCREEN_DETECTION = _Detection(170_000, 1000)
_MOIRE_SUPPRESSED_DETECTION = _Detection(200_000, 1500)


class Candidate(NamedTuple):
    source: int
    poses: list[PoseHypothesis]
    """All are verified, because on a periodic pattern a wrong pose also scores well."""


class RetrievalStage(NamedTuple):
    name: str
    """Recorded in `SourceMatch.stage`."""
    propose: Callable[[RetrievalCascade], Iterable[Candidate]]


@dataclass
class RetrievalCascade:
    """The state of the search for one photo's source."""

    photo: MultiscaleImage
    index: SourceIndex
    prior_sources: Sequence[int] = ()
    """Sources that metadata suggests, such as the slideshow log. They are tried first, and preferred in ties."""
    is_restricted_to_priors: bool = False
    best_match: SourceMatch | None = None
    runner_up: int | None = None
    """See `Disambiguator.runner_up`."""

    def __post_init__(self) -> None:
        self._verifier = PoseVerifier(self.photo.gray, self.index)
        self._features = detect_features(self.photo.gray, *_DEFAULT_DETECTION)
        self._votes = self.index.count_votes(self._features)
        self._neighbor_geometries: Sequence[Geometry] = ()

    def search_by_content(self) -> SourceMatch | None:
        """Run `CONTENT_STAGES`. Return None if no source reaches `PLAUSIBLE_CORRELATION`."""
        return self._run_stages(CONTENT_STAGES)

    def search_first_stages(self) -> SourceMatch | None:
        """Run only the fast stages of `search_by_content`, which find any source with texture or a visible boundary."""
        return self._run_stages(CONTENT_STAGES[:_FAST_STAGE_COUNT])

    def search_from_neighbors(self, neighbor_geometries: Sequence[Geometry]) -> SourceMatch | None:
        """Run `NEIGHBOR_STAGES`, given the geometries of photos taken just before and after this one."""
        self._neighbor_geometries = neighbor_geometries
        return self._run_stages(NEIGHBOR_STAGES)

    def list_candidates(self) -> list[int]:
        """Return the most likely sources, best first, to offer for manual registration."""
        correlations = self._verifier.best_correlations
        plausible = [source for source in correlations if correlations[source] > PLAUSIBLE_CORRELATION]
        plausible.sort(key=lambda source: -correlations[source])
        best = [self.best_match.source] if self.best_match else []
        return _remove_duplicates([*best, *plausible, *self._get_shortlist(_SHORTLIST_LENGTH)])[:_SHORTLIST_LENGTH]

    # Verification

    def _run_stages(self, stages: Iterable[RetrievalStage]) -> SourceMatch | None:
        for stage in stages:
            self._run_stage(stage)
            if self.best_match and self.best_match.match_score >= GOOD_CORRELATION:
                break
        if (match := self.best_match) is None:
            log.debug("No retrieval stage found a source.")
            return None
        if match.registration.uncertainty > _MAX_UNCERTAINTY_FRACTION * max(self.photo.size):
            match = self._reduce_uncertainty(match)
        if match.peak_ratio < CLEAR_PEAK_RATIO and self._list_agreeing_quad_poses(match, tolerance_factor=1):
            match = replace(match, peak_ratio=np.inf)  # The screen's boundary determines the period.
        if not self.is_restricted_to_priors:
            disambiguator = Disambiguator(
                self.photo, self._verifier, match, self._features, self._votes, self.prior_sources
            )
            match = disambiguator.select_best_match()
            self.runner_up = disambiguator.runner_up
        log.debug("Retrieval stage %s found source %d, match_score=%.2f.", match.stage, match.source, match.match_score)
        self.best_match = match
        return match

    def _run_stage(self, stage: RetrievalStage) -> None:
        """Verify the candidates of `stage`, and update `best_match`."""
        for source, poses in stage.propose(self):
            if self.best_match and self.best_match.source == source and all(map(self.best_match.agrees_with, poses)):
                continue
            for pose in poses:
                match = self._verifier.verify_pose(source, pose)
                if match and (self.best_match is None or match.match_score > self.best_match.match_score):
                    self.best_match = replace(match, stage=stage.name)
            if self.best_match and self.best_match.match_score >= _CONCLUSIVE_SCORE:
                return

    def _reduce_uncertainty(self, match: SourceMatch) -> SourceMatch:
        """Register again from screen quadrilaterals and weak feature matches, and return the least uncertain result.

        A single line of text barely constrains the corners, and stripes do not constrain a shift along them.
        """
        poses = self._list_agreeing_quad_poses(match, _QUAD_TOLERANCE_FACTOR)
        poses += self._verifier.propose_poses(self._features, match.source, _WEAK_MIN_INLIERS)
        matches = [match]
        for pose in poses:
            alternative = self._verifier.verify_pose(match.source, pose)
            if alternative and alternative.match_score > _MIN_SCORE_FRACTION * match.match_score:
                matches.append(replace(alternative, stage=match.stage))
        return min(matches, key=lambda other: other.registration.uncertainty)

    def _list_agreeing_quad_poses(self, match: SourceMatch, tolerance_factor: float) -> list[PoseHypothesis]:
        return [
            pose
            for quad in self._screen_quads
            for pose in list_quad_poses(self.photo, self.index, quad, match.source)
            if match.agrees_with(pose._replace(error_px=tolerance_factor * pose.error_px))
        ]

    # State that the stages have in common

    @cached_property
    def _eligible_sources(self) -> np.ndarray:
        return np.array(self.prior_sources, int) if self.is_restricted_to_priors else np.arange(len(self.index.paths))

    @cached_property
    def _screen_quads(self) -> list[np.ndarray]:
        return detect_screen_quads(self.photo)

    @cached_property
    def _color_ranking(self) -> list[int]:
        return rank_by_color(self.photo, self.index, self._eligible_sources)

    def _get_shortlist(self, length: int) -> list[int]:
        """Return the prior sources, followed by the `length` sources with the most votes."""
        ranked = [] if self.is_restricted_to_priors else np.argsort(-self._votes, kind="stable")[:length].tolist()
        return _remove_duplicates([*self.prior_sources, *ranked])

    def _detect_and_vote(self, detection: _Detection, region: Box | None = None) -> Features:
        """Detect more features in the photo. Their votes also apply to all later stages."""
        features = detect_features(self._verifier.photo, detection.pixel_count, detection.max_count, region)
        self._votes = self._votes + self.index.count_votes(features)
        return features

    # Stages

    def propose_by_features(
        self, features: Features | None = None, *, min_inliers: int, list_length: int = _SHORTLIST_LENGTH
    ) -> Iterator[Candidate]:
        """Match `features`, by default the photo's initial ones, to the `list_length` sources with the most votes."""
        weak_candidates = []
        for source in self._get_shortlist(list_length):
            min_votes = _MIN_VOTE_RATIO / list_length * self._votes.max()
            if self._votes[source] < min_votes and source not in self.prior_sources:
                break
            poses = list(self._verifier.propose_poses(features or self._features, source, min_inliers))
            if poses and poses[0].inlier_count >= _STRONG_INLIER_COUNT:
                yield Candidate(source, poses)
            elif poses:
                weak_candidates.append(Candidate(source, poses))
        weak_candidates.sort(key=lambda candidate: -candidate.poses[0].inlier_count)
        yield from weak_candidates[:_MAX_WEAK_CANDIDATES]

    def propose_by_screen_quads(self, *, quad_ranks: slice) -> Iterator[Candidate]:
        """For a monitor that is small in the photo: detect features on it, then assume that the source fills it."""
        min_area_fraction, max_area_fraction = _SCREEN_AREA_RANGE
        for quad in self._screen_quads[quad_ranks]:
            low, high = np.maximum(quad.min(axis=0), 0), np.minimum(quad.max(axis=0), self.photo.size)
            region = Box(*low.astype(int).tolist(), *(high - low).astype(int).tolist())
            if min_area_fraction < region.area / np.prod(self.photo.size) < max_area_fraction:
                features = self._detect_and_vote(_SCREEN_DETECTION, region)
                yield from self.propose_by_features(features, min_inliers=_DEFAULT_MIN_INLIERS)
            for source in _remove_duplicates([*self._get_shortlist(1), *self._color_ranking[:2]]):
                yield Candidate(source, list_quad_poses(self.photo, self.index, quad, source))

    def propose_by_quad_thumbnails(self) -> Iterator[Candidate]:
        """For a textureless source with a visible boundary: compare each quadrilateral with all thumbnails."""
        return _make_candidates(search_within_quads(self.photo, self.index, self._screen_quads, self._eligible_sources))

    def propose_by_sliding_window(self) -> Iterator[Candidate]:
        """For a textureless source with no visible boundary: search the thumbnails of sources with similar colors."""
        shortlist = self._get_shortlist(_SLIDING_WINDOW_VOTE_LIST_LENGTH)
        sources = _remove_duplicates([*self._color_ranking[:_MEDIUM_LIST_LENGTH], *shortlist])
        return _make_candidates(search_sliding_window(self.photo, self.index, sources))

    def propose_by_periodic_pattern(self) -> Iterator[Candidate]:
        """For a periodic pattern that fills the photo, in which no feature is distinctive."""
        photo = self._verifier.photo
        if periods := find_periods(photo):
            yield from self._propose_by_patch(
                lambda entry: match_pattern(photo, periods, entry.gray, entry.periods), abs(periods[0]), max_count=5
            )

    def propose_by_isolated_blob(self) -> Iterator[Candidate]:
        """For a small object on a uniform background, which has too few features and vanishes in a thumbnail."""
        photo = self._verifier.photo
        if blob := find_isolated_blob(photo):
            spacing_px = _BLOB_DETAIL_SPACING_RADII * blob.radius
            yield from self._propose_by_patch(
                lambda entry: match_isolated_blob(photo, blob, entry.gray), spacing_px, max_count=1
            )

    def propose_with_moire_suppressed(self, *, min_inliers: int) -> Iterator[Candidate]:
        """For strong chromatic moiré: change to a channel mix that cancels it, for this and all later stages."""
        if gray := self.photo.make_moire_suppressed_gray():
            self._verifier.photo = gray
            features = self._detect_and_vote(_MOIRE_SUPPRESSED_DETECTION)
            yield from self.propose_by_features(features, min_inliers=min_inliers)

    def propose_by_neighbor_poses(self) -> Iterator[Candidate]:
        """For a camera that has not moved since a neighboring photo."""
        for geometry in self._neighbor_geometries:
            yield from _make_candidates(
                search_from_neighbor_pose(self.photo, self.index, geometry, self._eligible_sources, self.prior_sources)
            )

    def propose_by_prior_thumbnails(self) -> Iterator[Candidate]:
        """For a textureless source that metadata suggests: search the thumbnails of the prior sources."""
        return _make_candidates(search_sliding_window(self.photo, self.index, self.prior_sources))

    def _propose_by_patch(
        self,
        match_entry: Callable[[IndexEntry], PatchMatch],
        detail_spacing_px: float,
        *,
        max_count: int,
    ) -> Iterator[Candidate]:
        """Apply `match_entry` to the top sources by color and by votes, and grow the best matches."""
        ranked = [*self._color_ranking[:_MEDIUM_LIST_LENGTH], *self._get_shortlist(_MEDIUM_LIST_LENGTH)]
        sources = _remove_duplicates([*self.prior_sources, *ranked])
        matches = {source: match_entry(self.index.get_entry(source)) for source in sources}
        # Patches are gray, so the color ranking breaks near ties.
        scores = {
            source: matches[source].correlation - _COLOR_RANK_PENALTY * min(rank, _MAX_PENALIZED_RANK)
            for rank, source in enumerate(sources)
        }
        max_error_px = REGISTERED_POSE_ERROR_FRACTION * max(self.photo.size)
        error_px = min(_PATCH_POSE_ERROR_FRACTION * detail_spacing_px, max_error_px)
        for source in sorted(sources, key=lambda source: -scores[source])[:max_count]:
            if matches[source].correlation < _MIN_PATCH_CORRELATION:
                break
            source_gray = self.index.get_entry(source).gray
            if geometry := matches[source].grow_registration(self._verifier.photo, source_gray, detail_spacing_px):
                yield Candidate(source, [PoseHypothesis(geometry, error_px)])


def _make_candidates(source_poses: Iterable[SourcePose]) -> Iterator[Candidate]:
    return (Candidate(source, [pose]) for source, pose in source_poses)


def _remove_duplicates(sources: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(sources))


def _define_stage(name: str, method: Callable[..., Iterable[Candidate]], **options: object) -> RetrievalStage:
    return RetrievalStage(name, partial(method, **options))


CONTENT_STAGES = (
    _define_stage("features", RetrievalCascade.propose_by_features, min_inliers=_DEFAULT_MIN_INLIERS),
    _define_stage("first_screen_quad", RetrievalCascade.propose_by_screen_quads, quad_ranks=slice(1)),
    _define_stage("periodic_pattern", RetrievalCascade.propose_by_periodic_pattern),
    _define_stage("quad_thumbnails", RetrievalCascade.propose_by_quad_thumbnails),
    _define_stage("sliding_window", RetrievalCascade.propose_by_sliding_window),
    _define_stage(
        "features_medium_list", RetrievalCascade.propose_by_features, min_inliers=_DEFAULT_MIN_INLIERS, list_length=48
    ),
    _define_stage("isolated_blob", RetrievalCascade.propose_by_isolated_blob),
    _define_stage("other_screen_quads", RetrievalCascade.propose_by_screen_quads, quad_ranks=slice(1, None)),
    _define_stage("moire_suppressed_features", RetrievalCascade.propose_with_moire_suppressed, min_inliers=5),
    _define_stage("weak_features", RetrievalCascade.propose_by_features, min_inliers=_WEAK_MIN_INLIERS),
    _define_stage(
        "features_long_list", RetrievalCascade.propose_by_features, min_inliers=16, list_length=_LONG_LIST_LENGTH
    ),
)
"""The stages of `search_by_content`, in order. Those that detect features also change the votes of later ones."""

NEIGHBOR_STAGES = (
    _define_stage("neighbor_poses", RetrievalCascade.propose_by_neighbor_poses),
    _define_stage("prior_thumbnails", RetrievalCascade.propose_by_prior_thumbnails),
)
"""The stages of `search_from_neighbors`, in order."""
