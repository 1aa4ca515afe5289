"""`uhdm train` with users' networks and losses, with stages, and with saved settings."""

import json
import math
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

from tests.support.models import COMPARISON_CONFIGS
from tests.support.synthetic_datasets import add_pairs, make_scene
from tests.support.training import inject_before_call, read_metrics, read_weights
from uhdm_tools import SplitSettings, TrainSettings, split_dataset, train_model
from uhdm_tools.core.errors import UserError
from uhdm_tools.loading.frame_loader import FrameLoader, unpack_samples
from uhdm_tools.loading.pairs import list_pairs, read_pair
from uhdm_tools.metrics.vgg import Vgg16
from uhdm_tools.models.architectures.fhde2net import resize_image
from uhdm_tools.models.checkpoint import load_model
from uhdm_tools.runtime.distributed import DistributedContext
from uhdm_tools.training import run_directory
from uhdm_tools.training.losses import MultiScaleLoss, UserLoss
from uhdm_tools.training.step import TrainStep
from uhdm_tools.workflow.recipe import read_recipe

USER_CODE = """
from torch import nn

class MyNet(nn.Module):
    size_multiple = 2
    training_defaults = {"crop_size": 18, "loss": "l1"}

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 1), nn.BatchNorm2d(width), nn.Dropout(0.1), nn.Conv2d(width, 3, 1)
        )

    def forward(self, x):
        output = x + 0.1 * self.layers(x)
        return [output, nn.functional.avg_pool2d(output, 2)]

def charbonnier(prediction, target, epsilon):
    return ((prediction - target).square() + epsilon).sqrt().mean()
"""
USER_OPTIONS = ("--model", "mynet.py:MyNet", "--loss", "mynet.py:charbonnier")
SMALL_RUN = ("--model", "dmcnn", "--model-config", "width=2", "--model-config", "depth=1", "--crop", 16)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Four training pairs, which give two steps per epoch, and one test pair."""
    root = tmp_path_factory.mktemp("dataset")
    add_pairs(root, [make_scene(seed, 80, 64) for seed in range(5)])
    split_dataset(SplitSettings(dataset=root, test=1))
    return root


@pytest.fixture(autouse=True)
def use_project_directory(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UHDM_DATASET", str(dataset))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(run_directory, "plot_curves", lambda history: Figure((0.1, 0.1)))
    Path("mynet.py").write_text(USER_CODE)


def test_user_network_with_batch_norm_and_dropout_resumes_exactly_and_only_when_named(uhdm):
    arguments = ("train", *USER_OPTIONS, "--model-config", "width=4", "--loss-config", "epsilon=1e-6")
    result = uhdm(*arguments, "--steps", 5)
    assert "18 px crops" in result.stderr
    assert "--checkpoint runs/MyNet/last.pt --model mynet.py:MyNet" in result.stdout.replace("\\", "/")

    uhdm(*arguments, "--steps", 3, "--out", "resumed")
    assert " ".join(USER_OPTIONS) in uhdm("train", "--out", "resumed", ok=False).stderr
    uhdm("train", *USER_OPTIONS, "--steps", 5, "--out", "resumed")
    expected, resumed = (load_model(f"{out}/last.pt", "mynet.py:MyNet").module for out in ("runs/MyNet", "resumed"))
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert resumed.layers[1].num_batches_tracked == 5


def test_module_instance_receives_the_trained_weights():
    module = nn.Conv2d(3, 3, 1)
    initial_weight = module.weight.detach().clone()
    summary = train_model(TrainSettings(model=module, loss=nn.MSELoss(), crop=32, steps=2))
    assert not module.weight.equal(initial_weight)
    assert module.weight.equal(load_model(summary.checkpoint, nn.Conv2d(3, 3, 1)).module.weight)


def test_skipped_step_does_not_corrupt_running_statistics():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    model[0].bias.data.fill_(math.inf)
    train_step = TrainStep(model, MultiScaleLoss(), DistributedContext(torch.device("cpu")), torch.float32)
    assert math.isnan(float(train_step.train_batch(torch.zeros(2, 2, 8, 8, 3, dtype=torch.uint8), 1e-3)))
    assert not model[1].running_mean.any()


@pytest.mark.parametrize(
    ("loss", "expected_message"),
    [
        (nn.L1Loss(reduction="none"), r"L1Loss returned shape \(1, 3, 4, 4\)"),
        (lambda prediction, target: target.mean(), "without a gradient"),
        (lambda prediction: 0, "failed: TypeError"),
    ],
)
def test_invalid_loss_is_reported(loss, expected_message):
    with pytest.raises(UserError, match=expected_message):
        UserLoss(loss, {})(torch.zeros(1, 3, 4, 4, requires_grad=True), torch.zeros(1, 3, 4, 4))


def test_recipe_sets_config_fields_and_is_validated():
    Path("recipe.toml").write_text('[train]\nmodel = "mbcnn-light"\nmodel_config = {dct_size = 4}\n')
    assert read_recipe(Path("recipe.toml"))["train"].model_overrides == {"dct_size": 4}
    Path("recipe.toml").write_text('[train]\nmodel = "mbcnn-lite"\n')
    with pytest.raises(UserError, match="no model named 'mbcnn-lite'"):
        read_recipe(Path("recipe.toml"))


def test_existing_run_resumes_with_its_saved_settings(uhdm, tmp_path, monkeypatch):
    arguments = ("train", *SMALL_RUN, "--seed", 3, "--batch", 1, "--accumulate", 2)
    uhdm(*arguments, "--epochs", 2, "--out", "expected")
    uhdm(*arguments, "--steps", 1, "--out", "run")
    monkeypatch.delenv("UHDM_DATASET")
    assert "already ended" in uhdm("train", "--out", "run").stdout
    result = json.loads(uhdm("train", "--out", "run", "--epochs", 2, "--json").stdout)
    assert (result["steps"], result["new_steps"], result["test"]["pair_count"]) == (4, 3, 1)
    assert read_weights(tmp_path / "run").equal(read_weights(tmp_path / "expected"))
    assert "--seed 3, not 0" in uhdm("train", "--out", "run", "--seed", 0, ok=False).stderr
    assert "width=2, not 4" in uhdm("train", "--out", "run", "--model-config", "width=4", ok=False).stderr


def test_best_checkpoint_without_last_checkpoint_is_never_replaced(uhdm):
    arguments = ("train", *SMALL_RUN, "--steps", 1, "--keep-best", "--out", "run")
    uhdm(*arguments)
    best_bytes = Path("run/best.pt").read_bytes()
    Path("run/last.pt").unlink()
    assert "would replace" in uhdm(*arguments, ok=False).stderr
    assert Path("run/best.pt").read_bytes() == best_bytes


def test_fhde2net_trains_each_stage_and_resumes_inside_one(tmp_path, monkeypatch):
    torch.save(Vgg16(3).state_dict(), "vgg.pth")
    settings = {"model": "fhde2net", "model_config": COMPARISON_CONFIGS["fhde2net"], "vgg_weights": "vgg.pth"}
    settings |= {"crop": 16, "steps": 2, "keep_best": True, "batch": 1, "precision": "fp32"}
    summary = train_model(TrainSettings(out="expected", **settings))
    assert [row["step"] for row in read_metrics(tmp_path / "expected") if row["val_psnr"]] == ["2", "4", "6"]
    assert (summary.best_step, load_model(summary.checkpoint).stage) == (6, "detail")

    inject_before_call(monkeypatch, TrainStep, "train_batch", 3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_model(TrainSettings(out="resumed", **settings))
    unfinished = load_model("resumed/last.pt")
    assert unfinished.stage == "local"
    train_model(TrainSettings(out="resumed"))
    assert read_weights(tmp_path / "resumed").equal(read_weights(tmp_path / "expected"))
    final_weights = load_model("resumed/last.pt").state_dict()
    changed = {key[:3] for key, value in unfinished.state_dict().items() if not value.equal(final_weights[key])}
    assert changed == {"lrn", "fdn", "frn"}


def test_frame_loader_locates_each_crop_in_its_reduced_frame(dataset):
    pair = list_pairs(dataset, "train")[0]
    crops, thumbnails, boxes = unpack_samples(next(FrameLoader([pair], 24).iter_batches(16, 2, seed=0)), 24)
    frames = torch.from_numpy(np.stack(read_pair(pair)))
    for crop, box in zip(crops, boxes, strict=True):
        left, top, right, bottom = (box * torch.tensor([80, 64, 80, 64])).round().int()
        assert crop.equal(frames[:, top:bottom, left:right])
    expected = resize_image(frames.permute(0, 3, 1, 2).float(), 24, 24).permute(0, 2, 3, 1)
    torch.testing.assert_close(thumbnails[0].float(), expected, atol=1, rtol=0)
