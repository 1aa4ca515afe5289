"""`history.sqlite`: every version of every manifest row, and the command that wrote it.

It is the manifest's write-ahead log. A change is committed here before the CSV file is replaced, so after a kill the
file is only an outdated copy, which the next command merges like any other.
"""

import errno
import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.format_version import check_format_version
from uhdm_tools.core.settings import Settings, get_options
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.dataset.manifest import Row

FILE_NAME = "history.sqlite"
FORMAT_VERSION = 1
EXTERNAL_EDIT = "manifest edit"
"""The command of an entry that records changes made to the CSV file by another program."""
BASELINE = "start of history"
"""The command of the entry that records a manifest that had no history."""
REMOVAL = "remove"

_LOCK_TIMEOUT_SECONDS = 600
# The stored schema. `cells` is a `Row` as a JSON array, or NULL for a deletion. A generation is the period between two
# resets of the train sources, and is identified by the entry that started it.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY, time TEXT, command TEXT, generation INTEGER, undone_id INTEGER);
CREATE TABLE IF NOT EXISTS versions (
    entry_id INTEGER, row_id TEXT, revision INTEGER, cells TEXT, PRIMARY KEY (entry_id, row_id));
CREATE INDEX IF NOT EXISTS versions_by_row ON versions (row_id, entry_id);
CREATE TABLE IF NOT EXISTS train_sources (
    generation INTEGER, source_hash TEXT, source TEXT, PRIMARY KEY (generation, source_hash));
CREATE TABLE IF NOT EXISTS replaced_options (entry_id INTEGER PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS removed_rows (row_id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS content_digests (file_digest TEXT UNIQUE, content_digest TEXT);
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_IN_JSON_ARRAY = "IN (SELECT value FROM json_each(?))"
_UNRECORDED_OPTIONS = ("dataset", "workers", "scheduler")


class Entry(NamedTuple):
    """One change to the manifest."""

    id: int
    time: str
    """ISO 8601, in UTC."""
    command: str
    generation: int
    """The ID of the entry at which the train sources were last reset, or 0."""
    undone_id: int | None
    """The entry that this one undoes."""


class Version(NamedTuple):
    """A row as an entry left it. `row` is None if the entry deleted it."""

    entry_id: int
    revision: int
    """Counts the versions of this row. Unlike `entry_id`, it does not depend on how a command batched its rows."""
    row: Row | None


class Change(NamedTuple):
    """A row before and after an entry. None means that the row did not exist."""

    before: Row | None
    after: Row | None


def describe_command(name: str, settings: Settings) -> str:
    """Return `name` with the options in `settings` that differ from their defaults, for `Manifest.edit`."""
    words = [name]
    settings_class: type = type(settings)
    for option in get_options(settings_class):
        value = getattr(settings, option.name)
        if value != option.default and option.name not in _UNRECORDED_OPTIONS:
            for item in value if option.is_multiple else [value]:
                words += [] if option.positional else [option.flag]
                words += [] if item is True else [quote_shell_argument(str(item))]
    return " ".join(words)


class History:
    """The database in the dataset directory `root`. Only `Manifest` adds entries, while it holds its lock."""

    def __init__(self, root: Path) -> None:
        self.path = root / FILE_NAME

    def list_entries(self) -> list[Entry]:
        """Return all entries, oldest first."""
        return list(map(Entry._make, self._select("SELECT * FROM entries ORDER BY id")))

    def get_entry(self, entry_id: int) -> Entry | None:
        """Return the entry with this ID, if there is one."""
        return next(map(Entry._make, self._select("SELECT * FROM entries WHERE id = ?", entry_id)), None)

    def get_generation(self, before_id: int) -> int:
        """Return the generation that was current before the entry `before_id`."""
        records = self._select("SELECT generation FROM entries WHERE id < ? ORDER BY id DESC LIMIT 1", before_id)
        return records[0][0] if records else 0

    def get_current_generation(self) -> int:
        """Return the ID of the entry at which the train sources in effect were reset, or 0."""
        return self.get_generation(self.get_latest_entry_id() + 1)

    def get_changes(self, entry_id: int) -> dict[str, Change]:
        """Return what an entry changed, by row ID."""
        query = """
            SELECT row_id, (
                SELECT cells FROM versions WHERE row_id = new.row_id AND entry_id < new.entry_id ORDER BY entry_id DESC
            ), cells FROM versions AS new WHERE entry_id = ? ORDER BY rowid"""
        return {row_id: Change(_decode(old), _decode(new)) for row_id, old, new in self._select(query, entry_id)}

    def get_versions(self, row_ids: Iterable[str]) -> dict[str, list[Version]]:
        """Return the versions of each of `row_ids` that has any, oldest first."""
        query = f"SELECT row_id, entry_id, revision, cells FROM versions WHERE row_id {_IN_JSON_ARRAY} ORDER BY 2"
        versions: dict[str, list[Version]] = {}
        for row_id, entry_id, revision, cells in self._select(query, json.dumps(list(row_ids))):
            versions.setdefault(row_id, []).append(Version(entry_id, revision, _decode(cells)))
        return versions

    def get_latest_versions(self) -> dict[str, Version]:
        """Return the current version of every row, including the deleted ones."""
        records = self._select("SELECT row_id, MAX(entry_id), revision, cells FROM versions GROUP BY row_id")
        return {row_id: Version(entry_id, revision, _decode(cells)) for row_id, entry_id, revision, cells in records}

    def list_deleted_ids(self) -> list[str]:
        """Return the IDs of the rows that have ever been deleted from the manifest, but not erased."""
        return [row_id for (row_id,) in self._select("SELECT DISTINCT row_id FROM versions WHERE cells IS NULL")]

    def get_replaced_options(self, entry_id: int) -> bytes | None:
        """Return `split.json` as it was before an entry that changed it; empty if the file did not exist."""
        records = self._select("SELECT content FROM replaced_options WHERE entry_id = ?", entry_id)
        return records[0][0] if records else None

    def get_last_rows(self, row_ids: Iterable[str]) -> dict[str, Row]:
        """Return each of `row_ids` as it last was in the manifest, even if it has since been deleted."""
        versions = self.get_versions(row_ids)
        return {row_id: version.row for row_id in versions for version in versions[row_id] if version.row}

    def get_train_sources(self) -> dict[str, str]:
        """Return the `source` path by `source_hash` of every row that has been in train since the last reset.

        The path is the latest that a train row had. It is empty if `uhdm remove` erased it. A version 1 dataset has
        no history until its first `Manifest.edit`, so callers add the rows that are in train now.
        """
        query = """
            SELECT source_hash, source FROM train_sources
            WHERE generation = (SELECT generation FROM entries ORDER BY id DESC) ORDER BY source_hash"""
        return dict(self._select(query))

    def add_train_sources(self, sources: Mapping[str, str]) -> None:
        """Record sources that were in another dataset's train split, as `get_train_sources` returns them."""
        query = """
            INSERT OR IGNORE INTO train_sources
            VALUES (COALESCE((SELECT generation FROM entries ORDER BY id DESC), 0), ?, ?)"""
        with self._connect() as database:
            database.executemany(query, sources.items())

    def get_removed_ids(self) -> set[str]:
        """Return the IDs of the rows that `uhdm remove` erased."""
        return {row_id for (row_id,) in self._select("SELECT row_id FROM removed_rows")}

    def get_content_digests(self) -> dict[str, str]:
        """Return the metadata-independent digest by file digest, in the order in which the files were first seen."""
        return dict(self._select("SELECT file_digest, content_digest FROM content_digests ORDER BY rowid"))

    def add_content_digests(self, content_digests: Mapping[str, str]) -> None:
        """Add to the result of `get_content_digests`. Existing items are not replaced."""
        if content_digests:
            with self._connect() as database:
                database.executemany("INSERT OR IGNORE INTO content_digests VALUES (?, ?)", content_digests.items())

    def get_manifest_digest(self) -> str | None:
        """Return the digest of the CSV file for the latest versions, or None if the manifest has no history."""
        records = self._select("SELECT value FROM state WHERE name = 'manifest_digest'")
        return records[0][0] if records else None

    def get_latest_entry_id(self) -> int:
        """Return 0 if there is no entry."""
        records = self._select("SELECT id FROM entries ORDER BY id DESC LIMIT 1")
        return records[0][0] if records else 0

    def commit(
        self,
        command: str,
        changes: Mapping[str, Row | None],
        revisions: Mapping[str, int],
        rows: Mapping[str, Row],
        manifest_digest: str,
        *,
        generation: int | None = None,
        undone_id: int | None = None,
        replaced_options: bytes | None = None,
    ) -> int | None:
        """Store `manifest_digest`, and add an entry and return its ID, unless it would be empty.

        Args:
            changes: The new version of each changed row; None for a deleted one.
            revisions: The revision of each of those versions.
            rows: All rows after the change.
            generation: The generation of the train sources to switch to. Default: the current one.
            replaced_options: The result of `get_replaced_options` for this entry.
        """
        entry_id = self.get_latest_entry_id() + 1
        split_rows = changes.values() if generation is None else rows.values()
        is_empty = not changes and generation is None
        generation = self.get_generation(entry_id) if generation is None else generation
        with self._connect() as database:
            database.execute("INSERT OR REPLACE INTO state VALUES ('manifest_digest', ?)", [manifest_digest])
            if is_empty:
                return None
            database.execute(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?)", (entry_id, _get_time(), command, generation, undone_id)
            )
            if replaced_options is not None:
                database.execute("INSERT INTO replaced_options VALUES (?, ?)", (entry_id, replaced_options))
            versions = (
                (entry_id, row_id, revisions[row_id], row and json.dumps(row)) for row_id, row in changes.items()
            )
            database.executemany("INSERT INTO versions VALUES (?, ?, ?, ?)", versions)
            sources = {row.source_hash: row.source for row in split_rows if row and row.split == "train"}
            records = ((generation, source_hash, path) for source_hash, path in sources.items() if source_hash)
            database.executemany("INSERT OR REPLACE INTO train_sources VALUES (?, ?, ?)", records)
        return entry_id

    def erase_rows(self, row_ids: Collection[str], unused_source_hashes: Collection[str] = ()) -> None:
        """Erase all versions of `row_ids` and the paths of `unused_source_hashes`, and block the IDs."""
        entry = self.get_latest_entry_id() + 1, _get_time(), REMOVAL, self.get_current_generation(), None
        with self._connect() as database:
            database.execute("PRAGMA secure_delete = ON")
            database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", entry)
            database.executemany("INSERT OR IGNORE INTO removed_rows VALUES (?)", zip(row_ids))
            database.executemany("DELETE FROM versions WHERE row_id = ?", zip(row_ids))
            # The options of a command whose rows are all erased can name a person's directory.
            database.execute("""
                UPDATE entries SET command = substr(command, 1, instr(command, ' --') - 1)
                WHERE command LIKE 'align --%' AND id NOT IN (SELECT entry_id FROM versions)""")
            query = f"UPDATE train_sources SET source = '' WHERE source_hash {_IN_JSON_ARRAY}"
            database.execute(query, [json.dumps(list(unused_source_hashes))])
            database.execute("UPDATE state SET value = '' WHERE name = 'manifest_digest'")  # The CSV file is outdated.
            database.commit()
            database.execute("VACUUM")  # Free pages can hold copies from earlier transactions.

    def _select(self, query: str, *parameters: object) -> list[tuple]:
        if not self.path.exists():
            return []
        with self._connect() as database:
            return database.execute(query, parameters).fetchall()

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection whose transaction is committed if the block succeeds."""
        try:
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)) as database, database:
                if version := database.execute("PRAGMA user_version").fetchone()[0]:
                    check_format_version(self.path, version, FORMAT_VERSION)
                else:
                    database.executescript(_SCHEMA)
                yield database
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
                raise OSError(errno.ENOSPC, str(error), str(self.path)) from error
            raise OSError(f"Cannot use {self.path} ({error}): check its permissions and the free disk space") from error
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"{self.path} is damaged ({error}): restore it from a backup, or delete it to start a new history."
            ) from error


def _get_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _decode(cells: str | None) -> Row | None:
    if cells is None:
        return None
    *values, extra = json.loads(cells)
    return Row._make((*values, tuple(map(tuple, extra))))
