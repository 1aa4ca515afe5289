"""A mirrored photo fails with that cause named."""

import cv2

from tests.support.capture_session import CaptureSession
from tests.support.synthetic_datasets import make_scene
from uhdm_tools.imaging.write import write_image


def test_mirrored_photo_names_its_source(tmp_path):
    session = CaptureSession(tmp_path)
    scene = make_scene(4, 640, 360)
    write_image(session.sources_directory / "scene.png", scene)
    write_image(session.photos_directory / "mirrored.jpg", cv2.flip(scene, 1))
    (row,) = session.align().rows
    assert (row.status, row.fault) == ("failed", "no-source")
    assert "mirror image of scene.png" in row.reason
