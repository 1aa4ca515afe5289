"""Batched saving of computed rows to the manifest, for `align` and `import`."""

import time
from collections.abc import Callable
from typing import Self

from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.pair_files import get_staging_area
from uhdm_tools.dataset.row_merge import commit_rows

_MIN_INTERVAL_SECONDS = 2.0
# Each flush rewrites the manifest, so the interval grows with its duration to keep the overhead under 5%.
_INTERVAL_PER_FLUSH_DURATION = 20


class BatchWriter:
    """A context manager that merges rows into the manifest periodically, and on exit even after an exception.

    Args:
        command: The name of the history entries.
        on_saved: Called with each added row after the manifest has been written.
    """

    def __init__(self, dataset: Dataset, command: str, on_saved: Callable[[Row], None] | None = None) -> None:
        self._dataset = dataset
        self._command = command
        self._on_saved = on_saved
        self._pending_rows: list[Row] = []
        self._next_flush_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._flush()

    def add_row(self, row: Row) -> None:
        """Queue `row`, whose files must already be in the dataset's default staging area."""
        self._pending_rows.append(row)
        if (start_time := time.monotonic()) > self._next_flush_time:
            self._flush()
            end_time = time.monotonic()
            interval = max(_MIN_INTERVAL_SECONDS, _INTERVAL_PER_FLUSH_DURATION * (end_time - start_time))
            self._next_flush_time = end_time + interval

    def _flush(self) -> None:
        if not self._pending_rows:
            return
        commit_rows(self._dataset, get_staging_area(self._dataset), self._pending_rows, self._command)
        for row in self._pending_rows:
            if self._on_saved:
                self._on_saved(row)
        self._pending_rows = []
