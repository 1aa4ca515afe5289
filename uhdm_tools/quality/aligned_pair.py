"""A registered pair with its measurements and faults."""

from dataclasses import dataclass

import numpy as np

from uhdm_tools.geometry.box import Box, Size
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.quality.fault import CheckScores, Fault
from uhdm_tools.quality.measurements import PairMeasurements


@dataclass(frozen=True)
class AlignedPair:
    """A photo's crop and its ground truth, checked but not yet written."""

    geometry: Geometry
    crop: Box
    """In photo pixels."""
    measurements: PairMeasurements
    ground_truth: np.ndarray
    """(H, W, 3) uint8, as it will be written. Options can make it differ from `measurements.ground_truth`."""
    error_px: float | None
    faults: list[Fault]
    """The most probable cause first. The pair is kept only if this is empty."""
    scores: CheckScores
    display_size: Size | None
    """The screen resolution that the source was reduced to fit, if it is known."""
    is_display_size_measured: bool = False
    """Whether `display_size` is instead the source's size in screen pixels, measured from the photo."""
