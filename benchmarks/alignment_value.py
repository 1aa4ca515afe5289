"""Measure how much a network gains from aligned ground truth, when the alternative has UHDM's misalignment at 4K.

    python -m benchmarks.alignment_value PAIRS --work DIR   # UHDM pairs at 700 x 700: NNNN_moire.jpg and NNNN_gt.jpg

`uhdm import --realign` measures each pair's displacement field. The aligned ground truth has that field removed, and
the misaligned one has it multiplied by `--error-scale`. Both are resampled once from the published file. For each seed,
one network is trained on each, from the same weights and on the same crops. Both are scored on held-out pairs against
aligned ground truth. By default the ground truth has the photo's tones: a small network would otherwise spend its
capacity on color casts, and never learn detail. All output is kept in DIR, and a second call resumes.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.measure import print_table
from uhdm_tools import Dataset, ImportSettings, Row, import_dataset, load_geometry
from uhdm_tools.evaluation.confidence_interval import estimate_mean
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image
from uhdm_tools.metrics.psnr_ssim import compute_psnr, compute_ssim, compute_tone_fitted_psnr
from uhdm_tools.training.losses import MultiScaleLoss, SobelLoss

CONDITIONS = ("aligned", "misaligned")
TEST_STRIDE = 3  # Every third pair is held out.
MARGIN_PX = 24  # Removed from each edge, where a warp reads outside the published image.
CROP_SIZE = 48
BATCH_SIZE = 8
PEAK_LEARNING_RATE = 2e-3
SOBEL_WEIGHT = 0.25  # MBCNN's
DETAIL_SIGMA_PX = 2.0  # Detail is what a Gaussian blur of this size removes.
BLUR_SIGMAS_PX = (0.5, 0.75, 1.0)  # Baselines that suppress moiré without having learned anything.
TONE_SIGMA_PX = 4.0  # Tones are fitted to blurred images, so that moiré and noise do not reduce their contrast.
SAMPLE_SIZE_PX = 160


class StudyPair(NamedTuple):
    """uint8 RGB images of the same shape."""

    photo: np.ndarray
    ground_truths: dict[str, np.ndarray]
    """By condition."""
    errors_px: tuple[float, float]
    """The mean and the 95th percentile of the misaligned ground truth's displacement."""


class ResidualNetwork(nn.Module):
    """Dilated convolutions at half resolution, added to the input. It starts as the identity, so it has detail."""

    def __init__(self, width: int = 32, dilations: Sequence[int] = (1, 2, 4, 1)) -> None:
        super().__init__()
        self.head = nn.Conv2d(12, width, 3, padding=1)
        self.body = nn.ModuleList(nn.Conv2d(width, width, 3, padding=step, dilation=step) for step in dilations)
        self.tail = nn.Conv2d(width, 12, 3, padding=1)
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        features = self.head(functional.pixel_unshuffle(2 * images - 1, 2))
        for layer in self.body:
            features = features + layer(features).relu()
        return images + functional.pixel_shuffle(self.tail(features), 2)


def build_pair(dataset: Dataset, row: Row, error_scale: float, colors: str) -> StudyPair:
    photo, published = (read_photo(dataset.path(path)) for path in (row.capture, row.source))
    height, width = photo.shape[:2]
    points = np.mgrid[MARGIN_PX : height - MARGIN_PX, MARGIN_PX : width - MARGIN_PX][::-1].transpose(1, 2, 0)
    aligned_points = load_geometry(dataset, row.id).photo_to_source(points)
    errors = error_scale * (points - aligned_points)
    ground_truths = {
        condition: cv2.remap(
            published, coordinates.astype(np.float32), None, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT
        )
        for condition, coordinates in zip(CONDITIONS, (aligned_points, aligned_points + errors), strict=True)
    }
    distances = np.linalg.norm(errors, axis=-1)
    photo = np.ascontiguousarray(photo[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX])
    if colors == "camera":
        coefficients = fit_tones(ground_truths["aligned"], photo)
        for condition, image in ground_truths.items():
            ground_truths[condition] = np.rint(make_tone_terms(image) @ coefficients).clip(0, 255).astype(np.uint8)
    return StudyPair(photo, ground_truths, (distances.mean(), np.quantile(distances, 0.95)))


def make_tone_terms(image: np.ndarray) -> np.ndarray:
    """Return the terms of tone-fitted PSNR, with shape (H, W, 11)."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in image.shape[:2]), indexing="ij")
    linear_terms = np.dstack([image / 127.5 - 1, x, y]).astype(np.float32)
    return np.dstack([linear_terms, linear_terms**2, np.ones_like(linear_terms[..., 0])])


def fit_tones(ground_truth: np.ndarray, photo: np.ndarray) -> np.ndarray:
    """Return the (11, 3) least-squares coefficients from the ground truth's tone terms to the photo."""
    step = round(TONE_SIGMA_PX)
    terms, targets = (
        cv2.GaussianBlur(image, (0, 0), TONE_SIGMA_PX)[::step, ::step].reshape(-1, image.shape[2])
        for image in (make_tone_terms(ground_truth), photo.astype(np.float32))
    )
    return np.linalg.lstsq(terms, targets)[0]


def train_network(pairs: Sequence[StudyPair], condition: str, seed: int, step_count: int) -> ResidualNetwork:
    """Train with MBCNN's loss. The initial weights and the crops depend only on `seed`."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = ResidualNetwork().to(memory_format=torch.channels_last)
    loss = MultiScaleLoss(SobelLoss(), SOBEL_WEIGHT)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, step_count, pct_start=0.1)
    for _ in range(step_count):
        crops = []
        for index in rng.integers(len(pairs), size=BATCH_SIZE):
            pair = pairs[index]
            top, left = rng.integers(np.subtract(pair.photo.shape[:2], CROP_SIZE), endpoint=True)
            region = np.s_[top : top + CROP_SIZE, left : left + CROP_SIZE]
            crop = np.stack([pair.photo[region], pair.ground_truths[condition][region]])
            # With a few dozen pairs, a network would otherwise learn the directions of their errors.
            crops.append(np.rot90(crop, rng.integers(4), axes=(1, 2)))
        photos, ground_truths = torch.from_numpy(np.stack(crops)).permute(1, 0, 4, 2, 3) / 255
        optimizer.zero_grad()
        loss([network(photos)], ground_truths).backward()
        optimizer.step()
        schedule.step()
    return network


def load_or_train_network(
    options: argparse.Namespace, pairs: Sequence[StudyPair], condition: str, seed: int
) -> ResidualNetwork:
    error_scale = 0 if condition == "aligned" else options.error_scale
    path = options.work / f"{options.colors}-error-scale-{error_scale:g}-steps-{options.steps}-seed-{seed}.pt"
    if not path.exists():
        start_time = time.process_time()
        temporary_path = path.with_suffix(".tmp")
        torch.save(train_network(pairs, condition, seed, options.steps).state_dict(), temporary_path)
        temporary_path.replace(path)
        print(f"{path.stem}: {time.process_time() - start_time:.0f} CPU seconds", flush=True)
    network = ResidualNetwork()
    network.load_state_dict(torch.load(path))
    return network


@torch.inference_mode()
def predict_image(network: ResidualNetwork, photo: np.ndarray) -> np.ndarray:
    output = network(torch.tensor(photo)[None].permute(0, 3, 1, 2) / 255)
    return output[0].permute(1, 2, 0).clamp(0, 1).contiguous().numpy()


def extract_detail(image: np.ndarray) -> np.ndarray:
    levels = image.astype(np.float32) / (255 if image.dtype == np.uint8 else 1)
    return (levels - cv2.GaussianBlur(levels, (0, 0), DETAIL_SIGMA_PX)).ravel()


def compute_detail_correlation(output: np.ndarray, ground_truth: np.ndarray) -> float:
    return float(np.corrcoef(extract_detail(output), extract_detail(ground_truth))[0, 1])


def compute_detail_contrast(output: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the fraction of the ground truth's detail amplitude that is in `output`: the slope of a regression."""
    expected = extract_detail(ground_truth)
    return float(np.mean(extract_detail(output) * expected) / np.mean(expected**2))


METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "PSNR (dB)": compute_psnr,
    "tone-fitted PSNR (dB)": compute_tone_fitted_psnr,
    "SSIM": compute_ssim,
    "detail correlation": compute_detail_correlation,
    "detail contrast": compute_detail_contrast,
}


def score_outputs(outputs: Sequence[np.ndarray], pairs: Sequence[StudyPair]) -> np.ndarray:
    """Return the scores against aligned ground truth, with shape (pairs, metrics)."""
    return np.array(
        [
            [metric(output, pair.ground_truths["aligned"]) for metric in METRICS.values()]
            for output, pair in zip(outputs, pairs, strict=True)
        ]
    )


def format_differences(differences: np.ndarray) -> list[str]:
    """Return each column's mean and 95% confidence interval, given independent rows."""
    estimates = (estimate_mean(column, [str(index) for index in range(len(column))]) for column in differences.T)
    return [f"{mean:+.3f}" + ("" if margin is None else f" ± {margin:.3f}") for mean, margin in estimates]


def print_scores(baselines: dict[str, np.ndarray], scores: dict[str, np.ndarray]) -> None:
    """Print `baselines`, each (pairs, metrics), and each condition's `scores`, (seeds, pairs, metrics)."""
    seed_means = {f"Trained on {condition} pairs": scores[condition].mean(axis=0) for condition in CONDITIONS}
    rows = [
        [name, *(f"{mean:.3f}" for mean in values.mean(axis=0))] for name, values in (baselines | seed_means).items()
    ]
    gains = scores["aligned"] - scores["misaligned"]
    rows += [
        ["Aligned minus input, over pairs", *format_differences(scores["aligned"].mean(axis=0) - baselines["Input"])],
        ["Aligned minus misaligned, over pairs", *format_differences(gains.mean(axis=0))],
        ["Aligned minus misaligned, over seeds", *format_differences(gains.mean(axis=1))],
        ["Pairs on which aligned is higher", *(gains.mean(axis=0) > 0).sum(axis=0)],
    ]
    print_table(["", *METRICS], rows)


def write_samples(path: Path, pairs: Sequence[StudyPair], outputs: dict[str, list[np.ndarray]]) -> None:
    """Write central crops of some pairs, in the columns photo, aligned output, misaligned output, ground truth."""
    rows = []
    for index in range(0, len(pairs), 4):
        predictions = [np.rint(255 * outputs[condition][index]).astype(np.uint8) for condition in CONDITIONS]
        images = [pairs[index].photo, *predictions, pairs[index].ground_truths["aligned"]]
        top, left = (np.array(images[0].shape[:2]) - SAMPLE_SIZE_PX) // 2
        rows.append(np.hstack([image[top : top + SAMPLE_SIZE_PX, left : left + SAMPLE_SIZE_PX] for image in images]))
    write_image(path, np.vstack(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--error-scale", type=float, default=5, help="1 is the published error at 700 px, 5 at 4K")
    parser.add_argument("--colors", choices=("camera", "source"), default="camera", help="the ground truth's tones")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2500)
    options = parser.parse_args()

    dataset = Dataset(options.work / "realigned")
    rows = import_dataset(ImportSettings(folder=options.pairs, dataset=dataset.root, realign=True)).pairs
    realigned_rows = sorted((row for row in rows if row.realigned == "yes"), key=lambda row: Path(row.capture).name)
    pairs = [build_pair(dataset, row, options.error_scale, options.colors) for row in realigned_rows]
    test_pairs = pairs[::TEST_STRIDE]
    train_pairs = [pair for index, pair in enumerate(pairs) if index % TEST_STRIDE]
    mean_px, p95_px = np.median([pair.errors_px for pair in train_pairs], axis=0)
    print(f"{len(train_pairs)} training and {len(test_pairs)} test pairs, of {len(rows)}.")
    print(f"Misalignment of the median training pair: mean {mean_px:.2f} px, p95 {p95_px:.2f} px.", flush=True)

    baselines = {"Input": score_outputs([pair.photo for pair in test_pairs], test_pairs)}
    for sigma in BLUR_SIGMAS_PX:
        blurred = [cv2.GaussianBlur(pair.photo, (0, 0), sigma) for pair in test_pairs]
        baselines[f"Gaussian blur, sigma {sigma:g} px"] = score_outputs(blurred, test_pairs)
    scores: dict[str, list[np.ndarray]] = {condition: [] for condition in CONDITIONS}
    for seed in range(options.seeds):
        outputs = {}
        for condition in CONDITIONS:
            network = load_or_train_network(options, train_pairs, condition, seed)
            outputs[condition] = [predict_image(network, pair.photo) for pair in test_pairs]
            scores[condition].append(score_outputs(outputs[condition], test_pairs))
        write_samples(
            options.work / f"{options.colors}-error-scale-{options.error_scale:g}-seed-{seed}.png", test_pairs, outputs
        )
        print(f"After {seed + 1} of {options.seeds} seeds; ± is a 95% confidence interval.")
        print_scores(baselines, {condition: np.array(values) for condition, values in scores.items()})


if __name__ == "__main__":
    main()
