"""A Hypothesis strategy for plausible photo-to-source mappings."""

import cv2
import numpy as np
from hypothesis import strategies as st

from uhdm_tools.geometry.mapping import Geometry

PHOTO_SIZE = (800, 600)
SOURCE_SIZE = (960, 540)


@st.composite
def geometries(draw):
    """Any rotation, a zoom from 0.4 to 1.6, some perspective, and a quadratic displacement field."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    zoom, angle = draw(st.floats(0.4, 1.6)), draw(st.floats(-np.pi, np.pi))
    source_corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * SOURCE_SIZE
    scale_rotation = zoom * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    offsets = source_corners - np.divide(SOURCE_SIZE, 2) + rng.uniform(-30, 30, (4, 2))
    photo_corners = offsets @ scale_rotation + np.divide(PHOTO_SIZE, 2)
    homography = cv2.getPerspectiveTransform(photo_corners.astype(np.float32), source_corners.astype(np.float32))
    geometry = Geometry.from_homography(homography, PHOTO_SIZE, SOURCE_SIZE)
    geometry.coefficients[:, :3, :3] = rng.normal(0, 0.7, (2, 3, 3))
    return geometry
