"""`uhdm demo`: documents, simulate, align, split, train and restore, scaled down to minutes."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_text
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.workflow.demo.comparison_image import write_comparison_image
from uhdm_tools.workflow.demo.settings import DemoSettings
from uhdm_tools.workflow.stages import STAGES

log = logging.getLogger(__name__)

_MARKER_NAME = ".uhdm-demo"
_INJECTED_FAULTS = ("pointer", "shake")
_PAGES_PER_TEST_PAIR = 6
_SIMULATE_OPTIONS = {
    "scale": 0.25,
    "framing": "fill",
    "moire": "strong",
    "screens": ("lg-27ul650",),
    "hand_held": True,
    "faults": _INJECTED_FAULTS,
}
_TRAIN_OPTIONS = {
    "model": "esdnet-tiny",
    "loss": "sobel",
    "loss_weight": 0.5,
    "crop": 32,
    "batch": 16,
    "schedule": "one-cycle",
    "learning_rate": 2e-3,
    "validate_every": 10**6,  # Only at the end.
}


@dataclass(frozen=True)
class DemoSummary(Summary):
    """`review_reasons` has the reason for each flagged pair, and `test_scores` the trained model's scores."""

    dataset: Path
    comparison_image: Path
    checkpoint: Path
    review_reasons: list[str]
    test_scores: Any
    seconds: float

    def describe(self) -> str:
        return "\n".join(
            [
                f"The demo took {self.seconds:.0f} s. Its photos are simulated.",
                *(f"Flagged: {reason}" for reason in self.review_reasons),
                f"Test pairs: {self.test_scores}",
                f"Photo, ground truth and restored output: {self.comparison_image}",
            ]
        )

    def get_next_command(self) -> str:
        return f"uhdm review --web --dataset {quote_shell_argument(self.dataset)}"


def run_demo(settings: DemoSettings) -> DemoSummary:
    """Run every stage into `settings.out`. Flagged pairs are left for the user to review."""
    start_time = time.monotonic()
    _claim_output_directory(settings)
    log.info(
        "Scaled down from the paper: %d pages (not 5,000 images) with no 3000-dpi masters, a 960 x 540 screen, "
        "0.8 MP photos, and %d steps of a tiny ESDNet on 32 px crops, with a Sobel loss instead of VGG16.",
        settings.pages,
        settings.steps,
    )
    dataset = _build_dataset(settings)
    run_directory = settings.out / "run"
    training = _run_stage(
        "train", dataset=dataset.root, out=run_directory, seed=settings.seed, steps=settings.steps, **_TRAIN_OPTIONS
    )
    example_row = max(dataset.kept("test"), key=lambda row: row.moire_strength or 0)
    moire_path = dataset.path(example_row.moire)
    restoration = _run_stage(
        "restore", inputs=(moire_path,), checkpoint=training.checkpoint, out=settings.out / "restored"
    )
    (restored_path,) = restoration.restored + restoration.up_to_date
    image_path = settings.out / "result.png"
    write_comparison_image(image_path, moire_path, dataset.path(example_row.gt), restored_path)
    reasons = [row.reason for row in dataset.manifest.read_rows().values() if row.status == "review"]
    seconds = time.monotonic() - start_time
    return DemoSummary(settings.out / "dataset", image_path, training.checkpoint, reasons, training.test, seconds)


def _build_dataset(settings: DemoSettings) -> Dataset:
    root, seed = settings.out / "dataset", settings.seed
    sources, photos = root / "sources", root / "photos"
    _run_stage("documents", out=sources, count=settings.pages, masters=False, screen_size="960x540", seed=seed)
    fault_rate = len(_INJECTED_FAULTS) / settings.pages
    _run_stage("simulate", sources=sources, out=photos, seed=seed, spoilt=fault_rate, **_SIMULATE_OPTIONS)
    _run_stage("align", dataset=root, captures=photos)
    _run_stage("split", dataset=root, test=max(1, settings.pages // _PAGES_PER_TEST_PAIR), seed=seed)
    return Dataset.open(root)


def _claim_output_directory(settings: DemoSettings) -> None:
    """Require `settings.out` to be empty or to hold a demo with the same settings, which is then resumed."""
    marker_path = settings.out / _MARKER_NAME
    expected_marker = f"pages {settings.pages}, steps {settings.steps}, seed {settings.seed}"
    if marker_path.exists() and (marker := marker_path.read_text(encoding="utf-8")) != expected_marker:
        raise UserError(f"{settings.out} contains a demo with {marker}: choose another directory with --out.")
    if not marker_path.exists() and any(settings.out.glob("[!.]*")):
        raise UserError(f"{settings.out} is not empty: choose another directory with --out.")
    write_text(marker_path, expected_marker)


def _run_stage(name: str, **values: Any) -> Any:
    stage = STAGES[name]
    log.info("\n== uhdm %s", name)
    summary = stage.run(stage.load_settings_class()(**values))
    log.info("%s", summary.describe())
    return summary
