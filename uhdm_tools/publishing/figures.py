"""The datasheet's figures."""

import io
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.publications import SAMPLES_NAME
from uhdm_tools.imaging.detail import find_detailed_region
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.transforms import shrink_to_fit

ACCENT_COLOR = "#2563a8"
NEUTRAL_COLOR = "#c4c9d1"

_DPI = 180
_WIDTH_INCHES = 7.0
_HISTOGRAM_HEIGHT_INCHES = 2.2
_SAMPLE_HEIGHT_INCHES = 1.4
_TITLE_HEIGHT_INCHES = 0.25
_BIN_COUNT = 40
# The axis ends at this multiple of this percentile, so that an outlier cannot compress all other values into one bin.
_AXIS_LIMIT_FACTOR = 1.5
_AXIS_LIMIT_PERCENTILE = 98
_MIN_AXIS_LIMIT = 0.01
_THUMBNAIL_SIZE_PX = 480
_MAX_CROP_SIZE_PX = 160
_SAMPLE_COLUMN_TITLES = ("Photo", "Ground truth", "Photo, enlarged", "Ground truth, enlarged")


class FigureBlock(NamedTuple):
    name: str
    """A file name, whose suffix gives the format of `data`."""
    description: str
    data: bytes


class _SamplePair(NamedTuple):
    thumbnails: list[np.ndarray]
    crops: list[np.ndarray]
    crop_square: tuple[float, float, float]
    """The left, top and size of the crop, in thumbnail pixels."""


def plot_distributions(
    errors_px: np.ndarray, published_errors_px: np.ndarray, moire_strengths: np.ndarray
) -> FigureBlock:
    """Plot histograms of three 1-D arrays, any of which may be empty. `published_errors_px` precede realignment."""
    figure = Figure((_WIDTH_INCHES, _HISTOGRAM_HEIGHT_INCHES), layout="constrained")
    error_axes, strength_axes = figure.subplots(1, 2)
    _draw_histogram(error_axes, "Misalignment, 95th percentile (px)", errors_px, published_errors_px)
    _draw_histogram(strength_axes, "Moiré strength (8-bit levels)", moire_strengths, np.empty(0))
    return _encode_figure(figure, "distributions.png", "Histograms of misalignment and moiré strength")


def plot_samples(dataset: Dataset, rows: Sequence[Row]) -> FigureBlock | None:
    """Plot each pair in full and enlarged at its most detailed region. Return None if no pair is readable."""
    samples = list(filter(None, map_in_threads(partial(_read_sample, dataset), rows, "Reading samples")))
    if not samples:
        return None
    figure = Figure((_WIDTH_INCHES, _SAMPLE_HEIGHT_INCHES * len(samples) + _TITLE_HEIGHT_INCHES))
    grid_top = 1 - _TITLE_HEIGHT_INCHES / figure.get_figheight()
    layout = {"left": 0, "right": 1, "bottom": 0, "top": grid_top, "wspace": 0.03, "hspace": 0.05}
    grid = figure.subplots(len(samples), 4, squeeze=False, width_ratios=(1.55, 1.55, 1, 1), gridspec_kw=layout)
    for row_axes, sample in zip(grid, samples, strict=True):
        for axes, image in zip(row_axes, (*sample.thumbnails, *sample.crops), strict=True):
            axes.imshow(image)
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_color(NEUTRAL_COLOR)
        left, top, size = sample.crop_square
        row_axes[0].add_patch(Rectangle((left, top), size, size, fill=False, edgecolor="#ff3b30", linewidth=0.8))
    for axes, title in zip(grid[0], _SAMPLE_COLUMN_TITLES, strict=True):
        axes.set_title(title, fontsize=8, pad=4)
    return _encode_figure(figure, SAMPLES_NAME, "Sample pairs")


def _draw_histogram(axes: Axes, label: str, values: np.ndarray, published_values: np.ndarray) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=7)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_ylabel("Pairs", fontsize=8)
    all_values = np.concatenate([values, published_values])
    limit = 1.0
    if len(all_values):
        outlier_threshold = _AXIS_LIMIT_FACTOR * np.percentile(all_values, _AXIS_LIMIT_PERCENTILE)
        limit = max(min(all_values.max(), outlier_threshold), _MIN_AXIS_LIMIT)
    axes.set_xlabel(label + ("; last bin: outliers" if (all_values > limit).any() else ""), fontsize=8)
    bin_edges = np.linspace(0, limit, _BIN_COUNT + 1)
    for series, color, name in ((published_values, NEUTRAL_COLOR, "As published"), (values, ACCENT_COLOR, "Realigned")):
        if len(series):
            counts, _ = np.histogram(np.minimum(series, limit), bin_edges)
            axes.stairs(counts, bin_edges, fill=True, color=color, alpha=0.85, label=name)
    if len(published_values):
        axes.legend(fontsize=7, frameon=False)


def _read_sample(dataset: Dataset, row: Row) -> _SamplePair | None:
    try:
        images = [read_photo(dataset.path(path)) for path in (row.moire, row.gt)]
    except ImageReadError:
        return None  # `uhdm verify` reports it.
    thumbnails = [shrink_to_fit(image, _THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX) for image in images]
    height, width = np.minimum(*(image.shape[:2] for image in images))
    size = max(1, min(_MAX_CROP_SIZE_PX, height // 3, width // 3))
    scale = thumbnails[1].shape[1] / width
    scaled_size = max(1, round(size * scale))
    scaled_left, scaled_top = find_detailed_region(thumbnails[1], scaled_size, scaled_size)
    left = min(round(scaled_left / scale), width - size)
    top = min(round(scaled_top / scale), height - size)
    crops = [image[top : top + size, left : left + size].copy() for image in images]
    return _SamplePair(thumbnails, crops, (left * scale, top * scale, size * scale))


def _encode_figure(figure: Figure, name: str, description: str) -> FigureBlock:
    buffer = io.BytesIO()
    if name.endswith(".jpg"):
        figure.savefig(buffer, format="jpg", dpi=_DPI, pil_kwargs={"quality": 92, "subsampling": 0})
    else:
        figure.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": None})
    return FigureBlock(name, description, buffer.getvalue())
