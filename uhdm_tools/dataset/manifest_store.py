"""Reads and edits of the manifest, with locking, history, and the merge of edits made in other programs."""

import hashlib
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import MappingProxyType

from filelock import FileLock

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import PARTIAL_PREFIX, atomic_path
from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.history.database import BASELINE, EXTERNAL_EDIT, History
from uhdm_tools.dataset.history.merge import MergeResult, merge_manifest
from uhdm_tools.dataset.manifest import STATUSES, ManifestFormatter, Row, parse_manifest

log = logging.getLogger(__name__)

SPLIT_OPTIONS_NAME = "split.json"
"""An edit that changes this file records its previous content, so that undo restores the options with the split."""
_DEFAULT_COMMAND = "Python API"


class RowChangedError(UserError):
    """A decision was made on a row that another command has since changed."""


class Transaction(dict[str, Row]):
    """The rows by ID, as `Manifest.edit` yields them."""

    entry_id: int | None = None
    """After the edit: its history entry, or None if it changed nothing."""
    resets_train_sources = False
    """If set, `History.get_train_sources` restarts from the rows that this edit leaves in train."""
    generation: int | None = None
    """An earlier generation of the train sources to return to."""
    undone_id: int | None = None
    replaced_options: bytes | None = None


class Manifest:
    """The manifest file. Reads return its current content; edits are atomic, locked, and recorded in `history`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.history = History(path.parent)
        self._file_lock = FileLock(path.with_name(".manifest.lock"))
        self._thread_lock = threading.RLock()
        self._formatter = ManifestFormatter()
        # `review` reads and saves after each decision, so the rows are cached while these two values are unchanged.
        self._file_content: bytes | None = None
        self._history_digest: str | None = None
        self._rows: dict[str, Row] = {}
        self._revisions: dict[str, int] = {}
        self._added_columns: list[str] = []
        self._is_loaded = False
        self._has_uncached_lines = False

    def read_rows(self) -> Mapping[str, Row]:
        """Return the rows by ID, in file order. If another program has saved the file, its edits are merged first.

        Raises:
            UserError: The file is invalid, or an edit in it conflicts with a later change.
        """
        with self._thread_lock:
            if not self._load_unedited():
                try:
                    with self._file_lock:
                        self._synchronize()
                except OSError:  # A read-only dataset, or on Windows a file that is open in a spreadsheet.
                    self._merge_file()
            return MappingProxyType(self._rows)

    @contextmanager
    def edit(self, command: str = _DEFAULT_COMMAND) -> Iterator[Transaction]:
        """Yield a mutable copy of the rows by ID, and save it on exit as one history entry named `command`.

        Other writers block, so keep the body short. Rows that `uhdm remove` erased are not added again.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._thread_lock, self._file_lock:
            self._synchronize()
            self._cache_lines()
            rows = Transaction(self._rows)
            options_path = self.path.with_name(SPLIT_OPTIONS_NAME)
            old_options = _read_file(options_path)
            yield rows
            if _read_file(options_path) != old_options:
                rows.replaced_options = old_options or b""
            old_rows = self._rows
            changes: dict[str, Row | None] = {
                row_id: row for row_id, row in rows.items() if row is not (old := old_rows.get(row_id)) and row != old
            }
            if new_ids := changes.keys() - old_rows.keys():
                for row_id in new_ids & self.history.get_removed_ids():
                    del rows[row_id], changes[row_id]
            is_order_changed = list(rows) != list(old_rows)
            if is_order_changed:
                changes |= dict.fromkeys(old_rows.keys() - rows.keys())
            if rows.resets_train_sources:
                train_hashes = {row.source_hash for row in rows.values() if row.split == "train"}
                if changes or not train_hashes.issuperset(self.history.get_train_sources()):
                    rows.generation = self.history.get_latest_entry_id() + 1
            if changes or is_order_changed or rows.generation is not None or self._file_content is None:
                self._save(rows, changes, command)

    def warm_caches(self) -> None:
        """Parse and migrate the file now, so that the first edit has the same latency as later ones."""
        with self._thread_lock:
            if self._history_digest is None and self.path.exists():
                with suppress(OSError), self._file_lock:
                    self._synchronize()
            self.read_rows()
            self._cache_lines()

    def decide(
        self,
        ids: Iterable[str],
        status: str,
        *,
        expected: Mapping[str, tuple[str, str, str]] | None = None,
        command: str = _DEFAULT_COMMAND,
    ) -> int | None:
        """Set `status` on the rows with these `ids` as a manual decision, or on none of them if there is an error.

        Args:
            expected: By ID, the `Row.decision_state` on which the decision was made.

        Returns:
            The ID of the history entry, or None if every row already had that decision.

        Raises:
            RowChangedError: A row is no longer in its `expected` state.
            UserError: `status` or an ID is unknown.
        """
        if status not in STATUSES:
            raise UserError(f"status={status!r} is invalid: choose from {', '.join(STATUSES)}.")
        with self.edit(command) as rows:
            for row_id, state in (expected or {}).items():
                if row_id not in rows or rows[row_id].decision_state != tuple(state):
                    raise RowChangedError(
                        f"Pair {row_id} has changed since it was displayed: the decision was not saved."
                    )
            for row_id in [ids] if isinstance(ids, str) else ids:
                if row_id not in rows:
                    raise UserError(f"There is no row with the id {row_id!r} in {self.path}.")
                rows[row_id] = rows[row_id].with_decision(status)
        return rows.entry_id

    def erase(self, row_ids: Iterable[str]) -> None:
        """Delete rows from the manifest and from all of its history, permanently. Their files are not deleted."""
        erased_ids = set(row_ids)
        with self._thread_lock, self._file_lock:
            self._synchronize()
            versions = self.history.get_versions(erased_ids).values()
            source_hashes = {row.source_hash for row_versions in versions for *_, row in row_versions if row}
            source_hashes -= {row.source_hash for row in self._rows.values() if row.id not in erased_ids}
            for path in self.path.parent.glob(f"{PARTIAL_PREFIX}*{self.path.suffix}"):  # Left by a killed edit.
                path.unlink()
            self.history.erase_rows(erased_ids, source_hashes)
            self._synchronize()

    def _load_unedited(self) -> bool:
        """Load the rows and return True, unless the file differs from the latest versions in the history."""
        content, history_digest = _read_file(self.path), self.history.get_manifest_digest()
        if self._is_loaded and (content, history_digest) == (self._file_content, self._history_digest):
            return True
        if history_digest is not None and (content is None or _hash_content(content) != history_digest):
            return False
        parsed = parse_manifest(self.path, content)
        self._rows, self._added_columns = parsed.rows, parsed.added_columns
        self._revisions = {row_id: revision or 0 for row_id, revision in parsed.revisions.items()}
        self._file_content, self._history_digest, self._is_loaded = content, history_digest, True
        self._has_uncached_lines = history_digest is not None
        return True

    def _cache_lines(self) -> None:
        """Reuse the lines of a file that is as `_save` wrote it, so that an edit formats only the changed rows."""
        if self._has_uncached_lines and self._file_content is not None:
            self._formatter.cache_lines(self._file_content, self._rows, self._revisions, self._added_columns)
        self._has_uncached_lines = False

    def _merge_file(self) -> MergeResult:
        """Merge the file with the history in memory."""
        self._is_loaded = self._has_uncached_lines = False
        self._file_content = _read_file(self.path)
        parsed = parse_manifest(self.path, self._file_content)
        result = merge_manifest(parsed, self.history)
        self._rows, self._added_columns = result.rows, parsed.added_columns
        self._revisions = {row_id: revision or 0 for row_id, revision in parsed.revisions.items()} | result.revisions
        return result

    def _synchronize(self) -> None:
        """Record the file's edits in the history, and update the file. The caller holds both locks."""
        if self._load_unedited() and (self._history_digest is not None or self._file_content is None):
            return
        command = BASELINE if self.history.get_manifest_digest() is None else EXTERNAL_EDIT
        result = self._merge_file()
        self._save(rows := Transaction(result.rows), result.changes, command)
        if deleted_count := sum(row is None for row in result.changes.values()):
            deleted_rows = format_count(deleted_count, "row")
            log.warning(
                "An edit deleted %s from %s. To restore: uhdm history --undo %d", deleted_rows, self.path, rows.entry_id
            )
        if result.outdated_count:
            log.warning(
                "%s was missing later changes to %s, which have been restored from the history. Reopen it before you "
                "edit it again.",
                self.path,
                format_count(result.outdated_count, "row"),
            )

    def _save(self, rows: Transaction, changes: Mapping[str, Row | None], command: str) -> None:
        revisions = self._revisions.copy()
        for row_id, versions in self.history.get_versions(changes.keys() - revisions.keys()).items():
            revisions[row_id] = versions[-1].revision  # A deleted row is added again.
        for row_id in changes:
            revisions[row_id] = revisions.get(row_id, 0) + 1
        content = self._formatter.format_rows(rows, revisions, self._added_columns)
        digest = _hash_content(content)
        self._is_loaded = False
        # The file is written before the commit, so that a full disk fails the whole edit, and renamed after it.
        with suppress(_FileChangedError), atomic_path(self.path, durable=True) as temporary_path:
            temporary_path.write_bytes(content)
            rows.entry_id = self.history.commit(
                command,
                changes,
                revisions,
                rows,
                digest,
                generation=rows.generation,
                undone_id=rows.undone_id,
                replaced_options=rows.replaced_options,
            )
            if _read_file(self.path) != self._file_content:
                raise _FileChangedError
        self._rows, self._revisions = dict(rows), revisions
        self._file_content, self._history_digest, self._is_loaded = content, digest, True


class _FileChangedError(Exception):
    """Another program saved the manifest during an edit. The file is not replaced, and the next read merges it."""


def _read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
