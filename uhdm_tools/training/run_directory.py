"""The files of a run. last.pt is the source of truth: metrics.csv and curves.png are generated from its history."""

import json
import logging
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uhdm_tools.core.csv_table import format_lines
from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import atomic_path, remove_partial_files, write_text
from uhdm_tools.core.format_version import check_format_version
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.imaging.write import write_image
from uhdm_tools.training.schema import METRICS_COLUMNS, RUN_FORMAT, RUN_FORMAT_VERSION, SCORED_SPLITS

log = logging.getLogger(__name__)

PLOT_INTERVAL_SECONDS = 10

MetricsHistory = Sequence[Mapping[str, float]]


class RunDirectory:
    """The paths and writers of one run. Only the main rank may write."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.last_checkpoint = root / "last.pt"
        self.best_checkpoint = root / "best.pt"
        self.settings_path = root / "settings.json"
        self.metrics_path = root / "metrics.csv"
        self.curves_path = root / "curves.png"
        self.samples_directory = root / "samples"
        self.tensorboard_directory = root / "tensorboard"
        self._tensorboard_writer: Any = None
        self._last_plot_time = time.monotonic()

    @contextmanager
    def acquire_lock(self) -> Generator[None]:
        """Create and lock the directory. The operating system releases the lock if the process is killed.

        Raises:
            UserError: If another run holds the lock, or if this run would overwrite unrelated files or an
                earlier run's best.pt.
        """
        self._reject_overwriting()
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / ".train.lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another `uhdm train` is using {self.root}: wait for it, or use another --out.") from None
        with lock:
            if self.settings_path.exists():
                remove_partial_files(self.root)
                remove_partial_files(self.samples_directory)
            yield

    def read_settings(self) -> dict[str, Any] | None:
        """Return the content of settings.json, or None if there is no such file from a training run."""
        try:
            content = json.loads(self.settings_path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError):
            return None
        if not isinstance(content, dict) or content.get("format") != RUN_FORMAT:
            return None
        check_format_version(self.settings_path, content.get("format_version"), RUN_FORMAT_VERSION)
        return content

    def _reject_overwriting(self) -> None:
        if self.read_settings() is not None:
            if self.best_checkpoint.exists() and not self.last_checkpoint.exists():
                raise UserError(
                    f"{self.last_checkpoint} is missing, so the run cannot be resumed, and a new run would replace "
                    f"{self.best_checkpoint}: use another --out, with "
                    f"--init {quote_shell_argument(self.best_checkpoint)} to keep its weights."
                )
            return
        for path in (
            self.settings_path,
            self.last_checkpoint,
            self.best_checkpoint,
            self.metrics_path,
            self.curves_path,
            self.samples_directory,
            self.tensorboard_directory,
        ):
            if path.exists():
                raise UserError(f"{path} already exists and is not part of a training run: use another --out.")

    @contextmanager
    def open_tensorboard(self, step: int) -> Generator[None]:
        """Enable `log_to_tensorboard`. Earlier events after `step` are purged, because those steps are repeated."""
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError("--tensorboard requires the tensorboard package: run `pip install tensorboard`.") from None
        with SummaryWriter(self.tensorboard_directory, purge_step=step + 1) as self._tensorboard_writer:
            yield

    def log_to_tensorboard(self, row: Mapping[str, float]) -> None:
        """Log one history row. Outside `open_tensorboard`, do nothing."""
        if self._tensorboard_writer is not None:
            for column in row.keys() - {"step"}:
                self._tensorboard_writer.add_scalar(column, row[column], row["step"])

    def write_settings(self, content: Mapping[str, Any]) -> None:
        write_text(self.settings_path, json.dumps(content, indent=2, default=str) + "\n", durable=True)

    def write_samples(self, step: int, montage: np.ndarray) -> None:
        write_image(self.samples_directory / f"step-{step:07d}.jpg", montage, quality=95)

    def write_history(self, history: MetricsHistory, *, force_plot: bool = False) -> None:
        """Write metrics.csv, and curves.png at most once per `PLOT_INTERVAL_SECONDS` unless `force_plot` is set."""
        rows = [[f"{row[column]:.8g}" if column in row else "" for column in METRICS_COLUMNS] for row in history]
        try:
            write_text(self.metrics_path, "".join(format_lines([METRICS_COLUMNS, *rows])))
            if force_plot or time.monotonic() - self._last_plot_time > PLOT_INTERVAL_SECONDS:
                with atomic_path(self.curves_path) as temporary_path:
                    plot_curves(history).savefig(temporary_path, dpi=100)
                self._last_plot_time = time.monotonic()
        except PermissionError as error:  # On Windows, Excel locks a file while it is open. That must not end a run.
            log.warning("%s is locked and was not updated: close the program that has it open.", error.filename)


def plot_curves(history: MetricsHistory) -> Figure:
    """Plot the loss, learning rate, PSNR and SSIM against the step."""
    figure = Figure(figsize=(11, 6.5))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.08, top=0.95, hspace=0.35)
    (loss_axes, rate_axes), (psnr_axes, ssim_axes) = figure.subplots(2, 2, sharex=True)

    def plot_column(axes: Axes, column: str, style: str, **options: Any) -> None:
        if rows := [row for row in history if column in row]:
            axes.plot([row["step"] for row in rows], [row[column] for row in rows], style, markersize=4, **options)

    plot_column(loss_axes, "loss", ".-")
    plot_column(rate_axes, "learning_rate", ".-")
    for axes, metric in ((psnr_axes, "psnr"), (ssim_axes, "ssim")):
        for split, color in zip(SCORED_SPLITS, ("C0", "C1"), strict=True):
            plot_column(axes, f"{split}_{metric}", "o-", color=color, label=split)
            plot_column(axes, f"{split}_input_{metric}", "x--", color=color, alpha=0.6, label=f"{split}, input")
        if axes.lines:
            axes.legend()
    for axes, title in zip(figure.axes, ("Training loss", "Learning rate", "PSNR (dB)", "SSIM"), strict=True):
        axes.set(title=title, xlabel="step")
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.3)
    return figure
