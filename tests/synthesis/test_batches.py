"""The stream of synthetic batches, and the JPEG model."""

import io
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.synthetic_datasets import make_scene
from uhdm_tools.synthesis import source_bank
from uhdm_tools.synthesis.batches import SyntheticSource
from uhdm_tools.synthesis.jpeg import JpegCodec
from uhdm_tools.synthesis.parameters import CLEAN_FRACTION

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    Image.fromarray(make_scene(0, 200, 150)).save(directory / "large.png")
    Image.fromarray(make_scene(1, 90, 70)).save(directory / "smaller than a crop.jpg")
    return SyntheticSource([directory], CPU)


def take_batches(source, count, *, crop_size=32, batch_size=4, seed=0, **options):
    return torch.stack(list(islice(source.iter_batches(crop_size, batch_size, seed, **options), count)))


def test_batches_depend_only_on_the_seed_and_their_index(source):
    batches = take_batches(source, 4)
    assert (batches.shape, batches.dtype) == ((4, 4, 2, 32, 32, 3), torch.uint8)
    assert torch.equal(take_batches(source, 2, start=2), batches[2:])
    assert not torch.equal(batches[0], batches[1])
    assert not torch.equal(take_batches(source, 4, seed=1), batches)


def test_shards_of_all_ranks_make_up_the_batch(source):
    shards = [take_batches(source, 3, rank=rank, world_size=2) for rank in range(2)]
    difference = torch.cat(shards, dim=1).float() - take_batches(source, 3)
    assert difference.abs().mean() < 0.01  # Kernels round differently for different batch sizes.


def test_photos_have_moire_but_the_tones_of_their_targets(source):
    photos, targets = take_batches(source, 1, crop_size=72, batch_size=128)[0].float().unbind(1)
    residuals = photos - targets
    is_clean = (residuals == 0).flatten(1).all(1)
    assert is_clean.float().mean() == pytest.approx(CLEAN_FRACTION, abs=0.1)
    assert residuals[~is_clean].std((1, 2, 3)).median() > 5
    assert residuals[~is_clean].mean((1, 2)).abs().median() < 0.7


def test_source_bank_reduces_images_to_its_memory_budget(monkeypatch):
    monkeypatch.setattr(source_bank, "MEMORY_BYTES", 100_000)
    bank = source_bank.SourceBank([make_scene(0, 400, 300), np.zeros((1, 1, 3), np.uint8)], 2, CPU)
    assert 40_000 < len(bank.values) <= 100_000
    assert bank.sample_crops(np.random.default_rng(0), 16, 48).shape == (16, 3, 48, 48)


@pytest.mark.parametrize("quality", [30, 75])
def test_jpeg_model_matches_libjpeg(quality):
    image = np.clip(make_scene(0, 96, 80) + np.random.default_rng(0).normal(0, 12, (80, 96, 1)), 0, 255).astype("u1")
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=quality, subsampling="4:2:0")
    expected = np.asarray(Image.open(buffer), np.float32)
    decoded = JpegCodec()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255, torch.tensor([float(quality)]))
    decoded = decoded[0].permute(1, 2, 0).clamp(0, 1).numpy() * 255
    assert np.abs(decoded - expected).mean() < 0.25 * np.abs(image - expected).mean()
