"""Annotations of simulated photos: one JSON file per photo, in the `truth` directory."""

import json
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import ArrayLike

from uhdm_tools.capture.simulate.presets import Screen
from uhdm_tools.capture.simulate.projection import Lens, Placement, Points, RollingShutter, View
from uhdm_tools.capture.simulate.schema import decode_record, encode_record
from uhdm_tools.capture.simulate.settings import FaultKind
from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_text
from uhdm_tools.core.format_version import check_format_version

FORMAT_VERSION = 1
ANNOTATION_DIRECTORY = "truth"


@dataclass(frozen=True)
class InjectedFault:
    """A fault that the simulator added to a photo."""

    kind: FaultKind
    box: tuple[int, int, int, int]  # x, y, width and height in the upright photo
    amount: float | None = None  # a blur's length or diameter in photo pixels, or a cross-fade's alpha


@dataclass(frozen=True)
class Annotation:
    """A photo's source, true geometry and fault.

    Points are (x, y) with pixel centers at integers, in the upright photo and the upright, full-size source.
    """

    photo: str  # relative to the output directory
    source: str  # relative to the sources directory
    camera: str
    viewpoint: int
    framing: str
    moire: str
    view: View
    placement: Placement
    fault: InjectedFault | None

    def photo_to_source(self, points: ArrayLike) -> Points:
        """Map (..., 2) photo points to the source."""
        return self.placement.screen_to_source(self.view.photo_to_screen(points))

    def source_to_photo(self, points: ArrayLike) -> Points:
        """Map (..., 2) source points to the photo. Points far outside the photo give NaN."""
        return self.view.screen_to_photo(self.placement.source_to_screen(points))


def get_annotation_path(directory: Path, photo: str) -> Path:
    """Return the annotation file of `photo`, a path relative to the output `directory` of `uhdm simulate`."""
    return directory / ANNOTATION_DIRECTORY / f"{Path(photo).stem}.json"


def write_annotation(directory: Path, annotation: Annotation) -> None:
    """Write `annotation` under the output `directory` of `uhdm simulate`."""
    content = {"format_version": FORMAT_VERSION, **encode_record(annotation)}
    write_text(get_annotation_path(directory, annotation.photo), json.dumps(content, default=encode_record))


def read_truths(directory: str | Path) -> list[Annotation]:
    """Return the annotation of every photo in an output `directory` of `uhdm simulate`, in order of file name."""
    paths = sorted(Path(directory, ANNOTATION_DIRECTORY).glob("SIM_*.json"))
    if not paths:
        raise UserError(f"{directory} has no annotations: specify a directory that `uhdm simulate` wrote.")
    return [_read_annotation(path) for path in paths]


def _read_annotation(path: Path) -> Annotation:
    try:
        content = json.loads(path.read_bytes())
        check_format_version(path, content["format_version"], FORMAT_VERSION)
        view = decode_record(
            View,
            content["view"],
            lens=decode_record(Lens, content["view"]["lens"]),
            shutter=decode_record(RollingShutter, content["view"]["shutter"]),
            screen=decode_record(Screen, content["view"]["screen"]),
        )
        placement = decode_record(Placement, content["placement"])
        fault = content["fault"] and decode_record(InjectedFault, content["fault"])
        return decode_record(Annotation, content, view=view, placement=placement, fault=fault)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: delete it and its photo, and run `uhdm simulate` again.") from error
