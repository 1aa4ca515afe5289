"""Properties of `Geometry`."""

import json

import numpy as np
import pytest
from hypothesis import given

from tests.support.random_geometry import PHOTO_SIZE, SOURCE_SIZE, geometries
from uhdm_tools.geometry.mapping import Geometry


@given(geometries())
def test_source_to_photo_inverts_photo_to_source(geometry):
    points = geometry.get_visible_points()
    assert np.abs(geometry.source_to_photo(geometry.photo_to_source(points)) - points).max() < 1e-4


@given(geometries())
def test_json_round_trip_preserves_mapping(geometry):
    loaded = Geometry.from_json(json.loads(json.dumps(geometry.as_json())))
    points = geometry.get_visible_points()
    assert np.abs(loaded.photo_to_source(points) - geometry.photo_to_source(points)).max() < 1e-4


@pytest.mark.parametrize(
    "homography",
    [
        pytest.param([[-1, 0, 800], [0, 1, 0], [0, 0, 1]], id="mirrored"),
        pytest.param([[1, 0, 5000], [0, 1, 0], [0, 0, 1]], id="outside-source"),
        pytest.param([[1, 0, 0], [0, 0.2, 0], [0, 0, 1]], id="edge-on"),
        pytest.param([[np.nan, 0, 0], [0, 1, 0], [0, 0, 1]], id="not-finite"),
    ],
)
def test_from_homography_rejects_implausible_view(homography):
    assert Geometry.from_homography(np.array(homography, float), PHOTO_SIZE, SOURCE_SIZE) is None
