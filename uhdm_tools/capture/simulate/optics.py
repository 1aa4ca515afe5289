"""The light that reaches each photosite: the panel's subpixel stripes, blurred by the lens and sampled once.

Moiré is never drawn explicitly. It is the aliasing that this sampling produces.
"""

import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from uhdm_tools.capture.simulate.projection import ImageSize, Points, View, make_grid

BAYER_SITES = ((0, 0, 0), (1, 0, 1), (0, 1, 1), (1, 1, 2))  # x, y and color channel of an RGGB cell
STRIPE_WIDTH, STRIPE_HEIGHT = 0.27, 0.82  # emitting fraction of a screen pixel; the rest is black matrix
LATERAL_CHROMATIC_ABERRATION = 1.2e-4  # red is magnified by this much more than green, and blue less
NODE_SPACING = 4  # Bayer cells between points where smooth fields are computed exactly
MAX_TABLE_BLUR = 0.55  # in screen pixels: it fits four taps, and removes the stripes entirely
BLUR_STEPS, PHASE_STEPS = 44, 128


@dataclass(frozen=True)
class NodeGrid:
    """A coarse grid over the sensor's Bayer cells, with a border of one node."""

    sensor_size: ImageSize

    def get_points(self, site_x: float = 0.5, site_y: float = 0.5) -> Points:
        """Return the (rows, columns, 2) sensor coordinates of the nodes, at an offset within the Bayer cell."""
        # The node positions that cv2.resize assumes, after `interpolate` has cropped the border.
        xs, ys = (
            2 * (NODE_SPACING * (np.arange(-1, length // (2 * NODE_SPACING) + 2) + 0.5) - 0.5)
            for length in self.sensor_size
        )
        return make_grid(xs + site_x, ys + site_y)

    def interpolate(self, values: np.ndarray) -> np.ndarray:
        """Interpolate bilinearly from `values` at the nodes to every Bayer cell."""
        dense = cv2.resize(values.astype(np.float32), None, fx=NODE_SPACING, fy=NODE_SPACING)
        width, height = self.sensor_size
        return dense[NODE_SPACING : NODE_SPACING + height // 2, NODE_SPACING : NODE_SPACING + width // 2]


def sample_panel(
    panel: np.ndarray, view: View, blur_px: np.ndarray, stripe_contrast: tuple[float, float]
) -> list[np.ndarray]:
    """Return one (height / 2, width / 2) plane of linear intensity per Bayer site, where white averages 1.

    Args:
        panel: The uint8 (height, width, 3) image on the screen.
        blur_px: The Gaussian sigma at each node, in sensor pixels.
        stripe_contrast: The (x, y) fraction of the pixel grid that survives a blur which the caller applies later.
    """
    nodes, screen = NodeGrid(view.sensor_size), view.screen
    on_screen = view.sensor_to_screen(nodes.get_points())
    blurs = [blur_px * np.hypot(*np.gradient(on_screen[..., axis], 2 * NODE_SPACING)) for axis in (0, 1)]
    excess_blurs = [math.sqrt(max(np.median(blur) ** 2 - MAX_TABLE_BLUR**2, 1e-4)) for blur in blurs]
    blur_rows = [nodes.interpolate(np.minimum(blur / MAX_TABLE_BLUR, 1) * BLUR_STEPS) for blur in blurs]
    response = (np.arange(256) / 255) ** screen.gamma + screen.black_level
    emitted = [
        cv2.GaussianBlur(
            cv2.LUT(channel, (response * white).astype(np.float32)), (0, 0), excess_blurs[0], sigmaY=excess_blurs[1]
        )
        for channel, white in zip(cv2.split(panel), screen.white, strict=True)
    ]
    center = np.divide(view.sensor_size, 2)
    planes = []
    for site_x, site_y, channel in BAYER_SITES:
        sites = center + (nodes.get_points(site_x, site_y) - center) * (
            1 + (channel - 1) * LATERAL_CHROMATIC_ABERRATION
        )
        on_screen = view.sensor_to_screen(sites)
        screen_x = nodes.interpolate(
            on_screen[..., 0] - (channel - 1) / 3
        )  # red lies left of the pixel's center, blue right
        columns = _compute_taps(screen_x, blur_rows[0], STRIPE_WIDTH, stripe_contrast[0])
        rows = _compute_taps(nodes.interpolate(on_screen[..., 1]), blur_rows[1], STRIPE_HEIGHT, stripe_contrast[1])
        plane = np.zeros_like(screen_x)
        for y, row_weight in rows:
            left, right = (cv2.remap(emitted[channel], x, y, cv2.INTER_LINEAR) * weight for x, weight in columns)
            plane += (left + right) * row_weight
        planes.append(plane)
    return planes


def _compute_taps(
    position: np.ndarray, blur_row: np.ndarray, aperture: float, contrast: float
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return two (position, weight) lookups that sum the four nearest stripes along one axis."""
    pixel = np.floor(position)
    table = _build_tap_table(aperture, contrast)
    near, near_weight, far, far_weight = cv2.split(
        cv2.remap(table, (position - pixel) * PHASE_STEPS, blur_row, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    )
    return [(pixel + near, near_weight), (pixel + far, far_weight)]


@cache
def _build_tap_table(aperture: float, contrast: float) -> np.ndarray:
    """Tabulate each stripe's weight, a box convolved with a Gaussian, by blur and phase.

    A weighted sum of two neighbors is one linear interpolation between them, so each pair becomes one lookup.
    """
    sigma = np.maximum(np.linspace(0, MAX_TABLE_BLUR, BLUR_STEPS + 1), 0.02)[:, None] * math.sqrt(2)
    distance = np.linspace(0, 1, PHASE_STEPS + 1) - np.arange(-1, 3)[:, None, None]
    from scipy.special import erf  # Imported here to keep SciPy out of the parent process's start-up.

    weights = (erf((distance + aperture / 2) / sigma) - erf((distance - aperture / 2) / sigma)) / (2 * aperture) + 1e-12
    weights *= contrast + (1 - contrast) / weights.sum(0)
    near, far = weights[0] + weights[1], weights[2] + weights[3]
    return np.stack([weights[1] / near - 1, near, weights[3] / far + 1, far], -1).astype(np.float32)
