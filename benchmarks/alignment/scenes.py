"""Procedural images on which feature matching fails, because they are nearly textureless or periodic."""

import cv2
import numpy as np
from numpy.random import Generator

from uhdm_tools.geometry.box import Size


def _make_fractal_noise(rng: Generator, size: Size, octaves: int, roughness: float, stretch: int = 1) -> np.ndarray:
    """Return fractal noise of about unit variance."""
    total: np.ndarray = np.zeros((2, 2), np.float32)
    for octave in range(octaves):
        shape = 3 * 2**octave * stretch, 5 * 2**octave
        total = cv2.resize(total, shape[::-1], interpolation=cv2.INTER_CUBIC)
        total = total + roughness**octave * rng.standard_normal(shape, np.float32)
    return cv2.resize(total, size, interpolation=cv2.INTER_CUBIC)


def _make_vertical_gradient(rng: Generator, size: Size, top: tuple[int, ...], bottom: tuple[int, ...]) -> np.ndarray:
    ramp = np.linspace(top + rng.normal(0, 14, 3), bottom + rng.normal(0, 14, 3), size[1], dtype=np.float32)
    return np.repeat(ramp[:, None], size[0], 1)


def _blur_and_quantize(image: np.ndarray) -> np.ndarray:
    return np.clip(cv2.GaussianBlur(image, (0, 0), 0.7) + 0.5, 0, 255).astype(np.uint8)


def render_storm_cloud(rng: Generator, size: Size) -> np.ndarray:
    return _blur_and_quantize(
        _make_vertical_gradient(rng, size, (70, 76, 92), (135, 138, 146))
        + 14 * _make_fractal_noise(rng, size, 9, 0.55)[..., None]
    )


def render_sky_with_kite(rng: Generator, size: Size) -> np.ndarray:
    haze = np.logaddexp(0, 2 * _make_fractal_noise(rng, size, 8, 0.55, stretch=2) - 1)
    sky = _make_vertical_gradient(rng, size, (70, 125, 205), (165, 195, 232)) + 7 * haze[..., None]
    center, radius = rng.uniform(0.4, 0.6, 2) * size, 0.03 * size[0]
    corners = center + radius * (np.array([(0, -1), (0.7, 0), (0, 1.4), (-0.7, 0)]) + rng.normal(0, 0.15, (4, 2)))
    for corner in range(4):
        cv2.fillConvexPoly(
            sky, np.array([center, corners[corner - 1], corners[corner]], np.int32), rng.uniform(20, 250, 3).tolist()
        )
    tail = corners[2] + np.cumsum(rng.normal((0.05, 0.1), 0.04, (30, 2)), 0) * radius
    cv2.polylines(sky, [np.array([corners[2], *tail], np.int32)], False, (240, 240, 240), max(1, size[0] // 1200))
    return _blur_and_quantize(sky)


def render_sunset_over_water(rng: Generator, size: Size) -> np.ndarray:
    width, horizon = size[0], int(size[1] * rng.uniform(0.48, 0.6))
    sky = _make_vertical_gradient(rng, (width, horizon), (80, 80, 135), (245, 160, 85))
    sky += 5 * _make_fractal_noise(rng, (width, horizon), 6, 0.55, stretch=3)[..., None]
    cv2.circle(sky, (int(width * rng.uniform(0.4, 0.6)), int(horizon * 0.88)), width // 50, (255, 245, 205), cv2.FILLED)
    water = cv2.resize(cv2.resize(sky[::-1], (48, 4), interpolation=cv2.INTER_AREA), (width, size[1] - horizon))
    ripples = _make_fractal_noise(rng, water.shape[1::-1], 6, 1.0, stretch=3)
    return _blur_and_quantize(np.vstack([sky, water * (0.6 + 0.015 * ripples[..., None])]))


def _tile_cell(rng: Generator, size: Size, cell: np.ndarray, is_staggered: bool, gain_sigma: float) -> np.ndarray:
    """Tile `cell` with a random gain per copy, under nonuniform illumination."""
    height, width = cell.shape[:2]
    rows, columns = size[1] // height + 1, size[0] // width + 2
    gains = rng.normal(1, gain_sigma, (rows, columns, 1)).astype(np.float32)
    tiled = np.tile(cell, (rows, columns, 1)) * gains.repeat(height, 0).repeat(width, 1)
    if is_staggered:
        cell_rows = tiled.reshape(rows, height, -1, 3)
        cell_rows[::2] = np.roll(cell_rows[::2], width // 2, 2)
    return _blur_and_quantize(
        tiled[: size[1], : size[0]] * (1 + 0.03 * _make_fractal_noise(rng, size, 8, 0.7)[..., None])
    )


def render_brick_wall(rng: Generator, size: Size) -> np.ndarray:
    height = max(6, int(size[1] / rng.uniform(25, 45)))
    cell = np.full((height, 3 * height, 3), (185, 180, 170), np.float32)
    cell[height // 7 + 1 :, height // 7 + 1 :] = rng.normal((160, 80, 58), 12)
    return _tile_cell(rng, size, cell, is_staggered=True, gain_sigma=0.06)


def render_office_block(rng: Generator, size: Size) -> np.ndarray:
    cell_size = max(8, int(size[1] / rng.uniform(14, 26)))
    cell = np.full((cell_size, cell_size, 3), rng.normal((190, 188, 180), 12), np.float32)
    cell[cell_size // 5 : -cell_size // 5, cell_size // 8 : -cell_size // 8] = rng.normal((55, 85, 115), 12)
    cell[:, cell_size // 2 : cell_size // 2 + cell_size // 25 + 1] = cell[0, 0]
    return _tile_cell(rng, size, cell, is_staggered=False, gain_sigma=0.04)


def render_woven_cloth(rng: Generator, size: Size) -> np.ndarray:
    cell_size = max(8, int(size[1] / rng.uniform(8, 16)))
    threads = rng.uniform(40, 220, (4, 3)).astype(np.float32)[np.sort(rng.integers(0, 12, cell_size)) % 4]
    return _tile_cell(rng, size, (threads[:, None] + threads) / 2, is_staggered=False, gain_sigma=0)


def render_dead_leaves(rng: Generator, size: Size) -> np.ndarray:
    """Return a dead-leaves image (overlapping shapes of all sizes): a cheap, easy substitute for a photograph."""
    image = _make_vertical_gradient(rng, size, (120, 120, 120), (120, 120, 120))
    palette = rng.uniform(40, 230, (5, 3))
    for radius in np.sort(size[0] / rng.uniform(5, 120, 600))[::-1]:
        ellipse = (rng.random(2) * size).tolist(), (radius * rng.uniform(1, 3, 2)).tolist(), rng.uniform(0, 180)
        cv2.ellipse(image, ellipse, (palette[rng.integers(5)] * rng.uniform(0.4, 1.2)).tolist(), cv2.FILLED)
    return _blur_and_quantize(image * (1 + 0.06 * _make_fractal_noise(rng, size, 7, 0.85)[..., None]))


DIFFICULT_SCENES = {
    "storm_cloud": render_storm_cloud,
    "brick_wall": render_brick_wall,
    "sky_with_kite": render_sky_with_kite,
    "office_block": render_office_block,
    "sunset_over_water": render_sunset_over_water,
    "woven_cloth": render_woven_cloth,
}
"""By the name that a source file gets."""
