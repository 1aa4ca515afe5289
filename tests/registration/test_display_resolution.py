"""The displayed size of a source is measured from the screen's pixel grid."""

import cv2
import numpy as np
import pytest

from tests.support.capture_session import CaptureSession
from tests.support.synthetic_datasets import make_scene
from uhdm_tools.geometry.box import Box
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.imaging.write import write_image
from uhdm_tools.registration.display_resolution import has_detail_beyond_display, measure_display_size

SIZE = (800, 600)
IDENTITY = Geometry(SIZE, SIZE, np.eye(3), Box(0, 0, *SIZE))


@pytest.fixture(scope="module")
def source():
    texture = np.random.default_rng(0).normal(0, 12, (*SIZE[::-1], 1))
    return np.clip(make_scene(1, *SIZE) // 2 + 60 + texture, 0, 255).astype(np.uint8)


def add_grid(rgb, pitch, geometry=IDENTITY):
    source_points = geometry.photo_to_source(np.indices(SIZE).T)
    grid = 1 + 0.15 * np.cos(2 * np.pi * source_points / pitch).sum(axis=2)
    return np.clip(rgb * grid[..., None], 0, 255).astype(np.uint8)


def test_grid_of_a_coarse_screen_gives_the_displayed_size(source):
    displayed = cv2.resize(source, (240, 180), interpolation=cv2.INTER_AREA)
    panel = cv2.resize(displayed, SIZE, interpolation=cv2.INTER_CUBIC)
    roll = cv2.getRotationMatrix2D((400, 300), 3, 0.9)
    photo = cv2.warpAffine(panel, roll, SIZE, flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    geometry = Geometry(SIZE, SIZE, np.vstack([roll, (0, 0, 1)]), Box(0, 0, *SIZE))
    photo = add_grid(photo, 800 / 240, geometry)
    size = measure_display_size(photo, source, geometry)
    assert size == pytest.approx((240, 180), rel=0.01)
    assert not has_detail_beyond_display(photo, source, geometry, size)


def test_defocus_is_not_a_coarse_screen(source):
    assert measure_display_size(cv2.GaussianBlur(source, (0, 0), 2), source, IDENTITY) is None


def test_grid_in_the_source_is_not_a_screen(source):
    table = add_grid(source, 7)
    assert measure_display_size(table, table, IDENTITY) is None


def test_axis_aligned_moire_is_refuted_by_fine_detail(source):
    photo = add_grid(source, 7)
    assert has_detail_beyond_display(photo, source, IDENTITY, (800 // 7, 600 // 7))


def test_align_reduces_the_ground_truth_to_an_unknown_screen(tmp_path):
    session = CaptureSession(tmp_path)
    write_image(session.sources_directory / "scene.png", make_scene(4, 1440, 810))
    session.simulate(screens=("philips-243s7",), framing="fill", moire="strong")
    (row,) = session.align().rows
    ((_, annotation),) = session.read_annotated_rows()
    label, size, _ = row.gt_detail.split()
    assert (row.status, label) == ("keep", "measured")
    assert tuple(map(int, size.split("x"))) == pytest.approx(annotation.placement.size, rel=0.01)
