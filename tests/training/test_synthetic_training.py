"""`uhdm train` with synthetic pairs and with several datasets."""

import shutil

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from tests.support.synthetic_datasets import make_scene
from tests.support.training import build_small_esdnet
from uhdm_tools import TrainSettings, UserError, train_model
from uhdm_tools.models.checkpoint import load_checkpoint, load_model, save_checkpoint
from uhdm_tools.training import run_directory
from uhdm_tools.training.step import TrainStep


def write_flat_pairs(directory, level):
    directory.mkdir(parents=True)
    for name in ("0000_moire", "0000_gt", "0001_moire", "0001_gt"):
        Image.new("RGB", (40 + level, 40), (level,) * 3).save(directory / f"{name}.png")


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_directory, "plot_curves", lambda history: Figure((0.1, 0.1)))
    (tmp_path / "clean").mkdir()
    Image.fromarray(make_scene(0, 120, 90)).save("clean/scene.png")
    for directory, level in (("first/train", 10), ("first/test", 20), ("second/train", 200)):
        write_flat_pairs(tmp_path / directory, level)
    save_checkpoint(tmp_path / "initial.pt", build_small_esdnet())
    defaults = {"init": "initial.pt", "loss": "l1", "crop": 32, "steps": 4, "device": "cpu", "out": "run"}
    return lambda **options: train_model(TrainSettings(**defaults | options))


@pytest.mark.parametrize("options", [{}, {"dataset": ("first", "second"), "mix": "1,1,2", "augment": True}])
def test_resumed_run_equals_an_uninterrupted_one(train, options):
    expected = load_model(train(synthetic="clean", out="uninterrupted", **options).checkpoint)
    train(synthetic="clean", steps=3, **options)
    summary = train(synthetic="clean", **options)
    assert summary.new_step_count == 1
    assert load_checkpoint(summary.checkpoint).training["output_color_space"] == ("srgb" if options else "input")
    torch.testing.assert_close(load_model(summary.checkpoint).state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_datasets_are_mixed_by_weight_and_the_first_is_scored(train, monkeypatch):
    levels, train_batch = [], TrainStep.train_batch

    def record_batch(self, crops, *arguments, **options):
        levels.append(int(crops.max()))
        return train_batch(self, crops, *arguments, **options)

    monkeypatch.setattr(TrainStep, "train_batch", record_batch)
    summary = train(dataset=("first", "second"), mix=(1, 3))
    assert sorted(levels) == [10, 200, 200, 200]
    assert summary.test.pair_count == 2


def test_test_pair_in_a_later_dataset_is_rejected(train):
    shutil.copytree("first/test", "second/test")
    shutil.copytree("first/test", "third")
    with pytest.raises(UserError, match="is a val or test pair of the first --dataset"):
        train(dataset=("second", "third"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"synthetic": "clean", "mix": "1,2"}, "--mix is 1,2: .* which is 1 in this run"),
        ({"synthetic": "clean", "dataset": "first", "mix": "1,0"}, "one positive weight"),
        ({"synthetic": "absent"}, "--synthetic absent contains no images"),
        ({"synthetic": "clean", "keep_best": True}, "add --dataset"),
    ],
)
def test_invalid_options_are_named(train, options, message):
    with pytest.raises(UserError, match=message):
        train(**options)
