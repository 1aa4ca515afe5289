"""Confidence intervals of mean scores."""

import pytest
import scipy.stats

from uhdm_tools.evaluation.confidence_interval import estimate_mean

VALUES = [20.0, 22.5, 19.0, 25.0]


@pytest.mark.parametrize("captures_per_source", [1, 5])
def test_interval_is_students_over_sources(captures_per_source):
    estimate = estimate_mean(VALUES * captures_per_source, list("abcd") * captures_per_source)
    assert estimate.interval == pytest.approx(scipy.stats.ttest_1samp(VALUES, 0).confidence_interval())


def test_single_source_has_no_interval():
    assert estimate_mean(VALUES, list("aaaa")).interval is None
