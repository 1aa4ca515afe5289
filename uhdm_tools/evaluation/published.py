"""The scores that Yu et al. (ECCV 2022) published in their Tables 2, 3 and 10, and when they apply."""

from collections.abc import Collection
from typing import NamedTuple

from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.dataset.external_layouts import LAYOUT_TITLES
from uhdm_tools.evaluation.settings import INPUT_ROLE
from uhdm_tools.evaluation.summary import EvalSummary

CITATION = "Yu et al., ECCV 2022"

_METRICS = ("psnr", "ssim", "lpips")
_PAIR_COUNTS: dict[BenchmarkProtocol, int] = {"uhdm": 500, "fhdmi": 2019, "tip2018": 11851, "lcdmoire": 100}
# Any dataset can have a published layout, so the input's scores identify the images. JPEG decoders differ slightly.
_INPUT_TOLERANCES = {"psnr": 0.05, "ssim": 0.005}

_MILLIONS_OF_PARAMETERS = {
    "DMCNN": 1.426,
    "MDDM": 7.637,
    "WDNet": 3.360,
    "MopNet": 58.565,
    "MBCNN": 14.192,
    "FHDe²Net": 13.571,
    "ESDNet": 5.934,
    "ESDNet-L": 10.623,
    "ESDNet A": 2.705,
    "ESDNet A+": 5.978,
    "ESDNet B": 2.705,
    "ESDNet C": 3.014,
    "ESDNet D": 5.625,
}
# Table 2: a prefix of `_METRICS` for each method.
_SCORES: dict[BenchmarkProtocol, dict[str, tuple[float, ...]]] = {
    "uhdm": {
        "Input": (17.117, 0.5089, 0.5314),
        "DMCNN": (19.914, 0.7575, 0.3764),
        "MDDM": (20.088, 0.7441, 0.3409),
        "WDNet": (20.364, 0.6497, 0.4882),
        "MopNet": (19.489, 0.7572, 0.3857),
        "MBCNN": (21.414, 0.7932, 0.3318),
        "FHDe²Net": (20.338, 0.7496, 0.3519),
        "ESDNet": (22.119, 0.7956, 0.2551),
        "ESDNet-L": (22.422, 0.7985, 0.2454),
    },
    "fhdmi": {
        "Input": (17.974, 0.7033, 0.2837),
        "DMCNN": (21.538, 0.7727, 0.2477),
        "MDDM": (20.831, 0.7343, 0.2515),
        "MopNet": (22.756, 0.7958, 0.1794),
        "MBCNN": (22.309, 0.8095, 0.1980),
        "FHDe²Net": (22.930, 0.7885, 0.1688),
        "ESDNet": (24.500, 0.8351, 0.1354),
        "ESDNet-L": (24.882, 0.8440, 0.1301),
    },
    "tip2018": {
        "Input": (20.30, 0.738),
        "DMCNN": (26.77, 0.871),
        "WDNet": (28.08, 0.904),
        "MopNet": (27.75, 0.895),
        "MBCNN": (30.03, 0.893),
        "FHDe²Net": (27.78, 0.896),
        "ESDNet": (29.81, 0.916),
        "ESDNet-L": (30.11, 0.920),
    },
    "lcdmoire": {
        "Input": (10.44, 0.5717),
        "DMCNN": (35.48, 0.9785),
        "MDDM": (42.49, 0.9940),
        "WDNet": (29.66, 0.9670),
        "MBCNN": (44.04, 0.9948),
        "FHDe²Net": (41.40,),
        "ESDNet": (44.83, 0.9963),
        "ESDNet-L": (45.34, 0.9966),
    },
}
# Tables 3 and 10, on UHDM, by the result of `get_model_name`.
_VARIANT_SCORES = {
    "esdnet-a": ("ESDNet A", (20.646, 0.7899, 0.2750)),
    "esdnet-a-plus": ("ESDNet A+", (20.860, 0.7908, 0.2626)),
    "esdnet-b": ("ESDNet B", (21.176, 0.7937, 0.2683)),
    "esdnet-ws": ("ESDNet C", (21.958, 0.7938, 0.2596)),
    "esdnet-d": ("ESDNet D", (21.300, 0.7947, 0.2623)),
    "dmcnn-sam": ("DMCNN+SAM", (20.769, 0.7699, 0.3630)),
    "mddm-sam": ("MDDM+SAM", (20.883, 0.7640, 0.3299)),
    "mbcnn-sam": ("MBCNN+SAM", (21.532, 0.7940, 0.3302)),
}


class PublishedResult(NamedTuple):
    name: str
    scores: dict[str, float]
    """By metric."""
    parameters: int | None


def has_published_layout(summary: EvalSummary) -> bool:
    """Return whether the pairs have the layout of the dataset whose protocol scored them."""
    return {row.pair.origin for row in summary.rows} == {summary.protocol}


def explain_mismatch(summary: EvalSummary) -> str | None:
    """Return why the published scores do not apply to `summary`, or None if they do."""
    title, expected_count = LAYOUT_TITLES[summary.protocol], _PAIR_COUNTS[summary.protocol]
    if not has_published_layout(summary) or summary.split != "test" or len(summary.rows) != expected_count:
        return f"these are not the {expected_count:,} test pairs of {title}"
    if summary.not_comparable:
        return summary.not_comparable[0]
    if "psnr" not in summary.metrics:
        return "the test set is identified by the input's PSNR, which is not among the metrics"
    for metric, expected in zip(_METRICS, _SCORES[summary.protocol]["Input"], strict=False):
        if metric in _INPUT_TOLERANCES and metric in summary.metrics:
            mean = summary.compute_mean(INPUT_ROLE, metric).mean
            if abs(mean - expected) > _INPUT_TOLERANCES[metric]:
                return f"the input's {metric.upper()} is {mean:.3f}, but {expected:.3f} was published for {title}"
    return None


def list_published_results(summary: EvalSummary, model_names: Collection[str]) -> list[PublishedResult]:
    """Return Table 2, and the rows of Tables 3 and 10 for `model_names`; or [] if they do not apply to `summary`."""
    if explain_mismatch(summary):
        return []
    scores_by_name = dict(_SCORES[summary.protocol])
    if summary.protocol == "uhdm":
        scores_by_name.update(row for model_name, row in _VARIANT_SCORES.items() if model_name in model_names)
    results = []
    for name, scores in scores_by_name.items():
        parameters = round(_MILLIONS_OF_PARAMETERS[name] * 1e6) if name in _MILLIONS_OF_PARAMETERS else None
        results.append(PublishedResult(name, dict(zip(_METRICS, scores, strict=False)), parameters))
    return results
