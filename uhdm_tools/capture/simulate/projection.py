"""Camera projection: a ray through a distorting lens, from a moving phone, onto a flat or curved panel.

Points are (x, y) in the last axis, with pixel centers at integers. "Photo" is the upright image and "sensor" the
image as stored. World coordinates are millimeters from the panel's center: x right, y down, z into the panel.
This module shares no code with `uhdm_tools.geometry`, because alignment is evaluated against it.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from uhdm_tools.capture.simulate.presets import Screen

Points = NDArray[np.float64]
ImageSize = tuple[int, int]

CLOCKWISE_ROTATION_COUNTS = {1: 0, 6: 1, 3: 2, 8: 3}  # EXIF orientation -> 90 degree steps to upright
_INVERSE_ITERATION_COUNT = 12
_INVERSE_TOLERANCE_PX = 1e-3


@dataclass(frozen=True)
class Lens:
    """The Brown-Conrady distortion model, with coefficients as pixel shifts at the radius of the frame's corner."""

    focal_px: float
    center_offset: tuple[float, float] = (0.0, 0.0)
    radial: tuple[float, ...] = ()  # of r^3, r^5, ...
    tangential: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True)
class RollingShutter:
    """The view's drift in pixels during readout: a linear sweep plus a sinusoidal tremor."""

    sweep: tuple[float, float] = (0.0, 0.0)
    tremor: tuple[float, float] = (0.0, 0.0)
    cycles: float = 0.0
    phase: float = 0.0


@dataclass(frozen=True)
class View:
    """A camera pose with its lens and screen. The methods map (..., 2) points between coordinate systems."""

    sensor_size: ImageSize
    orientation: int
    lens: Lens
    shutter: RollingShutter
    position_mm: tuple[float, ...]
    camera_to_world: tuple[float, ...]  # rotation vector
    screen: Screen

    @property
    def photo_size(self) -> ImageSize:
        width, height = self.sensor_size
        return (height, width) if CLOCKWISE_ROTATION_COUNTS[self.orientation] % 2 else (width, height)

    def photo_to_sensor(self, points: ArrayLike) -> Points:
        return _rotate_points(points, self.photo_size, -CLOCKWISE_ROTATION_COUNTS[self.orientation] % 4)

    def sensor_to_photo(self, points: ArrayLike) -> Points:
        return _rotate_points(points, self.sensor_size, CLOCKWISE_ROTATION_COUNTS[self.orientation])

    def photo_to_screen(self, points: ArrayLike) -> Points:
        return self.sensor_to_screen(self.photo_to_sensor(points))

    def sensor_to_screen(self, points: ArrayLike) -> Points:
        rays = self._compute_rays(np.asarray(points, np.float64)) @ self._get_rotation_matrix().T
        dx, dy, dz = np.moveaxis(rays, -1, 0)
        x, y, z = self.position_mm
        radius = self.screen.radius_mm
        if radius is None:
            ray_length = -z / dz
            surface_x = x + ray_length * dx
        else:
            z += radius  # from the cylinder's axis, which stands in front of the panel
            a, b, c = dx * dx + dz * dz, x * dx + z * dz, x * x + z * z - radius * radius
            ray_length = (np.sqrt(b * b - a * c) - b) / a
            surface_x = radius * np.arctan2(x + ray_length * dx, z + ray_length * dz)
        return np.stack([surface_x, y + ray_length * dy], -1) / self.screen.pitch_mm + self._get_screen_center()

    def screen_to_photo(self, points: ArrayLike) -> Points:
        """Invert `photo_to_screen`. The result is NaN far outside the frame, where the lens model diverges."""
        target = self._project_pinhole(np.asarray(points, np.float64))
        estimate = target
        # Distortion and drift are small and smooth, so fixed-point iteration from the pinhole model converges.
        with np.errstate(all="ignore"):
            for _ in range(_INVERSE_ITERATION_COUNT):
                residual = target - self._project_pinhole(self.sensor_to_screen(estimate))
                estimate = estimate + residual
            has_converged = np.abs(residual).max(-1, keepdims=True) < _INVERSE_TOLERANCE_PX
        return self.sensor_to_photo(np.where(has_converged, estimate, np.nan))

    def _compute_rays(self, points: Points) -> Points:
        lens, shutter = self.lens, self.shutter
        corner_radius = np.hypot(*self.sensor_size) / 2
        x, y = np.moveaxis((points - self._get_optical_center()) / corner_radius, -1, 0)
        r2 = x * x + y * y
        radial = corner_radius + np.polynomial.polynomial.polyval(r2, (0.0, *lens.radial))
        p, q = lens.tangential
        time = points[..., 1] / self.sensor_size[1] - 0.5
        tremor = np.sin(2 * np.pi * shutter.cycles * time + shutter.phase)
        ray_x = x * radial + 2 * p * x * y + q * (r2 + 2 * x * x) + shutter.sweep[0] * time + shutter.tremor[0] * tremor
        ray_y = y * radial + 2 * q * x * y + p * (r2 + 2 * y * y) + shutter.sweep[1] * time + shutter.tremor[1] * tremor
        return np.stack([ray_x, ray_y, np.full_like(ray_x, lens.focal_px)], -1)

    def _project_pinhole(self, screen_points: Points) -> Points:
        """Map screen to sensor coordinates without distortion or motion."""
        x, y = np.moveaxis((screen_points - self._get_screen_center()) * self.screen.pitch_mm, -1, 0)
        radius = self.screen.radius_mm
        z = np.zeros_like(x)
        if radius is not None:
            x, z = radius * np.sin(x / radius), radius * (np.cos(x / radius) - 1)
        camera_points = (np.stack([x, y, z], -1) - self.position_mm) @ self._get_rotation_matrix()
        return camera_points[..., :2] / camera_points[..., 2:] * self.lens.focal_px + self._get_optical_center()

    def _get_rotation_matrix(self) -> Points:
        return np.asarray(cv2.Rodrigues(np.array(self.camera_to_world))[0], np.float64)

    def _get_optical_center(self) -> Points:
        return (np.array(self.sensor_size, np.float64) - 1) / 2 + self.lens.center_offset

    def _get_screen_center(self) -> Points:
        return (np.array([self.screen.width, self.screen.height], np.float64) - 1) / 2


@dataclass(frozen=True)
class Placement:
    """The rectangle of screen pixels that a source is fitted to."""

    source_size: ImageSize
    origin: ImageSize
    size: ImageSize

    @classmethod
    def fit(cls, source_size: ImageSize, screen: Screen) -> "Placement":
        """Center a source of `source_size` on `screen`, as large as fits."""
        scale = min(screen.width / source_size[0], screen.height / source_size[1])
        width, height = (max(1, round(length * scale)) for length in source_size)
        return cls(source_size, ((screen.width - width) // 2, (screen.height - height) // 2), (width, height))

    def screen_to_source(self, points: ArrayLike) -> Points:
        # Resizing scales pixel edges, which lie half a pixel before the centers.
        return (np.asarray(points, np.float64) - self.origin + 0.5) * np.divide(self.source_size, self.size) - 0.5

    def source_to_screen(self, points: ArrayLike) -> Points:
        return (np.asarray(points, np.float64) + 0.5) * np.divide(self.size, self.source_size) - 0.5 + self.origin


def make_grid(xs: ArrayLike, ys: ArrayLike) -> Points:
    """Return the (len(ys), len(xs), 2) points of a rectangular grid."""
    return np.stack(np.meshgrid(np.asarray(xs, np.float64), np.asarray(ys, np.float64)), -1)


def is_inside(points: Points, size: ImageSize, margin: float = 0.0) -> NDArray[np.bool_]:
    """Return which (..., 2) `points` lie at least `margin` pixels inside an image of `size`."""
    return np.asarray(((points >= margin - 0.5) & (points <= np.subtract(size, 0.5 + margin))).all(-1))


def _rotate_points(points: ArrayLike, size: ImageSize, rotation_count: int) -> Points:
    x, y = np.moveaxis(np.asarray(points, np.float64), -1, 0)
    width, height = size
    for _ in range(rotation_count):
        x, y, width, height = height - 1 - y, x, height, width
    return np.stack([x, y], -1)
