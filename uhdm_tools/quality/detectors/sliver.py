"""Detect a notification or a window that reaches only a few pixels into the pair."""

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.quality.color_model import make_unit_coordinates
from uhdm_tools.quality.fault import CheckScores, Fault, find_dominant_component, make_fault, scale_box
from uhdm_tools.quality.measurements import PairMeasurements

_CELL_COUNT = 128  # Along each edge.
_RUN_CELLS = 9  # The shortest sliver.
_DEPTH_FRACTION = 0.035  # Of the longer edge. A deeper fault is a region.
_MIN_DEPTH_PX = 12
_INNER_ROW_COUNT = 5
_HALO_RADIUS_PX = 2
_HALO_ALLOWANCE = 0.5  # Of the source's contrast across the edge, for sharpening and misregistration.
_INNER_ALLOWANCE = 1.5
_MAX_CELL_EXCESS = 45  # In 8-bit levels, as is the next. One or two cells cannot decide.
_MAX_EXCESS = 27
_HYSTERESIS = 0.6


def check_sliver(pair: PairMeasurements, scores: CheckScores) -> Fault | None:
    """Compare the residual of each edge's outermost pixels with the residual further inside."""
    width, height = get_size(pair.fine_rgb.photo)
    depth = max(_MIN_DEPTH_PX, round(_DEPTH_FRACTION * max(width, height)))
    depth = min(depth, width // 2, height // 2)
    edges = [(is_vertical, is_far) for is_vertical in (False, True) for is_far in (False, True)]
    excess = np.array([_measure_edge_excess(pair, depth, *edge) for edge in edges])
    scores["sliver"] = float(excess.max())
    if excess.max() <= _MAX_EXCESS:
        return None
    edge_index = int(excess.max(axis=1).argmax())
    is_vertical, is_far = edges[edge_index]
    profile = excess[[edge_index]]
    run = find_dominant_component(profile > _HYSTERESIS * _MAX_EXCESS, profile, _MAX_EXCESS)
    length, breadth = (height, width) if is_vertical else (width, height)
    start, extent = run.x * length // _CELL_COUNT, -(-run.width * length // _CELL_COUNT)
    offset = breadth - depth if is_far else 0
    box = Box(offset, start, depth, extent) if is_vertical else Box(start, offset, extent, depth)
    return make_fault("notification", scale_box(box, 2**pair.level, pair.size), pair.size)


def _measure_edge_excess(pair: PairMeasurements, depth: int, is_vertical: bool, is_far: bool) -> np.ndarray:
    """Return the (_CELL_COUNT,) running mean of the outer residual that nothing else explains, in 8-bit levels."""
    images = [rgb.swapaxes(0, 1) if is_vertical else rgb for rgb in pair.fine_rgb]
    # The outermost row receives light from beyond the crop.
    outer_row_count = 2 if pair.level == 0 else 1
    halo_row_count = 1 + outer_row_count + _HALO_RADIUS_PX
    rows = np.append(np.arange(halo_row_count), np.linspace(depth // 2, depth - 1, _INNER_ROW_COUNT).astype(int))
    rows = len(images[0]) - 1 - rows if is_far else rows
    photo, source = (cv2.resize(rgb[rows], (_CELL_COUNT, len(rows)), interpolation=cv2.INTER_AREA) for rgb in images)
    along, across = make_unit_coordinates(_CELL_COUNT), make_unit_coordinates(len(images[0]))[rows]
    if is_vertical:
        expected = pair.color_model.apply_at(source.swapaxes(0, 1), across, along).swapaxes(0, 1)
    else:
        expected = pair.color_model.apply_at(source, along, across)

    def compute_rms(rgb: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(rgb).mean(axis=-1))

    residual = photo - expected
    outer = compute_rms(residual[1 : 1 + outer_row_count].mean(axis=0))
    inner = np.median(compute_rms(residual[halo_row_count:]), axis=0)
    halo = compute_rms(np.ptp(expected[:halo_row_count], axis=0))
    excess = np.clip(outer - _INNER_ALLOWANCE * inner - _HALO_ALLOWANCE * halo, 0, _MAX_CELL_EXCESS)
    return np.convolve(excess, np.full(_RUN_CELLS, 1 / _RUN_CELLS), "same")
