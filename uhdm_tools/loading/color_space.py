"""The color space of a network's outputs, which is that of the ground truth it was trained on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.loading.pairs import is_external_dataset

OutputColorSpace = Literal["srgb", "input"]
"""`input` means that the network keeps the photo's colors, so the photo's ICC profile describes its output."""

COLOR_SPACE_KEY = "output_color_space"  # in a checkpoint's `training` dict


def select_output_color_space(datasets: Sequence[Path]) -> OutputColorSpace:
    """Return `input` if all training pairs were aligned with `--gt-colours camera`, or are synthetic."""
    for directory in datasets:
        if is_external_dataset(directory):
            return "srgb"
        if any(row.gt_colours != "camera" for row in Dataset.open(directory).kept("train")):
            return "srgb"
    return "input"


def get_output_color_space(training: Mapping[str, Any]) -> OutputColorSpace:
    """Read a checkpoint's `training` dict. Without the key, as in official files, the ground truth was the source."""
    return "input" if training.get(COLOR_SPACE_KEY) == "input" else "srgb"
