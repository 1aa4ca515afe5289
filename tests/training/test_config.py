"""Default hyperparameters, the learning rate schedules that they give, and the recipes in pipelines/."""

from pathlib import Path

import pytest
import torch

from uhdm_tools.models.catalog import build_model
from uhdm_tools.training.config import TrainPhase, resolve_config
from uhdm_tools.training.schedule import Schedule, TrainProgress
from uhdm_tools.training.settings import TrainSettings
from uhdm_tools.workflow.recipe import read_recipe

PIPELINES_DIRECTORY = Path(__file__).parents[2] / "pipelines"
ESDNET = build_model("esdnet-tiny")
MBCNN = build_model("mbcnn", width=4, growth=2)


def make_config(model, protocol="uhdm", **settings):
    return resolve_config(TrainSettings(**settings), model, protocol, world_size=1)


def simulate_schedule(config, val_psnrs=(None,) * 999):
    """Yield the learning rate and the crop size of each one-step epoch, until the schedule ends."""
    schedule = Schedule(config, TrainProgress(), epoch_size=1)
    for val_psnr in val_psnrs:
        if schedule.is_finished:
            return
        yield schedule.learning_rate, schedule.phase.crop_size
        schedule.record_step()
        schedule.progress = schedule.compute_next_epoch(val_psnr)


def test_esdnet_defaults_match_its_paper():
    config = make_config(ESDNET)
    assert (config.loss, config.loss_weight, config.vgg_block, config.max_epochs) == ("perceptual", 1, 3, 150)
    assert config.phases == (TrainPhase(768, 2, 2e-4),)
    assert not config.needs_validation


def test_mbcnn_defaults_match_its_paper():
    config = make_config(MBCNN)
    assert (config.loss, config.loss_weight, config.max_epochs) == ("sobel", 0.25, None)
    assert config.phases == (TrainPhase(128, 16, 1e-4), TrainPhase(256, 4, 1e-5))
    assert config.needs_validation
    assert make_config(MBCNN, "tip2018").phases == (TrainPhase(256, 4, 1e-4),)


def test_warm_restarts_match_the_torch_scheduler():
    optimizer = torch.optim.Adam([torch.zeros(1)], 2e-4)
    reference = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 50, eta_min=1e-6)
    rates = [rate for rate, _ in simulate_schedule(make_config(ESDNET))]
    assert len(rates) == 150
    for rate in rates:
        assert rate == pytest.approx(reference.get_last_lr()[0])
        reference.step()


def test_plateau_halves_every_four_epochs_through_both_phases():
    epochs = list(simulate_schedule(make_config(MBCNN), [20, 21, 21.0005, 21, 21, 22, *[22] * 999]))
    first_phase = [(1e-4, 128)] * 6 + [(1e-4 / 2**reductions, 128) for reductions in range(7) for _ in range(4)]
    second_phase = [(1e-5, 256)] + [(1e-5 / 2**reductions, 256) for reductions in range(4) for _ in range(4)]
    assert epochs == first_phase + second_phase


def test_one_cycle_warms_up_and_decays():
    rates = [rate for rate, _ in simulate_schedule(make_config(ESDNET, schedule="one-cycle", steps=200))]
    assert len(rates) == 200
    assert rates[0] == pytest.approx(2e-5)
    assert rates.index(max(rates)) == 9
    assert rates[-1] < 2e-6


@pytest.mark.parametrize("protocol", ["uhdm", "fhdmi", "tip2018", "lcdmoire"])
def test_benchmark_pipeline_matches_the_defaults(protocol):
    stages = read_recipe(PIPELINES_DIRECTORY / f"{protocol}.toml")
    assert resolve_config(stages["train"], ESDNET, protocol, world_size=1) == make_config(ESDNET, protocol)
    assert (stages["eval"].checkpoint, stages["eval"].protocol) == (stages["train"].out / "last.pt", protocol)


def test_quick_pipeline_connects_outputs_to_inputs():
    stages = read_recipe(PIPELINES_DIRECTORY / "quick.toml")
    assert stages["simulate"].sources == stages["documents"].dataset / "sources"
    assert stages["align"].captures == stages["simulate"].out
    assert stages["eval"].checkpoint == stages["train"].out / "last.pt"
