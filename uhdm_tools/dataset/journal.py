"""The journal of the files that a command generated in a directory. Only those may be replaced or deleted.

A writer records each file before it creates it, and deletes a file before it drops the entry. The journal therefore
covers every generated file, at whatever point a run is killed.

The stored schema is one JSON array `[name, digest, provenance]` per line.
"""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from uhdm_tools.core.files import read_json_cache, write_text

JournalKind = Literal["links", "report", "export", "benchmark"]

FORMAT_VERSION = 1
# Release 0.1.0 stored the links' journal as {"links": {name: [target, digest]}}. `rewrite_entries` migrates it.
_VERSION1_LINKS_NAME = ".links.json"


class JournalEntry(NamedTuple):
    digest: str
    """Identifies the file's content."""
    provenance: str
    """What the file was generated from: the target of a link, or the cache key of an exported image."""


class Journal:
    """One command's journal in the directory `root`. File names are relative to `root`, with forward slashes."""

    def __init__(self, root: Path, kind: JournalKind) -> None:
        self.path = root / f".uhdm-{kind}-{FORMAT_VERSION}.jsonl"
        self._version1_path = root / _VERSION1_LINKS_NAME if kind == "links" else None
        self._append_lock = threading.Lock()

    def read_entries(self) -> dict[str, list[JournalEntry]]:
        """Return the entries by file name. A name has several if a run was killed after it replaced that file."""
        root_prefix = os.path.join(os.path.abspath(self.path.parent), "")
        entries: dict[str, list[JournalEntry]] = {}
        for name, digest, provenance in self._read_records():
            # A downloaded journal must not make a command delete files outside its directory.
            is_inside = os.path.normpath(os.path.join(root_prefix, name)).startswith(root_prefix)
            if is_inside and ".." not in name.split("/"):
                entries.setdefault(name, []).append(JournalEntry(digest, provenance))
        return entries

    def append_entry(self, name: str, entry: JournalEntry) -> None:
        """Add one entry. This method is thread-safe."""
        with self._append_lock, self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + _format_line(name, entry))  # The leading newline ends any truncated line.

    def rewrite_entries(self, entries: Mapping[str, JournalEntry]) -> None:
        """Atomically replace all entries."""
        write_text(self.path, "\n".join(_format_line(name, entries[name]) for name in sorted(entries)))
        if self._version1_path:
            self._version1_path.unlink(missing_ok=True)

    def _read_records(self) -> Iterator[tuple[str, str, str]]:
        if self._version1_path:
            for name, (target, digest) in read_json_cache(self._version1_path).get("links", {}).items():
                yield name, digest, target
        with suppress(FileNotFoundError):
            for line in self.path.read_text(encoding="utf-8", errors="replace").splitlines():
                try:
                    name, digest, provenance = json.loads(line)
                except ValueError:
                    continue  # A truncated line belongs to a file that was never created.
                yield name, digest, provenance


def _format_line(name: str, entry: JournalEntry) -> str:
    return json.dumps([name, entry.digest, entry.provenance])
