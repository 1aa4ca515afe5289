"""Known translations, and a measure of misalignment that shares no code or model with the product's registration.

Each tile's shift is the subpixel peak of its normalized cross-correlation (NCC). Tiles are measured independently, with
no smooth field.
"""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy import interpolate, ndimage, signal

from uhdm_tools import Dataset, Row

TILE_SIZE = 64
TILE_STEP = 48
SEARCH_RADIUS = 7
MIN_CORRELATION = 0.8
MIN_CURVATURE_RATIO = 0.15  # A ridge-shaped peak, as along an edge, does not determine the shift.
MIN_TILE_COUNT = 8


def translate_image(image: np.ndarray, x: float, y: float) -> np.ndarray:
    """Translate `image` by (x, y) pixels with Lanczos interpolation."""
    matrix = np.array([[1, 0, x], [0, 1, y]], float)
    return cv2.warpAffine(image, matrix, image.shape[1::-1], flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)


def read_bandpassed_green(path: Path) -> np.ndarray:
    """Return the green channel, band-passed to exclude fine moiré and wide color bands."""
    green = np.asarray(Image.open(path).convert("RGB"), float)[..., 1]
    return ndimage.gaussian_filter(green, 0.9) - ndimage.gaussian_filter(green, 3.0)


def _measure_tile_shift(photo: np.ndarray, reference: np.ndarray, top: int, left: int) -> tuple[float, float] | None:
    """Return (dx, dy), or None if the peak is weak, ridge-shaped or at the limit of the search."""
    tile = photo[top : top + TILE_SIZE, left : left + TILE_SIZE]
    tile = tile - tile.mean()
    radius = SEARCH_RADIUS
    region = reference[top - radius : top + TILE_SIZE + radius, left - radius : left + TILE_SIZE + radius]
    windows = np.abs(np.arange(len(region)) - np.arange(2 * radius + 1)[:, None] - (TILE_SIZE - 1) / 2) < TILE_SIZE / 2
    energy = windows @ region**2 @ windows.T - (windows @ region @ windows.T) ** 2 / tile.size
    ncc = signal.fftconvolve(region, tile[::-1, ::-1], "valid") / np.sqrt(np.abs(energy) * (tile**2).sum() + 1e-6)
    y, x = np.unravel_index(ncc.argmax(), ncc.shape)
    if ncc[y, x] < MIN_CORRELATION or max(abs(y - radius), abs(x - radius)) > radius - 2:
        return None
    offsets = np.arange(-radius, radius + 1)
    spline = interpolate.RectBivariateSpline(offsets, offsets, ncc, kx=5, ky=5)
    dy, dx = offsets[y], offsets[x]
    for span in (1, 0.1):
        steps = np.linspace(-span, span, 21)
        row, column = np.unravel_index(spline(dy + steps, dx + steps).argmax(), (21, 21))
        dy, dx = dy + steps[row], dx + steps[column]
    yy, xy, xx = (-spline(dy, dx, dx=order, dy=2 - order).item() for order in (2, 1, 0))
    min_curvature, max_curvature = np.linalg.eigvalsh([[yy, xy], [xy, xx]])
    return (dx, dy) if min_curvature > MIN_CURVATURE_RATIO * max_curvature else None


def measure_ncc_shifts(photo: np.ndarray, *references: np.ndarray) -> np.ndarray:
    """Return (tiles, references, 2) shifts, for the tiles that are measurable against every reference."""
    tops, lefts = (range(SEARCH_RADIUS, length - TILE_SIZE - SEARCH_RADIUS + 1, TILE_STEP) for length in photo.shape)
    tiles = ([_measure_tile_shift(photo, image, top, left) for image in references] for top in tops for left in lefts)
    return np.array([shifts for shifts in tiles if None not in shifts]).reshape(-1, len(references), 2)


def measure_realignment(dataset: Dataset, row: Row) -> tuple[float, float] | None:
    """Return an imported pair's mean error in pixels before and after realignment, on the same tiles."""
    photo, published_gt = (
        read_bandpassed_green(dataset.path(path))[row.crop_y :, row.crop_x :][: row.height, : row.width]
        for path in (row.capture, row.source)
    )
    shifts = measure_ncc_shifts(photo, published_gt, read_bandpassed_green(dataset.path(row.gt)))
    if len(shifts) < MIN_TILE_COUNT:
        return None
    before, after = np.linalg.norm(shifts, axis=2).mean(axis=0)
    return before, after
