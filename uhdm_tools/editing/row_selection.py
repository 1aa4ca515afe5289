"""Selection of manifest rows by ID or by the path of one of their files."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row


class RowSelector:
    """Finds rows, including those that were deleted from the manifest and remain in its history."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        rows, history = dataset.manifest.read_rows(), dataset.manifest.history
        self._rows = history.get_last_rows(history.list_deleted_ids()) | dict(rows)
        self._rows_by_path: dict[str, list[Row]] = defaultdict(list)
        for row in self._rows.values():
            for path in {row.capture, row.source, row.moire, row.gt} - {""}:
                self._rows_by_path[path].append(row)

    def select_rows(self, target: str, *, is_recursive: bool = False) -> list[Row]:
        """Return the rows that `target` names: an ID, a path as typed or as the manifest has it, or a split's link."""
        if target in self._rows:
            return [self._rows[target]]
        path = Path(os.path.expanduser(target))
        if target and path.is_dir():
            if not is_recursive:
                raise UserError(f"{target} is a directory: name files, or add --recursive to select all of its pairs.")
            prefix = self._dataset.get_manifest_prefix(path)
            inside = (
                name for name in self._rows_by_path if name.startswith(prefix) and (prefix or not os.path.isabs(name))
            )
            return self._collect_rows(inside)
        for candidate in (self._dataset.to_manifest_path(path), self._dataset.to_manifest_path(path.resolve()), target):
            if candidate in self._rows_by_path:
                return self._collect_rows([candidate])
        return []

    def _collect_rows(self, paths: Iterable[str]) -> list[Row]:
        return list({row.id: row for path in paths for row in self._rows_by_path[path]}.values())
