"""Atomic writing of image files, with no metadata except what the caller passes."""

from pathlib import Path

import numpy as np

from uhdm_tools.core.files import write_bytes
from uhdm_tools.imaging.discovery import JPEG_SUFFIXES
from uhdm_tools.imaging.jpeg import DEFAULT_JPEG_QUALITY, encode_jpeg
from uhdm_tools.imaging.png import encode_png


def write_image(
    path: Path, rgb: np.ndarray, *, quality: int = DEFAULT_JPEG_QUALITY, text: dict[str, str] | None = None
) -> None:
    """Write (height, width, 3) as a JPEG of `quality` if `path` has a JPEG suffix, or else as a PNG with `text`."""
    is_jpeg = path.suffix.lower() in JPEG_SUFFIXES
    write_bytes(path, encode_jpeg(rgb, quality) if is_jpeg else encode_png(rgb, text))
