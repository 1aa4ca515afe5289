"""Period detection, and registration of periodic patterns."""

import cv2
import numpy as np
import pytest

from tests.support.patterns import make_grid_pattern
from uhdm_tools.geometry.homography import project_points
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.periodic_patterns import find_correlation_peak, find_periods
from uhdm_tools.registration.pyramid import Pyramid


def test_find_periods_returns_shortest_periods_of_grid():
    assert set(find_periods(Pyramid(make_grid_pattern(30, 6)[..., 2]))) == {30, -30, 30j, -30j}


def test_single_edge_or_blob_has_no_periods():
    edge = np.where(np.indices((540, 960))[0] < 270, 40, 200)
    blob = cv2.circle(np.full((540, 960), 100, np.uint8), (350, 270), 20, 250, -1)
    assert find_periods(Pyramid(edge)) == []
    assert find_periods(Pyramid(blob)) == []


def test_shortest_period_is_found_when_moire_reinforces_a_multiple():
    pattern = make_grid_pattern(30, 0)[..., 2].astype(np.float32)
    y, x = np.indices(pattern.shape) * (2 * np.pi * 4 / 90)
    moire = np.sin(x) + np.sin(y)
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=pattern.shape), (0, 0), 3)
    observed = pattern + pattern.std() * (0.42 * moire + 0.5 * noise / noise.std())
    assert abs(find_periods(Pyramid(observed))[0]) == 30


@pytest.mark.parametrize("rotation_count", range(4))
def test_correlation_peak_corrects_translation_and_rotation(rotation_count):
    source = cv2.GaussianBlur(np.random.default_rng(0).normal(128, 60, (300, 400)), (0, 0), 1)
    photo = Pyramid(np.rot90(source[40:240, 130:330], -rotation_count).copy())
    wrong_homography = np.array([[1, 0, 100], [0, 1, 50], [0, 0, 1.0]])
    geometry = Geometry.from_homography(wrong_homography, photo.size, (400, 300))
    peak = find_correlation_peak(photo, Pyramid(source), geometry)
    x, y = project_points(peak.correction @ geometry.homography, np.array([20, 70])).round().astype(int)
    assert peak.peak_ratio > 5
    assert source[y, x] == pytest.approx(photo.get_level(0)[70, 20], abs=1e-3)
