"""The SQLite cache of source signatures, of their comparisons, and of the resulting groups."""

import hashlib
import json
import logging
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import hash_file
from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row, shorten_digest
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_source
from uhdm_tools.splitting.near_duplicates import Overlaps
from uhdm_tools.splitting.signatures import Signature, compute_signatures

log = logging.getLogger(__name__)

# The stored name and schema. Increment the number when signatures or comparisons change.
_FILE_NAME = "likeness-3.sqlite"
_ANY_VERSION_PATTERN = "likeness*.sqlite*"
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS signatures (
    key, mirrored, color_hash, view_hashes, descriptors, keypoints, color_grid, gray_jpeg, PRIMARY KEY (key, mirrored));
CREATE TABLE IF NOT EXISTS overlaps (
    first, second, mirrored, of_first, of_second, PRIMARY KEY (first, second, mirrored));
CREATE TABLE IF NOT EXISTS groupings (key_set_digest UNIQUE, groups);
"""
_SIGNATURE_COLUMNS = ", ".join(Signature._fields)
_TIMEOUT_SECONDS = 600
_INSERT_BATCH_SIZE = 512
_MAX_GROUPING_COUNT = 8

Candidate = tuple[str, str, int]
"""The keys of two images to compare, and 1 if the second is mirrored."""


def get_image_key(dataset: Dataset, row: Row) -> str:
    """Return the cache key of the row's source: its digest, or else its path, size and modification time."""
    if row.source_hash:
        return row.source_hash
    for manifest_path in filter(None, (row.source, row.gt)):
        with suppress(OSError):
            stat = dataset.path(manifest_path).stat()
            return f"{manifest_path}:{stat.st_size}:{stat.st_mtime_ns}"
    return row.source or row.id


class SignatureCache:
    """An open cache. Use `open_signature_cache`."""

    def __init__(self, dataset: Dataset, database: sqlite3.Connection) -> None:
        self._dataset = dataset
        self._database = database

    def add_signatures(self, rows_by_key: Mapping[str, Row]) -> list[str]:
        """Compute and store the missing signatures. Return the sorted keys of `rows_by_key` that have one."""
        cached_keys = {key for (key,) in self._database.execute("SELECT key FROM signatures")}
        new_keys = [key for key in rows_by_key if key not in cached_keys]
        insert = f"INSERT OR REPLACE INTO signatures (key, mirrored, {_SIGNATURE_COLUMNS}) VALUES (?{', ?' * 7})"
        batch = []
        results = map_in_threads(self._read_signatures, [rows_by_key[key] for key in new_keys], "Reading sources")
        for key, signatures in zip(new_keys, results, strict=True):
            if signatures is not None:
                cached_keys.add(key)
                batch += [(key, mirrored, *signature) for mirrored, signature in enumerate(signatures)]
            if len(batch) >= _INSERT_BATCH_SIZE or key == new_keys[-1]:
                with self._database:
                    self._database.executemany(insert, batch)
                batch.clear()
        # A source that is only remembered from an earlier split may have been erased on purpose.
        if rows := [rows_by_key[key] for key in new_keys if key not in cached_keys and rows_by_key[key].is_kept]:
            log.warning(
                "%d sources, such as %s, cannot be read, so their near-duplicates cannot be found: run `uhdm verify`.",
                len(rows),
                rows[0].source or rows[0].gt,
            )
        return sorted(cached_keys & rows_by_key.keys())

    def load_signature(self, key: str, mirrored: int) -> Signature:
        query = f"SELECT {_SIGNATURE_COLUMNS} FROM signatures WHERE key = ? AND mirrored = ?"
        return Signature(*self._database.execute(query, (key, mirrored)).fetchone())

    def load_field(self, keys: Sequence[str], field_name: str) -> list[bytes]:
        """Return one `Signature` field. Item 2i belongs to `keys[i]`, and item 2i + 1 to its reflection."""
        query = f"SELECT {field_name} FROM signatures WHERE key = ? ORDER BY mirrored"
        return [data for key in keys for (data,) in self._database.execute(query, [key])]

    def load_overlaps(self) -> dict[Candidate, Overlaps]:
        return {record[:3]: record[3:] for record in self._database.execute("SELECT * FROM overlaps")}

    def save_overlaps(self, overlaps: Mapping[Candidate, Overlaps]) -> None:
        records = [(*candidate, *values) for candidate, values in overlaps.items()]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO overlaps VALUES (?, ?, ?, ?, ?)", records)

    def load_groups(self, keys: Sequence[str]) -> list[list[str]] | None:
        """Return what `save_groups` stored for exactly these `keys`, if it is still cached."""
        query = "SELECT groups FROM groupings WHERE key_set_digest = ?"
        record = self._database.execute(query, [_hash_keys(keys)]).fetchone()
        return None if record is None else json.loads(record[0])

    def save_groups(self, keys: Sequence[str], groups: list[list[str]]) -> None:
        with self._database:
            insert = "INSERT OR REPLACE INTO groupings VALUES (?, ?)"
            row_id = self._database.execute(insert, (_hash_keys(keys), json.dumps(groups))).lastrowid
            self._database.execute("DELETE FROM groupings WHERE rowid <= ? - ?", (row_id, _MAX_GROUPING_COUNT))

    def erase_keys(self, keys: Iterable[str]) -> None:
        with self._database:
            self._database.execute("DELETE FROM groupings")
            for key in keys:
                self._database.execute("DELETE FROM signatures WHERE key = ?", [key])
                self._database.execute("DELETE FROM overlaps WHERE ? IN (first, second)", [key])

    def _read_signatures(self, row: Row) -> tuple[Signature, Signature] | None:
        for path in self._iter_image_paths(row):
            with suppress(ImageReadError):
                return compute_signatures(read_source(path))
        return None

    def _iter_image_paths(self, row: Row) -> Iterator[Path]:
        """Yield the row's source unless it is missing or has changed, then the ground truth as a substitute."""
        source_path = self._dataset.path(row.source)
        with suppress(OSError):
            if row.source_hash in ("", shorten_digest(hash_file(source_path))):
                yield source_path
        if row.gt:
            yield self._dataset.path(row.gt)


@contextmanager
def open_signature_cache(dataset: Dataset) -> Iterator[SignatureCache]:
    """Yield the dataset's cache, or a temporary copy of it if the dataset is read-only."""
    path = dataset.cache_dir / _FILE_NAME
    if is_writable := os.access(dataset.root, os.W_OK):
        dataset.cache_dir.mkdir(exist_ok=True)
    try:
        with closing(sqlite3.connect(path if is_writable else "", timeout=_TIMEOUT_SECONDS)) as database:
            if not is_writable and path.is_file():
                with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as stored_database:
                    stored_database.backup(database)
            database.executescript(_SCHEMA)
            yield SignatureCache(dataset, database)
    except sqlite3.DatabaseError as error:
        raise UserError(f"Cannot use {path} ({error}): free some disk space, or delete that file.") from error


def erase_signatures(dataset: Dataset, source_hashes: Collection[str]) -> None:
    """Overwrite all cached data of these sources, and delete the caches of earlier releases."""
    for path in dataset.cache_dir.glob(_ANY_VERSION_PATTERN):
        if not path.name.startswith(_FILE_NAME):
            path.unlink()
    with open_signature_cache(dataset) as cache:
        cache.erase_keys(source_hashes)


def _hash_keys(keys: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(keys).encode()).hexdigest()
