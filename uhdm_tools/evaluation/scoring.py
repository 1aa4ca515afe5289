"""The scoring that `uhdm eval` and `uhdm benchmark` share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.external_layouts import UHDM_TEST_SIZE
from uhdm_tools.evaluation.methods import MethodSource, load_methods
from uhdm_tools.evaluation.settings import INPUT_ROLE, ScoringSettings
from uhdm_tools.evaluation.summary import EvalSummary, PairScores
from uhdm_tools.imaging.read import read_metadata
from uhdm_tools.loading.pair_scores import MetricFunction, Predictor, iter_pair_scores
from uhdm_tools.loading.pairs import PairFiles, is_external_dataset, list_pairs, select_protocol
from uhdm_tools.metrics.lpips import load_alexnet_lpips, load_vgg_lpips
from uhdm_tools.metrics.psnr_ssim import compute_psnr, compute_ssim, compute_tone_fitted_psnr
from uhdm_tools.runtime.device import get_codec_thread_count, select_device, select_dtype
from uhdm_tools.splitting.leakage import list_leakage
from uhdm_tools.splitting.overlap import find_trained_pairs
from uhdm_tools.splitting.versions import compute_test_digest, freeze_test_split

OutputCallback = Callable[[PairFiles, str, np.ndarray], None]
"""Receives a pair, a role, and that role's (H, W, 3) image: uint8, or float32 in [0, 1]."""

_PIXEL_METRICS = {"psnr": compute_psnr, "psnr-tone": compute_tone_fitted_psnr, "ssim": compute_ssim}


class Scorer:
    """Scores the unprocessed input and `sources`, by role, on one split. Construction validates and loads them."""

    def __init__(self, settings: ScoringSettings, sources: Mapping[str, MethodSource]) -> None:
        self.settings = settings
        self.pairs = list_pairs(settings.dataset, settings.split)
        self._is_external = is_external_dataset(settings.dataset)
        if not self.pairs:
            hint = "check the download" if self._is_external else f"run `{settings.format_command('split')}`"
            raise UserError(f"{settings.dataset} has no {settings.split} pairs: {hint}, or choose another --split.")
        self.device = select_device(settings.device)
        dtype = select_dtype(settings.precision, self.device)
        self.methods = load_methods(sources, settings.model, self.pairs, self.device, dtype)

    def score_pairs(self, on_output: OutputCallback = lambda pair, role, image: None) -> EvalSummary:
        """Score every pair. A pair that any method cannot score is skipped for all methods, and listed."""
        settings = self.settings
        summary = EvalSummary(settings.dataset, settings.split, settings.protocol or select_protocol(self.pairs))
        summary.methods = {role: method.describe() for role, method in self.methods.items()}
        summary.test_digest = compute_test_digest(settings.dataset, self.pairs)
        summary.not_comparable += self._list_leakage()
        metrics = self._load_metrics(summary)

        def predict_output(role: str, pair: PairFiles, moire: np.ndarray) -> np.ndarray:
            output = moire if role == INPUT_ROLE else self.methods[role].predict(pair, moire)
            on_output(pair, role, output)
            return output

        predictors: dict[str, Predictor] = {role: partial(predict_output, role) for role in summary.roles}
        with closing(iter_pair_scores(self.pairs, predictors, metrics, get_codec_thread_count(self.device))) as results:
            for pair, result in results:
                if isinstance(result, UserError):
                    summary.failed[pair.name] = str(result)
                    continue
                camera = read_metadata(pair.moire).camera if self._is_external else pair.camera
                summary.rows.append(PairScores(pair._replace(camera=camera), result.scores))
                summary.scored_sizes[pair.name] = result.size
        if not summary.rows:
            raise UserError(f"No pair could be scored. {next(iter(summary.failed.values()))}")
        if settings.split == "test":
            freeze_test_split(settings.dataset)
        summary.not_comparable += _list_protocol_deviations(summary, self.pairs)
        summary.approximate_roles = [
            role for role, method in self.methods.items() if method.restorer and method.restorer.approximate_count
        ]
        return summary

    def _list_leakage(self) -> list[str]:
        dataset, pairs = self.settings.dataset, self.pairs
        reasons = list_leakage(dataset, self.settings.split)
        for method in self.methods.values():
            if count := len(find_trained_pairs(method.training, dataset, pairs)):
                reasons.append(f"{method.label} was trained on the sources of {count} of the {len(pairs)} pairs")
        return reasons

    def _load_metrics(self, summary: EvalSummary) -> dict[str, MetricFunction]:
        """Return the requested metrics, in order.

        An LPIPS variant whose default backbone weights are unavailable goes into `summary.missing`. The other variant
        never replaces it, because their scales differ.
        """
        settings = self.settings
        lpips_loaders: dict[str, tuple[Callable[..., MetricFunction], Path | None]] = {
            "lpips": (partial(load_alexnet_lpips, download=settings.downloads_alexnet), settings.alexnet_weights),
            "lpips-vgg": (load_vgg_lpips, settings.vgg_weights),
        }
        metrics: dict[str, MetricFunction] = {}
        for name in settings.metric_names:
            if name in _PIXEL_METRICS:
                metrics[name] = partial(_PIXEL_METRICS[name], protocol=summary.protocol)
                continue
            load_lpips, weights_path = lpips_loaders[name]
            try:
                metrics[name] = load_lpips(weights_path, self.device)
            except UserError as error:
                if weights_path:
                    raise
                summary.missing[name] = str(error)
        if not metrics:
            raise UserError(next(iter(summary.missing.values())))
        return metrics


def _list_protocol_deviations(summary: EvalSummary, pairs: Sequence[PairFiles]) -> list[str]:
    """Return the reasons why the scores are not comparable with published ones."""
    deviations = []
    origins = {pair.origin for pair in pairs}
    if realigned_count := sum(pair.realigned for pair in pairs):
        deviations.append(f"the ground truth of {realigned_count} of the {len(pairs)} pairs was realigned")
    if summary.failed:
        deviations.append(f"{len(summary.failed)} of the {len(pairs)} pairs could not be scored")
    if any(origins) and summary.protocol != select_protocol(pairs):
        deviations.append(f"the dataset's own protocol is {select_protocol(pairs)}")
    if origins == {"uhdm"} and set(summary.scored_sizes.values()) != {UHDM_TEST_SIZE}:
        deviations.append("UHDM is scored at 3840 x 2160, and these pairs are not")
    return deviations
