"""The mean of per-pair scores, with a confidence interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


class MeanEstimate(NamedTuple):
    mean: float
    margin: float | None
    """Half-width of the 95% confidence interval; None if all pairs have the same source."""

    @property
    def interval(self) -> list[float] | None:
        return None if self.margin is None else [self.mean - self.margin, self.mean + self.margin]


def estimate_mean(values: Sequence[float], sources: Sequence[str]) -> MeanEstimate:
    """Return the mean of `values` with a Student's t interval from the cluster-robust standard error.

    `sources` gives the cluster of each value, since photos of one source are not independent samples.
    """
    from scipy.special import stdtrit

    mean = float(np.mean(values))
    _, cluster_indices = np.unique(sources, return_inverse=True)
    cluster_residuals = np.bincount(cluster_indices, np.subtract(values, mean))
    cluster_count = len(cluster_residuals)
    if cluster_count < 2:
        return MeanEstimate(mean, None)
    variance_of_sum = cluster_count / (cluster_count - 1) * float(cluster_residuals @ cluster_residuals)
    standard_error = math.sqrt(variance_of_sum) / len(values)
    return MeanEstimate(mean, float(stdtrit(cluster_count - 1, _UPPER_QUANTILE)) * standard_error)
