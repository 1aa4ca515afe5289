"""`realign_pair` on arrays with a known misalignment or pattern."""

import numpy as np
import pytest

from tests.support.synthetic_datasets import make_scene
from tests.support.tile_correlation import translate_image
from uhdm_tools.importing.realignment import realign_pair


def test_textureless_pair_is_unmeasurable():
    ground_truth = np.full((300, 400, 3), 128, np.uint8)
    photo = (ground_truth + np.random.default_rng(0).integers(0, 6, ground_truth.shape)).astype(np.uint8)
    realignment = realign_pair(photo, ground_truth)
    assert realignment.before.error_px is None
    assert realignment.ground_truth is None


def test_translated_pair_is_corrected():
    ground_truth = make_scene(8, 640, 480)
    photo = translate_image(ground_truth, 3, -4)
    realignment = realign_pair(photo, ground_truth)
    assert realignment.before.error_px == pytest.approx(5, abs=0.2)
    assert np.abs(realignment.crop.crop(realignment.ground_truth.astype(int) - photo)).mean() < 0.5


def test_aligned_pair_is_not_resampled():
    ground_truth = make_scene(8, 640, 480)
    assert realign_pair(ground_truth, ground_truth).ground_truth is None


def test_moire_strength_is_the_rms_of_the_pattern():
    ground_truth = make_scene(9, 640, 480) // 2 + 64
    sinusoid = np.sin(np.add.outer(np.arange(480) * 0.4, np.arange(640) * 0.7))[..., None]

    def measure_strength(amplitude):
        photo = (ground_truth + amplitude * sinusoid).round().astype(np.uint8)
        return realign_pair(photo, ground_truth).before.moire_strength

    assert measure_strength(2) < 3
    assert measure_strength(20) == pytest.approx(20 / 2**0.5, rel=0.3)
