"""The alignment error of a written ground-truth image, measured from its pixels.

The source is rendered through the simulator's exact geometry, and each tile of the written image is registered to that
reference. Both images are free of moiré, so this is far more accurate than any measurement against the photo. It reads
no stored geometry and has no code in common with `uhdm_tools.registration`.
"""

from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.capture.simulate.projection import is_inside, make_grid
from uhdm_tools.capture.simulate.truth import Annotation

SEARCH_RADIUS_PX = 48
"""A tile with no match within this radius is assigned this error."""

_TILE_SIZE = 64
_MAX_TILES = 700
_MIN_TILES = 10
_BORDER_PX = 8  # Keeps the image's own border out of the smoothed tiles.
_SMOOTHING_SIGMA = 1.5
_NODE_SPACING_PX = 8
# The minimum RMS gradient of a tile, in gray levels per pixel. The second applies if the first leaves too few tiles,
# although 8-bit quantization then adds to the error.
_MIN_GRADIENTS = (0.4, 0.04)
_MIN_EIGENVALUE_RATIO = 0.01
_BRIGHTNESS_TOLERANCE = 2.5  # In gray levels. In a periodic pattern, only brightness distinguishes the periods.
_CLIPPING_HEADROOM_FRACTION = 0.2  # Of a tile's range.
_MAX_ITERATIONS = 12
_CONVERGENCE_PX = 0.003
_MAX_RESIDUAL_FRACTION = 0.2  # Of a tile's standard deviation, when starting from zero shift.
_MAX_RESIDUAL_FRACTION_AFTER_SEARCH = 0.5


class MeasuredError(NamedTuple):
    """Statistics over the tiles with detail, in photo pixels. They are NaN if there is no such tile."""

    mean: float
    p95: float
    tile_count: int
    overhang_px: float
    """How far the written image extends beyond the source, in source pixels."""


def measure_error(
    written: np.ndarray, origin: tuple[int, int], source: np.ndarray, annotation: Annotation
) -> MeasuredError:
    """Measure `written`, a ground truth in the source's colors whose top left pixel is at `origin` in the photo."""
    height, width = written.shape[:2]
    source_size = annotation.placement.source_size
    source_points = compute_source_coordinates(annotation, origin, (width, height))
    zoom = max(1.0, float(np.linalg.norm(np.diff(source_points[height // 2, width // 2 :][:2], axis=0))))
    antialiased = _convert_to_gray(source)
    if zoom > 1:
        antialiased = cv2.GaussianBlur(antialiased, (0, 0), zoom / 2)
    rendered = cv2.remap(antialiased, source_points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    reference = cv2.GaussianBlur(rendered, (0, 0), _SMOOTHING_SIGMA)
    observed = cv2.GaussianBlur(_convert_to_gray(written), (0, 0), _SMOOTHING_SIGMA)

    spacing = max(_TILE_SIZE, np.sqrt(width * height / _MAX_TILES))
    xs, ys = (np.linspace(_BORDER_PX, n - _TILE_SIZE - _BORDER_PX, int(n / spacing)) for n in (width, height))
    tile_origins = []
    for x, y in make_grid(xs, ys).reshape(-1, 2).astype(int).tolist():
        corners = source_points[y : y + _TILE_SIZE : _TILE_SIZE - 1, x : x + _TILE_SIZE : _TILE_SIZE - 1]
        if is_inside(corners, source_size, _BORDER_PX * zoom).all():
            tile_origins.append((x, y))
    for min_gradient in _MIN_GRADIENTS:
        results = (_measure_tile_error(rendered, reference, observed, x, y, min_gradient) for x, y in tile_origins)
        errors = [error for error in results if error is not None]
        if len(errors) >= _MIN_TILES:
            break

    border = np.concatenate([source_points[0], source_points[-1], source_points[:, 0], source_points[:, -1]])
    overhang_px = max(0.0, float(np.maximum(-0.5 - border, border + 0.5 - source_size).max()))
    if not errors:
        return MeasuredError(np.nan, np.nan, 0, overhang_px)
    return MeasuredError(float(np.mean(errors)), float(np.percentile(errors, 95)), len(errors), overhang_px)


def compute_source_coordinates(annotation: Annotation, origin: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
    """Return the exact (height, width, 2) source coordinates of the photo rectangle at `origin` with `size`."""
    # The nodes follow cv2.resize's pixel-center convention, with one extra node beyond each edge.
    xs, ys = (_NODE_SPACING_PX * (np.arange(-1, length // _NODE_SPACING_PX + 2) + 0.5) - 0.5 for length in size)
    node_values = annotation.photo_to_source(make_grid(xs, ys) + origin).astype(np.float32)
    coordinates = cv2.resize(node_values, None, fx=_NODE_SPACING_PX, fy=_NODE_SPACING_PX)
    return coordinates[_NODE_SPACING_PX:, _NODE_SPACING_PX:][: size[1], : size[0]]


def _convert_to_gray(rgb: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2GRAY)


def _measure_tile_error(
    rendered: np.ndarray, reference: np.ndarray, observed: np.ndarray, x: int, y: int, min_gradient: float
) -> float | None:
    """Return the length of the tile's Lucas-Kanade shift, or None if it has no detail.

    For a single straight edge, only the component across the edge is measured.
    """
    padded = reference[y - 1 : y + _TILE_SIZE + 1, x - 1 : x + _TILE_SIZE + 1].astype(np.float64)
    tile, right, left, down, up = (
        padded[1 + dy : _TILE_SIZE + 1 + dy, 1 + dx : _TILE_SIZE + 1 + dx].ravel()
        for dx, dy in ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
    )
    # Resampling changes brightness, contrast and sharpness slightly. Project those out, so they do not bias the shift.
    nuisance_basis = np.linalg.qr(np.c_[np.ones_like(tile), tile, right + left + down + up - 4 * tile])[0]
    gradients = np.c_[right - left, down - up] / 2
    gradients -= nuisance_basis @ (nuisance_basis.T @ gradients)
    eigenvalues, directions = np.linalg.eigh(gradients.T @ gradients)
    is_constrained = eigenvalues > max(min_gradient**2 * tile.size, _MIN_EIGENVALUE_RATIO * eigenvalues[1])
    has_detail_only_at_border = padded[5:-5, 5:-5].std() < tile.std() / 3  # A shift would move it out of the tile.
    if has_detail_only_at_border or not is_constrained.any():
        return None
    directions = directions[:, is_constrained]
    pseudoinverse = (directions / eigenvalues[is_constrained]) @ (gradients @ directions).T
    # Bicubic overshoot that is clipped at white or black changes the mean brightness of text.
    unsmoothed = rendered[y : y + _TILE_SIZE, x : x + _TILE_SIZE]
    may_clip = min(unsmoothed.min(), 255 - unsmoothed.max()) < _CLIPPING_HEADROOM_FRACTION * np.ptp(unsmoothed)
    brightness_tolerance = np.inf if may_clip else _BRIGHTNESS_TOLERANCE

    def refine_shift(shift: np.ndarray, max_residual_fraction: float) -> float | None:
        for _ in range(_MAX_ITERATIONS):
            center = np.add((x, y), (_TILE_SIZE - 1) / 2) + shift
            patch = cv2.getRectSubPix(observed, (_TILE_SIZE, _TILE_SIZE), center.tolist()).ravel().astype(np.float64)
            patch_contrast = max(patch.std(), 1e-3)
            step = pseudoinverse @ patch * tile.std() / patch_contrast
            shift = shift - step
            if np.abs(shift).max() > SEARCH_RADIUS_PX:
                break
            if np.abs(step).max() < _CONVERGENCE_PX:
                residual_fraction = (patch - nuisance_basis @ (nuisance_basis.T @ patch)).std() / patch_contrast
                if residual_fraction < max_residual_fraction and abs(patch.mean() - tile.mean()) < brightness_tolerance:
                    return float(np.linalg.norm(shift @ directions))
                break
        return None

    error = refine_shift(np.zeros(2), _MAX_RESIDUAL_FRACTION)
    if error is None:
        x0, y0 = max(0, x - SEARCH_RADIUS_PX), max(0, y - SEARCH_RADIUS_PX)
        search_window = observed[y0 : y + _TILE_SIZE + SEARCH_RADIUS_PX, x0 : x + _TILE_SIZE + SEARCH_RADIUS_PX]
        template = reference[y : y + _TILE_SIZE, x : x + _TILE_SIZE]
        peak_location = cv2.minMaxLoc(cv2.matchTemplate(search_window, template, cv2.TM_CCOEFF_NORMED))[3]
        error = refine_shift(np.add(peak_location, (x0 - x, y0 - y), dtype=float), _MAX_RESIDUAL_FRACTION_AFTER_SEARCH)
    return float(SEARCH_RADIUS_PX) if error is None else error
