"""The unit of work for one photo.

This module avoids heavy imports, so that a run with no work exits quickly.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple

from uhdm_tools.align.source_priors import SlideshowLog
from uhdm_tools.dataset.align_state import PairOptions
from uhdm_tools.dataset.manifest import Row, shorten_digest

# Increment this when retrieval has improved enough to search again for unmatched photos. Finished pairs are not redone.
METHOD_VERSION = 1
_CACHE_KEY_LENGTH = 11
# With these faults the source may be wrong or absent, so the search is repeated when the set of sources changes.
_UNCERTAIN_SOURCE_FAULTS = ("no-source", "mismatch", "glare", "obstruction", "unmeasurable", "cross-fade")


class Screen(NamedTuple):
    """The screen that a photo shows."""

    name: str
    resolution: tuple[int, int] | None


class Capture(NamedTuple):
    """A photo, with every input that determines its row except the sources."""

    id: str
    manifest_path: str
    options: PairOptions
    screen_option: str | None
    """The value of `--screen`."""
    default_screen: str
    """The screen's name if neither `--screen` nor the slideshow log gives one; usually the photo's subdirectory."""
    capture_time: float | None = None
    """Seconds since the epoch, corrected to the slideshow's clock if the camera's offset is known."""
    paired_source_hash: str | None = None
    """The source that `--pairings` specifies."""
    file_digest: str = ""

    def resolve_screen(self, source_path: str, slideshow: SlideshowLog) -> Screen:
        """Return the screen that displayed `source_path`. Options take precedence over the log."""
        interval = slideshow.find_interval(source_path, self.capture_time, self.screen_option or self.default_screen)
        logged_name = interval and (interval.screen or self.default_screen or interval.screen_label)
        resolution = self.options.screen_resolution or (interval.resolution if interval else None)
        return Screen(self.screen_option or logged_name or self.default_screen, resolution)


class Task(NamedTuple):
    """A photo to process. By default its source is retrieved by content."""

    capture: Capture
    known_source_hash: str | None = None
    """If set, no other source is tried, and registration starts from the pair's geometry record if it is usable."""
    neighbor_ids: tuple[str, ...] | None = None
    """If set, retrieval by content has failed, and the poses of these rows and the slideshow log are tried."""


class Job(NamedTuple):
    """A task with the paths that a worker process needs."""

    dataset_directory: Path
    index_directory: Path
    task: Task


def has_uncertain_source(row: Row) -> bool:
    return row.fault in _UNCERTAIN_SOURCE_FAULTS


def hash_repr(value: object) -> str:
    """Return a short digest of `repr(value)`. It starts with "h", followed by hexadecimal digits."""
    return shorten_digest(hashlib.sha256(repr(value).encode()).hexdigest())[:_CACHE_KEY_LENGTH]
