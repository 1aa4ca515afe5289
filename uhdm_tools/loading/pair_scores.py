"""The decode, predict and score loop of validation and `uhdm eval`."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.prefetch import prefetch
from uhdm_tools.core.progress import create_progress_bar
from uhdm_tools.loading.pairs import PairFiles, read_test_pair

Predictor = Callable[[PairFiles, np.ndarray], np.ndarray]
"""(pair, scored region of its photo as uint8 RGB) -> the (H, W, 3) image to compare with the ground truth."""
MetricFunction = Callable[[np.ndarray, np.ndarray], float]
"""(prediction, ground truth) -> score."""
PredictionCallback = Callable[[str, np.ndarray, np.ndarray, np.ndarray], None]
"""Receives a predictor's name, the photo, the prediction and the ground truth."""


class ScoredPair(NamedTuple):
    scores: dict[str, dict[str, float]]
    """By predictor name, then by metric name."""
    size: tuple[int, int]
    """Width and height of the scored region, in pixels."""


def iter_pair_scores(
    pairs: Sequence[PairFiles],
    predictors: Mapping[str, Predictor],
    metrics: Mapping[str, MetricFunction],
    thread_count: int,
    *,
    label: str = "Scoring",
    show_progress: bool = True,
    on_prediction: PredictionCallback | None = None,
) -> Generator[tuple[PairFiles, ScoredPair | UserError], None, None]:
    """Yield each pair in order with its scores, or with the `UserError` that reading or scoring it raised.

    Use it in `contextlib.closing`, so that leaving the loop early also stops the decoding threads.

    Args:
        thread_count: Threads that decode pairs ahead of the predictors.
        label: Label of the progress bar.
        on_prediction: Called with each prediction. Predictions are large, so they are not part of the result.
    """

    def score_prediction(name: str, pair: PairFiles, moire: np.ndarray, gt: np.ndarray) -> dict[str, float]:
        prediction = predictors[name](pair, moire)
        if on_prediction is not None:
            on_prediction(name, moire, prediction, gt)
        return {metric_name: float(metric(prediction, gt)) for metric_name, metric in metrics.items()}

    with closing(prefetch(read_test_pair, pairs, thread_count)) as futures:
        for pair, future in create_progress_bar(label, futures, enabled=show_progress, total=len(pairs), unit="pair"):
            try:
                moire, gt = future.result()
                scores = {name: score_prediction(name, pair, moire, gt) for name in predictors}
            except UserError as error:
                yield pair, error
            else:
                yield pair, ScoredPair(scores, size=(gt.shape[1], gt.shape[0]))
