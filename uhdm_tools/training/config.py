"""Resolve `TrainSettings` into a complete configuration, with defaults from the network's paper."""

from dataclasses import dataclass
from typing import Any

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.models.catalog import get_model_name
from uhdm_tools.models.network import Network
from uhdm_tools.models.training_defaults import ScheduleName
from uhdm_tools.runtime.user_code import get_callable_name
from uhdm_tools.training.settings import TrainSettings

DEFAULT_LOSS_WEIGHTS: dict[str, float] = {"sobel": 0.25}  # 1 for the others
DEFAULT_VALIDATION_EPOCHS = 5  # The plateau schedule validates every epoch instead.


@dataclass(frozen=True)
class TrainPhase:
    """A part of a run with one crop size and optimizer state. The options call MBCNN's later one the second stage."""

    crop_size: int
    batch_size: int
    """The effective batch size: crops per optimizer step, over all accumulation steps and processes."""
    learning_rate: float
    """The peak learning rate."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The resolved hyperparameters of a run. A field named like one of `TrainSettings` has the same meaning."""

    model: str
    init: str | None
    model_config: dict[str, Any]
    loss: str
    """A `LossName`, or "custom NAME" for the user's loss."""
    loss_config: dict[str, Any]
    loss_weight: float
    vgg_block: int
    schedule: ScheduleName
    restart_epochs: int
    seed: int
    mix: tuple[float, ...] | None
    """The fraction of batches from each dataset, then from synthesis; None if there is only one of these."""
    augment: bool
    phases: tuple[TrainPhase, ...]
    stages: tuple[str, ...]
    """`Network.stages`. If there are any, each is one phase, with its own `max_epochs` and `max_steps`."""
    max_epochs: int | None
    max_steps: int | None
    validate_every: int
    needs_validation: bool
    """Whether the schedule or checkpoint selection requires a val split."""


def resolve_config(
    settings: TrainSettings, model: Network, protocol: BenchmarkProtocol, world_size: int
) -> TrainConfig:
    """Fill each unset option with the value from `model`'s paper for the benchmark `protocol`."""
    defaults = model.get_training_defaults(protocol)
    loss = str(settings.loss or defaults.loss).lower()
    if settings.loss is not None and settings.has_user_loss:
        loss = f"custom {get_callable_name(settings.loss)}"
    if settings.loss_weight is not None and (loss == "native" or settings.has_user_loss):
        raise UserError(f"--loss-weight {settings.loss_weight:g} does not apply to the {loss} loss: omit it.")
    schedule = settings.schedule or defaults.schedule
    is_plateau = schedule == "plateau"
    if settings.second_stage and not is_plateau:
        raise UserError(f"--second-stage requires --schedule plateau, not {schedule}: change or omit one of them.")
    if model.stages and settings.second_stage:
        raise UserError(f"{get_model_name(model)} has its own stages: omit --second-stage.")
    if model.context_size and settings.augment:
        raise UserError(
            f"{get_model_name(model)} trains on crops in their frames, which are not transformed: omit --augment."
        )

    batch_multiplier = settings.accumulate * world_size
    phases = [
        TrainPhase(
            crop_size=settings.crop or max(1, defaults.crop_size // model.size_multiple) * model.size_multiple,
            batch_size=(settings.batch or defaults.batch_size) * batch_multiplier,
            learning_rate=_apply_default(settings.learning_rate, defaults.learning_rate),
        )
    ]
    if _apply_default(settings.second_stage, is_plateau and defaults.second_stage):
        second_batch_size = settings.second_batch * batch_multiplier
        phases.append(TrainPhase(settings.second_crop, second_batch_size, settings.second_learning_rate))

    weights = settings.mix_weights
    return TrainConfig(
        model=get_model_name(model),
        init=settings.init.as_posix() if settings.init else None,
        model_config=settings.model_overrides,
        loss=loss,
        loss_config=settings.loss_arguments,
        loss_weight=_apply_default(settings.loss_weight, DEFAULT_LOSS_WEIGHTS.get(loss, 1.0)),
        vgg_block=settings.vgg_block,
        schedule=schedule,
        restart_epochs=settings.restart_epochs or defaults.restart_epochs,
        seed=settings.seed,
        mix=tuple(weight / sum(weights) for weight in weights) if len(weights) > 1 else None,
        augment=settings.augment,
        phases=tuple(phases) * max(1, len(model.stages)),
        stages=model.stages,
        max_epochs=settings.epochs or (None if is_plateau or settings.steps else defaults.epochs),
        max_steps=settings.steps,
        validate_every=settings.validate_every or (1 if is_plateau else DEFAULT_VALIDATION_EPOCHS),
        needs_validation=is_plateau or settings.keep_best,
    )


def _apply_default[T](value: T | None, default: T) -> T:
    """Unlike `value or default`, this keeps 0 and False."""
    return default if value is None else value
