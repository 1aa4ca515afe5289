"""PSNR, SSIM and sample images during a run."""

import threading
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.core.text import format_count
from uhdm_tools.imaging.transforms import crop_center
from uhdm_tools.loading.pair_scores import MetricFunction, Predictor, iter_pair_scores
from uhdm_tools.loading.pairs import PairFiles
from uhdm_tools.metrics.psnr_ssim import compute_psnr, compute_ssim
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.runtime.device import get_codec_thread_count
from uhdm_tools.runtime.distributed import DistributedContext

SAMPLE_PAIR_COUNT = 3
SAMPLE_SIZE_PX = 512


class ValidationScores(NamedTuple):
    """Mean scores over a split, of the network's output and of the unprocessed input. PSNR is in dB."""

    pair_count: int
    psnr: float
    ssim: float
    input_psnr: float
    input_ssim: float

    def __str__(self) -> str:
        return (
            f"PSNR {self.psnr:.2f} dB (input {self.input_psnr:.2f}), "
            f"SSIM {self.ssim:.4f} (input {self.input_ssim:.4f}) over {format_count(self.pair_count, 'pair')}"
        )


class Validator:
    """Scores one split. Each pair is scored by exactly one rank, and every rank receives the result.

    Args:
        max_pair_count: If given, at most this many evenly spaced pairs are scored.
    """

    def __init__(
        self,
        split: str,
        pairs: Sequence[PairFiles],
        protocol: BenchmarkProtocol,
        distributed: DistributedContext,
        max_pair_count: int | None,
    ) -> None:
        self.split = split
        self.distributed = distributed
        pair_count = min(len(pairs), max_pair_count or len(pairs))
        shard_indices = range(distributed.rank, pair_count, distributed.world_size)
        self.pairs = [pairs[index * len(pairs) // pair_count] for index in shard_indices]
        self._metrics: dict[str, MetricFunction] = {
            "psnr": partial(compute_psnr, protocol=protocol, device=distributed.device),
            "ssim": partial(compute_ssim, protocol=protocol, device=distributed.device),
        }
        self._input_scores: dict[PairFiles, dict[str, float]] = {}  # constant, so computed only once

    def score_model(
        self, restorer: Restorer, stop_event: threading.Event
    ) -> tuple[ValidationScores, np.ndarray | None]:
        """Return the scores, and a uint8 RGB montage of this rank's first pairs if it has any.

        Raises:
            KeyboardInterrupt: On every rank, if `stop_event` is set on any rank.
        """
        predictors: dict[str, Predictor] = {"output": lambda pair, moire: restorer.predict(moire)}
        if any(pair not in self._input_scores for pair in self.pairs):
            predictors["input"] = lambda pair, moire: moire
        samples: list[np.ndarray] = []

        def collect_sample(name: str, moire: np.ndarray, prediction: np.ndarray, gt: np.ndarray) -> None:
            if name == "output" and len(samples) < SAMPLE_PAIR_COUNT:
                samples.append(_render_sample(moire, prediction, gt))

        results = iter_pair_scores(
            self.pairs,
            predictors,
            self._metrics,
            get_codec_thread_count(self.distributed.device),
            label=self.split,
            show_progress=self.distributed.is_main,
            on_prediction=collect_sample,
        )
        rows: list[tuple[float, ...]] = []
        with closing(results):
            for pair, result in results:
                if isinstance(result, UserError):
                    raise result
                if "input" in result.scores:
                    self._input_scores[pair] = result.scores["input"]
                output_scores, input_scores = result.scores["output"], self._input_scores[pair]
                rows.append((output_scores["psnr"], output_scores["ssim"], input_scores["psnr"], input_scores["ssim"]))
                if stop_event.is_set():
                    break
        shards = self.distributed.all_gather((rows, stop_event.is_set()))
        if any(is_stopped for _, is_stopped in shards):
            raise KeyboardInterrupt
        table = np.array([row for shard_rows, _ in shards for row in shard_rows])
        scores = ValidationScores(len(table), *table.mean(axis=0).tolist())
        return scores, _stack_samples(samples) if samples else None


def _render_sample(moire: np.ndarray, output: np.ndarray, gt: np.ndarray) -> np.ndarray:
    """Return labeled center crops in one row. They are not resized, because that would hide or create moiré."""
    panels = []
    for label, image in (("photo", moire), ("restored", output), ("ground truth", gt)):
        crop = crop_center(image, SAMPLE_SIZE_PX, SAMPLE_SIZE_PX)
        pixels = crop if crop.dtype == np.uint8 else np.rint(crop * 255).astype(np.uint8)
        panel = cv2.copyMakeBorder(pixels, 24, 2, 2, 2, cv2.BORDER_CONSTANT, value=(0, 0, 0))
        panels.append(cv2.putText(panel, label, (4, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255,) * 3, 1, cv2.LINE_AA))
    return np.hstack(panels)


def _stack_samples(samples: list[np.ndarray]) -> np.ndarray:
    width = max(sample.shape[1] for sample in samples)
    return np.vstack([np.pad(sample, ((0, 0), (0, width - sample.shape[1]), (0, 0))) for sample in samples])
