"""The progress of a run, and the learning rate schedules.

- `restarts`: cosine annealing with warm restarts (SGDR; Loshchilov and Hutter, ICLR 2017), updated once per epoch.
- `plateau`: halve the learning rate when validation PSNR stops improving, as in the MBCNN paper.
- `one-cycle`: linear warmup and one cosine decay, updated at every step.
"""

import math
from dataclasses import dataclass, field, replace

from uhdm_tools.training.config import TrainConfig, TrainPhase

MIN_LEARNING_RATE = 1e-6
PLATEAU_PATIENCE = 4  # validations without improvement, after which the learning rate is halved
PLATEAU_MIN_GAIN_DB = 0.001
WARMUP_FRACTION = 0.05  # of the steps of a one-cycle run


@dataclass
class TrainProgress:
    """The state, besides the weights and the optimizer, that resuming needs. `schema` defines how it is stored."""

    step: int = 0
    epoch: int = 0
    """The number of completed epochs."""
    epoch_step: int = 0
    phase_index: int = 0
    phase_step: int = 0
    lr_reductions: int = 0
    bad_epochs: int = 0
    """Validations since the last improvement or learning rate reduction."""
    plateau_psnr: float = -math.inf
    """The reference for an improvement in the current phase, in dB."""
    converged: bool = False
    best_psnr: float = -math.inf
    best_step: int | None = None
    pending_losses: list[float] = field(default_factory=list)
    """The finite losses since the last row of `history`."""
    history: list[dict[str, float]] = field(default_factory=list)
    """The rows of metrics.csv, by column name."""


class Schedule:
    """Computes the learning rate and the end of a run from `progress`. `epoch_size` is the crops per epoch."""

    def __init__(self, config: TrainConfig, progress: TrainProgress, epoch_size: int) -> None:
        self.config = config
        self.progress = progress
        self.epoch_size = epoch_size

    @property
    def phase(self) -> TrainPhase:
        return self.config.phases[self.progress.phase_index]

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.phase.batch_size)

    @property
    def first_step(self) -> int:
        """The step at which the current stage began. A network without stages has one, the whole run."""
        return self.progress.step - self.progress.phase_step if self.config.stages else 0

    @property
    def last_step(self) -> int | None:
        """The step at which the stage ends unless a plateau schedule converges earlier; None if there is no limit."""
        config, progress = self.config, self.progress
        limits = [] if config.max_steps is None else [self.first_step + config.max_steps]
        if config.max_epochs is not None:
            epoch_start = progress.step - progress.epoch_step
            limits.append(epoch_start + (config.max_epochs - progress.epoch) * self.steps_per_epoch)
        return min(limits, default=None)

    @property
    def is_epoch_complete(self) -> bool:
        return self.progress.epoch_step >= self.steps_per_epoch

    @property
    def is_last_stage(self) -> bool:
        return self.progress.phase_index + 1 >= len(self.config.stages)

    @property
    def is_stage_complete(self) -> bool:
        return self.progress.converged or (self.last_step is not None and self.progress.step >= self.last_step)

    @property
    def is_finished(self) -> bool:
        return self.is_stage_complete and self.is_last_stage

    @property
    def learning_rate(self) -> float:
        config, progress = self.config, self.progress
        peak_rate = self.phase.learning_rate
        if config.schedule == "plateau":
            return peak_rate / 2**progress.lr_reductions
        if config.schedule == "restarts":
            return _anneal_cosine(peak_rate, progress.epoch % config.restart_epochs / config.restart_epochs)
        assert self.last_step is not None
        step, step_count = progress.step - self.first_step, self.last_step - self.first_step
        warmup_factor = min(1.0, (step + 1) / (WARMUP_FRACTION * step_count))
        return warmup_factor * _anneal_cosine(peak_rate, step / step_count)

    def record_step(self) -> None:
        self.progress.step += 1
        self.progress.epoch_step += 1
        self.progress.phase_step += 1

    def record_loss(self, loss: float) -> None:
        if math.isfinite(loss):
            self.progress.pending_losses.append(loss)

    def compute_next_epoch(self, val_psnr: float | None) -> TrainProgress:
        """Return the progress at the start of the next epoch, without modifying `self.progress`.

        Args:
            val_psnr: PSNR in dB on the val split, or None if this epoch was not validated. Never a test score.
        """
        current = self.progress
        updated = replace(current, epoch=current.epoch + 1, epoch_step=0)
        if self.config.schedule != "plateau" or val_psnr is None:
            return updated
        if val_psnr >= current.plateau_psnr + PLATEAU_MIN_GAIN_DB:
            return replace(updated, plateau_psnr=val_psnr, bad_epochs=0)
        if current.bad_epochs + 1 < PLATEAU_PATIENCE:
            return replace(updated, bad_epochs=current.bad_epochs + 1)
        if self.learning_rate / 2 >= MIN_LEARNING_RATE:
            return replace(updated, bad_epochs=0, lr_reductions=current.lr_reductions + 1)
        if current.phase_index + 1 == len(self.config.phases):
            return replace(updated, converged=True)
        return self.compute_next_phase(updated)

    def compute_next_phase(self, progress: TrainProgress) -> TrainProgress:
        """Return `progress` at the start of the next phase. A new stage counts its epochs from zero."""
        return replace(
            progress,
            epoch=0 if self.config.stages else progress.epoch,
            epoch_step=0,
            phase_index=progress.phase_index + 1,
            phase_step=0,
            bad_epochs=0,
            lr_reductions=0,
            plateau_psnr=-math.inf,
        )


def _anneal_cosine(peak_rate: float, fraction: float) -> float:
    """Return `peak_rate` at `fraction` 0, decaying to `MIN_LEARNING_RATE` at 1."""
    min_rate = min(peak_rate, MIN_LEARNING_RATE)
    return min_rate + (peak_rate - min_rate) * (1 + math.cos(math.pi * fraction)) / 2
