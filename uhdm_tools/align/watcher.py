"""For `align --watch`: distinguish complete files from those that are still being copied."""

from uhdm_tools.dataset.digest_cache import DigestCache
from uhdm_tools.dataset.manifest import Row


class FileWatcher:
    """Tracks each photo's size and modification time between polls."""

    def __init__(self, digests: DigestCache) -> None:
        self._digests = digests
        self._polled_stat_keys: dict[str, list[int] | None] = {}
        self._unreadable_stat_keys: dict[str, list[int] | None] = {}

    def is_ready(self, manifest_path: str) -> bool:
        """Poll the file, and return whether it is unchanged since the previous poll and not known to be unreadable."""
        previous_key = self._polled_stat_keys.get(manifest_path)
        stat_key = self._polled_stat_keys[manifest_path] = self._digests.get_stat_key(manifest_path)
        return stat_key == previous_key and stat_key != self._unreadable_stat_keys.get(manifest_path)

    def accept_row(self, row: Row) -> bool:
        """Return whether `row` should be saved: its photo was readable, and did not change while it was processed.

        An unreadable file may be a stalled copy, so it gets no row and is retried when it changes.
        """
        polled_key = self._polled_stat_keys[row.capture]
        if row.fault == "unreadable":
            self._unreadable_stat_keys[row.capture] = polled_key
            return False
        return self._digests.get_stat_key(row.capture) == polled_key
