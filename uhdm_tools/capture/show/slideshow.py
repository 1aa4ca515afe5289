"""One run of the slideshow: its sources, the display in progress, the log and the shutter."""

import logging
from dataclasses import dataclass

import numpy as np

from uhdm_tools.capture.show.progress import SlideshowProgress
from uhdm_tools.capture.show.settings import ShowSettings
from uhdm_tools.capture.show.shutter import CaptureCounter, run_shutter_command
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.coverage import measure_coverage
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.slideshow_log import DisplayInterval, SlideshowLogWriter, read_slideshow_runs
from uhdm_tools.geometry.box import Size
from uhdm_tools.imaging.discovery import find_sources
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_source

log = logging.getLogger(__name__)

_MIN_VISIBLE_LEVEL = 16  # In 8-bit levels. An image with no brighter value looks like an empty screen.


@dataclass(frozen=True)
class _Display:
    source: str
    tab_id: str
    """Identifies the browser tab that displays `source`. Only that tab can photograph it or end the display."""


class Slideshow:
    """The state of a run. Only `load_image` may be called concurrently with another method."""

    def __init__(self, settings: ShowSettings) -> None:
        self.settings = settings
        self._dataset = Dataset.open(settings.dataset) if settings.reshoot else Dataset(settings.dataset)
        sources = self._list_sources()
        self.progress = SlideshowProgress(sources, self._read_earlier_runs(), settings.shots_per_viewpoint)
        self.displayed_sources: set[str] = set()
        self._display: _Display | None = None
        self._log = SlideshowLogWriter(self._dataset, settings.screen, settings.reshoot)
        self._counter = CaptureCounter(self._dataset, len(sources))

        if settings.start is not None:
            if settings.start > len(sources):
                raise UserError(f"--start is {settings.start}, but the last image is number {len(sources)}.")
            self.progress.restart(settings.start - 1)
        self.is_new_round = settings.start is None and not self._find_displayable_source()
        """Whether every source was already done, so that this run begins again with the first."""
        if self.is_new_round:
            self.progress.restart(0)
            if not self._find_displayable_source():
                raise UserError("None of the sources can be displayed: fix the files named above.")

    def load_image(self, source: str) -> np.ndarray | None:
        """Return `source` as it becomes the ground truth, or mark it as skipped and return None."""
        path = self._dataset.path(source)
        try:
            image = read_source(path)
        except ImageReadError as error:
            cause = error.cause
        else:
            if image.max() >= _MIN_VISIBLE_LEVEL:
                return image
            cause = "it is entirely black, as black ink on transparency is; save it on an opaque background"
        if source not in self.progress.skipped:
            log.warning("Skipping %s: %s.", path, cause)
            self.progress.skipped = self.progress.skipped | {source: cause}  # Another thread may be iterating.
        return None

    def add_new_sources(self) -> None:
        """Append the sources that were added since the run began. The reshoot list is fixed for the run."""
        if not self.settings.reshoot:
            self.progress.add_sources(self._list_sources())

    def start_display(self, tab_id: str, source: str, resolution: Size, displayed_size: Size) -> None:
        """Log that a tab displays `source`, which must be the next source. Sizes are in device pixels."""
        if source != self.progress.get_next_source():
            raise UserError("Another window has advanced the slideshow: close one of the two.")
        self.end_display()
        self._log.start_display(source, resolution, displayed_size)
        self._display = _Display(source, tab_id)
        self.progress.mark_displayed(source)
        self.displayed_sources.add(source)

    def take_photo(self, tab_id: str) -> None:
        """Run the shutter command for the source that the tab displays. On success that source is done."""
        settings, display = self.settings, self._display
        if not settings.shutter or display is None or display.tab_id != tab_id:
            raise UserError("Another window has taken over the slideshow: close one of the two.")
        path = self._dataset.path(display.source)
        run_shutter_command(settings.shutter, path, self._counter.allocate_number(), settings.shutter_timeout)
        self.progress.mark_done(display.source)

    def end_display(self, tab_id: str | None = None, *, is_done: bool = False) -> None:
        """End the display in progress; with `tab_id`, only if it is that tab's. `is_done` marks its source as done."""
        display = self._display
        if display is None or tab_id not in (None, display.tab_id):
            return
        if is_done:
            self.progress.mark_done(display.source)
        self._log.end_display(is_done=display.source in self.progress.done)
        self._display = None

    def _find_displayable_source(self) -> bool:
        """Skip the upcoming sources that cannot be displayed, and return whether any source remains."""
        while source := self.progress.get_next_source():
            if self.load_image(source) is not None:
                return True
        return False

    def _list_sources(self) -> list[str]:
        dataset = self._dataset
        if not self.settings.reshoot:
            return list(dataset.to_manifest_paths(find_sources(self.settings.sources or dataset.sources_dir)).values())
        if sources := measure_coverage(dataset, dataset.manifest.read_rows().values()).reshoot_sources:
            return sources
        raise UserError("There is nothing to reshoot: every source displayed so far has a kept pair. Omit --reshoot.")

    def _read_earlier_runs(self) -> list[list[DisplayInterval]]:
        """Return the intervals that count toward this run's progress: those of the same screen and mode."""
        settings = self.settings
        # A source that is still on the reshoot list after the manifest was updated needs another photo.
        min_end_time = self._dataset.manifest.path.stat().st_mtime if settings.reshoot else 0
        runs = [
            [interval for interval in intervals if interval.end > min_end_time]
            for intervals in read_slideshow_runs(self._dataset)
            if (intervals[0].screen, intervals[0].is_reshoot) == (settings.screen, settings.reshoot)
        ]
        return list(filter(None, runs))
