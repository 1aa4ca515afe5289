"""Reading of a pair from an external dataset, as it was published."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.integrity import check_file_integrity
from uhdm_tools.dataset.manifest import Row, shorten_digest
from uhdm_tools.imaging.read import read_metadata, read_photo
from uhdm_tools.imaging.transforms import apply_orientation

_THUMBNAIL_SIZE = (32, 32)
_MIN_SUBSAMPLED_SIZE_PX = 256  # An image is subsampled to no less than this before it is area-averaged.


def read_external_pair(paths: Sequence[Path], *, upright: bool = True) -> tuple[list[np.ndarray], bool]:
    """Read the moiré image and the ground truth, with or without their EXIF orientations.

    The benchmarks' loaders ignore EXIF orientation, so a pair with two different tags may be aligned only as stored.
    For such a pair, the reading with the higher correlation is returned.

    Args:
        paths: The moiré file and the ground truth file.
        upright: Whether to apply the orientations if both readings are equally consistent.

    Returns:
        The two (H, W, 3) uint8 RGB images, and whether the orientations were applied.
    """
    # Pillow always applies the orientation of a TIFF.
    orientations = [1 if metadata.format == "TIFF" else metadata.orientation for metadata in map(read_metadata, paths)]
    if len(set(orientations)) == 1:
        return [read_photo(path, upright=upright) for path in paths], upright
    stored_images = [read_photo(path, upright=False) for path in paths]
    readings = {False: stored_images, True: list(map(apply_orientation, stored_images, orientations))}
    is_upright = max(upright, not upright, key=lambda key: correlate_thumbnails(*readings[key]))
    return readings[is_upright], is_upright


def read_pair_at_published_size(dataset: Dataset, row: Row) -> list[np.ndarray]:
    """Return a realigned pair as [moire, gt], uncropped. Outside the row's crop, `gt` has the published pixels."""
    paths = [dataset.path(row.capture), dataset.path(row.source)]
    capture_digest = shorten_digest(row.id[1:])  # An ID is a prefix letter and the photo's digest.
    for path, digest in zip(paths, (capture_digest, row.source_hash), strict=True):
        if issue := check_file_integrity(path, digest):
            raise UserError(f"{path} is {issue.kind}: download it again, or run `uhdm import` on its new location.")
    (moire, published_gt), _ = read_external_pair(paths)
    gt = published_gt.copy()
    gt[row.crop_y :, row.crop_x :][: row.height, : row.width] = read_photo(dataset.path(row.gt))
    return [moire, gt]


def correlate_thumbnails(first_image: np.ndarray, second_image: np.ndarray) -> float:
    """Return the zero-mean normalized cross-correlation of two images' thumbnails, or -1 if their shapes differ."""
    if first_image.shape != second_image.shape:
        return -1.0
    stride = max(1, min(first_image.shape[:2]) // _MIN_SUBSAMPLED_SIZE_PX)
    first_thumbnail, second_thumbnail = (
        cv2.resize(image[::stride, ::stride], _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        for image in (first_image, second_image)
    )
    return cv2.matchTemplate(first_thumbnail, second_thumbnail, cv2.TM_CCOEFF_NORMED).item()
