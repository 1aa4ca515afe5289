"""Coarse-to-fine registration: on each pyramid level, warp the source, measure tile shifts and fit the field."""

from dataclasses import dataclass

import numpy as np

from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.displacement_field import (
    COARSE_DEGREE,
    DisplacementObservations,
    FieldFit,
    fit_field,
    recenter_geometry,
)
from uhdm_tools.registration.pyramid import Pyramid, select_level
from uhdm_tools.registration.shift_estimation import MAX_FREQUENCY, TileComparison, estimate_tile_shifts, invert_2x2
from uhdm_tools.registration.tile_grid import TileGrid

# The largest domain area on the last level of fine and of coarse registration, and on the coarsest level of all.
FINE_PIXELS = 4_200_000
COARSE_PIXELS = 280_000
COARSEST_PIXELS = 12_000
TILE_SIZE = 32
"""In fine registration."""
SMALL_TILE_SIZE = 16
"""In coarse registration."""
PLAUSIBLE_CORRELATION = 0.14
"""Unrelated images stay below this."""
GOOD_CORRELATION = 0.27
"""A match below this must be confirmed by the quality checks."""

# Tile measurement. Margins are from a tile's center to the source's boundary, in tiles.
_INTERIOR_MARGIN = 0.5
_BOUNDARY_MARGIN = -0.2
_BOUNDARY_ERROR_PX = 1.0
_BOUNDARY_CORRELATION_SCALE = 0.3  # A boundary tile's weight is its correlation over this, minus the offset.
_BOUNDARY_WEIGHT_OFFSET = 0.7
_FULL_WEIGHT_CORRELATION_RATIO = 0.7  # Of a small tile's correlation to the mean.
_MIN_MEAN_CORRELATION = 0.1
_MIN_TILE_INFORMATION = 0.05  # The trace, in inverse squared pixels of the level.
_MAX_FINE_FREQUENCY = 0.29  # In cycles per pixel. Higher frequencies cost time and do not improve the fit.
_UPDATE_QUANTILE = 0.95

# Coarse registration. Distances are in pixels of the current level.
_CAPTURE_RANGE_PX = 1.5
_MAX_OVERLAPPING_PIXELS = 70_000  # On a smaller level, tiles overlap by half.
_MIN_COARSE_TILES = 4
_COARSE_MAX_ITERATIONS = 8  # On the coarsest level; half as many on the others.
_COARSE_TOLERANCE_PX = 0.3
_RECENTERING_UPDATE_FRACTION = 0.02  # Of the domain's longer edge.

# Fine registration.
_FINE_MAX_ITERATIONS = (24, 3)  # On the last two levels.
_FINE_TOLERANCE_PX = 0.35  # In pixels of the current level.
_FINE_TOLERANCE_UNCERTAINTY_FRACTION = 0.5
_EARLY_EXIT_UNCERTAINTY_PX = 0.07  # In photo pixels. Below it, the last level of a downsampled photo is skipped.
_RESAMPLING_SPACING_RATIO = 0.75  # Iterate again if the fit calls for a tile spacing below this fraction.

# Tile density, by the fit's uncertainty in photo pixels.
_LOW_UNCERTAINTY_PX = 0.15
_SPARSE_TILE_COUNT, _MEDIUM_TILE_COUNT, _DENSE_TILE_COUNT, _MAX_TILE_COUNT = 800, 2500, 7000, 9000
_SMALL_PHOTO_PIXELS = 600_000


@dataclass(frozen=True)
class TileMeasurements:
    """One comparison of a photo with its warped source."""

    observations: DisplacementObservations
    comparison: TileComparison


@dataclass(frozen=True)
class CoarseRegistration:
    """The result of `register_coarse`."""

    geometry: Geometry
    correlation: float
    """About 0 for unrelated images, and near 1 if all detail agrees."""
    uncertainty: float
    """`FieldFit.typical_uncertainty`, in photo pixels."""


def measure_tile_shifts(
    photo: Pyramid,
    source: Pyramid,
    geometry: Geometry,
    level: int,
    tile_size: int,
    spacing: int,
    *,
    use_boundary: bool = False,
    center: complex = 0j,
    radius: float = np.inf,
) -> TileMeasurements | None:
    """Warp the source by `geometry` and measure the displacement of each tile on one level.

    Args:
        tile_size: `TILE_SIZE` or `SMALL_TILE_SIZE`, in pixels of `level`.
        spacing: The distance between tiles, in pixels of `level`.
        use_boundary: Also measure the source's boundary, assuming a black background.
        center: A photo point, as x + iy.
        radius: Only tiles within this many photo pixels of `center` are used.

    Returns:
        None if no tile lies on the source.
    """
    if (tiles := TileGrid.from_box(geometry.domain, level, tile_size, spacing)) is None:
        return None
    scale, points = 2**level, tiles.centers
    margins = geometry.compute_source_margin(points) / (tile_size * scale * geometry.compute_scale())
    min_margin = _BOUNDARY_MARGIN if use_boundary else _INTERIOR_MARGIN
    is_usable = (margins > min_margin) & (np.abs(points @ (1, 1j) - center) < radius)
    if not is_usable.any():
        return None
    is_fine = tile_size == TILE_SIZE
    observed = tiles.extract(photo.get_level(level))
    warped = source.warp(geometry, tiles.xs * scale, tiles.ys * scale, scale, on_black=use_boundary)
    max_frequency = _MAX_FINE_FREQUENCY if is_fine else MAX_FREQUENCY
    comparison = estimate_tile_shifts(observed, warped, is_usable, tile_size, tiles.step, max_frequency)

    information = comparison.information / scale**2
    if not is_fine:
        _downweight_uncorrelated_tiles(information, comparison.tile_correlations)
    if use_boundary:
        _downweight_boundary_tiles(information, comparison.tile_correlations, margins < _INTERIOR_MARGIN)
    is_informative = np.trace(comparison.information, axis1=2, axis2=3) > _MIN_TILE_INFORMATION
    points = points[is_informative]
    target = geometry.evaluate_displacement(points) + comparison.shift[is_informative] * scale
    edge_bias = tiles.compute_edge_bias(warped)[is_informative] if is_fine else np.zeros_like(target)
    observations = DisplacementObservations(points, target, information[is_informative], edge_bias)
    return TileMeasurements(observations, comparison)


def register_coarse(
    photo: Pyramid,
    source: Pyramid,
    initial_geometry: Geometry,
    initial_error_px: float,
    keypoint_observations: DisplacementObservations | None = None,
) -> CoarseRegistration | None:
    """Refine `initial_geometry` on pyramid levels of at most `COARSE_PIXELS` pixels.

    Args:
        initial_error_px: The expected error of `initial_geometry` in photo pixels, which selects the first level.
            `math.inf` starts at the coarsest level, doubles the iteration limit and halves the tolerance, because a
            region with a large error converges slowly.
        keypoint_observations: Feature matches that are added to the fit on the coarser levels.

    Returns:
        None if a level has fewer than 4 usable tiles, or the homography becomes degenerate.
    """
    geometry = initial_geometry
    effort = 1 if initial_error_px < np.inf else 2
    max_iterations, tolerance_px = _COARSE_MAX_ITERATIONS * effort, _COARSE_TOLERANCE_PX / effort
    last_level = max(photo.first_level, select_level(geometry.domain.area, COARSE_PIXELS))
    coarsest_level = max(last_level, select_level(geometry.domain.area, COARSEST_PIXELS))
    start_level = int(np.clip(np.ceil(np.log2(initial_error_px / _CAPTURE_RANGE_PX)), last_level, coarsest_level))
    extra_observations = [keypoint_observations] if keypoint_observations and start_level > last_level else []
    for level in range(start_level, last_level - 1, -1):
        is_small_level = geometry.domain.area / 4**level < _MAX_OVERLAPPING_PIXELS
        spacing = SMALL_TILE_SIZE // 2 if is_small_level else SMALL_TILE_SIZE
        for _ in range(max_iterations if level == coarsest_level else max_iterations // 2):
            measurements = measure_tile_shifts(
                photo, source, geometry, level, SMALL_TILE_SIZE, spacing, use_boundary=level > last_level
            )
            if measurements is None or len(measurements.observations.points) < _MIN_COARSE_TILES:
                return None
            observations = DisplacementObservations.concatenate([measurements.observations, *extra_observations])
            fit = fit_field(geometry, observations, iteration_count=2, degree=COARSE_DEGREE)
            update_px = _measure_update(geometry, fit.geometry, observations.points)
            geometry = fit.geometry
            if update_px > _RECENTERING_UPDATE_FRACTION * max(geometry.domain.size):
                if (recentered := recenter_geometry(geometry)) is None:
                    return None
                geometry, extra_observations = recentered, []  # They were relative to the old homography.
            elif update_px < tolerance_px * 2**level:
                break
        if level == last_level + 1 and measurements is not None and geometry is fit.geometry:
            # The last level uses neither the boundary nor low frequencies, which may be all that constrain the corners.
            extra_observations = [measurements.observations]
    assert measurements is not None
    return CoarseRegistration(fit.geometry, measurements.comparison.correlation, fit.typical_uncertainty)


def register_fine(photo: Pyramid, source: Pyramid, initial_geometry: Geometry) -> FieldFit | None:
    """Refine the result of `register_coarse` to subpixel accuracy, on the photo pyramid's two finest levels.

    Returns:
        None if the homography is degenerate, or no tile lies on the source.
    """
    if (geometry := recenter_geometry(initial_geometry)) is None:
        return None
    fit, uncertainty_px = None, 0.0
    coarser_observations: list[DisplacementObservations] = []
    for level, max_iterations in zip((photo.first_level + 1, photo.first_level), _FINE_MAX_ITERATIONS, strict=True):
        pixel_count = geometry.domain.area / 4**level
        for _ in range(max_iterations):
            spacing = select_tile_spacing(pixel_count, uncertainty_px, level == 0)
            measurements = measure_tile_shifts(
                photo, source, geometry, level, TILE_SIZE, spacing, use_boundary=level > photo.first_level
            )
            if measurements is None:
                break
            observations = DisplacementObservations.concatenate([*coarser_observations, measurements.observations])
            fit = fit_field(geometry, observations)
            update_px = _measure_update(geometry, fit.geometry, measurements.observations.points)
            geometry, uncertainty_px = fit.geometry, fit.typical_uncertainty
            next_spacing = select_tile_spacing(pixel_count, uncertainty_px, level == 0)
            tolerance_px = _FINE_TOLERANCE_PX * 2**level + _FINE_TOLERANCE_UNCERTAINTY_FRACTION * uncertainty_px
            if update_px < tolerance_px and next_spacing >= _RESAMPLING_SPACING_RATIO * spacing:
                break
        coarser_observations = [measurements.observations] if measurements else []
        if photo.first_level > 0 and 0 < uncertainty_px < _EARLY_EXIT_UNCERTAINTY_PX:
            break
    return fit


def select_tile_spacing(pixel_count: float, uncertainty_px: float, is_full_size: bool = False) -> int:
    """Return the distance between tiles of `TILE_SIZE`, on a level of `pixel_count` pixels.

    A sparse grid suffices for a textured image. A high `uncertainty_px`, or a small photo at full size, needs every
    pixel, so the tiles overlap.
    """
    if pixel_count < _SMALL_PHOTO_PIXELS and is_full_size:
        return TILE_SIZE // 2
    if uncertainty_px > 3 * _LOW_UNCERTAINTY_PX:
        return max(TILE_SIZE // 2, round((pixel_count / _MAX_TILE_COUNT) ** 0.5))
    if uncertainty_px < _LOW_UNCERTAINTY_PX:
        tile_count = _SPARSE_TILE_COUNT
    elif uncertainty_px < 2 * _LOW_UNCERTAINTY_PX:
        tile_count = _MEDIUM_TILE_COUNT
    else:
        tile_count = _DENSE_TILE_COUNT
    return max(3 * TILE_SIZE // 4, round((pixel_count / tile_count) ** 0.5))


def _downweight_uncorrelated_tiles(information: np.ndarray, correlations: np.ndarray) -> None:
    """Scale `information` in place. A tile beyond the capture range measures no shift, and would slow convergence."""
    mean_correlation = np.average(correlations, weights=np.trace(information, axis1=2, axis2=3) + 1e-12)
    full_weight_correlation = _FULL_WEIGHT_CORRELATION_RATIO * max(mean_correlation, _MIN_MEAN_CORRELATION)
    information *= np.clip(correlations / full_weight_correlation, 0, 1)[..., None, None] ** 2


def _downweight_boundary_tiles(information: np.ndarray, correlations: np.ndarray, is_on_boundary: np.ndarray) -> None:
    """Scale `information` in place, so that the boundary matters only where nothing else constrains the field.

    A dark source may have no visible boundary, and an image viewer may crop it.
    """
    weights = np.clip(correlations[is_on_boundary] / _BOUNDARY_CORRELATION_SCALE - _BOUNDARY_WEIGHT_OFFSET, 0, 1)
    weighted = information[is_on_boundary] * weights[:, None, None]
    information[is_on_boundary] = weighted @ invert_2x2(np.eye(2) + _BOUNDARY_ERROR_PX**2 * weighted)


def _measure_update(before: Geometry, after: Geometry, points: np.ndarray) -> float:
    """Return the 95th percentile of the change in displacement at `points`, in photo pixels."""
    distances = np.hypot(*(after.evaluate_displacement(points) - before.evaluate_displacement(points)).T)
    return float(np.quantile(distances, _UPDATE_QUANTILE)) if len(distances) else 0.0
