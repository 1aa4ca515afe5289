"""The layout of a dataset directory.

A manifest path is a path as the manifest stores it: with forward slashes, relative for a file inside the dataset
directory so that the directory can move, and absolute otherwise.
"""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.manifest import COLUMNS, SPLITS, Row
from uhdm_tools.dataset.manifest_store import Manifest
from uhdm_tools.imaging.discovery import MANIFEST_NAME

if TYPE_CHECKING:
    import pandas


class Dataset:
    """A dataset directory, which need not exist yet. Use `Dataset.open` to require that it does."""

    def __init__(self, root: Path | str) -> None:
        self.root = Path(root).resolve()
        self.manifest = Manifest(self.root / MANIFEST_NAME)
        self.sources_dir = self.root / "sources"
        self.pairs_dir = self.root / "pairs"
        self.cache_dir = self.root / ".cache"  # Safe to delete: its files are rebuilt on demand.

    @classmethod
    def open(cls, root: Path | str) -> Self:
        """Return the dataset in `root`. Raise `UserError` if it has no manifest."""
        dataset = cls(root)
        if not (dataset.manifest.path.is_file() or dataset.manifest.history.path.is_file()):
            raise UserError(
                f"There is no dataset in {root}: select one with --dataset, or create one with `uhdm align` or "
                "`uhdm import`."
            )
        return dataset

    def path(self, manifest_path: str) -> Path:
        """Return the absolute path for a manifest path, such as `row.gt`."""
        return self.root / manifest_path

    def to_manifest_path(self, path: Path) -> str:
        """Return the manifest path of a file."""
        # Only the parent is resolved, so that a symbolic link keeps its name.
        resolved_path = Path(os.path.realpath(path.parent), path.name)
        for candidate in (Path(os.path.abspath(path)), resolved_path):
            if candidate.is_relative_to(self.root):
                return candidate.relative_to(self.root).as_posix()
        return resolved_path.as_posix()

    def get_manifest_prefix(self, directory: Path | str) -> str:
        """Return the text before the file name in the manifest path of any file in `directory`.

        Use it for many files, because `to_manifest_path` queries the file system on each call.
        """
        return self.to_manifest_path(Path(directory, "_")).removesuffix("_")

    def to_manifest_paths(self, paths: Iterable[Path]) -> dict[Path, str]:
        """Return the manifest path of each file, resolving each directory only once."""
        get_prefix = cache(self.get_manifest_prefix)
        return {path: get_prefix(os.path.dirname(path)) + path.name for path in paths}

    def get_record_path(self, row_id: str) -> Path:
        """Return the path of the row's geometry record."""
        return self.pairs_dir / f"{row_id}.json"

    def dataframe(self) -> "pandas.DataFrame":
        """Return the parsed manifest indexed by `id`, whatever dialect a spreadsheet saved the file in."""
        import pandas

        records = [row[: len(COLUMNS)] for row in self.manifest.read_rows().values()]
        return pandas.DataFrame(records, columns=COLUMNS).set_index("id")

    def kept(self, split: str | None = None) -> list[Row]:
        """Return the rows of the kept pairs, or only those in `split`."""
        return [row for row in self.manifest.read_rows().values() if row.is_kept and split in (None, row.split)]


def is_managed_path(dataset: Dataset, path: Path) -> bool:
    """Return whether `path` is the dataset directory, or is inside its sources, pairs or split directories."""
    resolved_path = path.resolve()
    managed_directories = [dataset.sources_dir, dataset.pairs_dir, *(dataset.root / split for split in SPLITS)]
    return resolved_path == dataset.root or any(map(resolved_path.is_relative_to, managed_directories))
