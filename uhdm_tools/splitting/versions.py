"""`test_split.json`: the sources that have been in the test split, and its frozen version.

The stored schema is {"format_version", "generations": {GENERATION: {"sources", "frozen_ids", "frozen_digest"}}}. The
history starts a generation at each `split --fresh`, and returns to the previous one if that split is undone.
"""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from uhdm_tools.core.files import hash_file, write_text
from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.locks import get_split_lock
from uhdm_tools.dataset.manifest import Row, shorten_digest
from uhdm_tools.dataset.state_file import read_state_file
from uhdm_tools.splitting.state import has_split_state

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILE_NAME = "test_split.json"
_DIGEST_HEX_LENGTH = 12


class PairPaths(Protocol):
    """A pair of a native or an external dataset. In a native one, `name` is the row ID."""

    @property
    def name(self) -> str: ...
    @property
    def moire(self) -> Path: ...
    @property
    def gt(self) -> Path: ...


@dataclass(frozen=True)
class SplitVersion:
    """The record of the test split since the latest `split --fresh`."""

    source_hashes: frozenset[str] = frozenset()
    """Of every source that has been in test."""
    frozen_ids: frozenset[str] | None = None
    """The rows that were exported or scored as test pairs; None if the test split is not frozen."""
    frozen_digest: str | None = None
    """The test digest at the latest export or scoring."""

    def with_test_sources(self, rows: Iterable[Row]) -> "SplitVersion":
        """Return the record with the sources of those `rows` that are in test."""
        hashes = {row.source_hash for row in rows if row.split == "test" and row.source_hash}
        return dataclasses.replace(self, source_hashes=self.source_hashes | hashes)

    def without_freeze(self) -> "SplitVersion":
        """Return the record of a test split that new pairs may join."""
        return SplitVersion(self.source_hashes)


def compute_test_digest(directory: Path, pairs: Sequence[PairPaths]) -> str:
    """Return 12 hex digits that identify the content of `pairs`, whatever their names, order and location."""
    manifest = Dataset(directory).manifest
    rows = manifest.read_rows() if manifest.path.is_file() else {}

    def get_pair_hash(pair: PairPaths) -> str:
        return (rows[pair.name].pair_hash if pair.name in rows else "") or _hash_pair(pair.moire, pair.gt)

    return _combine_pair_hashes(map_in_threads(get_pair_hash, pairs, "Hashing pairs"))


def compute_rows_digest(dataset: Dataset, rows: Sequence[Row]) -> str | None:
    """Return `compute_test_digest` of manifest rows, or None if there are none."""
    pair_hashes = [row.pair_hash or _hash_pair(dataset.path(row.moire), dataset.path(row.gt)) for row in rows]
    return _combine_pair_hashes(pair_hashes) if rows else None


def freeze_test_split(directory: Path) -> None:
    """Record that the current test split has been exported or scored. An external or read-only dataset is skipped."""
    dataset = Dataset(directory)
    if not (dataset.manifest.path.is_file() and os.access(dataset.root, os.W_OK)):
        return
    with get_split_lock(dataset):
        if not (rows := dataset.kept("test")):
            return
        version = read_split_version(dataset).with_test_sources(rows)
        digest = compute_rows_digest(dataset, rows)
        if version.frozen_digest not in (None, digest):
            log.warning(
                "The test split has changed since it was last exported or scored (digest %s, now %s), so earlier "
                "scores are not comparable.",
                *(version.frozen_digest, digest),
            )
        frozen_ids = frozenset(row.id for row in rows).union(version.frozen_ids or ())
        write_split_version(dataset, SplitVersion(version.source_hashes, frozen_ids, digest))


def read_split_version(dataset: Dataset) -> SplitVersion:
    """Return the record of the current generation."""
    generations = _read_generations(dataset)
    if generations is None:
        # Format version 1 recorded no exports or scores, so a test split that it made may have been published.
        rows = dataset.kept("test") if has_split_state(dataset) else []
        frozen_ids = frozenset(row.id for row in rows) or None
        return SplitVersion(frozenset(), frozen_ids, compute_rows_digest(dataset, rows)).with_test_sources(rows)
    if (record := generations.get(_get_generation_key(dataset))) is None:
        return SplitVersion()
    frozen_ids = None if record["frozen_ids"] is None else frozenset(record["frozen_ids"])
    return SplitVersion(frozenset(record["sources"]), frozen_ids, record["frozen_digest"])


def write_split_version(dataset: Dataset, version: SplitVersion) -> None:
    """Save the record of the current generation. The caller holds the split lock."""
    old_generations = _read_generations(dataset)
    record = {
        "sources": sorted(version.source_hashes),
        "frozen_ids": None if version.frozen_ids is None else sorted(version.frozen_ids),
        "frozen_digest": version.frozen_digest,
    }
    generations = (old_generations or {}) | {_get_generation_key(dataset): record}
    if generations != old_generations:
        content = {"format_version": FORMAT_VERSION, "generations": generations}
        write_text(dataset.root / _FILE_NAME, json.dumps(content) + "\n", durable=True)


def _get_generation_key(dataset: Dataset) -> str:
    return str(dataset.manifest.history.get_current_generation())


def _read_generations(dataset: Dataset) -> dict[str, Any] | None:
    hint = "restore it, or move it to freeze the current test split"
    return read_state_file(dataset.root / _FILE_NAME, FORMAT_VERSION, hint).get("generations")


def _combine_pair_hashes(pair_hashes: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(sorted(pair_hashes)).encode()).hexdigest()[:_DIGEST_HEX_LENGTH]


def _hash_pair(*paths: Path) -> str:
    """Return the `pair_hash` of a moiré file and its ground truth."""
    digests = (shorten_digest(hash_file(path)) if path.is_file() else "" for path in paths)
    return Row("").with_pair_digests(*digests).pair_hash
