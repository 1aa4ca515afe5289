"""An output directory that a command writes and later updates, without modifying a file that it did not create."""

import hashlib
import os
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from filelock import FileLock

from uhdm_tools.core.csv_table import escape_formula, format_lines
from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import PARTIAL_PREFIX, hash_file, remove_partial_files, write_bytes
from uhdm_tools.dataset.directory import Dataset, is_managed_path
from uhdm_tools.dataset.journal import Journal, JournalEntry

_LOCK_NAME = ".uhdm-files.lock"


class OutputFile(NamedTuple):
    name: str
    data: bytes
    cache_key: str = ""
    """Identifies the inputs that `data` was generated from."""


class OutputDirectory:
    """One run's writes to a journaled directory. File names are relative to `root`, with forward slashes."""

    def __init__(self, root: Path, journal: Journal) -> None:
        self.root = root
        self.entries: dict[str, JournalEntry] = {}
        """The files that this run has written or reused, each with its full SHA-256."""
        self._journal = journal
        self._previous_entries = journal.read_entries()

    def remove_stale_files(self, reusable_names: Collection[str], document_names: Sequence[str]) -> None:
        """Delete the files of earlier runs, except `reusable_names`.

        Args:
            reusable_names: The files that this run will reuse or overwrite.
            document_names: The files that this run will write last, in order. They are deleted first, in reverse
                order, so that the presence of the last one always means that the directory is complete.

        Raises:
            UserError: A file to be written is not in the journal, or a file to be deleted was modified. Nothing has
                been deleted then.
        """
        for name in (*reusable_names, *document_names):
            if name not in self._previous_entries and os.path.lexists(f"{self.root}/{name}"):
                raise UserError(f"{self.root / name} is not from an earlier run: move it, or choose another --out.")
        stale_names = [
            name for name in self._previous_entries if name not in reusable_names and (self.root / name).is_file()
        ]
        for name in stale_names:
            path = self.root / name
            if hash_file(path) not in {entry.digest for entry in self._previous_entries[name]}:
                raise UserError(f"{path} was modified after it was written: move it, or choose another --out.")
        stale_documents = [name for name in reversed(document_names) if name in stale_names]
        for name in dict.fromkeys([*stale_documents, *stale_names]):
            (self.root / name).unlink()
        self._clean_directories()

    def reuse_file(self, name: str, cache_key: str) -> bool:
        """Keep the existing file and return True if it is intact and was generated from the inputs in `cache_key`."""
        digests = {entry.digest for entry in self._previous_entries.get(name, []) if entry.provenance == cache_key}
        if digests and (path := self.root / name).is_file() and (digest := hash_file(path)) in digests:
            self.entries[name] = JournalEntry(digest, cache_key)
            return True
        return False

    def write_file(self, name: str, data: bytes) -> None:
        """Journal a document, then write it atomically."""
        self._record_file(OutputFile(name, data))
        write_bytes(self.root / name, data)

    def write_files(self, files: Sequence[OutputFile]) -> None:
        """Journal each file, then write it atomically. This method is thread-safe."""
        # `write_bytes` costs twice as much as a small file's system calls, so it only replaces existing files.
        temporary_name = PARTIAL_PREFIX + secrets.token_hex(6)
        for parent in {file.name.rpartition("/")[0] for file in files}:
            (self.root / parent).mkdir(parents=True, exist_ok=True)
        for file in files:
            self._record_file(file)
            if file.name in self._previous_entries:
                write_bytes(self.root / file.name, file.data)
                continue
            path = f"{self.root}/{file.name}"
            temporary_path = f"{path.rpartition('/')[0]}/{temporary_name}"
            try:
                with open(temporary_path, "wb") as stream:
                    stream.write(file.data)
                os.replace(temporary_path, path)
            except OSError as error:
                Path(temporary_path).unlink(missing_ok=True)
                error.filename, error.filename2 = path, None
                raise

    def _record_file(self, file: OutputFile) -> None:
        self.entries[file.name] = JournalEntry(hashlib.sha256(file.data).hexdigest(), file.cache_key)
        self._journal.append_entry(file.name, self.entries[file.name])

    def _clean_directories(self) -> None:
        """Delete partial files and empty subdirectories wherever earlier runs wrote."""
        parents = {PurePosixPath(parent) for parent in {name.rpartition("/")[0] for name in self._previous_entries}}
        directories = {self.root / ancestor for parent in parents for ancestor in (parent, *parent.parents)}
        for directory in sorted(directories, reverse=True):
            remove_partial_files(directory)
            if directory != self.root:
                with suppress(OSError):
                    directory.rmdir()  # Fails unless it is empty.


@contextmanager
def open_output_directory(root: Path, kind: Literal["report", "export"]) -> Iterator[OutputDirectory]:
    """Create and lock `root`, and compact its journal if the block succeeds.

    An export's entire directory gets published, so a first export rejects a directory that contains other files.
    """
    if root.exists() and not root.is_dir():
        raise UserError(f"--out {root} is a file: choose a directory.")
    root.mkdir(parents=True, exist_ok=True)
    has_visible_files = any(not path.name.startswith(".") for path in root.iterdir())
    journal = Journal(root, kind)
    if kind == "export" and has_visible_files and not journal.path.exists():
        raise UserError(f"--out {root} already contains other files: choose a new or empty directory.")
    with FileLock(root / _LOCK_NAME):
        directory = OutputDirectory(root, journal)
        yield directory
        journal.rewrite_entries(directory.entries)


def check_output_path(dataset: Dataset, output_path: Path) -> None:
    """Raise `UserError` if the dataset's commands read sources from, or write pairs or links to, `output_path`."""
    if is_managed_path(dataset, output_path):
        raise UserError(f"--out {output_path} is reserved for the dataset's own files: choose another directory.")


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV, with text escaped so that a spreadsheet does not evaluate it."""
    escaped_rows = ([escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return "".join(format_lines(escaped_rows)).encode()
