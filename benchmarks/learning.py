"""Short CPU training runs that check that the networks learn, and measure the effect of alignment quality.

    python -m benchmarks.learning real PAIRS --work DIR     # 76 real pairs: NNNN_moire.jpg and NNNN_gt.jpg
    python -m benchmarks.learning alignment --work DIR

All output is kept in DIR, and a second call resumes. The exit status is 1 if a network does not outscore its input.
"""

import argparse
import logging
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

import cv2

from benchmarks.measure import Target, print_targets
from tests.support.alignment_error import compute_source_coordinates
from uhdm_tools.align.run import align_photos
from uhdm_tools.align.settings import AlignSettings
from uhdm_tools.capture.simulate.run import simulate_photos
from uhdm_tools.capture.simulate.settings import SimulateSettings
from uhdm_tools.capture.simulate.truth import Annotation, read_truths
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.external_layouts import read_external_dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.documents.run import make_documents
from uhdm_tools.documents.settings import DocumentSettings
from uhdm_tools.evaluation.run import evaluate
from uhdm_tools.evaluation.settings import EvalSettings
from uhdm_tools.imaging.read import read_photo, read_source
from uhdm_tools.imaging.write import write_image
from uhdm_tools.splitting.run import split_dataset
from uhdm_tools.splitting.settings import SplitSettings
from uhdm_tools.training.run import train_model
from uhdm_tools.training.settings import TrainSettings
from uhdm_tools.training.summary import TrainSummary

BASE_SETTINGS: dict[str, Any] = {
    "loss": "sobel",
    "crop": 64,
    "batch": 4,
    "schedule": "one-cycle",
    "validate_every": 10**6,
}
REAL_SETTINGS_BY_MODEL: dict[str, dict[str, Any]] = {
    "esdnet": {"learning_rate": 7e-4, "steps": 1200},
    "mbcnn-light": {"crop": 48, "batch": 8, "learning_rate": 4e-4, "steps": 1600},
}
REAL_TEST_PAIR_COUNT = 16
SIMULATED_SETTINGS: dict[str, Any] = {
    "model": "esdnet-tiny",
    "crop": 96,
    "batch": 3,
    "learning_rate": 1e-3,
    "steps": 2000,
}
SIMULATED_PHOTO_COUNT = 32
SIMULATED_TEST_STRIDE = 4  # Every fourth photo is a test photo.
MAX_REGISTERED_ERROR_PX = 1  # A refined pair with a larger error counts as a failed registration.


def run_training(dataset: Path, run_directory: Path, **settings: Any) -> TrainSummary:
    return train_model(TrainSettings(dataset=dataset, out=run_directory, **BASE_SETTINGS | settings))


def train_on_real_pairs(options: argparse.Namespace) -> bool:
    """Return whether every network's PSNR and SSIM are above the input's."""
    pairs = read_external_dataset(options.pairs).pairs
    dataset = options.work / "real"
    for index, pair in enumerate(pairs):
        is_test = index * REAL_TEST_PAIR_COUNT % len(pairs) < REAL_TEST_PAIR_COUNT  # evenly spaced in name order
        split_directory = dataset / ("test" if is_test else "train")
        split_directory.mkdir(parents=True, exist_ok=True)
        for path in (pair.moire, pair.gt):
            shutil.copyfile(path, split_directory / path.name)
    targets = []
    for model, settings in REAL_SETTINGS_BY_MODEL.items():
        steps = options.steps or settings["steps"]
        scores = run_training(dataset, options.work / model, model=model, **settings | {"steps": steps}).test
        assert scores is not None
        is_met = scores.psnr > scores.input_psnr and scores.ssim > scores.input_ssim
        targets.append(Target(f"{model}, {steps} steps", "above the input", str(scores), is_met))
    return print_targets(targets)


def compare_alignment_methods(options: argparse.Namespace) -> bool:
    """Train from the same initial weights on the same photos, with ground truth from each method, and compare."""
    work: Path = options.work
    sources, captures, exact_dataset = work / "sources", work / "captures", work / "exact"
    screen_size = f"{round(3840 * options.scale)}x{round(2160 * options.scale)}"
    make_documents(DocumentSettings(count=options.photos, out=sources, masters=False, screen_size=screen_size))
    simulate_photos(
        SimulateSettings(sources=sources, out=captures, scale=options.scale, framing="fill", hand_held=True)
    )
    annotations = {Path(annotation.photo).name: annotation for annotation in read_truths(captures)}

    datasets = {method: Dataset(work / method) for method in ("refined", "homography")}
    rows: dict[str, dict[str, Row]] = {}  # by method, then by photo name
    for method, dataset in datasets.items():
        align_settings: dict[str, Any] = {"captures": captures, "sources": sources, "method": method}
        align_photos(AlignSettings(dataset=dataset.root, **align_settings))
        rows[method] = {Path(row.capture).name: row for row in dataset.manifest.read_rows().values() if row.has_pair}

    # No faults are injected, so a flagged pair is kept, as a reviewer would keep it, unless its registration failed.
    registered_names = {
        name
        for name, row in rows["refined"].items()
        if row.error_px is not None and row.error_px < MAX_REGISTERED_ERROR_PX
    }
    test_names = registered_names & set(sorted(annotations)[::SIMULATED_TEST_STRIDE])
    train_names = (registered_names & rows["homography"].keys()) - test_names
    if not train_names or not test_names:
        sys.exit("Too few photos were aligned for both a train and a test split: increase --photos or --scale.")
    for name in test_names:
        write_exact_pair(exact_dataset / "test", datasets["refined"], rows["refined"][name], annotations[name], sources)

    settings = SIMULATED_SETTINGS | {"seed": options.seed, "steps": options.steps or SIMULATED_SETTINGS["steps"]}
    checkpoints = {}
    for method, dataset in datasets.items():
        for name, row in rows[method].items():
            dataset.manifest.decide([row.id], "keep" if name in train_names else "drop")
        split_dataset(SplitSettings(dataset=dataset.root, test=0))
        errors = [error for name in train_names if (error := rows[method][name].error_px) is not None]
        print(f"{method}: {len(train_names)} training pairs, median error_px {statistics.median(errors):.2f}")
        checkpoints[method] = run_training(dataset.root, work / f"{method}-seed-{options.seed}", **settings).checkpoint
    refined, baseline = checkpoints["refined"], checkpoints["homography"]
    print(evaluate(EvalSettings(dataset=exact_dataset, checkpoint=refined, against=baseline)))
    return True


def write_exact_pair(directory: Path, dataset: Dataset, row: Row, annotation: Annotation, sources: Path) -> None:
    """Write a pair whose ground truth is warped with the simulator's geometry. `row` supplies only the crop."""
    assert row.crop_x is not None and row.crop_y is not None and row.width and row.height
    source_coordinates = compute_source_coordinates(annotation, (row.crop_x, row.crop_y), (row.width, row.height))
    source = read_source(sources / annotation.source)
    gt = cv2.remap(source, source_coordinates, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    write_image(directory / f"{row.id}_moire.png", read_photo(dataset.path(row.moire)))
    write_image(directory / f"{row.id}_gt.png", gt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    real_parser = commands.add_parser("real")
    real_parser.add_argument("pairs", type=Path)
    real_parser.set_defaults(run=train_on_real_pairs)
    alignment_parser = commands.add_parser("alignment")
    alignment_parser.add_argument("--scale", type=float, default=0.5, help="photo scale; 1 is 12 to 16 MP")
    alignment_parser.add_argument("--photos", type=int, default=SIMULATED_PHOTO_COUNT)
    alignment_parser.add_argument("--seed", type=int, default=0, help="training seed; the photos do not depend on it")
    alignment_parser.set_defaults(run=compare_alignment_methods)
    for command in (real_parser, alignment_parser):
        command.add_argument("--work", type=Path, required=True)
        command.add_argument("--steps", type=int, help="steps per training run, for a smoke test")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    sys.exit(0 if options.run(options) else 1)


if __name__ == "__main__":
    main()
