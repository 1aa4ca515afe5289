"""Read, measure and optionally realign one external pair, in a worker process."""

from pathlib import Path
from typing import NamedTuple

from uhdm_tools.core.files import hash_file, write_bytes
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.external_pair import read_external_pair
from uhdm_tools.dataset.geometry_record import write_record
from uhdm_tools.dataset.manifest import ROLES, Row, shorten_digest
from uhdm_tools.dataset.pair_files import get_staging_area
from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.imaging.content import classify_content
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.jpeg import strip_metadata
from uhdm_tools.imaging.png import encode_png
from uhdm_tools.imaging.read import read_metadata
from uhdm_tools.importing.realignment import PairStatistics, realign_pair
from uhdm_tools.importing.rows import REALIGN_ATTEMPTED


class _EncodedImage(NamedTuple):
    suffix: str
    content: bytes


def import_pair(dataset_directory: Path, row: Row, realign: bool) -> Row:
    """Return `row`, which names the external files, with its measurements or its failure.

    An image is written to `pairs/` only if it differs from the external file, by realignment or by orientation.
    """
    dataset = Dataset(dataset_directory)
    paths = [dataset.path(row.capture), dataset.path(row.source)]
    try:
        photo_metadata, gt_metadata = (read_metadata(path) for path in paths)
        images, is_upright = read_external_pair(paths)
    except ImageReadError as error:
        return row.with_failure("unreadable", f"Cannot read {error.path.name}: {error.cause}.")
    photo, ground_truth = images
    if photo.shape != ground_truth.shape:
        sizes = " and ".join("{} x {}".format(*get_size(image)) for image in images)
        return row.with_failure("sizes-differ", f"The image sizes are {sizes}: replace one, or use `uhdm align`.")

    replacements: dict[str, _EncodedImage] = {}
    for role, path, metadata, image in zip(ROLES, paths, (photo_metadata, gt_metadata), images, strict=True):
        if is_upright or metadata.orientation == 1:
            continue
        # The pair is aligned as stored, so the orientation tag must be removed.
        if metadata.format == "JPEG":
            replacements[role] = _EncodedImage("jpg", strip_metadata(path.read_bytes()))
        else:
            replacements[role] = _EncodedImage("png", encode_png(image))

    realignment = realign_pair(photo, ground_truth)
    content = classify_content(ground_truth, gt_metadata.text)
    row = row._replace(status="keep", verdict="keep", camera=photo_metadata.camera, content=content)
    row = _set_measurements(row, realignment.before, Box(0, 0, *get_size(photo)))
    if realign:
        row = row._replace(error_before_px=row.error_px, inputs=REALIGN_ATTEMPTED)
    if realign and realignment.ground_truth is not None and realignment.after is not None:
        crop = realignment.crop
        replacements["gt"] = _EncodedImage("png", encode_png(crop.crop(realignment.ground_truth)))
        if crop.size != get_size(photo):
            replacements["moire"] = _EncodedImage("png", encode_png(crop.crop(photo)))
        write_record(get_staging_area(dataset), row.id, realignment.record)
        row = _set_measurements(row, realignment.after, crop)._replace(realigned="yes")
    return _write_replacements(get_staging_area(dataset), row, replacements)


def _set_measurements(row: Row, statistics: PairStatistics, crop: Box) -> Row:
    return row._replace(crop_x=crop.x, crop_y=crop.y, width=crop.width, height=crop.height).with_measurements(
        error_px=statistics.error_px,
        measurable_fraction=statistics.measurable_fraction,
        moire_strength=statistics.moire_strength,
        color_shift=statistics.color_shift,
    )


def _write_replacements(dataset: Dataset, row: Row, replacements: dict[str, _EncodedImage]) -> Row:
    """Write each role's image to `pairs/`, and return `row` with those paths and digests."""
    manifest_paths = {"moire": row.moire, "gt": row.gt}
    digests: dict[str, str] = dict(zip(ROLES, row.pair_digests, strict=True))
    for role, image in replacements.items():
        path = dataset.pairs_dir / f"{row.id}_{role}.{image.suffix}"
        write_bytes(path, image.content)
        manifest_paths[role] = dataset.to_manifest_path(path)
        digests[role] = shorten_digest(hash_file(path))
    row = row._replace(moire=manifest_paths["moire"], gt=manifest_paths["gt"])
    return row.with_pair_digests(digests["moire"], digests["gt"])
