"""Rasterization of a PDF page: at screen size, and block by block for a master that does not fit in memory."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import pypdfium2 as pdfium
import tifffile
from isal import isal_zlib

from uhdm_tools.core.files import atomic_path
from uhdm_tools.geometry.box import Size

SOFTWARE = "uhdm documents"
POINTS_PER_INCH = 72
TILE_SIZE = 512
# PDFium clamps coordinates beyond 32,000, and decodes a page's photographs again for every block that they touch.
BLOCK_SIZE = 9 * TILE_SIZE


def compute_master_size(page: pdfium.PdfPage, dpi: int) -> Size:
    """Return the page's (width, height) in pixels at `dpi`."""
    width, height = (max(1, round(length * dpi / POINTS_PER_INCH)) for length in page.get_size())
    return width, height


def render_for_screen(page: pdfium.PdfPage, screen: Size) -> np.ndarray:
    """Return uint8 RGB fitted to `screen`, supersampled 2 x 2 so that thin strokes have the master's weight."""
    scale = min(pixels / points for pixels, points in zip(screen, page.get_size(), strict=True))
    width, height = (max(1, round(length * scale)) for length in page.get_size())
    strip_height = BLOCK_SIZE**2 // (4 * width)
    strips = (
        _render_region(page, (2 * width, 2 * height), (0, 2 * top), (2 * width, 2 * min(strip_height, height - top)))
        for top in range(0, height, strip_height)
    )
    return np.vstack([cv2.resize(strip, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for strip in strips])


def write_master(path: Path, page: pdfium.PdfPage, dpi: int) -> None:
    """Write the page at `dpi` as a tiled, compressed TIFF."""
    width, height = compute_master_size(page, dpi)
    with atomic_path(path) as temporary:
        tifffile.imwrite(
            temporary,
            _iter_compressed_tiles(page, (width, height)),
            shape=(height, width, 3),
            dtype=np.uint8,
            photometric="rgb",
            tile=(TILE_SIZE, TILE_SIZE),
            compression="zlib",
            bigtiff=3 * width * height >= 2**32,
            resolution=(dpi, dpi),
            resolutionunit="inch",
            software=SOFTWARE,
            metadata=None,
        )


def read_master_dpi(path: Path) -> float | None:
    """Return the resolution of a file that `write_master` wrote, or None for any other file."""
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return page.resolution[0] if page.software == SOFTWARE else None
    except tifffile.TiffFileError, IndexError:
        return None


def _iter_compressed_tiles(page: pdfium.PdfPage, size: Size) -> Iterator[bytes]:
    """Yield the compressed tiles in row-major order, as TIFF stores them."""
    for top in range(0, size[1], BLOCK_SIZE):
        blocks = [_compress_block(page, size, (left, top)) for left in range(0, size[0], BLOCK_SIZE)]
        for row in zip(*blocks, strict=True):
            yield from chain(*row)


def _compress_block(page: pdfium.PdfPage, size: Size, origin: Size) -> list[list[bytes]]:
    column_count, row_count = (
        math.ceil(min(BLOCK_SIZE, length - start) / TILE_SIZE) for length, start in zip(size, origin, strict=True)
    )
    block = _render_region(page, size, origin, (column_count * TILE_SIZE, row_count * TILE_SIZE))
    return [
        [_compress_tile(tile.tobytes()) for tile in np.hsplit(row, column_count)] for row in np.vsplit(block, row_count)
    ]


def _compress_tile(pixels: bytes) -> bytes:
    is_uniform = pixels.startswith(memoryview(pixels)[3:])  # equal to itself shifted by one pixel
    return _compress_uniform_tile(pixels[:3]) if is_uniform else isal_zlib.compress(pixels, 1)


@lru_cache
def _compress_uniform_tile(color: bytes) -> bytes:
    return isal_zlib.compress(color * TILE_SIZE**2, 3)


def _render_region(page: pdfium.PdfPage, page_size: Size, origin: Size, size: Size) -> np.ndarray:
    """Return the RGB pixels of the region at `origin` of `size`, with the page scaled to `page_size`."""
    raw = pdfium.raw
    bitmap = pdfium.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGR, rev_byteorder=True)
    pixels = bitmap.to_numpy()
    pixels.fill(255)
    # PdfPage.render would round the size up, making A4 a pixel too large.
    flags = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
    render_arguments = (bitmap, page, -origin[0], -origin[1], *page_size, 0, flags)
    raw.FPDF_RenderPageBitmap(*render_arguments)
    if page.formenv:  # PDFium draws form field values separately.
        raw.FPDF_FFLDraw(page.formenv, *render_arguments)
    return np.asarray(pixels)
