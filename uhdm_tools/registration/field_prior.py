"""The Gaussian prior over displacement fields, as a set of deformation modes with typical amplitudes.

The modes model what distorts a photo of a screen: perspective, radial lens distortion, a rolling shutter (which
displaces entire rows), a curved monitor (which displaces and scales entire columns of the source), and generic
polynomial terms whose amplitude decreases with their degree.

A field is a vector of Legendre coefficients: all x terms and then all y terms, in the order of `list_term_degrees`.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from uhdm_tools.geometry.box import Box, Size, make_grid_points
from uhdm_tools.geometry.mapping import Geometry

# Standard deviations, in thousandths of the half diagonal. The dictionaries are keyed by polynomial degree.
_AFFINE_SIGMA = 100.0
_PERSPECTIVE_SIGMA = 30.0
_RADIAL_SIGMAS = {3: 3.0, 5: 1.5, 7: 0.7, 9: 0.3}
_ROLLING_SHUTTER_SIGMAS = {2: 0.6, 3: 0.3, 4: 0.15, 5: 0.08, 6: 0.04, 7: 0.02, 8: 0.02, 9: 0.01, 10: 0.01}
_GENERIC_SIGMAS = {2: 1.2, 3: 0.6, 4: 0.15, 5: 0.06, 6: 0.03, 7: 0.015, 8: 0.008, 9: 0.005, 10: 0.004}
_CURVATURE_SIGMAS = {2: 1.0, 3: 0.2, 4: 0.04}

# The largest factor by which a fit may raise a standard deviation. A curved monitor needs large low-degree terms;
# with the same limit on high degrees, a few outlier tiles could cause large errors in the corners.
_MAX_HIGH_DEGREE_SCALE = 4.0
_MAX_LOW_DEGREE_SCALE = 20.0
_MAX_CURVATURE_SCALE = 100.0
_MAX_LOW_DEGREE = 3


class FieldPrior(NamedTuple):
    modes: np.ndarray
    """(coefficients, modes): each column is one deformation, scaled to one standard deviation."""
    groups: np.ndarray
    """(modes,): modes of one group have a common learned variance. That of group 0, the homography, is fixed."""
    max_scales: np.ndarray
    """(modes,): the largest factor by which a fit may raise each standard deviation."""


def build_prior(geometry: Geometry, degree: int) -> FieldPrior:
    """Return the prior over fields of total `degree` on the domain of `geometry`."""
    flat_prior = _build_flat_screen_prior(geometry.domain, geometry.photo_size, degree)
    curvature_modes, curvature_groups = _build_curvature_modes(geometry, degree)
    return FieldPrior(
        modes=np.hstack([flat_prior.modes, curvature_modes]),
        groups=np.r_[flat_prior.groups, flat_prior.groups[-1] + 1 + curvature_groups],
        max_scales=np.r_[flat_prior.max_scales, np.full(len(curvature_groups), _MAX_CURVATURE_SCALE)],
    )


@lru_cache
def list_term_degrees(degree: int) -> tuple[np.ndarray, ...]:
    """Return the degree in y and the degree in x of each term whose total degree is at most `degree`."""
    return np.nonzero(np.add.outer(np.arange(degree + 1), np.arange(degree + 1)) <= degree)


def evaluate_terms(basis_x: np.ndarray, basis_y: np.ndarray) -> np.ndarray:
    """Return the (n, terms) design matrix, from each axis's (degree + 1, n) Legendre polynomials."""
    y_degrees, x_degrees = list_term_degrees(len(basis_x) - 1)
    return np.ascontiguousarray((basis_x[x_degrees] * basis_y[y_degrees]).T)


@lru_cache
def _make_quadrature(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Gauss-Legendre nodes in [-1, 1]^2, and the matrix from a polynomial's node values to its coefficients."""
    axis_nodes = legendre.leggauss(degree + 1)[0]
    nodes = make_grid_points(axis_nodes, axis_nodes).reshape(-1, 2)
    return nodes, np.linalg.pinv(evaluate_terms(*legendre.legvander(nodes.T, degree).mT))


def _build_curvature_modes(geometry: Geometry, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the modes of a cylindrical monitor, which depend only on the source column, and their group indices."""
    domain = geometry.domain
    nodes, values_to_coefficients = _make_quadrature(degree)
    half_size = np.divide(domain.size, 2)
    homogeneous = np.c_[(nodes + 1) * half_size + domain[:2], np.ones(len(nodes))] @ geometry.homography.T
    inverse_depths = homogeneous[:, 2:] / homogeneous[:, 2].mean()
    columns = homogeneous[:, 0] / homogeneous[:, 2]
    columns = np.interp(columns, (columns.min(), columns.max()), (-1, 1))
    # The image motion of a screen point that moves along x, along y, and toward the camera.
    along_x, along_y = np.eye(2) * np.hypot(*half_size)
    motions = inverse_depths * np.stack(np.broadcast_arrays(along_x, along_y, nodes * half_size))
    orders = [order for order in _CURVATURE_SIGMAS if order <= degree]
    sigmas = np.array([_CURVATURE_SIGMAS[order] for order in orders])
    profiles = legendre.legvander(columns, max(orders)).T[orders] * sigmas[:, None] / 1000
    displacements = (profiles[:, None, :, None] * motions).reshape(-1, len(nodes), 2)
    modes = (values_to_coefficients @ displacements).T.reshape(-1, len(displacements))
    return modes, np.repeat(np.arange(len(orders)), len(motions))


@lru_cache(maxsize=8)
def _build_flat_screen_prior(domain: Box, photo_size: Size, degree: int) -> FieldPrior:
    nodes, values_to_coefficients = _make_quadrature(degree)
    y_degrees, x_degrees = list_term_degrees(degree)
    total_degrees = x_degrees + y_degrees
    half_size = np.divide(domain.size, 2)
    domain_radius, photo_radius = np.hypot(*half_size), np.hypot(*photo_size) / 2
    domain_offsets = nodes * half_size / domain_radius
    optical_axis_offsets = (nodes * half_size + half_size + domain[:2] - np.divide(photo_size, 2)) / photo_radius
    radii = np.maximum(np.hypot(*optical_axis_offsets.T), 1e-9)

    def make_mode(displacements: np.ndarray, sigma: float) -> np.ndarray:
        return (values_to_coefficients @ displacements).T.ravel() * sigma / 1000

    def make_radial_mode(order: int, sigma: float) -> np.ndarray:
        magnitudes = legendre.legval(radii, np.eye(order + 1)[order])
        return make_mode(optical_axis_offsets * (magnitudes / radii)[:, None], sigma * photo_radius)

    def make_term_modes(is_selected: np.ndarray, sigmas: np.ndarray | float) -> list[np.ndarray]:
        """Return one mode per selected term and axis."""
        diagonal = np.tile(np.broadcast_to(sigmas, is_selected.shape), 2) * domain_radius / 1000
        return list(np.diag(diagonal)[np.tile(is_selected, 2)])

    perspective_modes = [
        make_mode(domain_offsets * domain_offsets[:, [axis]], _PERSPECTIVE_SIGMA * domain_radius) for axis in (0, 1)
    ]
    shutter_sigmas = np.array([_ROLLING_SHUTTER_SIGMAS.get(order, 0) for order in total_degrees])
    modes_by_group = [
        make_term_modes(total_degrees < 2, _AFFINE_SIGMA) + perspective_modes,
        *([make_radial_mode(order, sigma)] for order, sigma in _RADIAL_SIGMAS.items() if order <= degree),
        # The sensor's rows are either the rows or the columns of the upright photo.
        make_term_modes((total_degrees >= 2) & (x_degrees == 0), shutter_sigmas),
        make_term_modes((total_degrees >= 2) & (y_degrees == 0), shutter_sigmas),
        *(
            make_term_modes(total_degrees == order, sigma)
            for order, sigma in _GENERIC_SIGMAS.items()
            if order <= degree
        ),
    ]
    groups = np.repeat(np.arange(len(modes_by_group)), [len(group_modes) for group_modes in modes_by_group])
    modes = np.stack([mode for group_modes in modes_by_group for mode in group_modes], axis=1)
    high_degree_coefficients = modes[np.tile(total_degrees > _MAX_LOW_DEGREE, 2)]
    is_low_degree = np.abs(high_degree_coefficients).max(axis=0, initial=0) < 1e-9 * domain_radius
    return FieldPrior(modes, groups, np.where(is_low_degree, _MAX_LOW_DEGREE_SCALE, _MAX_HIGH_DEGREE_SCALE))
