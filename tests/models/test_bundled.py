"""The bundled weights, on an image from the simulator, whose code they were not trained with."""

import numpy as np
import pytest
from PIL import Image

from tests.support.synthetic_datasets import make_scene
from uhdm_tools import SimulateSettings, simulate_photos
from uhdm_tools.imaging.discovery import find_images
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.loading.color_space import get_output_color_space
from uhdm_tools.metrics.psnr_ssim import compute_psnr
from uhdm_tools.models.bundled import DEFAULT_CHECKPOINT_PATH
from uhdm_tools.models.checkpoint import load_checkpoint


def test_checkpoint_is_small_and_keeps_the_input_color_space():
    assert DEFAULT_CHECKPOINT_PATH.stat().st_size <= 8 * 10**6
    assert get_output_color_space(load_checkpoint("default").training) == "input"


def test_restore_without_options_reduces_moire_and_keeps_the_color(uhdm, tmp_path):
    (tmp_path / "sources").mkdir()
    Image.new("RGB", (160, 90), (160, 160, 160)).save(tmp_path / "sources/gray.png")
    options = {"framing": "fill", "moire": "strong", "screens": "lg-27ul650", "scale": 0.1, "workers": 1}
    simulate_photos(SimulateSettings(sources=tmp_path / "sources", out=tmp_path / "photos", **options))
    (photo_path,) = find_images(tmp_path / "photos").paths
    uhdm("restore", photo_path)
    photo = read_photo(photo_path).astype(float)
    restored = read_photo(photo_path.with_name(f"{photo_path.stem}-restored.png")).astype(float)
    assert np.diff(restored, axis=1).std() < 0.6 * np.diff(photo, axis=1).std()
    assert restored.mean((0, 1)) == pytest.approx(photo.mean((0, 1)), abs=2)


def test_clean_image_is_preserved(uhdm, tmp_path):
    image = make_scene(0, 160, 120)
    Image.fromarray(image).save(tmp_path / "clean.png")
    uhdm("restore", tmp_path / "clean.png")
    assert compute_psnr(read_photo(tmp_path / "clean-restored.png"), image) > 34
