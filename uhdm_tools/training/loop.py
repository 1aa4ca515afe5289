"""The training loop. It can save a checkpoint after any step, and resuming from one reproduces an uninterrupted run."""

import logging
import math
import statistics
import threading
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import torch

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.loading.batch_source import BatchSource
from uhdm_tools.models.checkpoint import save_checkpoint
from uhdm_tools.models.network import Network, has_static_graph
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.runtime.out_of_memory import translate_memory_errors
from uhdm_tools.runtime.signals import defer_interrupts
from uhdm_tools.runtime.transfer import PendingScalar
from uhdm_tools.training.run_directory import RunDirectory
from uhdm_tools.training.schedule import Schedule
from uhdm_tools.training.schema import ResumeState, RunRecord, encode_record, encode_resume_state, encode_scores
from uhdm_tools.training.step import TrainStep
from uhdm_tools.training.validation import ValidationScores, Validator

log = logging.getLogger(__name__)

# More than 1, because fp16 training skips several consecutive steps while it calibrates the loss scale.
MAX_CONSECUTIVE_SKIPPED_STEPS = 16
STEP_LOG_INTERVAL_SECONDS = 60
_OUT_OF_MEMORY_MESSAGE = "Training ran out of memory: halve --batch and double --accumulate, or use a smaller --crop."


@dataclass(kw_only=True)
class TrainLoop:
    """Runs `schedule` to its end, with validation and checkpoints. Every rank runs one."""

    model: Network
    train_step: TrainStep
    schedule: Schedule
    batch_source: BatchSource
    crop_sizes: list[int]
    """The crop size of each phase in pixels, after reduction to fit the data."""
    validators: dict[str, Validator]
    """By split. The first runs at each validation, and the others only at the end of the run."""
    run_directory: RunDirectory
    record: RunRecord
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        self.config = self.schedule.config
        self.progress = self.schedule.progress
        self.distributed = self.train_step.distributed
        self.has_approximate_scores = False
        self._monitored_split = next(iter(self.validators), None)
        self._last_save_time = self._last_log_time = time.monotonic()
        self._skipped_step_count = 0  # consecutive
        self._pending_loss: PendingScalar | None = None  # of step `progress.step`
        self._latest_loss = math.nan

    def run(self) -> None:
        """Train until the schedule ends. After Ctrl-C or SIGTERM, save and raise `KeyboardInterrupt`."""
        progress_bar = self.distributed.make_progress_bar(
            "train", "step", initial=self.progress.step, total=self.schedule.last_step
        )
        with (
            defer_interrupts() as stop_event,
            progress_bar,
            closing(self._iter_batches()) as batches,
            translate_memory_errors(_OUT_OF_MEMORY_MESSAGE),
            torch.random.fork_rng(devices=[]),
        ):
            try:
                while True:
                    if self._is_history_row_due():
                        self._append_history_row(stop_event)
                    if self.schedule.is_finished:
                        break
                    if self.schedule.is_stage_complete:
                        vars(self.progress).update(vars(self.schedule.compute_next_phase(self.progress)))
                    progress_bar.total = self.schedule.last_step
                    self._train_batch(next(batches))
                    loss = self._latest_loss
                    progress_bar.set_postfix(epoch=self.progress.epoch + 1, loss=f"{loss:.4f}", refresh=False)
                    progress_bar.update()
                    if progress_bar.disable:
                        self._log_step_if_due(loss)
                    self._save_or_stop_if_due(stop_event)
            except UserError:  # For example a corrupt image. Keep the completed steps unless training is diverging.
                self._record_pending_loss()
                if not self._skipped_step_count and self.progress.step:
                    self._save_last_checkpoint()
                raise

    def _iter_batches(self) -> Generator[torch.Tensor, None, None]:
        """Yield this rank's batches, starting a new stream whenever the phase changes."""
        while True:
            phase_index, last_step = self.progress.phase_index, self.schedule.last_step
            epoch_count = math.inf
            if last_step is not None and (self.config.stages or not phase_index):
                epoch_count = (last_step - self.schedule.first_step) / self.schedule.steps_per_epoch
            if self.config.stages:
                self.model.stage = self.config.stages[phase_index]
                log.info("Stage %d of %d: %s.", phase_index + 1, len(self.config.stages), self.model.stage)
            batches = self.batch_source.iter_batches(
                self.crop_sizes[phase_index],
                self.schedule.phase.batch_size,
                self.config.seed + phase_index,
                start=self.progress.phase_step,
                rank=self.distributed.rank,
                world_size=self.distributed.world_size,
                epoch_count=epoch_count,
            )
            with closing(batches):
                while self.progress.phase_index == phase_index:
                    yield next(batches)
            if not self.config.stages:
                log.info("The first stage has converged. The second stage uses %d px crops.", self.crop_sizes[-1])

    def _train_batch(self, crops: torch.Tensor) -> None:
        """Queue a step before reading the previous step's loss, so that the GPU never waits for the host."""
        if self.progress.phase_step == 0:
            self.train_step.reset_optimizer()
        if not has_static_graph(self.model):  # A resumed run must draw the same dropout masks.
            torch.manual_seed(hash((self.config.seed, self.progress.step, self.distributed.rank)))
        loss = self.train_step.train_batch(crops, self.schedule.learning_rate)
        self._record_pending_loss()
        self.schedule.record_step()
        self._pending_loss = loss
        if math.isnan(self._latest_loss):  # Nothing has been recorded yet, or training may be diverging.
            self._record_pending_loss()

    def _record_pending_loss(self) -> None:
        if self._pending_loss is None:
            return
        loss = self._latest_loss = float(self._pending_loss)
        self._pending_loss = None
        self.schedule.record_loss(loss)
        self._skipped_step_count = 0 if math.isfinite(loss) else self._skipped_step_count + 1
        if self._skipped_step_count == MAX_CONSECUTIVE_SKIPPED_STEPS:
            raise self._make_divergence_error()
        if self._skipped_step_count:
            log.warning("Step %d was skipped: its loss or gradient was not finite.", self.progress.step)

    def _log_step_if_due(self, loss: float) -> None:
        """Without a progress bar, a log file would otherwise be silent for the hours between validations."""
        if self.distributed.is_main and time.monotonic() - self._last_log_time >= STEP_LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            log.info("Epoch %d, step %d: loss %.4f", self.progress.epoch + 1, self.progress.step, loss)

    def _save_or_stop_if_due(self, stop_event: threading.Event) -> None:
        """All ranks act if any one of them is due, so that they save and stop at the same step."""
        is_save_due = time.monotonic() - self._last_save_time >= self.checkpoint_seconds
        # Reading flags from a GPU waits for the step, so they go there only if the ranks must exchange them.
        device = self.distributed.device if self.distributed.world_size > 1 else "cpu"
        flags = torch.tensor([stop_event.is_set(), is_save_due], dtype=torch.float32, device=device)
        should_stop, should_save = self.distributed.all_reduce_mean(flags).tolist()
        if should_stop or should_save:
            self._save_last_checkpoint()
        if should_stop:
            raise KeyboardInterrupt

    def _is_history_row_due(self) -> bool:
        """The history has a row for each epoch, and one for the end of each stage."""
        history = self.progress.history
        has_row = bool(history) and history[-1]["step"] == self.progress.step
        return self.schedule.is_epoch_complete or (self.schedule.is_stage_complete and not has_row)

    def _append_history_row(self, stop_event: threading.Event) -> None:
        """Validate if due, advance the epoch if it is complete, and save checkpoints.

        `progress` is modified only after all scores are computed, so a resumed run repeats an interrupted validation.
        """
        self._record_pending_loss()
        progress, schedule = self.progress, self.schedule
        is_epoch_complete, is_last_stage = schedule.is_epoch_complete, schedule.is_last_stage
        row = {"step": progress.step, "epoch": progress.epoch + 1, "learning_rate": schedule.learning_rate}
        if progress.pending_losses:
            row["loss"] = statistics.fmean(progress.pending_losses)

        scores: dict[str, ValidationScores] = {}
        is_validation_due = is_epoch_complete and (progress.epoch + 1) % self.config.validate_every == 0
        if self._monitored_split and (is_validation_due or schedule.is_stage_complete):
            scores[self._monitored_split] = self._score_split(self._monitored_split, stop_event)
        next_epoch = schedule.compute_next_epoch(scores["val"].psnr if is_validation_due and "val" in scores else None)
        if schedule.is_finished or (is_epoch_complete and next_epoch.converged):
            scores |= {split: self._score_split(split, stop_event) for split in self.validators if split not in scores}

        if is_epoch_complete:
            vars(progress).update(vars(next_epoch))  # in place, because the schedule and the caller share this object
        for split, split_scores in scores.items():
            row |= encode_scores(split_scores, split)
            log.info("Epoch %d, step %d, %s: %s", row["epoch"], progress.step, split, split_scores)
        progress.history.append(row)
        progress.pending_losses = []
        self.run_directory.log_to_tensorboard(row)
        if is_last_stage and "val" in scores and scores["val"].psnr > progress.best_psnr:
            self._save_best_checkpoint(scores["val"].psnr)
        if scores or schedule.is_finished:
            self._save_last_checkpoint()

    def _score_split(self, split: str, stop_event: threading.Event) -> ValidationScores:
        self._require_finite_loss()
        self.train_step.release_memory()
        self.train_step.broadcast_statistics()
        if split == "val" and not self.run_directory.last_checkpoint.exists():
            self._save_last_checkpoint()  # A run that has only best.pt cannot be resumed.
        try:
            restorer = Restorer(self.model, self.distributed.device, self.train_step.dtype)
            scores, montage = self.validators[split].score_model(restorer, stop_event)
            self.has_approximate_scores |= restorer.approximate_count > 0
        except KeyboardInterrupt:
            self._save_last_checkpoint()
            raise
        if self.distributed.is_main and montage is not None and split == self._monitored_split:
            self.run_directory.write_samples(self.progress.step, montage)
        return scores

    def _save_best_checkpoint(self, val_psnr: float) -> None:
        self.progress.best_psnr = val_psnr
        self.progress.best_step = self.progress.step
        if self.distributed.is_main:
            training = encode_record(self.record, self.progress.step)
            save_checkpoint(self.run_directory.best_checkpoint, self.model, training)

    def _save_last_checkpoint(self) -> None:
        self._record_pending_loss()
        self._require_finite_loss()
        if self.distributed.is_main:
            training = encode_resume_state(ResumeState(self.record, self.progress, self.train_step.get_state()))
            save_checkpoint(self.run_directory.last_checkpoint, self.model, training)
            self.run_directory.write_history(self.progress.history)
        self._last_save_time = time.monotonic()

    def _require_finite_loss(self) -> None:
        if not self.train_step.has_finite_loss():
            self._skipped_step_count = MAX_CONSECUTIVE_SKIPPED_STEPS  # prevents the error handler in `run` from saving
            raise self._make_divergence_error()

    def _make_divergence_error(self) -> UserError:
        checkpoint = self.run_directory.last_checkpoint
        if checkpoint.exists():
            hint = f"continue from the last valid weights with --init {quote_shell_argument(checkpoint)},"
        else:
            hint = "start again with"
        return UserError(
            f"Training diverged, with a non-finite loss by step {self.progress.step}: {hint} a new --out and a lower "
            "--learning-rate or --precision fp32."
        )
