"""Fit a smooth displacement field to local observations, by Bayesian linear regression.

Outliers are downweighted by iteratively reweighted least squares (IRLS) with a Cauchy loss. The variance of each
group of modes in the prior is learned per photo by evidence maximization (MacKay, "Bayesian Interpolation", 1992).
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.polynomial import legendre

from uhdm_tools.geometry.homography import project_points
from uhdm_tools.geometry.mapping import MAX_DEGREE, Geometry, evaluate_series
from uhdm_tools.registration.field_prior import FieldPrior, build_prior, evaluate_terms, list_term_degrees

COARSE_DEGREE = 5
"""The total degree of the field during coarse registration."""

_EDGE_BIAS_SIGMA_PX = 0.3
_CAUCHY_SCALE = 6.0  # The squared Mahalanobis distance at which an observation's weight is halved.
_CHI_SQUARED_MEDIAN = 1.39  # With 2 degrees of freedom.
_UNCERTAINTY_QUANTILE = 0.9
_RECENTERING_ERROR_FRACTION = 1e-4  # Of the domain's longer edge.


@dataclass(frozen=True)
class DisplacementObservations:
    """Measurements of the displacement field at n photo points, in photo pixels."""

    points: np.ndarray
    """(n, 2)."""
    displacements: np.ndarray
    """(n, 2): the measured displacements."""
    information: np.ndarray
    """(n, 2, 2): their inverse covariances. That of a straight edge has rank 1; that of a textureless tile is 0."""
    edge_bias: np.ndarray
    """(n, 2): the change in `target` if bright regions dilate by a pixel, as under a tone curve or a coarse screen."""

    @classmethod
    def from_matches(
        cls, geometry: Geometry, photo_points: np.ndarray, source_points: np.ndarray, error_px: float
    ) -> DisplacementObservations:
        """Convert (n, 2) point correspondences, each with the standard deviation `error_px`."""
        target = project_points(np.linalg.inv(geometry.homography), source_points) - photo_points
        return cls(photo_points, target, np.tile(np.eye(2) / error_px**2, (len(target), 1, 1)), np.zeros_like(target))

    @classmethod
    def concatenate(cls, parts: list[DisplacementObservations]) -> DisplacementObservations:
        return cls(
            points=np.concatenate([part.points for part in parts]),
            displacements=np.concatenate([part.displacements for part in parts]),
            information=np.concatenate([part.information for part in parts]),
            edge_bias=np.concatenate([part.edge_bias for part in parts]),
        )

    def select(self, mask: np.ndarray) -> DisplacementObservations:
        """Return the observations where the boolean `mask` is true."""
        return DisplacementObservations(
            self.points[mask], self.displacements[mask], self.information[mask], self.edge_bias[mask]
        )


@dataclass(frozen=True)
class FieldFit:
    """The posterior over the displacement field."""

    geometry: Geometry
    """The posterior mean."""
    covariance: np.ndarray
    """Of the Legendre coefficients, x terms first."""
    degree: int
    edge_bias_px: float
    """The estimated dilation of bright regions, a nuisance parameter."""

    def predict_covariance(self, points: np.ndarray) -> np.ndarray:
        """Return the (n, 2, 2) covariance of the displacement at (n, 2) photo points, assuming that the model holds."""
        terms = evaluate_terms(*self.geometry.evaluate_polynomials(points, self.degree))
        axis_blocks = self.covariance.reshape(2, terms.shape[1], 2, -1).swapaxes(1, 2)
        return np.moveaxis(np.vecdot(terms @ axis_blocks, terms), -1, 0)

    @cached_property
    def typical_uncertainty(self) -> float:
        """The 90th percentile of the predicted RMS error over the visible source, in photo pixels."""
        points = self.geometry.get_visible_points(16)
        if not len(points):
            return np.inf
        variances = np.trace(self.predict_covariance(points), axis1=1, axis2=2)
        return float(np.sqrt(np.quantile(np.abs(variances), _UNCERTAINTY_QUANTILE)))


def fit_field(
    geometry: Geometry, observations: DisplacementObservations, iteration_count: int = 3, degree: int = MAX_DEGREE
) -> FieldFit:
    """Fit the displacement field to `observations`.

    Args:
        geometry: Supplies the homography and the domain. Its own field is replaced, not updated.
        observations: Displacements relative to that homography.
        iteration_count: IRLS iterations. The first has unit weights and the default prior variances.
        degree: The total degree of the field, from 2 to `MAX_DEGREE`.
    """
    prior = build_prior(geometry, degree)
    y_degrees, x_degrees = list_term_degrees(degree)
    product_basis_x, product_basis_y = geometry.evaluate_polynomials(observations.points, 2 * degree)
    basis_x, basis_y = product_basis_x[: degree + 1], product_basis_y[: degree + 1]
    information, edge_bias = observations.information, observations.edge_bias
    # Shape (target or edge bias, axis, point).
    values = np.stack([observations.displacements, edge_bias])
    information_vectors = np.stack([(information[:, axis] * values) @ (1, 1) for axis in (0, 1)], axis=1)

    variances = np.ones(len(prior.groups))
    weights = np.ones(len(observations.points))
    coefficients, edge_bias_px = np.zeros((2, MAX_DEGREE + 1, MAX_DEGREE + 1)), 0.0
    for iteration in range(iteration_count):
        if iteration:
            predicted = evaluate_series(coefficients[:, : degree + 1, : degree + 1], basis_x, basis_y)
            weights = _compute_robust_weights(
                observations.displacements - predicted - edge_bias_px * edge_bias, information
            )
        xx, xy, yy = (
            _expand_gram_matrix((product_basis_y * (weights * information[:, i, j])) @ product_basis_x.T)
            for i, j in ((0, 0), (0, 1), (1, 1))
        )
        normal_matrix = prior.modes.T @ np.block([[xx, xy], [xy, yy]]) @ prior.modes
        weighted_vectors = information_vectors * weights
        moments = ((weighted_vectors[:, :, None] * basis_y) @ basis_x.T)[..., y_degrees, x_degrees]
        right_hand_side, bias_coupling = moments.reshape(2, -1) @ prior.modes

        # The edge bias is one more unknown: eliminate it by its Schur complement, and back-substitute below.
        bias_right_hand_side, bias_information = weighted_vectors.reshape(2, -1) @ edge_bias.T.ravel()
        bias_information += 1 / _EDGE_BIAS_SIGMA_PX**2
        normal_matrix -= np.outer(bias_coupling, bias_coupling / bias_information)
        right_hand_side -= bias_coupling * (bias_right_hand_side / bias_information)

        for _ in range(2 if iteration else 1):
            # SciPy's triangular solvers are faster, but not by enough to repay their import in every worker.
            mode_covariance = np.linalg.inv(normal_matrix + np.diag(1 / variances))
            amplitudes = mode_covariance @ right_hand_side
            if iteration:
                variances = _update_variances(prior, amplitudes, 1 - mode_covariance.diagonal() / variances)
        coefficients[:, y_degrees, x_degrees] = (prior.modes @ amplitudes).reshape(2, -1)
        edge_bias_px = float((bias_right_hand_side - bias_coupling @ amplitudes) / bias_information)
    covariance = prior.modes @ mode_covariance @ prior.modes.T
    return FieldFit(replace(geometry, coefficients=coefficients), covariance, degree, edge_bias_px)


def recenter_geometry(geometry: Geometry) -> Geometry | None:
    """Return nearly the same mapping, expressed with its best-fit homography and a recomputed domain.

    Returns:
        None if that homography is not a plausible camera view.
    """
    if (homography := geometry.fit_homography()) is None:
        return None
    if (planar := Geometry.from_homography(homography, geometry.photo_size, geometry.source_size)) is None:
        return None
    points = geometry.get_visible_points()
    error_px = _RECENTERING_ERROR_FRACTION * max(geometry.domain.size)
    observations = DisplacementObservations.from_matches(planar, points, geometry.photo_to_source(points), error_px)
    return fit_field(planar, observations, iteration_count=1, degree=COARSE_DEGREE).geometry


def _compute_robust_weights(residuals: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return Cauchy weights. If the residuals are overdispersed, all weights are reduced by that factor."""
    x, y = residuals.T
    mahalanobis_squared = x * x * information[:, 0, 0] + 2 * x * y * information[:, 0, 1] + y * y * information[:, 1, 1]
    dispersion = max(1.0, float(np.median(mahalanobis_squared)) / _CHI_SQUARED_MEDIAN) if len(residuals) else 1.0
    return 1 / (dispersion + mahalanobis_squared / _CAUCHY_SCALE)


def _update_variances(prior: FieldPrior, amplitudes: np.ndarray, effective_parameters: np.ndarray) -> np.ndarray:
    """Apply MacKay's update per group. A pseudocount of 1 keeps the variance near 1 when the data is weak."""
    squared_amplitudes = np.bincount(prior.groups, amplitudes**2)
    group_variances = (squared_amplitudes + 1) / (np.bincount(prior.groups, effective_parameters) + 1)
    group_variances[0] = 1
    return np.minimum(group_variances[prior.groups], prior.max_scales**2)


def _expand_gram_matrix(moments: np.ndarray) -> np.ndarray:
    """Return the weighted sum of each product of two terms, from the sums of single terms up to twice the degree.

    There are far fewer such `moments` than pairs of terms.
    """
    linearization, indices = _make_product_linearization(len(moments) // 2)
    return (linearization @ moments @ linearization.T).take(indices)


@lru_cache
def _make_product_linearization(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each product of two Legendre polynomials as a Legendre series, and each pair of terms' flat index."""
    node_values = legendre.legvander(legendre.leggauss(2 * degree + 1)[0], 2 * degree).T
    products = (node_values[: degree + 1, None] * node_values[: degree + 1]).reshape(-1, len(node_values))
    linearization = products @ np.linalg.inv(node_values)
    rows, columns = (np.add.outer(degrees * (degree + 1), degrees) for degrees in list_term_degrees(degree))
    return linearization, rows * len(linearization) + columns
