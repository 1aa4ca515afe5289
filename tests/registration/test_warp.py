"""The crop search, and the warps of a source and of a pyramid."""

import numpy as np
import pytest
from hypothesis import given

from tests.support.random_geometry import PHOTO_SIZE, SOURCE_SIZE, geometries
from uhdm_tools.geometry.box import Box, make_grid_points
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.registration.pyramid import Pyramid
from uhdm_tools.registration.warp import find_largest_crop, warp_source


@given(geometries())
def test_crop_is_inside_source_and_maximal(geometry):
    crop = find_largest_crop(geometry, 0)
    assert geometry.compute_source_margin(crop.make_grid(60)).min() > 0
    x, y, width, height = crop
    for expanded in (
        Box(x - 8, y, width + 8, height),
        Box(x, y - 8, width, height + 8),
        Box(x, y, width + 8, height),
        Box(x, y, width, height + 8),
    ):
        if min(expanded[:2]) >= 0 and (np.add(expanded[:2], expanded.size) <= PHOTO_SIZE).all():
            assert geometry.compute_source_margin(expanded.make_grid(60)).min() < 1 + 2 * geometry.compute_scale()


@given(geometries())
def test_warp_source_follows_geometry(geometry):
    coordinate_image = make_grid_points(*map(np.arange, SOURCE_SIZE)).astype(np.float32)[..., [0, 1, 1]]
    crop = find_largest_crop(geometry, 0, clearance_px=8)
    expected = geometry.photo_to_source(crop.crop(make_grid_points(*map(np.arange, PHOTO_SIZE)))[::9, ::9])
    error = warp_source(coordinate_image, geometry, crop)[::9, ::9, :2] - expected
    assert np.abs(error).max() < 0.08
    assert np.abs(error.mean(axis=(0, 1))).max() < 0.06


def test_warp_source_does_not_alias_detail_above_nyquist():
    stripes = np.zeros((1200, 1600, 3), np.uint8)
    stripes[:, ::2] = 255
    geometry = Geometry.from_homography(np.diag([2.1, 2.1, 1]), (700, 500), (1600, 1200))
    assert warp_source(stripes, geometry, Box(10, 10, 600, 400)).std() < 5


@pytest.mark.parametrize("step", [1, 4, 16])
def test_pyramid_warp_preserves_source_boundary_on_every_level(step):
    geometry = Geometry.from_homography(np.array([[1, 0, -150], [0, 1, -100], [0, 0, 1.0]]), (800, 600), (501, 403))
    xs, ys = np.arange(0, 800, step), np.arange(0, 600, step)
    warped = Pyramid(np.ones((403, 501))).warp(geometry, xs, ys, step, on_black=True)
    centroid = [np.average(xs, weights=warped.sum(axis=0)), np.average(ys, weights=warped.sum(axis=1))]
    assert centroid == pytest.approx([400, 301], abs=0.03 * step)
    assert warped.sum() * step**2 == pytest.approx(501 * 403, rel=0.003)
