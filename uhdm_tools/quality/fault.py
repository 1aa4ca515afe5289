"""The result of a failed check, and helpers that locate it in the pair."""

from typing import Literal, NamedTuple

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, Size

_GLOBAL_AREA_FRACTION = 0.6  # A larger box is described without a position.

type CheckScores = dict[str, float]
"""Each check's statistics and thresholds. The keys are stored in `pairs/ID.json`, so they must not be renamed."""

type Cause = Literal["glare", "reflection", "shadow", "finger", "notification", "pointer", "changed content"]

# The `fault` code and the reason of each cause, with a placeholder for the location.
_CAUSE_DESCRIPTIONS: dict[Cause, tuple[str, str]] = {
    "glare": ("glare", "the image is washed out {}, probably by glare"),
    "reflection": ("glare", "another image is blended in {}, probably a reflection"),
    "shadow": ("obstruction", "the image is too dark {}, probably from a shadow"),
    "finger": ("obstruction", "the image is occluded {}, probably by a finger"),
    "notification": ("obstruction", "the image is occluded {}, probably by a notification"),
    "pointer": ("mismatch", "a small object differs from the source {}, probably a mouse pointer"),
    "changed content": ("mismatch", "the content differs {}, probably because another version of the source was shown"),
}


class Fault(NamedTuple):
    """A reason not to keep a pair."""

    code: str
    """The manifest's `fault` value."""
    reason: str
    """A lowercase clause for the manifest's `reason` column."""
    box: Box | None = None
    """In the pair's pixels. None if the whole frame is affected."""


def make_fault(cause: Cause, box: Box, pair_size: Size) -> Fault:
    """Return the fault that names `cause` at `box`."""
    code, reason = _CAUSE_DESCRIPTIONS[cause]
    return Fault(code, reason.format(describe_location(box, pair_size)), box)


def find_dominant_component(mask: np.ndarray, statistic: np.ndarray, threshold: float) -> Box:
    """Return the bounding box of the component of `mask` in which `statistic` exceeds `threshold` most in total.

    This is hysteresis thresholding when `mask` is `statistic` at a lower threshold. `mask` must not be empty.
    """
    _, labels, component_stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    excess = np.maximum(statistic - threshold, 0)
    label = 1 + np.bincount(labels.ravel().astype(np.intp), excess.ravel())[1:].argmax()
    return Box(*component_stats[label, :4].tolist())


def scale_box(cell_box: Box, cell_size_px: float, pair_size: Size) -> Box:
    """Convert a box of grid cells to pixels, clipped to `pair_size` and at least one cell in size."""
    end = np.clip(np.add(cell_box[:2], cell_box.size) * cell_size_px, 0, pair_size).astype(int)
    start = np.maximum(np.minimum(np.multiply(cell_box[:2], cell_size_px), end - cell_size_px), 0).astype(int)
    return Box(*start.tolist(), *(end - start).tolist())


def describe_location(box: Box, pair_size: Size) -> str:
    """Return a phrase such as "at the top left (x 80, y 30)"."""
    width, height = pair_size
    if box.area > _GLOBAL_AREA_FRACTION * width * height:
        return "over most of the frame"
    x, y = box.x + box.width // 2, box.y + box.height // 2
    vertical = ("top", "", "bottom")[3 * y // height]
    horizontal = ("left", "", "right")[3 * x // width]
    region = f"{vertical} {horizontal}".strip() or "center"
    return f"at the {region} (x {x}, y {y})"
