"""Camera raw files, through LibRaw. rawpy is imported on first use, since training does not need it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from uhdm_tools.imaging.discovery import RAW_SUFFIXES
from uhdm_tools.imaging.errors import ImageReadError, check_image_size
from uhdm_tools.imaging.metadata import ImageMetadata, get_camera_name, get_capture_time, get_tag_text
from uhdm_tools.imaging.transforms import apply_orientation

_JPEG_XL_COMPRESSION = 52546
_EXIF_SEARCH_BYTES = 1 << 20
_SRGB_GAMMA = (2.4, 12.92)
_ORIENTATION_BY_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)  # EXIF orientations, indexed by LibRaw's `flip`.
_TIFF_SIGNATURES = {b"II": b"II*\0", b"MM": b"MM\0*"}


def is_raw_file(path: Path) -> bool:
    """Return whether `path` has a raw suffix and is not a JPEG, which some phones save as .dng."""
    if path.suffix.lower() not in RAW_SUFFIXES:
        return False
    with path.open("rb") as file:
        return file.read(3) != b"\xff\xd8\xff"


def read_raw_metadata(path: Path) -> ImageMetadata:
    """Return a raw file's metadata. The size is that of `decode_raw`'s result."""
    with _open_raw(path) as raw:
        _, _, width, height = _get_default_crop(raw.sizes)
        if _ORIENTATION_BY_FLIP[raw.sizes.flip] > 4:
            width, height = height, width
    with path.open("rb") as file:
        exif = parse_raw_exif(file.read(_EXIF_SEARCH_BYTES))
    software = get_tag_text(exif, ExifTags.Base.Software)
    return ImageMetadata(width, height, "RAW", 1, False, get_camera_name(exif), software, get_capture_time(exif), {})


def parse_raw_exif(header: bytes) -> Image.Exif:
    """Return the first TIFF structure in the first bytes of a raw file; an empty one if there is none.

    ORF and RW2 are TIFF with another magic number. CR3 has a TIFF structure in its CMT1 box, and RAF in its preview.
    """
    exif = Image.Exif()
    if signature := _TIFF_SIGNATURES.get(header[:2]):
        exif.load(signature + header[4:])
    elif match := re.search(b"|".join(map(re.escape, _TIFF_SIGNATURES.values())), header):
        exif.load(header[match.start() :])
    return exif


def decode_raw(path: Path) -> np.ndarray:
    """Demosaic a raw file to upright uint8 sRGB (height, width, 3), with the camera's white balance and crop."""
    with _open_raw(path) as raw:
        sizes = raw.sizes
        check_image_size(path, sizes.width, sizes.height)
        raw.unpack()
        # Auto-brightening and maximum adjustment would make the exposure depend on the image's highlights.
        pixels = raw.postprocess(
            use_camera_wb=True, no_auto_bright=True, adjust_maximum_thr=0, gamma=_SRGB_GAMMA, user_flip=0
        )
    left, top, width, height = _get_default_crop(sizes)
    cropped = np.ascontiguousarray(pixels[top : top + height, left : left + width])
    return apply_orientation(cropped, _ORIENTATION_BY_FLIP[sizes.flip])


@contextmanager
def _open_raw(path: Path) -> Iterator[Any]:
    import rawpy

    _reject_jpeg_xl(path)
    with path.open("rb") as file, rawpy.RawPy() as raw:
        raw.open_buffer(file)
        yield raw


def _get_default_crop(sizes: Any) -> tuple[int, int, int, int]:
    """Return (left, top, width, height) in the visible area. LibRaw measures the crop from the sensor's corner."""
    left, top = sizes.crop_left_margin - sizes.left_margin, sizes.crop_top_margin - sizes.top_margin
    fits = 0 <= left <= sizes.width - sizes.crop_width and 0 <= top <= sizes.height - sizes.crop_height
    if fits and sizes.crop_width and sizes.crop_height:
        return left, top, sizes.crop_width, sizes.crop_height
    return 0, 0, sizes.width, sizes.height


def _reject_jpeg_xl(path: Path) -> None:
    import tifffile

    if path.suffix.lower() != ".dng":
        return
    with tifffile.TiffFile(path) as tiff:
        first_page = tiff.pages.first
        pages = (first_page, *(first_page.pages or ()))
        if any(page.compression == _JPEG_XL_COMPRESSION for page in pages):  # type: ignore[union-attr]
            raise ImageReadError(path, "it is a JPEG XL DNG; set the phone to lossless JPEG raw, or export a TIFF")
