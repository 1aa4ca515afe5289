"""The crop of a pair, and the warp of the source into it."""

from itertools import product

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, Size, get_size, make_grid_points
from uhdm_tools.geometry.mapping import Geometry, GridSampler
from uhdm_tools.imaging.transforms import shrink_to_fit

_DEFAULT_CLEARANCE_PX = 2.0  # Lens blur spreads the background this far into the displayed image.
_CROP_GRID_SIZE = 64  # Points per axis of the coarse crop search.
_CROP_STRIDES_PX = (64, 32, 16, 8, 4, 2, 1)
_EDGE_SAMPLE_COUNT = 33

_BLOCK_SIZE = 384  # The data of one block fits in the CPU cache.
_BLOCK_SAMPLE_COUNT = 9  # Points per axis from which a block's source bounds are estimated.
_BICUBIC_MARGIN_PX = 5
_MIN_ANTIALIAS_SIGMA = 0.3
_MIN_PRESHRINK_SPACING = 4  # Source pixels per photo pixel.
_MAX_UPSAMPLING_AREA_RATIO = 1.8  # Source pixels per photo pixel, by area, below which upsampling is faster.


def find_largest_crop(geometry: Geometry, level: int, clearance_px: float = _DEFAULT_CLEARANCE_PX) -> Box | None:
    """Return the largest photo rectangle that maps entirely inside the source, or None if there is none.

    Args:
        geometry: The mapping from the photo to the source.
        level: The top left corner is rounded up to a multiple of 2**level.
        clearance_px: The minimum distance from the source's boundary, in photo pixels. Unless it is 0, one source
            pixel is added.
    """
    min_margin = clearance_px * geometry.compute_scale() + (1 if clearance_px else 0)
    if (edges := _find_crop_on_grid(geometry, min_margin)) is None:
        return None
    edges = _expand_crop(geometry, edges, min_margin)
    top_left, bottom_right = -(-edges[:2] // 2**level) * 2**level, edges[2:]
    if not (bottom_right > top_left).all():
        return None
    return Box(*top_left.tolist(), *(bottom_right - top_left + 1).tolist())


def reduce_to_display(source: np.ndarray, geometry: Geometry, display_size: Size | None) -> tuple[np.ndarray, Geometry]:
    """Return the source downscaled to fit `display_size`, as in the slideshow, and the mapping to it."""
    if display_size is None:
        return source, geometry
    displayed = shrink_to_fit(source, *display_size)
    return displayed, geometry.resize_source(get_size(displayed))


def warp_source(source: np.ndarray, geometry: Geometry, crop: Box) -> np.ndarray:
    """Warp an RGB source bicubically onto the photo pixels in `crop`, with a Gaussian antialiasing filter.

    Returns:
        An array of shape (crop.height, crop.width, 3), in the dtype of `source`.
    """
    spacing = np.linalg.norm(geometry.compute_jacobian(), axis=1)
    if spacing.min() > _MIN_PRESHRINK_SPACING:  # Area averaging is as good as a wide Gaussian, and much faster.
        reduced_size = tuple((get_size(source) / spacing.min() * 2).astype(int))
        source, geometry = reduce_to_display(source, geometry, reduced_size)
        spacing = np.linalg.norm(geometry.compute_jacobian(), axis=1)
    sigmas = 0.5 * np.sqrt(np.maximum(spacing**2 - 1, 1e-3))
    use_upsampling = spacing.prod() < _MAX_UPSAMPLING_AREA_RATIO
    row_weights, node_rows = geometry.make_sampler(crop.x + np.arange(crop.width), crop.y + np.arange(crop.height))
    warped = np.empty((crop.height, crop.width, 3), source.dtype)
    for top, left in product(range(0, crop.height, _BLOCK_SIZE), range(0, crop.width, _BLOCK_SIZE)):
        rows, columns = slice(top, top + _BLOCK_SIZE), slice(left, left + _BLOCK_SIZE)
        block_sampler = GridSampler(row_weights[rows], node_rows[..., columns])
        _warp_block(source, block_sampler, sigmas, use_upsampling, warped[rows, columns])
    return warped


def _find_crop_on_grid(geometry: Geometry, min_margin: float) -> np.ndarray | None:
    """Return the inclusive (left, top, right, bottom) of the largest valid rectangle on a coarse grid."""
    x, y, width, height = geometry.domain
    xs = np.unique(np.linspace(x, x + width - 1, _CROP_GRID_SIZE).round())
    ys = np.unique(np.linspace(y, y + height - 1, _CROP_GRID_SIZE).round())
    is_inside = geometry.compute_source_margin(make_grid_points(xs, ys)) >= min_margin
    if not is_inside.any():
        return None
    # Every large rectangle crosses the middle column, so only each row's run of cells through it matters.
    middle = int(np.nonzero(is_inside)[1].mean())
    run_ends = middle - 1 + np.cumprod(is_inside[:, middle:], axis=1).sum(axis=1)
    run_starts = middle + 1 - np.cumprod(is_inside[:, middle::-1], axis=1).sum(axis=1)
    best_area, edges = 0.0, None
    for top in np.flatnonzero(is_inside[:, middle]):
        lefts, rights = np.maximum.accumulate(run_starts[top:]), np.minimum.accumulate(run_ends[top:])
        widths = np.where(rights >= lefts, xs[rights] - xs[np.minimum(lefts, len(xs) - 1)], 0)
        areas = widths * (ys[top:] - ys[top])
        best = int(areas.argmax())
        if areas[best] > best_area:
            best_area = areas[best]
            edges = np.array([xs[lefts[best]], ys[top], xs[rights[best]], ys[top + best]], int)
    return edges


def _expand_crop(geometry: Geometry, edges: np.ndarray, min_margin: float) -> np.ndarray:
    """Move each of the (left, top, right, bottom) `edges` outward by binary search, to pixel precision."""
    x, y, width, height = geometry.domain
    limits = (x, y, x + width - 1, y + height - 1)
    for stride in _CROP_STRIDES_PX:
        for edge, direction in enumerate((-1, -1, 1, 1)):
            if edges[edge] == limits[edge]:
                continue
            expanded = edges.copy()
            expanded[edge] += direction * min(stride, abs(limits[edge] - edges[edge]))
            edge_points = np.linspace(expanded[:2], expanded[2:], _EDGE_SAMPLE_COUNT)
            edge_points[:, edge % 2] = expanded[edge]
            if geometry.compute_source_margin(edge_points).min() >= min_margin:
                edges = expanded
    return edges


def _warp_block(
    source: np.ndarray, sampler: GridSampler, sigmas: np.ndarray, use_upsampling: bool, output: np.ndarray
) -> None:
    """Filter the region of `source` that `sampler` covers by the (x, y) `sigmas`, and warp it into `output`."""
    row_weights, node_rows = sampler
    ys, xs = (np.linspace(0, length - 1, _BLOCK_SAMPLE_COUNT).astype(int) for length in output.shape[:2])
    coordinates = row_weights[ys] @ node_rows[..., xs]
    margin = _BICUBIC_MARGIN_PX + 3 * sigmas
    low = np.clip(coordinates.min(axis=(1, 2)) - margin, 0, np.subtract(get_size(source), 1)).astype(int)
    high = np.clip(coordinates.max(axis=(1, 2)) + margin, low + 1, get_size(source)).astype(int)
    region = source[low[1] : high[1], low[0] : high[0]]
    node_rows = node_rows - low[:, None, None].astype(np.float32)
    if sigmas.max() > _MIN_ANTIALIAS_SIGMA:
        region = cv2.GaussianBlur(region, (0, 0), sigmas[0], sigmaY=sigmas[1], borderType=cv2.BORDER_REPLICATE)
    if use_upsampling:
        # A bicubic 2x resize and a bilinear remap of four channels are together faster than a bicubic remap.
        map_x, map_y = row_weights @ (2 * node_rows + 0.5)
        region = cv2.resize(cv2.cvtColor(region, cv2.COLOR_RGB2RGBA), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
        warped = cv2.remap(region, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB, output)
    else:
        map_x, map_y = row_weights @ node_rows
        cv2.remap(region, map_x, map_y, cv2.INTER_CUBIC, output, cv2.BORDER_REPLICATE)
