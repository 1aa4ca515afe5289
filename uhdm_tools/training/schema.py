"""The stored formats of a run: a checkpoint's `training` dict, settings.json and metrics.csv.

Each `*_KEYS` table maps an attribute name to its stored key. Attributes may be renamed freely. Changing a stored key
requires a new format version and a migration.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.core.version import VERSION
from uhdm_tools.loading.color_space import COLOR_SPACE_KEY, OutputColorSpace
from uhdm_tools.runtime.device import get_precision_name
from uhdm_tools.runtime.user_code import get_callable_name
from uhdm_tools.splitting.overlap import FINGERPRINTS_KEY, INIT_FINGERPRINTS_KEY, SOURCES_KEY
from uhdm_tools.training.config import TrainConfig
from uhdm_tools.training.data_selection import PairSplits
from uhdm_tools.training.schedule import TrainProgress
from uhdm_tools.training.settings import TrainSettings
from uhdm_tools.training.step import TrainStep, TrainStepState
from uhdm_tools.training.validation import ValidationScores

RUN_FORMAT = "uhdm-tools run"
RUN_FORMAT_VERSION = 1

RECORD_KEYS = {
    "fixed_options": "plan",
    "protocol": "protocol",
    "fingerprints": FINGERPRINTS_KEY,
    "init_fingerprints": INIT_FINGERPRINTS_KEY,
    "pair_count": "pair_count",
    "val_names": "val",
    "uses_holdout": "holds_out",
    "output_color_space": COLOR_SPACE_KEY,
    "sources": SOURCES_KEY,
    "test_digest": "test_digest",
}
_VERSION1_RECORD_DEFAULTS: dict[str, Any] = {COLOR_SPACE_KEY: "srgb", SOURCES_KEY: {}, "test_digest": None}
PROGRESS_KEYS = {
    "step": "step",
    "epoch": "epoch",
    "epoch_step": "epoch_step",
    "phase_index": "phase",
    "phase_step": "phase_step",
    "lr_reductions": "halvings",
    "bad_epochs": "stalls",
    "plateau_psnr": "plateau_psnr",
    "converged": "converged",
    "best_psnr": "best_psnr",
    "best_step": "best_step",
    "pending_losses": "losses",
    "history": "history",
}
STEP_STATE_KEYS = {"optimizer": "optimiser", "scaler": "scaler"}
# Each stored key of the next two tables is also the name of an option.
FIXED_CONFIG_KEYS = {
    "model": "model",
    "init": "init",
    "loss": "loss",
    "loss_weight": "loss_weight",
    "vgg_block": "vgg_block",
    "schedule": "schedule",
    "restart_epochs": "restart_epochs",
    "seed": "seed",
}
PHASE_KEYS = {"crop_size": "crop", "batch_size": "batch", "learning_rate": "learning_rate"}
ADJUSTABLE_CONFIG_KEYS = {
    "max_epochs": "epochs",
    "max_steps": "steps",
    "validate_every": "validate_every",
    "needs_validation": "needs_validation",
}
SCORE_KEYS = {
    "pair_count": "pairs",
    "psnr": "psnr",
    "ssim": "ssim",
    "input_psnr": "input_psnr",
    "input_ssim": "input_ssim",
}

SCORED_SPLITS = ("val", "test")
METRICS_COLUMNS = (
    *("step", "epoch", "learning_rate", "loss"),
    *(f"{split}_{key}" for split in SCORED_SPLITS for key in SCORE_KEYS.values()),
)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The description of its run that every checkpoint contains."""

    fixed_options: dict[str, Any]
    """The result of `encode_fixed_options`."""
    protocol: BenchmarkProtocol
    fingerprints: dict[str, int]
    """Of every pair that the run has trained on, including pairs that were dropped since."""
    init_fingerprints: dict[str, int]
    """Of the pairs that the `--init` checkpoint was trained on."""
    pair_count: int
    """The current number of training pairs."""
    val_names: list[str]
    uses_holdout: bool
    """Whether the val pairs are held out of the train split."""
    output_color_space: OutputColorSpace
    sources: dict[str, str] = field(default_factory=dict)
    """The fingerprint by digest of every source that the run, or a run that it fine-tunes, has trained on."""
    test_digest: str | None = None
    """Of the test pairs that the run scores."""


@dataclass(frozen=True)
class ResumeState:
    """The `training` dict of last.pt."""

    record: RunRecord
    progress: TrainProgress
    step_state: TrainStepState


def encode_record(record: RunRecord, step: int) -> dict[str, Any]:
    """Return the `training` dict of best.pt, which cannot be resumed from."""
    return _encode_fields(record, RECORD_KEYS) | {"step": step}


def encode_resume_state(state: ResumeState) -> dict[str, Any]:
    return encode_record(state.record, state.progress.step) | {
        "progress": _encode_fields(state.progress, PROGRESS_KEYS),
        "stepper": _encode_fields(state.step_state, STEP_STATE_KEYS),
    }


def decode_resume_state(training: Mapping[str, Any]) -> ResumeState | None:
    """Return None if the checkpoint has weights only."""
    if "progress" not in training:
        return None
    return ResumeState(
        RunRecord(**_decode_fields({**_VERSION1_RECORD_DEFAULTS, **training}, RECORD_KEYS)),
        TrainProgress(**_decode_fields(training["progress"], PROGRESS_KEYS)),
        TrainStepState(**_decode_fields(training["stepper"], STEP_STATE_KEYS)),
    )


def encode_fixed_options(config: TrainConfig) -> dict[str, Any]:
    """Return the values that a resumed run must not change, by option name."""
    first_phase, *later_phases = config.phases
    options = _encode_fields(config, FIXED_CONFIG_KEYS) | _encode_fields(first_phase, PHASE_KEYS)
    # None where unused, as in the checkpoints of releases without these options.
    options |= {"mix": config.mix and list(config.mix), "augment": config.augment or None}
    options |= {"model_config": config.model_config or None, "loss_config": config.loss_config or None}
    if config.stages:
        later_phases = []
    options["second_stage"] = bool(later_phases)
    for phase in later_phases:
        options |= _encode_fields(phase, PHASE_KEYS, prefix="second_")
    return options


def encode_settings(
    settings: TrainSettings,
    config: TrainConfig,
    crop_sizes: list[int],
    protocol: BenchmarkProtocol,
    splits: PairSplits,
    train_step: TrainStep,
) -> dict[str, Any]:
    """Return the content of settings.json. The keys under "given" are the public fields of `TrainSettings`."""
    return {
        "format": RUN_FORMAT,
        "format_version": RUN_FORMAT_VERSION,
        "given": _encode_given_settings(settings),
        "resolved": {
            **_encode_fields(config, FIXED_CONFIG_KEYS),
            "phases": [_encode_fields(phase, PHASE_KEYS) for phase in config.phases],
            **_encode_fields(config, ADJUSTABLE_CONFIG_KEYS),
            "stages": config.stages,
            "crops": crop_sizes,
            "working_directory": Path.cwd(),
            "protocol": protocol,
            "processes": train_step.distributed.world_size,
            "device": str(train_step.distributed.device),
            "precision": get_precision_name(train_step.dtype),
            "pairs": {"train": len(splits.train), "val": len(splits.val), "test": len(splits.test)},
        },
        "versions": {"uhdm-tools": VERSION, "torch": torch.__version__},
    }


def _encode_given_settings(settings: TrainSettings) -> dict[str, Any]:
    """A Python object is stored as a reference to its class or function."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings)} | {"dataset": settings.datasets}
    return {
        name: f"{value.__module__}:{get_callable_name(value)}" if callable(value) else value
        for name, value in values.items()
    }


def encode_scores(scores: ValidationScores, split: str) -> dict[str, float]:
    """Return the metrics.csv cells of `split`, by column name."""
    return _encode_fields(scores, SCORE_KEYS, prefix=f"{split}_")


def decode_scores(row: Mapping[str, float], split: str) -> ValidationScores | None:
    """Return the scores of `split` in a metrics.csv row, or None if it has none."""
    if f"{split}_psnr" not in row:
        return None
    return ValidationScores(**_decode_fields(row, SCORE_KEYS, prefix=f"{split}_"))


def _encode_fields(instance: object, keys: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    return {prefix + key: getattr(instance, attribute) for attribute, key in keys.items()}


def _decode_fields(values: Mapping[str, Any], keys: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    return {attribute: values[prefix + key] for attribute, key in keys.items()}
