"""Tiled TIFFs that are too large to decode at full size, such as 3000-dpi pages."""

import math
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from uhdm_tools.imaging.color import convert_to_uint8
from uhdm_tools.imaging.errors import MAX_PIXELS

MAX_TILED_PIXELS = 2_000_000_000
MAX_DOWNSCALED_SIZE_PX = 8192

_MAX_FACTOR = 16  # TIFF tile sizes are multiples of 16, so each tile reduces to an integer size.
_READ_BUFFER_BYTES = 1 << 24


def is_oversized_tiled_tiff(image: Image.Image) -> bool:
    """Return whether `image` exceeds `MAX_PIXELS` but can be read by `read_downscaled_tiff`."""
    is_tiled = ExifTags.Base.TileWidth in getattr(image, "tag_v2", ())
    return is_tiled and image.mode in ("RGB", "L") and MAX_PIXELS < image.width * image.height <= MAX_TILED_PIXELS


def read_downscaled_tiff(path: Path) -> np.ndarray:
    """Return uint8 (height, width, 3), downscaled tile by tile by a power of two to `MAX_DOWNSCALED_SIZE_PX`."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        height, width = page.imagelength, page.imagewidth
        factor = min(_MAX_FACTOR, 2 ** math.ceil(math.log2(max(height, width) / MAX_DOWNSCALED_SIZE_PX)))
        output = np.zeros((height // factor, width // factor, 3), np.uint8)
        for tile, (_, _, top, left, _), _ in page.segments(maxworkers=1, buffersize=_READ_BUFFER_BYTES):
            if tile is None:
                continue
            pixels = convert_to_uint8(tile[0])
            downscaled = cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
            region = output[top // factor :, left // factor :][: downscaled.shape[0], : downscaled.shape[1]]
            region[:] = np.atleast_3d(downscaled)[: region.shape[0], : region.shape[1]]
    return output
