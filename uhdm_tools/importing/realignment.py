"""Measure and correct the misalignment of an external pair, with the registration that `align` uses."""

from dataclasses import dataclass, field

import numpy as np

from uhdm_tools.dataset.geometry_record import GeometryRecord
from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.quality.alignment_error import ERROR_QUANTILE
from uhdm_tools.quality.measurements import PairMeasurements
from uhdm_tools.registration.coarse_to_fine import FINE_PIXELS, GOOD_CORRELATION, register_coarse, register_fine
from uhdm_tools.registration.displacement_field import FieldFit
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.pyramid import Pyramid, select_level
from uhdm_tools.registration.warp import find_largest_crop, warp_source

_INITIAL_ERROR_FRACTION = 0.006  # The expected misalignment, relative to the longer edge.
_MIN_ERROR_REDUCTION = 2.0  # The mean correction over the mean error that remains after it.


@dataclass(frozen=True)
class PairStatistics:
    """The measurements that the manifest stores."""

    error_px: float | None
    """The 95th percentile. None if the pair is unmeasurable."""
    measurable_fraction: float
    moire_strength: float
    color_shift: float


@dataclass(frozen=True)
class Realignment:
    """A pair's statistics, and its corrected ground truth if the correction is significant."""

    before: PairStatistics
    crop: Box
    """The region in which `ground_truth` is valid. Outside it, the border is replicated."""
    ground_truth: np.ndarray | None = None
    """At the pair's size. None if the pair is unmeasurable or the correction is not significant."""
    after: PairStatistics | None = None
    record: GeometryRecord = field(default_factory=GeometryRecord)


def realign_pair(photo_rgb: np.ndarray, ground_truth: np.ndarray) -> Realignment:
    """Warp `ground_truth` onto `photo_rgb`, which is never resampled. Both are (H, W, 3) uint8 of the same size."""
    frame = Box(0, 0, *get_size(photo_rgb))
    photo = MultiscaleImage(photo_rgb)
    level = select_level(frame.area, FINE_PIXELS)
    fit = _register_from_identity(photo, ground_truth, level)
    crop = find_largest_crop(fit.geometry, level, clearance_px=0) if fit else None
    if fit is None or crop is None:
        return Realignment(_get_statistics(PairMeasurements.from_crop(photo, frame, ground_truth, level), None), frame)

    warped = warp_source(ground_truth, fit.geometry, frame)
    pair = PairMeasurements.from_crop(photo, crop, crop.crop(warped), level, fit)
    remaining = pair.alignment_error
    if remaining.error_px is None or remaining.mean_px is None:
        return Realignment(_get_statistics(pair, None), frame)
    points = remaining.textured_points + crop[:2]
    corrections = np.hypot(*(fit.geometry.photo_to_source(points) - points).T)
    before = _get_statistics(pair, max(float(np.quantile(corrections, ERROR_QUANTILE)), remaining.error_px))
    if corrections.mean() < _MIN_ERROR_REDUCTION * remaining.mean_px:
        return Realignment(before, frame)
    record = GeometryRecord(fit.geometry.as_json(), remaining.error_map, remaining.max_error_point)
    return Realignment(before, crop, warped, _get_statistics(pair, remaining.error_px), record)


def _register_from_identity(photo: MultiscaleImage, ground_truth: np.ndarray, level: int) -> FieldFit | None:
    identity = Geometry(photo.size, photo.size, np.eye(3), Box(0, 0, *photo.size))
    initial_error_px = _INITIAL_ERROR_FRACTION * max(photo.size)
    coarse = register_coarse(photo.gray, MultiscaleImage(ground_truth).gray, identity, initial_error_px)
    if coarse is None or coarse.correlation < GOOD_CORRELATION:
        return None
    return register_fine(photo.get_linear_green(level), Pyramid.from_linear_green(ground_truth), coarse.geometry)


def _get_statistics(pair: PairMeasurements, error_px: float | None) -> PairStatistics:
    measurable_fraction = 0.0 if error_px is None else pair.alignment_error.measurable_fraction
    return PairStatistics(error_px, measurable_fraction, pair.moire_strength, pair.color_shift)
