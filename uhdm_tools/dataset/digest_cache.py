"""File digests cached by size and modification time, so that a rerun hashes only the files that changed."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress

from uhdm_tools.core.files import hash_file, read_json_cache, write_text
from uhdm_tools.core.prefetch import prefetch
from uhdm_tools.core.progress import create_progress_bar
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import shorten_digest

_THREAD_COUNT = 4
_INVALID_STAT_KEY = [0, 0]  # Matches no file, so the next call hashes the file again.


class DigestCache:
    """`.cache/digests.json`: `[size, mtime_ns, digest]` by manifest path, with digests in `shorten_digest` form."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._path = dataset.cache_dir / "digests.json"
        self._entries: dict[str, list] = read_json_cache(self._path)
        self._is_dirty = False

    def get_digests(self, manifest_paths: Iterable[str]) -> dict[str, str]:
        """Return the digest of each file that exists. An empty or unreadable file gets the digest of its path."""
        stat_keys = {path: stat_key for path in manifest_paths if (stat_key := self.get_stat_key(path))}
        stale_paths = [path for path, stat_key in stat_keys.items() if self._entries.get(path, [])[:2] != stat_key]
        futures = prefetch(lambda path: self._hash_content(path, stat_keys[path][0]), stale_paths, _THREAD_COUNT)
        for path, future in create_progress_bar("Hashing", futures, total=len(stale_paths), delay=1):
            digest = future.result()
            self._entries[path] = [*stat_keys[path], digest] if digest else [*_INVALID_STAT_KEY, _hash_path(path)]
            self._is_dirty = True
        return {path: self._entries[path][2] for path in stat_keys}

    def record_digest(self, manifest_path: str, digest: str) -> None:
        """Cache the known digest of a file that has just been written."""
        if stat_key := self.get_stat_key(manifest_path):
            self._entries[manifest_path] = [*stat_key, digest]
            self._is_dirty = True

    def forget_paths(self, manifest_paths: Iterable[str]) -> None:
        """Delete the entries of these files."""
        for path in manifest_paths:
            self._is_dirty |= self._entries.pop(path, None) is not None

    def get_stat_key(self, manifest_path: str) -> list[int] | None:
        """Return `[size, mtime_ns]`, or None if the file is missing or inaccessible."""
        try:
            stat = os.stat(os.path.join(self._dataset.root, manifest_path))
        except OSError:
            return None
        return [stat.st_size, stat.st_mtime_ns]

    def save(self) -> None:
        """Write the cache if it has changed."""
        if self._is_dirty:
            write_text(self._path, json.dumps(self._entries))
            self._is_dirty = False

    def _hash_content(self, manifest_path: str, size_bytes: int) -> str | None:
        with suppress(OSError):
            if size_bytes:
                return shorten_digest(hash_file(self._dataset.path(manifest_path)))
        return None


def _hash_path(manifest_path: str) -> str:
    """Return a digest that distinguishes files whose content is empty or unreadable."""
    return shorten_digest(hashlib.sha256(os.fsencode(manifest_path)).hexdigest())
