"""Tile shift estimates on degenerate content."""

import cv2
import numpy as np
import pytest

from tests.support.tile_correlation import translate_image
from uhdm_tools.registration.shift_estimation import estimate_tile_shifts


def test_straight_edge_gives_no_information_along_its_tangent():
    step = np.where(np.add.outer(np.arange(96), 2 * np.arange(96)) < 144, 40, 200).astype(np.float32)
    edge = cv2.GaussianBlur(step, (0, 0), 1.5)
    noisy = edge + np.random.default_rng(0).normal(0, 1, edge.shape).astype(np.float32)
    comparison = estimate_tile_shifts(noisy, edge, np.ones((5, 5), bool), 32, 16)
    tangential, normal = np.linalg.eigvalsh(comparison.information[2, 2])
    assert tangential < 0.002 * normal


def test_clipped_shadows_do_not_bias_adjacent_tiles():
    rng = np.random.default_rng(0)
    texture = cv2.GaussianBlur(rng.normal(128, 30, (160, 320)).astype(np.float32), (0, 0), 1.5)
    photo = translate_image(texture, -0.3, 0) + rng.normal(0, 1, texture.shape).astype(np.float32)
    texture[:, 80:] *= 0.1
    photo[:, 80:] = 0
    comparison = estimate_tile_shifts(photo, texture, np.ones((9, 19), bool), 32, 16)
    assert np.median(comparison.shift[:, :3, 0]) == pytest.approx(0.3, abs=0.08)
