"""A new run must store the same keys as a version 1 run."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from uhdm_tools import TrainSettings, train_model
from uhdm_tools.models.checkpoint import load_checkpoint
from uhdm_tools.training import schema
from uhdm_tools.training.config import TrainConfig, TrainPhase
from uhdm_tools.training.schedule import TrainProgress

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version1"


@pytest.mark.parametrize(
    ("stored_class", "attributes"),
    [
        (schema.RunRecord, schema.RECORD_KEYS),
        (TrainProgress, schema.PROGRESS_KEYS),
        (TrainPhase, schema.PHASE_KEYS),
        (
            TrainConfig,
            [
                *schema.FIXED_CONFIG_KEYS,
                *schema.ADJUSTABLE_CONFIG_KEYS,
                *("phases", "stages", "mix", "augment", "model_config", "loss_config"),
            ],
        ),
    ],
)
def test_every_field_has_a_stored_key(stored_class, attributes):
    assert {field.name for field in fields(stored_class)} == set(attributes)


def test_new_run_matches_the_version1_fixture(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy", symlinks=True))
    expected_run, run = Path("runs/mbcnn"), Path("new")
    expected_settings = json.loads((expected_run / "settings.json").read_bytes())
    train_model(TrainSettings(**expected_settings["given"] | {"out": run}))

    settings = json.loads((run / "settings.json").read_bytes())
    assert settings.keys() == expected_settings.keys()
    assert settings["resolved"].items() >= expected_settings["resolved"].items()

    header, expected_header = ((path / "metrics.csv").read_bytes().splitlines()[0] for path in (run, expected_run))
    assert header == expected_header

    best, expected_best = (load_checkpoint(path / "best.pt").training for path in (run, expected_run))
    assert best.pop("plan").items() >= expected_best.pop("plan").items()
    assert best.items() >= expected_best.items()
    last, expected_last = (load_checkpoint(path / "last.pt").training for path in (run, expected_run))
    assert last.keys() >= expected_last.keys()
    assert last["progress"].keys() == expected_last["progress"].keys()
    assert last["stepper"].keys() == expected_last["stepper"].keys()
