"""The slideshow log: which source was displayed, when, and on which screen.

Each run appends JSON lines to a separate file in `slideshow/`, so several screens can be captured concurrently.
The stored schema has two events, each with `time` in seconds since the epoch:

    "up"    a display starts: source, resolution, displayed, format_version, screen, reshoot
    "down"  that display ends: done
"""

import json
import logging
import re
import secrets
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from uhdm_tools.core.format_version import check_format_version
from uhdm_tools.dataset.directory import Dataset

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LOG_DIRECTORY = "slideshow"
_START_EVENT = "up"
_END_EVENT = "down"
# The duration assumed without an end event: the source is still displayed, or the slideshow was killed.
_OPEN_INTERVAL_SECONDS = 300
# Captures a valid JSON string, with its quotation marks.
_SOURCE_MEMBER_PATTERN = re.compile(r'"source": ("(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-f]{4})*+")')


class DisplayInterval(NamedTuple):
    """One source's interval on a screen. Times are seconds since the epoch; sizes are (width, height) in pixels."""

    source: str
    """A manifest path."""
    start: float
    end: float
    screen: str
    """The value of --screen, or empty."""
    resolution: tuple[int, int]
    """The size of the screen, in device pixels."""
    displayed_size: tuple[int, int]
    """The size of the source on the screen, in device pixels."""
    is_reshoot: bool = False
    is_done: bool = False
    """Whether the shutter command ran, or the slideshow advanced to the next source."""

    @property
    def screen_label(self) -> str:
        return self.screen or "{}x{}".format(*self.resolution)


class SlideshowLogWriter:
    """Writes the log of one slideshow run. The file is created by the first event."""

    def __init__(self, dataset: Dataset, screen: str, is_reshoot: bool) -> None:
        self.path = dataset.root / LOG_DIRECTORY / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.jsonl"
        self._screen = screen
        self._is_reshoot = is_reshoot
        self._is_displaying = False

    def start_display(self, source: str, resolution: tuple[int, int], displayed_size: tuple[int, int]) -> None:
        """End any open interval and start one for `source`. The arguments are as in `DisplayInterval`."""
        self.end_display(is_done=False)
        self._append_event(
            {
                "event": _START_EVENT,
                "source": source,
                "resolution": resolution,
                "displayed": displayed_size,
                "format_version": FORMAT_VERSION,
                "screen": self._screen,
                "reshoot": self._is_reshoot,
            }
        )
        self._is_displaying = True

    def end_display(self, *, is_done: bool) -> None:
        """End the open interval, if there is one."""
        if self._is_displaying:
            self._append_event({"event": _END_EVENT, "done": is_done})
            self._is_displaying = False

    def _append_event(self, event: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"time": time.time(), **event}) + "\n")


def read_slideshow_log(dataset: Dataset) -> list[DisplayInterval]:
    """Return the intervals of all runs, sorted by start time. Corrupt lines are skipped with a warning."""
    return sorted(chain.from_iterable(read_slideshow_runs(dataset)), key=lambda interval: interval.start)


def read_slideshow_runs(dataset: Dataset) -> list[list[DisplayInterval]]:
    """Return the intervals of each run that has any, oldest run first."""
    runs = (_parse_log_file(path, text) for path, text in _read_log_files(dataset))
    return sorted(filter(None, runs), key=lambda intervals: intervals[0].start)


def read_displayed_sources(dataset: Dataset) -> set[str]:
    """Return the manifest paths of the logged sources. Events are not parsed, to keep `uhdm status` interactive."""
    json_strings = {source for _, text in _read_log_files(dataset) for source in _SOURCE_MEMBER_PATTERN.findall(text)}
    return set(json.loads(f"[{','.join(json_strings)}]"))


def _read_log_files(dataset: Dataset) -> Iterator[tuple[Path, str]]:
    for path in (dataset.root / LOG_DIRECTORY).glob("[!.]*.jsonl"):
        yield path, path.read_text(encoding="utf-8-sig", errors="replace")


def _parse_log_file(path: Path, text: str) -> list[DisplayInterval]:
    intervals: list[DisplayInterval] = []
    # Text after the last newline is still being written, or was truncated.
    for line_number, line in enumerate(text.split("\n")[:-1], 1):
        try:
            event = json.loads(line)
            if event["event"] == _START_EVENT:
                intervals.append(_parse_start_event(path, event))
            else:
                intervals[-1] = intervals[-1]._replace(end=float(event["time"]), is_done=event["done"])
        except (ValueError, LookupError, TypeError):
            log.warning("Skipping line %d of %s, which is corrupt.", line_number, path)
    return intervals


def _parse_start_event(path: Path, event: dict[str, Any]) -> DisplayInterval:
    check_format_version(path, event["format_version"], FORMAT_VERSION)
    start_time = float(event["time"])
    screen_width, screen_height = event["resolution"]
    displayed_width, displayed_height = event["displayed"]
    return DisplayInterval(
        source=event["source"],
        start=start_time,
        end=start_time + _OPEN_INTERVAL_SECONDS,
        screen=event["screen"],
        resolution=(screen_width, screen_height),
        displayed_size=(displayed_width, displayed_height),
        is_reshoot=event["reshoot"],
    )
