"""Manual registration: 4 point correspondences replace retrieval, and the rest of the pipeline is unchanged."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from uhdm_tools.align.job import Capture
from uhdm_tools.align.pair_builder import build_pair, save_pair
from uhdm_tools.align.source_priors import SlideshowLog
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.align_state import read_row_options
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import GeometryRecord, read_record
from uhdm_tools.dataset.history.identity import compute_source_hash
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.pair_files import get_staging_area
from uhdm_tools.dataset.row_merge import commit_manual_pair
from uhdm_tools.dataset.slideshow_log import read_slideshow_log
from uhdm_tools.imaging.content import classify_content
from uhdm_tools.imaging.read import read_metadata, read_photo, read_source
from uhdm_tools.quality.cross_fade_indexed import check_indexed_cross_fade
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.point_registration import register_from_points
from uhdm_tools.retrieval.index import INDEX_DIRECTORY, open_latest_index


def register_manually(
    dataset: Dataset,
    row_id: str,
    source: Path,
    photo_points: ArrayLike,
    source_points: ArrayLike,
    expected_state: tuple[str, str, str] | None = None,
) -> tuple[Row, int | None]:
    """Register, check and save a row's pair, and return its new row and the ID of the history entry, if any.

    Args:
        source: The source image's file.
        photo_points: (4, 2) array of (x, y) in the upright photo.
        source_points: The corresponding points in the upright source.
        expected_state: The `Row.decision_state` that the row must still have when it is replaced.

    Raises:
        UserError: The points do not register the photo with `source`, or the row is imported.
    """
    old_row = dataset.manifest.read_rows()[row_id]
    if old_row.origin:
        raise UserError(f"Pair {row_id} is imported and cannot be registered manually: use `uhdm import --realign`.")
    photo_path = dataset.path(old_row.capture)
    photo, source_image = MultiscaleImage(read_photo(photo_path)), read_source(source)
    initial_geometry = register_from_points(
        photo.gray, MultiscaleImage(source_image).gray, np.array(photo_points, float), np.array(source_points, float)
    )

    source_path = dataset.to_manifest_path(source)
    slideshow = SlideshowLog(read_slideshow_log(dataset))
    options = read_row_options(dataset, old_row)
    capture = Capture(row_id, old_row.capture, options, screen_option=None, default_screen=old_row.screen)
    display_size = capture.resolve_screen(source_path, slideshow).resolution
    pair = build_pair(photo, source_image, initial_geometry, options, display_size)
    if pair is None:
        raise UserError(f"The photo overlaps too little of {source.name}: check the 4 points.")
    row = Row(
        row_id,
        capture=old_row.capture,
        source=source_path,
        source_hash=compute_source_hash(dataset, source),
        content=classify_content(source_image, read_metadata(source).text),
    )
    index = open_latest_index(dataset.cache_dir / INDEX_DIRECTORY)
    if index is not None and row.source_hash in index.index_by_hash:
        pair = check_indexed_cross_fade(pair, photo, index, index.index_by_hash[row.source_hash])

    old_record = read_record(dataset, row_id) or GeometryRecord()
    candidates = list(dict.fromkeys([source_path, *old_record.candidates]))
    record = GeometryRecord(candidates=candidates, initial_geometry=initial_geometry.as_json(), is_manual=True)
    staging = get_staging_area(dataset, "manual")
    row = save_pair(staging, row, pair, record, photo_path, read_metadata(photo_path), options)
    row = row._replace(align_options=options._replace(screen_resolution=display_size).format_cell())
    return commit_manual_pair(dataset, staging, row, "review: manual registration", expected_state)
