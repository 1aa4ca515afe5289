"""`uhdm show`."""

import signal
from dataclasses import dataclass

from uhdm_tools.capture.show.server import SlideshowServer
from uhdm_tools.capture.show.settings import ShowSettings
from uhdm_tools.capture.show.slideshow import Slideshow
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count, quote_shell_argument


@dataclass(frozen=True)
class ShowSummary(Summary):
    displayed_count: int
    """The number of distinct sources displayed in this run."""
    skipped_count: int
    pending_count: int
    source_count: int
    is_interrupted: bool
    settings: ShowSettings

    def describe(self) -> str:
        lines = [f"Displayed {self.displayed_count:,} of {format_count(self.source_count, 'image')}."]
        if self.skipped_count:
            lines.append(f"Skipped as unreadable or black: {self.skipped_count:,}, named above.")
        if self.pending_count:
            condition = "" if self.settings.start is None else " without --start"
            lines.append(f"Remaining: {self.pending_count:,}. Run this again{condition} to resume.")
        return "\n".join(lines)

    @property
    def exit_code(self) -> int:
        return 128 + signal.SIGINT if self.is_interrupted else 0

    def get_next_command(self) -> str:
        sources_option = f" --sources {quote_shell_argument(self.settings.sources)}" if self.settings.sources else ""
        return self.settings.format_command(f"align --captures PHOTOS{sources_option}")


def show_sources(settings: ShowSettings) -> ShowSummary:
    """Serve the slideshow and log what it displays. Return when it ends, or the user quits or interrupts it."""
    slideshow = Slideshow(settings)
    is_interrupted = False
    try:
        SlideshowServer(slideshow).serve_until_finished()
    except KeyboardInterrupt:  # The summary says how to resume, which depends on --start.
        is_interrupted = True
    finally:
        slideshow.end_display()
    progress = slideshow.progress
    return ShowSummary(
        displayed_count=len(slideshow.displayed_sources),
        skipped_count=len(progress.skipped),
        pending_count=progress.count_pending(),
        source_count=len(progress.sources),
        is_interrupted=is_interrupted,
        settings=settings,
    )
