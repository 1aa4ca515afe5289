"""From a coarse registration to a checked pair on disk."""

import hashlib
import math
from pathlib import Path

import numpy as np

from uhdm_tools.core.files import write_bytes
from uhdm_tools.dataset.align_state import PairOptions
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import GeometryRecord, write_record
from uhdm_tools.dataset.manifest import Row, shorten_digest
from uhdm_tools.geometry.box import Size
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.imaging.jpeg import encode_jpeg, strip_metadata
from uhdm_tools.imaging.metadata import ImageMetadata
from uhdm_tools.imaging.png import encode_png
from uhdm_tools.quality.aligned_pair import AlignedPair
from uhdm_tools.quality.alignment_error import ERROR_QUANTILE
from uhdm_tools.quality.checks import find_faults
from uhdm_tools.quality.fault import CheckScores, Fault
from uhdm_tools.quality.measurements import PairMeasurements
from uhdm_tools.registration.coarse_to_fine import FINE_PIXELS, register_fine
from uhdm_tools.registration.displacement_field import FieldFit
from uhdm_tools.registration.display_resolution import has_detail_beyond_display, measure_display_size
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.pyramid import Pyramid, select_level
from uhdm_tools.registration.warp import find_largest_crop, reduce_to_display, warp_source

_MIN_HALF_SIZE_SOURCE_SCALE = 1.7  # Source pixels per registered pixel from which the source's level 0 is not needed.
_HOMOGRAPHY_ERROR_GRID_SIZE = 32
_MAX_REPORTED_FAULTS = 2
_SCORE_DECIMALS = 3


def build_pair(
    photo: MultiscaleImage,
    source_image: np.ndarray,
    initial_geometry: Geometry,
    options: PairOptions,
    display_size: Size | None,
) -> AlignedPair | None:
    """Refine the registration, warp the source and run the checks that need no index.

    Args:
        source_image: (H, W, 3) uint8 sRGB, at full resolution.
        display_size: The screen resolution that the source is first reduced to fit. If None, it is measured
            from the photo where possible.

    Returns:
        None if fine registration fails or leaves no crop.
    """
    level = select_level(initial_geometry.domain.area, FINE_PIXELS)
    measured_size = None if display_size else measure_display_size(photo.rgb, source_image, initial_geometry)
    displayed_source, fit = _refine_geometry(
        photo, source_image, initial_geometry, display_size or measured_size, level
    )
    if measured_size and (
        fit is None or has_detail_beyond_display(photo.rgb, source_image, fit.geometry, measured_size)
    ):
        measured_size = None
        displayed_source, fit = _refine_geometry(photo, source_image, initial_geometry, None, level)
    if fit is None or (crop := find_largest_crop(fit.geometry, level)) is None:
        return None
    geometry = fit.geometry
    ground_truth = warp_source(displayed_source, geometry, crop)
    measurements = PairMeasurements.from_crop(photo, crop, ground_truth, level, fit)
    error_px = measurements.alignment_error.error_px
    scores: CheckScores = {}
    faults = find_faults(measurements, options.max_error, max(photo.size), scores)

    # The checks need the refined warp, but the written pair and its reported error are those of the homography.
    homography = geometry.fit_homography() if options.method == "homography" else None
    if homography is not None:
        geometry = Geometry(geometry.photo_size, geometry.source_size, homography, geometry.domain)
        ground_truth = warp_source(displayed_source, geometry, crop)
        points = crop.make_grid(_HOMOGRAPHY_ERROR_GRID_SIZE)
        distances = np.hypot(*(fit.geometry.source_to_photo(geometry.photo_to_source(points)) - points).T)
        if error_px is not None:
            error_px = math.hypot(error_px, np.quantile(distances, ERROR_QUANTILE))
            if not faults and error_px > options.max_error:
                faults = [Fault("misaligned", f"a single homography leaves a misalignment of {error_px:.1f} px")]
    if options.gt_colours == "camera":
        ground_truth = measurements.color_model.apply(ground_truth)
    geometry = geometry.resize_source(initial_geometry.source_size)
    return AlignedPair(
        geometry,
        crop,
        measurements,
        ground_truth,
        error_px,
        faults,
        scores,
        display_size or measured_size,
        bool(measured_size),
    )


def _refine_geometry(
    photo: MultiscaleImage, source_image: np.ndarray, initial_geometry: Geometry, display_size: Size | None, level: int
) -> tuple[np.ndarray, FieldFit | None]:
    """Return the source reduced to fit `display_size`, and its fine registration."""
    displayed_source, coarse_geometry = reduce_to_display(source_image, initial_geometry, display_size)
    source_level = int(coarse_geometry.compute_scale() * 2**level >= _MIN_HALF_SIZE_SOURCE_SCALE)
    source_pyramid = Pyramid.from_linear_green(displayed_source, source_level)
    return displayed_source, register_fine(photo.get_linear_green(level), source_pyramid, coarse_geometry)


def save_pair(
    dataset: Dataset,
    row: Row,
    pair: AlignedPair,
    record: GeometryRecord,
    photo_path: Path,
    photo_metadata: ImageMetadata,
    options: PairOptions,
) -> Row:
    """Write the pair's images and geometry record, and return `row` with its measurements and automatic verdict.

    `record` holds the results of retrieval, to which those of the pair are added. The manifest is not written.
    """
    is_uncropped = pair.crop.size == pair.geometry.photo_size
    if is_uncropped and photo_metadata.is_copyable("JPEG"):
        moire_name, moire_bytes = f"{row.id}_moire.jpg", strip_metadata(photo_path.read_bytes())
    else:
        moire_name, moire_bytes = f"{row.id}_moire.png", encode_png(pair.measurements.photo)
    if options.gt_format == "jpeg":
        gt_name, gt_bytes = f"{row.id}_gt.jpg", encode_jpeg(pair.ground_truth)
    else:
        gt_name, gt_bytes = f"{row.id}_gt.png", encode_png(pair.ground_truth)
    write_bytes(dataset.pairs_dir / moire_name, moire_bytes)
    write_bytes(dataset.pairs_dir / gt_name, gt_bytes)
    write_record(dataset, row.id, _complete_record(record, pair))

    verdict = "review" if pair.faults else "keep"
    primary_fault = pair.faults[0] if pair.faults else Fault("", "")
    row = row._replace(
        status=verdict,
        verdict=verdict,
        reason=format_sentence("; ".join(fault.reason for fault in pair.faults[:_MAX_REPORTED_FAULTS])),
        fault=primary_fault.code,
        fault_box=" ".join(map(str, primary_fault.box or ())),
        moire=f"{dataset.pairs_dir.name}/{moire_name}",
        gt=f"{dataset.pairs_dir.name}/{gt_name}",
        crop_x=pair.crop.x,
        crop_y=pair.crop.y,
        width=pair.crop.width,
        height=pair.crop.height,
        gt_detail=_describe_detail(pair),
        gt_colours=options.gt_colours,
    )
    row = row.with_measurements(
        error_px=pair.error_px,
        measurable_fraction=pair.measurements.alignment_error.measurable_fraction,
        moire_strength=pair.measurements.moire_strength,
        color_shift=pair.measurements.color_shift,
    )
    digests = (shorten_digest(hashlib.sha256(content).hexdigest()) for content in (moire_bytes, gt_bytes))
    return row.with_pair_digests(*digests)


def _describe_detail(pair: AlignedPair) -> str:
    """Return the manifest's `gt_detail`."""
    if pair.display_size is None:
        return "source"
    return ("measured {}x{} px" if pair.is_display_size_measured else "screen {}x{}").format(*pair.display_size)


def _complete_record(record: GeometryRecord, pair: AlignedPair) -> GeometryRecord:
    error = pair.measurements.alignment_error
    box = pair.faults[0].box if pair.faults else None
    return GeometryRecord(
        geometry=pair.geometry.as_json(),
        error_map=error.error_map,
        max_error_point=(box.x + box.width // 2, box.y + box.height // 2) if box else error.max_error_point,
        candidates=record.candidates,
        scores={name: round(value, _SCORE_DECIMALS) for name, value in (record.scores | pair.scores).items()},
        initial_geometry=record.initial_geometry,
        is_manual=record.is_manual,
    )


def format_sentence(clause: str) -> str:
    """Capitalize `clause` and append a period. An empty string is returned unchanged."""
    return f"{clause[0].upper()}{clause[1:]}." if clause else ""
