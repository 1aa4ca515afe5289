"""Estimate the residual misalignment of a finished pair by two-fold cross-validation.

The error is measured on the warped ground truth, not derived from the registration fit. Tiles are split into two folds
in a checkerboard pattern, and each fold predicts the other: a shift counts only as far as both folds show it, and
their disagreement estimates how far noise may have moved the fit.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.coarse_to_fine import TILE_SIZE, select_tile_spacing
from uhdm_tools.registration.displacement_field import DisplacementObservations, FieldFit, fit_field
from uhdm_tools.registration.pyramid import Pyramid
from uhdm_tools.registration.shift_estimation import (
    TileComparison,
    estimate_tile_shifts,
    invert_2x2,
    sum_gaussian_window,
)
from uhdm_tools.registration.tile_grid import TileGrid

ERROR_QUANTILE = 0.95

# Tile texture is an RMS in 8-bit levels.
_VISIBLE_TEXTURE = 1.5  # Below this, a 1 px shift is not visible.
_BLANK_TEXTURE = 0.15  # Below this, a shift changes no pixel value.
_TEXTURE_QUANTILE = 0.95  # Tiles above this quantile count even if their texture is not visible.

_NEIGHBORHOOD_SIGMA_TILES = 1.5
_MAX_MEASURABLE_STD_PX = 1.0
_MIN_MEASURABLE_TILES = 4
_FIELD_DEGREE = 8
_FIELD_ITERATIONS = 2

_EDGE_CONDITION_NUMBER = 20  # A structure tensor with a larger eigenvalue ratio is treated as a straight edge.
_EDGE_VISIBILITY_TRACE = 1.5  # The trace is 1 for a straight edge and 2 for 2-D texture.
_MAX_EDGE_TILE_FRACTION = 0.75

_LOCAL_CAUCHY_SCALE = 50  # The squared Mahalanobis distance at which a tile's weight is halved.
_LOCAL_PRIOR_STD_PX = 0.3

_GROSS_LEVEL_OFFSETS = (2, 3)
_MIN_GROSS_SHIFT = 1.5 / 4  # In coarse pixels. A level that is 4 times finer measures up to 1.5 of its own pixels.
_MIN_TILE_MAHALANOBIS_SQUARED = 3**2
_MIN_REGION_MAHALANOBIS_SQUARED = 6**2
_GROSS_REGION_SIGMA_TILES = 0.7

_MAX_MAP_CELLS = 40  # Along the longer axis.
_MIN_MAP_CELL_COVERAGE = 0.5


@dataclass(frozen=True)
class AlignmentError:
    """The residual misalignment of a pair. Distances and points are in the pair's pixels."""

    error_px: float | None
    """The 95th percentile over textured tiles. None if the pair is unmeasurable."""
    mean_px: float | None
    measurable_fraction: float
    """The fraction of the frame in which a 1 px shift is detectable."""
    error_map: list[list[float | None]]
    """The error on a regular grid. None where it is unmeasurable."""
    max_error_point: tuple[int, int] | None
    textured_points: np.ndarray
    """(N, 2) centers of the tiles that `error_px` covers."""
    comparison: TileComparison | None = None


UNMEASURABLE = AlignmentError(None, None, 0.0, [], None, np.zeros((0, 2)))


def compare_tiles(
    photo: Pyramid, ground_truth: Pyramid, level: int, uncertainty: float = 0, spacing: int | None = None
) -> tuple[TileComparison, TileGrid] | None:
    """Estimate the shift of each tile at pyramid `level`. Return None if the level is under 2 tiles wide or high.

    Args:
        uncertainty: The registration fit's uncertainty in pixels. A larger value selects a denser grid.
        spacing: The tile spacing in the level's pixels. The default is 1 less than the fit's, so the grids differ.
    """
    observed, reference = photo.get_level(level), ground_truth.get_level(level)
    spacing = spacing or select_tile_spacing(observed.size, uncertainty, level == 0) - 1
    tiles = TileGrid.from_box(Box(0, 0, *photo.size), level, TILE_SIZE, spacing)
    if tiles is None or min(observed.shape) < 2 * TILE_SIZE:
        return None
    mask = np.ones(tiles.centers.shape[:2], bool)
    return estimate_tile_shifts(tiles.extract(observed), tiles.extract(reference), mask, TILE_SIZE, tiles.step), tiles


def measure_alignment_error(
    photo: Pyramid, ground_truth: Pyramid, level: int, fit: FieldFit | None = None
) -> AlignmentError:
    """Measure the misalignment between two pyramids of linear green, from `level` upward.

    If the texture does not constrain the whole frame, the error is at least the uncertainty of `fit`.
    """
    fit_uncertainty = fit.typical_uncertainty if fit else 0
    if (result := compare_tiles(photo, ground_truth, level, fit_uncertainty)) is None:
        return UNMEASURABLE
    comparison, tiles = result
    points, scale = tiles.centers, 2**level
    information = comparison.information / scale**2
    sigma = _NEIGHBORHOOD_SIGMA_TILES * TILE_SIZE / tiles.step
    local_information = np.trace(sum_gaussian_window(information, sigma), axis1=2, axis2=3)
    is_measurable = local_information > 1 / _MAX_MEASURABLE_STD_PX**2
    if is_measurable.sum() < _MIN_MEASURABLE_TILES:
        return UNMEASURABLE

    rows, columns = np.indices(points.shape[:2]) * tiles.step // TILE_SIZE
    folds = [(rows + columns) % 2 == parity for parity in (0, 1)]
    identity = Geometry(photo.size, photo.size, np.eye(3), Box(0, 0, *photo.size))
    edge_bias = tiles.compute_edge_bias(tiles.extract(ground_truth.get_level(level)))
    observations = DisplacementObservations(points, comparison.shift * scale, information, edge_bias)
    fits = [fit_field(identity, observations.select(fold), _FIELD_ITERATIONS, _FIELD_DEGREE) for fold in folds]

    visibility = _compute_visibility(comparison.structure)
    smooth_squared = _estimate_squared_smooth_error(fits, points, visibility)
    error = np.sqrt(smooth_squared + _estimate_squared_local_error(fits, observations, folds, sigma))
    for offset in _GROSS_LEVEL_OFFSETS:
        error = np.maximum(error, _estimate_gross_error(photo, ground_truth, level + offset, points))

    is_textured = _select_textured_tiles(comparison.detail)
    min_error = fit_uncertainty if _is_underconstrained(comparison.detail, visibility[is_textured]) else 0
    max_index = np.unravel_index(np.argmax(np.where(is_textured, error, -1)), error.shape)
    x, y = points[max_index].round().astype(int).tolist()
    return AlignmentError(
        error_px=max(float(np.quantile(error[is_textured], ERROR_QUANTILE)), min_error),
        mean_px=float(error[is_textured].mean()),
        measurable_fraction=float(is_measurable.mean()),
        error_map=_make_error_map(error, is_measurable),
        max_error_point=(x, y),
        textured_points=points[is_textured],
        comparison=comparison,
    )


def _select_textured_tiles(texture: np.ndarray) -> np.ndarray:
    """Return a mask of the tiles with visible texture, or else of the most textured ones that are not blank."""
    lower_bound = min(_BLANK_TEXTURE, texture.max())
    return texture >= np.clip(np.quantile(texture, _TEXTURE_QUANTILE), lower_bound, _VISIBLE_TEXTURE)


def _is_underconstrained(texture: np.ndarray, visibility: np.ndarray) -> bool:
    """Return whether the measured tiles can underestimate the error of the frame.

    They can if most of the frame has faint texture, which may be misaligned more than the few textured tiles, or if
    most tiles hold a straight edge, along which no shift is observable (the aperture problem).
    """
    is_faint = np.quantile(texture, _TEXTURE_QUANTILE) < _VISIBLE_TEXTURE and np.median(texture) > _BLANK_TEXTURE
    is_edge = np.trace(visibility, axis1=1, axis2=2) < _EDGE_VISIBILITY_TRACE
    return bool(is_faint or is_edge.mean() > _MAX_EDGE_TILE_FRACTION)


def _compute_visibility(structure_tensors: np.ndarray) -> np.ndarray:
    """Return (rows, columns, 2, 2) matrices that remove a shift's component along a straight edge."""
    eigenvalues, eigenvectors = np.linalg.eigh(structure_tensors)
    isotropy = _EDGE_CONDITION_NUMBER * eigenvalues[..., 0] / (eigenvalues[..., 1] + 1e-9)
    attenuation = np.maximum(1 - isotropy, 0)
    tangent = eigenvectors[..., 0]
    return np.eye(2) - attenuation[..., None, None] * tangent[..., :, None] * tangent[..., None, :]


def _estimate_squared_smooth_error(fits: list[FieldFit], points: np.ndarray, visibility: np.ndarray) -> np.ndarray:
    """Combine the squared mean of the folds' displacement fields with its variance.

    They are combined with `hypot`, not added, because a measured shift already includes the noise.
    """

    def compute_squared_half_norm(vectors: np.ndarray) -> np.ndarray:
        return np.einsum("...i,...ij,...j->...", vectors, visibility, vectors) / 4

    first, second = (fit.geometry.evaluate_displacement(points) for fit in fits)
    covariance = np.sum([fit.predict_covariance(points.reshape(-1, 2)) for fit in fits], axis=0)
    predicted_variance = np.einsum("...ij,...ji->...", covariance.reshape(visibility.shape), visibility) / 4
    variance = (compute_squared_half_norm(first - second) + predicted_variance) / 2
    return np.hypot(compute_squared_half_norm(first + second), variance)


def _estimate_squared_local_error(
    fits: list[FieldFit], observations: DisplacementObservations, folds: list[np.ndarray], sigma: float
) -> np.ndarray:
    """Estimate shifts too local for the smooth field, as the dot product of the folds' estimates: noise cancels."""
    information = observations.information
    prior_information = np.eye(2) / _LOCAL_PRIOR_STD_PX**2
    local_shifts = []
    for fold, other_fit in zip(folds, fits[::-1], strict=True):
        residual = (
            observations.displacements
            - other_fit.geometry.evaluate_displacement(observations.points)
            - other_fit.edge_bias_px * observations.edge_bias
        )
        information_vector = np.einsum("...ij,...j->...i", information, residual)
        weight = fold / (1 + np.einsum("...i,...i->...", information_vector, residual) / _LOCAL_CAUCHY_SCALE)
        local_information = sum_gaussian_window(information * weight[..., None, None], sigma) + prior_information
        local_vector = sum_gaussian_window(information_vector * weight[..., None], sigma)
        local_shifts.append(np.einsum("...ij,...j->...i", invert_2x2(local_information), local_vector))
    return np.maximum((local_shifts[0] * local_shifts[1]).sum(axis=2), 0)


def _estimate_gross_error(photo: Pyramid, ground_truth: Pyramid, level: int, points: np.ndarray) -> np.ndarray:
    """Measure at a coarse `level` the shifts that fine tiles report as zero. The result is 0 where not significant."""
    if (result := compare_tiles(photo, ground_truth, level, spacing=TILE_SIZE)) is None:
        return np.zeros(points.shape[:2])
    comparison, tiles = result
    information = comparison.information
    shift = np.einsum("...ij,...j->...i", invert_2x2(information + np.eye(2)) @ information, comparison.shift)
    magnitude = np.linalg.norm(shift, axis=2)
    mahalanobis_squared = np.einsum("...i,...ij,...j", comparison.shift, information, comparison.shift)
    is_candidate = (magnitude > _MIN_GROSS_SHIFT) & (mahalanobis_squared > _MIN_TILE_MAHALANOBIS_SQUARED)
    region_total = sum_gaussian_window(mahalanobis_squared * is_candidate, _GROSS_REGION_SIGMA_TILES)
    is_significant = is_candidate & (region_total > _MIN_REGION_MAHALANOBIS_SQUARED)
    nearest_rows = np.abs(points[:, :1, 1] - tiles.centers[:, 0, 1]).argmin(axis=1)
    nearest_columns = np.abs(points[0, :, :1] - tiles.centers[0, :, 0]).argmin(axis=1)
    return np.where(is_significant, magnitude * 2**level, 0)[np.ix_(nearest_rows, nearest_columns)]


def _make_error_map(error: np.ndarray, is_measurable: np.ndarray) -> list[list[float | None]]:
    scale = min(1.0, _MAX_MAP_CELLS / max(error.shape))
    size = max(1, round(error.shape[1] * scale)), max(1, round(error.shape[0] * scale))
    cells = cv2.resize(error.astype(float), size, interpolation=cv2.INTER_AREA)
    coverage = cv2.resize(is_measurable.astype(float), size, interpolation=cv2.INTER_AREA)
    return np.where(coverage >= _MIN_MAP_CELL_COVERAGE, cells.round(2), None).tolist()  # type: ignore[call-overload]
