"""The field fit under outliers, extrapolation and edge bias."""

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.coarse_to_fine import register_fine
from uhdm_tools.registration.displacement_field import DisplacementObservations, fit_field
from uhdm_tools.registration.pyramid import Pyramid

NOISE_PX = 0.05


def make_identity_geometry(size):
    return Geometry(size, size, np.eye(3), Box(0, 0, *size))


def test_fit_ignores_outliers_and_error_along_edges():
    rng = np.random.default_rng(0)
    identity = make_identity_geometry((800, 600))
    points = identity.domain.make_grid(30)
    offsets = (points - (400, 300)) / 500
    expected = 4 * offsets * (offsets**2).sum(axis=1, keepdims=True)
    angles = rng.uniform(0, np.pi, len(points))
    normals = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    tangents = normals[:, ::-1] * (1, -1)
    observed = expected + tangents * rng.normal(0, 5, (len(points), 1)) + rng.normal(0, NOISE_PX, points.shape)
    observed[::25] += 6
    information = normals[:, :, None] * normals[:, None] / NOISE_PX**2
    fit = fit_field(identity, DisplacementObservations(points, observed, information, np.zeros_like(observed)))
    assert np.abs(fit.geometry.evaluate_displacement(points) - expected).max() < 0.1


def test_fit_extrapolates_monitor_curvature_beyond_observations():
    def compute_displacement(points):
        offsets = points - (2000, 1500)
        return (offsets - (300, 900)) * np.square(offsets[:, :1] / 2000) * 0.03

    identity = make_identity_geometry((4000, 3000))
    central_points = Box(1200, 900, 1600, 1200).make_grid(30)
    noise = np.random.default_rng(0).normal(0, NOISE_PX, central_points.shape)
    source_points = central_points + compute_displacement(central_points) + noise
    fit = fit_field(identity, DisplacementObservations.from_matches(identity, central_points, source_points, NOISE_PX))
    test_points = Box(400, 400, 3200, 2200).make_grid(9)
    assert np.abs(fit.geometry.evaluate_displacement(test_points) - compute_displacement(test_points)).max() < 1.5


def test_dilation_of_bright_text_is_not_measured_as_displacement():
    title = np.full((750, 1000), 10, np.uint8)
    cv2.putText(title, "Thank you", (60, 430), cv2.FONT_HERSHEY_SIMPLEX, 5.5, 220, 30, cv2.LINE_AA)
    source = cv2.GaussianBlur(title.astype(np.float32), (0, 0), 1)
    photo = 220 * np.sqrt(source / 220) + np.random.default_rng(0).normal(0, 1, title.shape)
    fit = register_fine(Pyramid(photo), Pyramid(source), make_identity_geometry((1000, 750)))
    text_points = np.argwhere(title > 100)[::50, ::-1]
    errors = np.linalg.norm(fit.geometry.photo_to_source(text_points) - text_points, axis=1)
    assert np.quantile(errors, 0.95) < 0.1
