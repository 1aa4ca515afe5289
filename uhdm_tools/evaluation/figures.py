"""The figures of `uhdm benchmark`: enlarged crops side by side, and quality against cost."""

import io
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import cv2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from uhdm_tools.evaluation.benchmark_summary import COST_COLUMNS, BenchmarkSummary, get_display_name
from uhdm_tools.evaluation.summary import METRIC_LABELS, EvalSummary, format_score
from uhdm_tools.geometry.box import Box
from uhdm_tools.imaging.transforms import shrink_to_fit
from uhdm_tools.loading.pairs import PairFiles, read_test_pair

FIGURE_FORMATS = ("png", "pdf")

_DPI = 200
_PANEL_INCHES = 1.5
_FONT_SIZE = 8
_TITLE_WIDTH = 20  # characters per line
_THUMBNAIL_SIZE_PX = 480
_CROP_SIZE_RANGE_PX = (32, 256)
_CROP_FRACTION = 0.2  # of the shorter edge
# Blurring by these fractions of the crop size suppresses misaligned edges and a color cast, respectively.
_BAND_FRACTIONS = (1 / 128, 1 / 12)
_TEXTURE_WEIGHT = 0.6
_PLOTTED_COSTS = ("parameters", "macs", "latency_seconds")
_MARKERS = "osD^vP*X<>p"


@dataclass
class CropSample:
    """One row of the figure of crops. Its region depends only on the pair, so it favors no method."""

    pair: PairFiles
    region: Box
    thumbnail: np.ndarray
    size: tuple[int, int]
    ground_truth: np.ndarray
    crops: dict[str, np.ndarray] = field(default_factory=dict)
    """By role."""

    @classmethod
    def from_pair(cls, pair: PairFiles) -> Self:
        photo, ground_truth = read_test_pair(pair)
        region = find_moire_region(photo, ground_truth)
        thumbnail = shrink_to_fit(photo, _THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX)
        return cls(pair, region, thumbnail, (photo.shape[1], photo.shape[0]), region.crop(ground_truth).copy())


def find_moire_region(photo: np.ndarray, ground_truth: np.ndarray) -> Box:
    """Return the square in which the band-passed difference of two uint8 (H, W, 3) images is largest.

    The ground truth's own texture is discounted, since misalignment and tone curves cause differences there too.
    """
    height, width = photo.shape[:2]
    size = min(int(np.clip(_CROP_FRACTION * min(height, width), *_CROP_SIZE_RANGE_PX)), height, width)

    def measure_band(image: np.ndarray) -> np.ndarray:
        fine, coarse = (cv2.GaussianBlur(image, (0, 0), fraction * size) for fraction in _BAND_FRACTIONS)
        return np.abs(fine - coarse).sum(axis=2)

    difference = measure_band(np.subtract(photo, ground_truth, dtype=np.float32))
    texture = measure_band(ground_truth.astype(np.float32))
    window_means = cv2.blur(difference - _TEXTURE_WEIGHT * texture, (size, size), anchor=(0, 0))
    left, top = cv2.minMaxLoc(window_means[: height - size + 1, : width - size + 1])[3]
    return Box(left, top, size, size)


def plot_crops(samples: Sequence[CropSample], scores: EvalSummary) -> Figure:
    """Plot the photo, each role's crop with the full image's first score, and the ground truth's crop."""
    metric = scores.metrics[0]
    scores_by_pair = {row.pair.name: row.scores for row in scores.rows}
    aspect_ratio = float(np.clip(np.median([sample.size[0] / sample.size[1] for sample in samples]), 1, 2))
    width_ratios = [aspect_ratio, *[1] * (len(scores.roles) + 1)]
    figure_size = _PANEL_INCHES * sum(width_ratios), 1.12 * _PANEL_INCHES * len(samples) + 0.3
    figure = Figure(figure_size, layout="compressed")
    grid = figure.subplots(len(samples), len(width_ratios), squeeze=False, width_ratios=width_ratios)
    for (photo_axes, *role_axes, truth_axes), sample in zip(grid, samples, strict=True):
        photo_axes.imshow(sample.thumbnail, extent=(0, *sample.size, 0))
        photo_axes.add_patch(Rectangle(sample.region[:2], *sample.region.size, fill=False, edgecolor="red"))
        _label_image(photo_axes, sample.pair.moire.name)
        for axes, role in zip(role_axes, scores.roles, strict=True):
            axes.imshow(sample.crops[role], interpolation="none")
            _label_image(axes, format_score(scores_by_pair[sample.pair.name][role][metric], metric))
        truth_axes.imshow(sample.ground_truth, interpolation="none")
        _label_image(truth_axes, METRIC_LABELS[metric])
    for axes, title in zip(grid[0], ["Photo", *map(get_display_name, scores.roles), "Ground truth"], strict=True):
        axes.set_title(textwrap.fill(title, _TITLE_WIDTH), fontsize=_FONT_SIZE, parse_math=False)
    return figure


def plot_quality_against_cost(summary: BenchmarkSummary) -> Figure:
    """Plot each metric against each cost. A role whose cost is unknown is a horizontal line."""
    scores = summary.scores
    figure = Figure((9, 0.4 + 2.1 * len(scores.metrics)), layout="constrained")
    grid = figure.subplots(len(scores.metrics), len(_PLOTTED_COSTS), squeeze=False, sharex="col", sharey="row")
    handles: dict[str, Line2D] = {}
    for (row, metric), (column, cost_name) in itertools.product(enumerate(scores.metrics), enumerate(_PLOTTED_COSTS)):
        axes = grid[row, column]
        for index, role in enumerate(scores.roles):
            mean = scores.compute_mean(role, metric).mean
            color = f"C{index - 1}" if index else "gray"
            if cost := getattr(summary.costs.get(role), cost_name, None):
                position = cost / COST_COLUMNS[cost_name].unit
                marker = _MARKERS[(index - 1) % len(_MARKERS)]
                (handles[role],) = axes.plot(position, mean, marker, color=color, alpha=0.8)
            else:
                line = axes.axhline(mean, color=color, linestyle="--" if index else ":", linewidth=1)
                handles.setdefault(role, line)
        _style_cost_axes(axes)
        axes.set_xlabel(COST_COLUMNS[cost_name].label, fontsize=_FONT_SIZE)
        axes.set_ylabel(METRIC_LABELS[metric], fontsize=_FONT_SIZE)
        axes.label_outer()
    labels = [textwrap.fill(get_display_name(role), _TITLE_WIDTH) for role in handles]
    legend = figure.legend(handles.values(), labels, loc="outside right upper", fontsize=_FONT_SIZE, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` in one of `FIGURE_FORMATS`. A PDF has TrueType fonts, since publishers reject Type 3."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=file_format, dpi=_DPI, bbox_inches="tight")
    return buffer.getvalue()


def _label_image(axes: Axes, label: str) -> None:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(color="0.7", linewidth=0.4)
    axes.set_xlabel(label, fontsize=_FONT_SIZE - 1, labelpad=2, parse_math=False)


def _style_cost_axes(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.margins(0.12)
    low, high = axes.get_xlim()
    if high < 10 * low:  # Within one decade, a logarithmic axis may have no labeled tick.
        center = (low * high) ** 0.5
        axes.set_xlim(center / 10**0.5, center * 10**0.5)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(labelsize=_FONT_SIZE - 1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
