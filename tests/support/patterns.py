"""Synthetic periodic sources."""

import numpy as np


def make_grid_pattern(period_px, brightness_sigma, seed=0):
    """Return a 960 x 540 RGB grid of dark cells. `brightness_sigma` varies the cells, which breaks the periodicity."""
    y, x = np.indices((540, 960))
    cell_brightness = np.random.default_rng(seed).normal(70, brightness_sigma, (100, 100))
    is_in_cell = (x % period_px < 0.6 * period_px) & (y % period_px < 0.7 * period_px)
    gray = np.where(is_in_cell, cell_brightness[y // period_px, x // period_px], 200)
    return (gray[..., None] * (0.8, 0.9, 1)).round().astype(np.uint8)
