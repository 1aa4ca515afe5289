"""A decoded pair for inspection: its points of interest, and any region of any layer at any pyramid level."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Literal

import cv2
import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import read_record
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.geometry.box import Box
from uhdm_tools.imaging.detail import find_detailed_region
from uhdm_tools.imaging.read import read_photo

Layer = Literal["photo", "gt", "toned", "difference"]
"""`toned` is the ground truth with the photo's tone curves, so that a flicker shows only displacement and faults."""

_MAX_LOCAL_FAULT_FRACTION = 0.5  # Of the pair's area.

_TONE_SAMPLE_SIZE = 400  # Samples along the longer edge.
_TONE_CURVE_DEGREE = 2
_IDENTITY_PRIOR_WEIGHT = 0.01  # Determines the tone curve at levels that the image lacks.

_DETAIL_WINDOW_PX = 48
_MIN_DETAIL_WINDOW_PX = 8
_DETAIL_SEARCH_SIZE = 1024  # The search uses a pyramid level no larger than this,
_DETAIL_SEARCH_RADIUS_PX = 256  # or a finer one on which its radius is below this.

_PIXEL_GRID_SIGMA_PX = 1.2  # Suppresses a resolved pixel grid, and most of the difference in sharpness.
_SHADING_WINDOW_PX = 49  # Differences in brightness or contrast at this scale are shading, not misalignment.
_CONTRAST_RIDGE = 10.0  # In squared 8-bit levels.
_CONTRAST_CORRECTION_RANGE = (-0.4, 0.6)
_EDGE_GRADIENT = 8.0  # In 8-bit levels per pixel.
_DIFFERENCE_GAIN = 4.0
_TEXTURELESS_GAIN_FRACTION = 0.15
_DIFFERENCE_CHANNEL_WEIGHTS = (1, 0.2, -1)  # Orange for a positive residual, blue for a negative one.
_BACKDROP_GAIN, _BACKDROP_OFFSET = 0.5, 60


def parse_fault_box(row: Row) -> Box | None:
    """Return the row's `fault_box` in pair pixels, or None if the cell is empty or invalid."""
    try:
        x, y, width, height = (round(float(number)) for number in row.fault_box.split())
    except ValueError, OverflowError:
        return None
    return Box(x, y, width, height)


def get_local_fault_box(row: Row, pair_area: float) -> Box | None:
    """Return the row's `fault_box`, unless it covers most of the pair."""
    box = parse_fault_box(row)
    return box if box and box.area < _MAX_LOCAL_FAULT_FRACTION * pair_area else None


class PairView:
    """The images of one row, as uint8 (height, width, 3). For a row with no pair, every layer is from its photo."""

    def __init__(self, dataset: Dataset, row: Row) -> None:
        self.row = row
        manifest_paths = (row.moire, row.gt) if row.has_pair else (row.capture,)
        with ThreadPoolExecutor(len(manifest_paths)) as executor:
            images = list(executor.map(read_photo, map(dataset.path, manifest_paths)))
        if images[0].shape != images[-1].shape:
            raise UserError(f"{row.moire} and {row.gt} differ in size: run `uhdm verify`.")
        self._images_by_level = {0: images}
        self.height, self.width = images[0].shape[:2]
        self.record = read_record(dataset, row.id)
        self.local_fault_box = get_local_fault_box(row, self.width * self.height)

    def select_level(self, max_size: int) -> int:
        """Return the finest pyramid level whose width and height are at most `max_size`."""
        return ((max(self.width, self.height) - 1) // max_size).bit_length()

    def make_centered_box(self, center: tuple[int, int], width: int, height: int) -> Box:
        """Return a box of this size around `center`, shifted to lie inside the pair where it fits."""
        x = max(0, min(center[0] - width // 2, self.width - width))
        y = max(0, min(center[1] - height // 2, self.height - height))
        return Box(x, y, width, height)

    def render_layer(self, layer: Layer, level: int) -> np.ndarray:
        """Return the full frame of `layer`, downscaled by 2 ** `level`."""
        return self.render_region(layer, Box(0, 0, self.width, self.height), level)

    def render_region(self, layer: Layer, box: Box, level: int = 0) -> np.ndarray:
        """Return a region of `layer`. `box` is in the pixels of pyramid `level`, and is clipped to the frame."""
        x, y, width, height = box
        if layer == "difference":
            left, top = min(x, _SHADING_WINDOW_PX), min(y, _SHADING_WINDOW_PX)
            padded_box = Box(x - left, y - top, width + left + _SHADING_WINDOW_PX, height + top + _SHADING_WINDOW_PX)
            photo = self.render_region("photo", padded_box, level)
            toned = self.render_region("toned", padded_box, level)
            return _render_difference(photo, toned)[top : top + height, left : left + width]
        region = self._get_level(level)[0 if layer == "photo" else -1][y : y + height, x : x + width]
        return cv2.LUT(region, self._tone_table) if layer == "toned" else region

    @cached_property
    def max_error_point(self) -> tuple[int, int]:
        """The recorded location of the largest error; without one, the location with the most detail."""
        if self.record and self.record.max_error_point:
            return self.record.max_error_point
        return self.find_detailed_point((self.width // 2, self.height // 2), max(self.width, self.height))

    @property
    def initial_center(self) -> tuple[int, int]:
        """The point to show first: the center of a local fault, or else `max_error_point`."""
        if box := self.local_fault_box:
            return box.x + box.width // 2, box.y + box.height // 2
        return self.max_error_point

    def find_detailed_point(self, center: tuple[int, int], radius: int) -> tuple[int, int]:
        """Return the (x, y) within `radius` pixels of `center` at which the ground truth shows a shift best."""
        level = min(self.select_level(_DETAIL_SEARCH_SIZE), (radius // _DETAIL_SEARCH_RADIUS_PX).bit_length())
        left = min(max(center[0] - radius, 0), self.width - 1) >> level
        top = min(max(center[1] - radius, 0), self.height - 1) >> level
        search_size = 2 * radius >> level
        region = self.render_region("gt", Box(left, top, search_size, search_size), level)
        window_size = min(max(_MIN_DETAIL_WINDOW_PX, _DETAIL_WINDOW_PX >> level), *region.shape[:2])
        x, y = find_detailed_region(region, window_size, window_size)
        return (left + x + window_size // 2) << level, (top + y + window_size // 2) << level

    def _get_level(self, level: int) -> list[np.ndarray]:
        if level not in self._images_by_level:
            self._images_by_level[level] = [_downscale_by_two(image) for image in self._get_level(level - 1)]
        return self._images_by_level[level]

    @cached_property
    def _tone_table(self) -> np.ndarray:
        """A (256, 1, 3) lookup table: per channel, a monotonic fit of the photo's level to the ground truth's."""
        stride = max(self.width, self.height) // _TONE_SAMPLE_SIZE | 1
        images = self._images_by_level[0]
        photo = images[0][::stride, ::stride].reshape(-1, 3)
        ground_truth = images[-1][::stride, ::stride].reshape(-1, 3)
        levels = np.arange(256)
        curves = []
        for channel in range(3):
            counts = np.bincount(ground_truth[:, channel], minlength=256)
            means = np.bincount(ground_truth[:, channel], photo[:, channel], 256) / np.maximum(counts, 1)
            weights = np.sqrt(np.sqrt(counts) + _IDENTITY_PRIOR_WEIGHT)
            curve = np.polynomial.Polynomial.fit(levels, np.where(counts, means, levels), _TONE_CURVE_DEGREE, w=weights)
            curves.append(np.maximum.accumulate(curve(levels)))
        return np.stack(curves, -1).clip(0, 255).round().astype(np.uint8).reshape(256, 1, 3)


def _downscale_by_two(image: np.ndarray) -> np.ndarray:
    """Pad to an even size first, so that the factor is exactly 2 and all levels stay registered."""
    height, width = image.shape[:2]
    if height % 2 or width % 2:
        image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _compute_local_mean(image: np.ndarray) -> np.ndarray:
    return cv2.blur(image, (_SHADING_WINDOW_PX, _SHADING_WINDOW_PX))


def _compute_smoothed_luma(rgb: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32), (7, 7), _PIXEL_GRID_SIGMA_PX)


def _render_difference(photo: np.ndarray, toned: np.ndarray) -> np.ndarray:
    """Return an image that is gray where the two agree, orange where `photo` is lighter, and blue where it is darker.

    A shift puts the two colors on opposite edges of each stroke; a difference in sharpness surrounds it evenly.
    """
    observed, reference = _compute_smoothed_luma(photo), _compute_smoothed_luma(toned)
    detail = reference - _compute_local_mean(reference)
    residual = observed - _compute_local_mean(observed) - detail
    contrast_change = _compute_local_mean(residual * detail) / (_compute_local_mean(detail * detail) + _CONTRAST_RIDGE)
    residual -= detail * np.clip(contrast_change, *_CONTRAST_CORRECTION_RANGE)
    # Only edges can show a shift. Elsewhere the residual is attenuated, or moiré would dominate it.
    gradient_x = cv2.Sobel(reference, cv2.CV_32F, 1, 0, scale=1 / 8)
    gradient_y = cv2.Sobel(reference, cv2.CV_32F, 0, 1, scale=1 / 8)
    edge_strength = cv2.magnitude(gradient_x, gradient_y) / _EDGE_GRADIENT
    residual *= _DIFFERENCE_GAIN * np.clip(edge_strength, _TEXTURELESS_GAIN_FRACTION, 1)
    return cv2.merge(
        [
            cv2.addWeighted(observed, _BACKDROP_GAIN, residual, weight, _BACKDROP_OFFSET, dtype=cv2.CV_8U)
            for weight in _DIFFERENCE_CHANNEL_WEIGHTS
        ]
    )
