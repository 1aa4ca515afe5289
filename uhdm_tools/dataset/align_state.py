"""`align.json`: the options that `align` remembers for later runs, and the options of each finished pair."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_text
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.imaging.discovery import find_images

_FILE_NAME = "align.json"
_CELL_PATTERN = re.compile(r"(refined|homography) (source|camera) (png|jpeg) (\d+\.?\d*(?:e[-+]\d+)?)(?: (\d+)x(\d+))?")


class PairOptions(NamedTuple):
    """The `align` settings that determine a pair's pixels and verdict."""

    method: str = "refined"
    gt_colours: str = "source"
    gt_format: str = "png"
    max_error: float = 0.7
    """In photo pixels."""
    screen_resolution: tuple[int, int] | None = None
    """(width, height) in device pixels."""

    def format_cell(self) -> str:
        """Return the manifest's `align_options` cell, such as "refined source png 0.7 3840x2160"."""
        resolution = " {}x{}".format(*self.screen_resolution) if self.screen_resolution else ""
        return f"{self.method} {self.gt_colours} {self.gt_format} {self.max_error}{resolution}"


class AlignState(NamedTuple):
    """What a run of `align` uses for an option that is not given. Paths are manifest paths."""

    sources: str = "sources"
    options: PairOptions = PairOptions()
    screen: str = ""
    screen_directories: tuple[str, ...] = ()
    """The subdirectories of `--captures` whose names `screen` overrides: those that existed when it was given."""
    pairings: str = ""
    pairings_captures: str = ""
    """The `--captures` directory to which `pairings` applies."""


def write_align_state(dataset: Dataset, state: AlignState) -> None:
    """Write `align.json` if it differs. The keys below are its stored schema; version 1 has only the first two."""
    options = state.options
    content = {
        "sources": state.sources,
        "options": {
            "method": options.method,
            "gt_colours": options.gt_colours,
            "gt_format": options.gt_format,
            "max_error": options.max_error,
            "screen_resolution": options.screen_resolution,
        },
        "screen": state.screen,
        "screen_directories": state.screen_directories,
        "pairings": state.pairings,
        "pairings_captures": state.pairings_captures,
    }
    path = dataset.root / _FILE_NAME
    if not path.exists() or state != read_align_state(dataset):
        write_text(path, json.dumps(content, indent=2) + "\n", durable=True)


def read_align_state(dataset: Dataset) -> AlignState:
    """Return the remembered options, with defaults for those that are not stored."""
    path = dataset.root / _FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        stored_options, defaults = content.get("options", {}), PairOptions()
        resolution = stored_options.get("screen_resolution")
        options = PairOptions(
            method=stored_options.get("method", defaults.method),
            gt_colours=stored_options.get("gt_colours", defaults.gt_colours),
            gt_format=stored_options.get("gt_format", defaults.gt_format),
            max_error=float(stored_options.get("max_error", defaults.max_error)),
            screen_resolution=(resolution[0], resolution[1]) if resolution else None,
        )
    except FileNotFoundError:
        return AlignState()
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise UserError(f"{path} is invalid: delete it, and give `uhdm align` its options again.") from error
    return AlignState(
        sources=content.get("sources", dataset.sources_dir.name),
        options=options,
        screen=content.get("screen", ""),
        screen_directories=tuple(content.get("screen_directories", ())),
        pairings=content.get("pairings", ""),
        pairings_captures=content.get("pairings_captures", ""),
    )


def read_row_options(dataset: Dataset, row: Row) -> PairOptions:
    """Return the options with which the row's pair was made, or the remembered ones if it has no pair."""
    return get_row_options(row, read_align_state(dataset).options)


def get_row_options(row: Row, remembered: PairOptions) -> PairOptions:
    """Like `read_row_options`. A version 1 row has no `align_options`, but other cells record three of them."""
    if not row.has_pair:
        return remembered
    if options := _parse_options_cell(row.align_options):
        return options
    resolution = re.fullmatch(r"screen (\d+)x(\d+)", row.gt_detail)
    return remembered._replace(
        gt_colours=row.gt_colours or remembered.gt_colours,
        gt_format="jpeg" if Path(row.gt).suffix == ".jpg" else "png",
        screen_resolution=(int(resolution[1]), int(resolution[2])) if resolution else None,
    )


@lru_cache
def _parse_options_cell(cell: str) -> PairOptions | None:
    if not (match := _CELL_PATTERN.fullmatch(cell)):
        return None
    resolution = (int(match[5]), int(match[6])) if match[5] else None
    return PairOptions(match[1], match[2], match[3], float(match[4]), resolution)


def list_known_sources(dataset: Dataset) -> list[str]:
    """Return the manifest paths of the images in the sources directory that `align` last used, or in `sources/`."""
    sources_directory = dataset.path(read_align_state(dataset).sources)
    if not sources_directory.is_dir():
        return []
    manifest_paths = []
    for directory, names in find_images(sources_directory).names.items():
        prefix = dataset.get_manifest_prefix(directory)
        manifest_paths += [prefix + name for name in names]
    return manifest_paths
