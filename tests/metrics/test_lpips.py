"""LPIPS. The expected values are those of the `lpips` package 0.1.4, on torchvision's networks."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from tests.support.models import write_seeded_alexnet
from uhdm_tools.metrics import vgg
from uhdm_tools.metrics.lpips import load_alexnet_lpips, load_vgg_lpips

CPU = torch.device("cpu")


@pytest.fixture
def image_pair():
    generator = np.random.RandomState(0)
    ground_truth = generator.randint(0, 256, (12, 17, 3)).repeat(8, 0).repeat(8, 1).astype(np.uint8)
    output = ground_truth / 255 + generator.normal(0, 0.2, ground_truth.shape)
    return output.astype(np.float32), ground_truth


def test_seeded_alexnet_matches_lpips_package(tmp_path, image_pair):
    lpips = load_alexnet_lpips(write_seeded_alexnet(tmp_path / "alexnet.pth"), CPU, download=False)
    assert lpips(*image_pair) == pytest.approx(0.03246811, abs=1e-6)


def test_pretrained_vgg16_matches_lpips_package(image_pair):
    weights_path = try_to_load_from_cache(vgg.HUB_REPOSITORY, "model.safetensors", revision=vgg.HUB_REVISION)
    if not isinstance(weights_path, str):
        pytest.skip("VGG16 has not been downloaded")
    assert load_vgg_lpips(Path(weights_path), CPU)(*image_pair) == pytest.approx(0.53416544, abs=1e-5)
