"""`Restorer` and its engines. Tiled inference must give the untiled result."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from tests.support.models import build_narrow_model, make_test_image, randomize_weights
from tests.support.official_esdnet import OfficialESDNet, predict_official
from uhdm_tools.metrics.psnr_ssim import compute_psnr
from uhdm_tools.models.architectures.esdnet import tiled as esdnet_tiled
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import load_model
from uhdm_tools.models.engines.eager import EagerEngine, predict_untiled
from uhdm_tools.models.engines.tiled import TiledEngine
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.models.tiling import LazyFeatureMap, Tiler
from uhdm_tools.runtime.out_of_memory import InsufficientMemoryError


def build_random_model(name):
    return randomize_weights(build_narrow_model(name))


def convert_to_batch(image):
    return torch.tensor(image).permute(2, 0, 1)[None] / 255


def convert_to_image(batch):
    return batch[0].permute(1, 2, 0).clamp(0, 1).numpy()


def predict_expected(model, image):
    return convert_to_image(predict_untiled(model, convert_to_batch(image)))


@pytest.mark.parametrize(
    "name", ["esdnet", "esdnet-l", "esdnet-a", "esdnet-b", "esdnet-tiny", "mbcnn-sam", "mbcnn-nddt"]
)
def test_tiled_prediction_matches_untiled(name):
    model = build_random_model(name)
    image = make_test_image(141, 203)
    expected = predict_expected(model, image)
    assert expected.std() > 0.01
    assert ((expected > 0) & (expected < 1)).mean() > 0.3
    np.testing.assert_allclose(Restorer(model, tile=30).predict(image), expected, atol=1e-5)


def test_tiled_prediction_matches_untiled_when_sam_branch_is_recomputed(monkeypatch):
    monkeypatch.setattr(esdnet_tiled, "MAX_STORED_BRANCH_BYTES", 0)
    model = build_random_model("esdnet-l")
    image = make_test_image(141, 203)
    np.testing.assert_allclose(Restorer(model, tile=30).predict(image), predict_expected(model, image), atol=1e-5)


def test_tiled_prediction_adds_global_residual():
    image = make_test_image(41, 67)
    identity = build_model("esdnet-tiny", global_residual=True)
    np.testing.assert_array_equal(Restorer(identity, tile=24).restore(image), image)


@pytest.mark.parametrize("thread_count", [1, 4])
def test_tiler_can_overwrite_the_input_of_a_convolution(thread_count):
    x = torch.rand(1, 2, 50, 70)
    layer = torch.nn.Conv2d(2, 2, 5, padding=2).requires_grad_(False)
    expected = layer(x)
    feature_map = LazyFeatureMap.from_tensor(x)
    Tiler(8, thread_count).store(feature_map.convolve(layer), out=feature_map)
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("engine_class", [EagerEngine, TiledEngine])
def test_engine_runs_a_batch(engine_class):
    model = build_random_model("esdnet")
    images = torch.randint(0, 256, (2, 3, 37, 45), dtype=torch.uint8)
    out = torch.empty(images.shape)
    with torch.inference_mode():
        engine_class(model, torch.device("cpu")).run(images, out, torch.neg)
    for image, output in zip(images.split(1), out.split(1), strict=True):
        torch.testing.assert_close(output, -predict_untiled(model, image / 255))


def test_engine_selection_depends_on_image_size_and_tile_argument():
    model = build_narrow_model("esdnet-tiny")
    assert isinstance(Restorer(model).select_engine(64, 64), EagerEngine)
    assert isinstance(Restorer(model).select_engine(2160, 3840), TiledEngine)
    assert isinstance(Restorer(model, tile=24).select_engine(64, 64), TiledEngine)


@pytest.mark.parametrize("name", ["esdnet", "mbcnn"])
def test_insufficient_memory_is_reported_before_inference(monkeypatch, name):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    with pytest.raises(InsufficientMemoryError, match="1200 x 1000"):
        Restorer(build_narrow_model(name)).restore(np.zeros((1000, 1200, 3), np.uint8))


@pytest.mark.parametrize("tile_size", [None, 24])
@pytest.mark.parametrize("name", ["esdnet", "mbcnn"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 300), (32, 32)])
def test_restore_accepts_any_image_size(name, shape, tile_size):
    model = build_random_model(name)
    image = make_test_image(*shape)
    restored = Restorer(model, tile=tile_size).restore(image)
    assert restored.dtype == np.uint8
    np.testing.assert_allclose(restored, predict_expected(model, image) * 255, atol=0.501)


@pytest.mark.parametrize("tile_size", [None, 128])
def test_prediction_matches_official_inference_with_padding_in_fp32_and_bf16(tmp_path, tile_size):
    official = randomize_weights(OfficialESDNet())
    image = make_test_image(67, 101)
    expected = convert_to_image(predict_official(official, convert_to_batch(image)))
    torch.save(official.state_dict(), tmp_path / "official.pth")
    model = load_model(tmp_path / "official.pth")
    np.testing.assert_allclose(Restorer(model, tile=tile_size).predict(image), expected, atol=1e-4)
    assert 45 < compute_psnr(Restorer(model, dtype=torch.bfloat16, tile=tile_size).predict(image), expected) < 90


@pytest.mark.parametrize("name", ["esdnet-tiny", "mbcnn"])
def test_tiles_stay_on_the_model_device(name):
    """torch rejects a mix of CPU and meta tensors, as it does a mix of CPU and GPU tensors."""
    image = LazyFeatureMap.from_tensor(torch.empty(1, 3, 32, 32, device="meta"))
    prediction = build_random_model(name).to("meta").forward_tiled(image, Tiler(24))
    assert prediction.read(image.bounds).is_meta


def test_restore_does_not_modify_model_image_or_thread_count():
    model = build_random_model("esdnet-tiny").train()
    image = make_test_image(40, 40)
    thread_count = torch.get_num_threads()
    Restorer(model, dtype=torch.bfloat16, tile=24).restore(image)
    assert model.training
    assert model.get_dtype() == torch.float32
    assert torch.get_num_threads() == thread_count
    np.testing.assert_array_equal(image, make_test_image(40, 40))
