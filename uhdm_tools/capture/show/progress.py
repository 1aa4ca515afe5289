"""The progress of one screen through the sources: which are done, and which is displayed next.

A round is one pass over all sources. Progress is a set of manifest paths, so sources can be added, removed or
renamed at any time without affecting the others.
"""

from collections.abc import Iterator
from itertools import islice

from uhdm_tools.dataset.slideshow_log import DisplayInterval


class SlideshowProgress:
    """Which sources are done in the current round, and the order in which the pending ones are displayed.

    Args:
        sources: Manifest paths, in listing order.
        earlier_runs: The display intervals of this screen's earlier runs, oldest first.
        viewpoint_size: Number of sources per camera viewpoint, or 0 for no limit.
    """

    def __init__(self, sources: list[str], earlier_runs: list[list[DisplayInterval]], viewpoint_size: int) -> None:
        self.sources = sources
        self.done = _replay_runs(sources, earlier_runs)
        self.skipped: dict[str, str] = {}
        """By source, the reason why it cannot be displayed."""
        self._viewpoint_size = viewpoint_size

        # Continue after the last displayed source, then wrap around to pending sources before it.
        last_source = earlier_runs[-1][-1].source if earlier_runs else None
        resume_index = sources.index(last_source) if last_source in sources else 0
        done_sources = [source for source in sources if source in self.done]
        rotated_sources = sources[resume_index:] + sources[:resume_index]
        self._order = done_sources + [source for source in rotated_sources if source not in self.done]
        self._cursor = len(done_sources)
        viewpoint_count = len(done_sources) % viewpoint_size if viewpoint_size else 0
        self._viewpoint_sources = set(done_sources[len(done_sources) - viewpoint_count :])

    def restart(self, source_index: int) -> None:
        """Make `sources[source_index:]` pending, and display only those."""
        self.done.difference_update(self.sources[source_index:])
        self._order = self.sources.copy()
        self._cursor = source_index
        self._viewpoint_sources.clear()

    def add_sources(self, sources: list[str]) -> None:
        """Append those of `sources` that are new."""
        known_sources = set(self.sources)
        new_sources = [source for source in sources if source not in known_sources]
        self.sources = self.sources + new_sources
        self._order += new_sources

    def list_upcoming(self, max_count: int) -> list[str]:
        """Return the next pending sources, in display order."""
        return [self._order[index] for index in islice(self._iter_upcoming_indices(), max_count)]

    def get_next_source(self) -> str | None:
        return next(iter(self.list_upcoming(1)), None)

    def get_previous_source(self) -> str | None:
        """Return the displayable source that precedes the next one."""
        next_index = next(self._iter_upcoming_indices(), len(self._order))
        return next((source for source in reversed(self._order[:next_index]) if source not in self.skipped), None)

    def count_pending(self) -> int:
        """Return the number of displayable sources that are not done, including any before a `restart` index."""
        return len(self.sources) - len(self.done.union(self.skipped))

    @property
    def is_viewpoint_due(self) -> bool:
        return 0 < self._viewpoint_size <= len(self._viewpoint_sources)

    def seek_to(self, source: str) -> None:
        """Make `source` pending, and the next to be displayed."""
        self._cursor = self._order.index(source)
        self.done.discard(source)
        self._viewpoint_sources.discard(source)

    def mark_displayed(self, source: str) -> None:
        """Record that `source` is on the screen, which implies that any viewpoint prompt has been answered."""
        self.seek_to(source)
        if self.is_viewpoint_due:
            self._viewpoint_sources.clear()

    def mark_done(self, source: str) -> None:
        self.done.add(source)
        self._viewpoint_sources.add(source)

    def _iter_upcoming_indices(self) -> Iterator[int]:
        for index in range(self._cursor, len(self._order)):
            if self._order[index] not in self.done and self._order[index] not in self.skipped:
                yield index


def _replay_runs(sources: list[str], runs: list[list[DisplayInterval]]) -> set[str]:
    """Return those of `sources` that are done after `runs`."""
    done: set[str] = set()
    for intervals in runs:
        # Only `restart` begins a run with a source that is done: by --start, or for a new round.
        first_source = intervals[0].source
        if first_source in done and first_source in sources:
            done.difference_update(sources[sources.index(first_source) :])
        for interval in intervals:
            if interval.is_done:
                done.add(interval.source)
            else:
                done.discard(interval.source)
    return done.intersection(sources)
