"""The monitor's bezel and stand, and the room behind it."""

import cv2
import numpy as np

from uhdm_tools.capture.simulate.presets import Screen
from uhdm_tools.capture.simulate.projection import Points

# The background is a texture on the screen's surface, with one texel per millimeter.
WIDTH_MM = 1800
HEIGHT_MM = 1600


def render_background(screen: Screen, seed: int) -> np.ndarray:
    """Return a (HEIGHT_MM, WIDTH_MM, 3) texture of linear intensity, relative to the screen's white."""
    rng = np.random.default_rng(seed)
    texture = np.empty((HEIGHT_MM, WIDTH_MM, 3), np.float32)
    half_width, half_height = screen.width_mm / 2, screen.height * screen.pitch_mm / 2

    def fill_rectangle(left: float, top: float, right: float, bottom: float, color: float | np.ndarray) -> None:
        x0, x1 = (max(0, round(x + WIDTH_MM / 2)) for x in (left, right))
        y0, y1 = (max(0, round(y + HEIGHT_MM / 2)) for y in (top, bottom))
        texture[y0:y1, x0:x1] = color

    desk_y = half_height + rng.uniform(70, 130)
    texture[:] = rng.uniform(0.1, 0.4) * rng.uniform((0.95, 0.85, 0.65), (1, 0.95, 0.95))
    for _ in range(14):  # notes and posters on the wall
        x, y = rng.uniform(-700, 600), rng.uniform(-600, 100)
        fill_rectangle(x, y, x + rng.uniform(50, 160), y + rng.uniform(50, 160), rng.uniform(0.08, 0.45, 3))
    fill_rectangle(-WIDTH_MM, desk_y, WIDTH_MM, HEIGHT_MM, rng.uniform(0.08, 0.3) * np.array([1, 0.62, 0.35]))
    for x in np.arange(rng.uniform(-700, -500), rng.uniform(-330, -200), 28):  # books
        fill_rectangle(x, desk_y - rng.uniform(170, 260), x + 25, desk_y + 10, rng.uniform(0.02, 0.3, 3))
    for x in range(-210, 210, 19):  # keys
        for y in range(70, 170, 17):
            fill_rectangle(x, desk_y + y, x + 16, desk_y + y + 14, 0.02)
    bezel_reflectance = rng.choice([0.008, 0.015, 0.03, 0.25])
    fill_rectangle(-30, 0, 30, desk_y + 25, bezel_reflectance * 0.7)
    fill_rectangle(-120, desk_y + 20, 120, desk_y + 42, bezel_reflectance)
    bezel_mm = rng.uniform(7, 16)
    fill_rectangle(
        -half_width - bezel_mm,
        -half_height - bezel_mm,
        half_width + bezel_mm,
        half_height + bezel_mm + 10,
        bezel_reflectance,
    )
    # The glass reflects a little of the room, and reaches past the outermost pixels.
    fill_rectangle(-half_width - 3, -half_height - 3, half_width + 3, half_height + 3, rng.uniform(0.001, 0.006))
    illumination = cv2.resize(
        rng.uniform(0.7, 1.15, (5, 6)).astype(np.float32), texture.shape[1::-1], interpolation=cv2.INTER_CUBIC
    )
    return texture * illumination[..., None]


def screen_to_background(points: Points, screen: Screen) -> Points:
    """Map (..., 2) screen pixel coordinates to texel coordinates of `render_background`."""
    centered = points - ((screen.width - 1) / 2, (screen.height - 1) / 2)
    return centered * screen.pitch_mm + ((WIDTH_MM - 1) / 2, (HEIGHT_MM - 1) / 2)
