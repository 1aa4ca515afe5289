"""The mapping between a photo and its source: a smooth displacement field followed by a homography.

Points are (x, y) in the upright photo or source, with pixel centers at integers.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from numpy.polynomial import chebyshev, legendre
from numpy.typing import ArrayLike

from uhdm_tools.geometry.box import Box, Size, make_grid_points
from uhdm_tools.geometry.homography import make_resize_homography, project_points

MAX_DEGREE = 10
"""The highest total degree of the displacement field's Legendre series."""

# Validation of a homography as a camera view.
_DOMAIN_GRID_SIZE = 48  # Points per axis at which visibility is sampled.
_MIN_VISIBLE_POINTS = 12
_DOMAIN_MARGIN_FRACTION = 0.02
_MIN_DEPTH_RATIO = 0.25  # Smallest to largest projective depth at the domain's corners.
_MAX_ANISOTROPY = 3.5  # Ratio of the Jacobian's singular values.

_MAX_INVERSION_ITERATIONS = 40
_INVERSION_TOLERANCE_PX = 1e-7

_NODE_COUNT = 20  # Chebyshev nodes per axis of a GridSampler.
_NODES = chebyshev.chebpts1(_NODE_COUNT)
_NODE_VALUES_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, _NODE_COUNT - 1))
_STRIP_ROWS = 64  # The coordinate map of one strip fits in the CPU cache.


@dataclass(frozen=True, eq=False)
class Geometry:
    """The photo point p shows the source point `homography(p + displacement(p))`.

    The displacement, in photo pixels, is a Legendre series over `domain`, clamped to its edge values outside it.
    """

    photo_size: Size
    source_size: Size
    homography: np.ndarray
    domain: Box
    """The part of the photo that contains the source."""
    coefficients: np.ndarray = field(default_factory=lambda: np.zeros((2, MAX_DEGREE + 1, MAX_DEGREE + 1)))
    """Indexed by axis (x, y), degree in y, degree in x."""

    @classmethod
    def from_homography(cls, photo_to_source: np.ndarray, photo_size: Size, source_size: Size) -> Self | None:
        """Return the geometry with zero displacement whose domain bounds the visible part of the source.

        Returns:
            None if `photo_to_source` is not a plausible camera view: it is not finite, is mirrored or nearly
            edge-on, or shows too little of the source.
        """
        if not np.isfinite(photo_to_source).all():
            return None
        points = Box(0, 0, *photo_size).make_grid(_DOMAIN_GRID_SIZE)
        depths = points @ photo_to_source[2, :2] + photo_to_source[2, 2]
        is_in_front = depths * np.linalg.det(photo_to_source) > 0
        source_points = project_points(photo_to_source, points)
        is_visible = is_in_front & (np.abs(source_points / source_size - 0.5) <= 0.5).all(axis=1)
        if is_visible.sum() < _MIN_VISIBLE_POINTS:
            return None
        domain = _compute_domain(points[is_visible], photo_size)
        homography = photo_to_source / np.median(depths[is_visible])
        corner_depths = domain.make_grid(2) @ homography[2, :2] + homography[2, 2]
        if corner_depths.min() < _MIN_DEPTH_RATIO * corner_depths.max():
            return None
        geometry = cls(photo_size, source_size, homography, domain)
        max_scale, min_scale = np.linalg.svd(geometry.compute_jacobian(), compute_uv=False)
        return geometry if max_scale < _MAX_ANISOTROPY * min_scale else None

    def photo_to_source(self, points: ArrayLike) -> np.ndarray:
        """Map points of shape (..., 2) from the full upright photo to the source."""
        points = np.asarray(points, float)
        return project_points(self.homography, points + self.evaluate_displacement(points))

    def source_to_photo(self, points: ArrayLike) -> np.ndarray:
        """Map points of shape (..., 2) from the source to the full upright photo."""
        displaced_points = project_points(np.linalg.inv(self.homography), np.asarray(points, float))
        estimate = displaced_points
        # Fixed-point iteration, which converges because the field's gradient is far below 1.
        for _ in range(_MAX_INVERSION_ITERATIONS):
            previous = estimate
            estimate = displaced_points - self.evaluate_displacement(previous)
            if np.abs(estimate - previous).max(initial=0) < _INVERSION_TOLERANCE_PX:
                break
        return estimate

    def evaluate_polynomials(self, points: np.ndarray, degree: int) -> np.ndarray:
        """Return the Legendre polynomials at (n, 2) photo points, with shape (2 axes, degree + 1, n).

        The domain's outer edges map to -1 and 1, and points outside it are clamped.
        """
        x, y, width, height = self.domain
        scaled = np.stack([(points[:, 0] + (0.5 - x)) * (2 / width), (points[:, 1] + (0.5 - y)) * (2 / height)])
        return legendre.legvander(np.clip(scaled, 0, 2) - 1, degree).mT

    def evaluate_displacement(self, points: np.ndarray) -> np.ndarray:
        """Return the displacement in photo pixels at photo points of shape (..., 2)."""
        basis_x, basis_y = self.evaluate_polynomials(points.reshape(-1, 2), self.coefficients.shape[1] - 1)
        return evaluate_series(self.coefficients, basis_x, basis_y).reshape(points.shape)

    def compute_jacobian(self) -> np.ndarray:
        """Return the homography's 2 x 2 Jacobian at the domain's center, in source pixels per photo pixel."""
        center = np.add(self.domain[:2], np.divide(self.domain.size, 2))
        origin, right, below = project_points(self.homography, center + np.array([[0, 0], [1, 0], [0, 1]]))
        return np.stack([right - origin, below - origin], axis=1)

    def compute_scale(self) -> float:
        """Return the source pixels per photo pixel at the domain's center."""
        return float(np.sqrt(abs(np.linalg.det(self.compute_jacobian()))))

    def compute_source_margin(self, points: np.ndarray) -> np.ndarray:
        """Return each photo point's signed distance to the source's boundary, in source pixels, positive inside."""
        offsets = self.photo_to_source(points) + 0.5
        return np.minimum(offsets, self.source_size - offsets).min(axis=-1)

    def get_visible_points(self, count: int = 24) -> np.ndarray:
        """Return the (n, 2) photo points of a `count` x `count` grid over the domain that map inside the source."""
        points = self.domain.make_grid(count)
        return points[self.compute_source_margin(points) > 0]

    def compose(self, source_to_other: np.ndarray, other_size: Size) -> "Geometry":
        """Return the mapping from the photo to another image, given the homography from the source to that image."""
        homography = source_to_other @ self.homography
        return Geometry(self.photo_size, other_size, homography, self.domain, self.coefficients)

    def resize_source(self, size: Size) -> "Geometry":
        """Return the mapping from the photo to the source resized to `size`."""
        return self.compose(make_resize_homography(self.source_size, size), size)

    def fit_homography(self) -> np.ndarray | None:
        """Return the least-squares homography of the full mapping, or None if too little of the source is visible."""
        points = self.get_visible_points()
        if len(points) < _MIN_VISIBLE_POINTS:
            return None
        return cv2.findHomography(points, self.photo_to_source(points))[0]

    def make_sampler(self, xs: np.ndarray, ys: np.ndarray, source_step: float = 1) -> "GridSampler":
        """Return the mapping on a grid of photo pixels.

        Args:
            xs: The grid's photo columns, ascending.
            ys: The grid's photo rows, ascending.
            source_step: The factor by which the source to be sampled is downsampled.
        """
        node_xs, column_weights = _make_chebyshev_interpolation(xs)
        node_ys, row_weights = _make_chebyshev_interpolation(ys)
        node_values = np.moveaxis(self.photo_to_source(make_grid_points(node_xs, node_ys)), -1, 0) / source_step
        return GridSampler(row_weights.astype(np.float32), (node_values @ column_weights.T).astype(np.float32))

    def as_json(self) -> dict[str, Any]:
        """Return the stored form. The keys and the three descriptive strings are part of format version 1."""
        return {
            "direction": "photo_to_source",
            "convention": "(x, y) in the upright pictures, with pixel centres at integers",
            "model": "source = homography(p + displacement(p)); displacement is a Legendre series over domain",
            "photo_size": self.photo_size,
            "source_size": self.source_size,
            "homography": self.homography.tolist(),
            "domain": self.domain,
            "coefficients": self.coefficients.round(6).tolist(),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Read the form that `as_json` returns."""
        return cls(
            photo_size=tuple(data["photo_size"]),
            source_size=tuple(data["source_size"]),
            homography=np.array(data["homography"]),
            domain=Box(*data["domain"]),
            coefficients=np.array(data["coefficients"]),
        )


class GridSampler(NamedTuple):
    """A mapping on a pixel grid, interpolated from Chebyshev nodes so that it costs one thin matrix product."""

    row_weights: np.ndarray
    """(grid rows, nodes): the interpolation weights of each row."""
    node_rows: np.ndarray
    """(2, nodes, grid columns): the source x and y along each row of nodes."""

    def warp(self, plane: np.ndarray) -> np.ndarray:
        """Sample a single-channel source bilinearly on the grid, replicating its border."""
        warped = np.empty((len(self.row_weights), self.node_rows.shape[2]), plane.dtype)
        for top in range(0, len(warped), _STRIP_ROWS):
            rows = slice(top, top + _STRIP_ROWS)
            map_x, map_y = self.row_weights[rows] @ self.node_rows
            cv2.remap(plane, map_x, map_y, cv2.INTER_LINEAR, warped[rows], cv2.BORDER_REPLICATE)
        return warped

    def compute_coverage(self, top_left: np.ndarray, bottom_right: np.ndarray, ramp_width: float) -> np.ndarray:
        """Return a mask on the grid that falls linearly from 1 inside a source rectangle to 0 outside it.

        All arguments are in pixels of the sampled source.
        """
        center = ((bottom_right + top_left) / ramp_width / 2).astype(np.float32)[:, None, None]
        half_size = ((bottom_right - top_left) / ramp_width / 2).astype(np.float32)[:, None, None]
        coverage = np.abs(self.row_weights @ (self.node_rows / np.float32(ramp_width) - center))
        np.clip(np.subtract(half_size + 0.5, coverage, out=coverage), 0, 1, out=coverage)
        return coverage[0] * coverage[1]


def evaluate_series(coefficients: np.ndarray, basis_x: np.ndarray, basis_y: np.ndarray) -> np.ndarray:
    """Return the (n, 2) values of a series with (2, d, d) `coefficients`, from each axis's (d, n) polynomials."""
    return np.einsum("akn,kn->an", coefficients @ basis_x, basis_y).T


def _compute_domain(visible_points: np.ndarray, photo_size: Size) -> Box:
    """Return the bounding box of `visible_points`, padded by a margin and one grid step, and clipped to the photo."""
    low, high = visible_points.min(axis=0), visible_points.max(axis=0)
    margin = _DOMAIN_MARGIN_FRACTION * (high - low) + np.divide(photo_size, _DOMAIN_GRID_SIZE - 1)
    low = np.maximum(low - margin, 0).astype(int)
    high = np.minimum(high + margin + 1, photo_size).astype(int)
    return Box(*low.tolist(), *(high - low).tolist())


def _make_chebyshev_interpolation(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes that span `coordinates`, and the (len(coordinates), nodes) weights that interpolate them."""
    center = (coordinates[0] + coordinates[-1]) / 2
    radius = max((coordinates[-1] - coordinates[0]) / 2, 0.5)
    weights = chebyshev.chebvander((coordinates - center) / radius, _NODE_COUNT - 1) @ _NODE_VALUES_TO_COEFFICIENTS
    return center + radius * _NODES, weights
