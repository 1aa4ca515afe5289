"""Copying of another dataset's pair files and sources, and the rows' paths after it."""

import dataclasses
import filecmp
import shutil
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import atomic_path
from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.dataset.align_state import get_row_options, read_align_state
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import read_record, write_record
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.splitting.leakage import get_train_sources


def copy_rows(dataset: Dataset, other: Dataset, rows: Sequence[Row]) -> list[Row]:
    """Copy the files of `other`'s `rows` into `dataset`, and return the rows with `dataset`'s manifest paths.

    Photos, and files outside `other`, stay where they are. The caller holds the lock on `pairs/`.

    Raises:
        UserError: A file of a kept or flagged pair is missing. Nothing has been copied then.
    """
    for row in rows:
        for path in (row.moire, row.gt) if row.status in ("keep", "review") else ():
            if _is_pair_file(other, path) and not other.path(path).is_file():
                command = f"uhdm verify --dataset {quote_shell_argument(other.root)}"
                raise UserError(f"{other.path(path)} is missing: run `{command}` for a fix, or drop that pair.")
    source_paths = _copy_sources(dataset, other, rows)
    # A version 1 row does not state its options, and must not acquire those of `dataset`.
    options = read_align_state(other).options
    rows = [
        row._replace(align_options=get_row_options(row, options).format_cell())
        if row.has_pair and not row.origin
        else row
        for row in rows
    ]
    return list(map_in_threads(partial(_copy_row, dataset, other, source_paths), rows, "Copying pairs"))


def _is_pair_file(dataset: Dataset, manifest_path: str) -> bool:
    return manifest_path.rpartition("/")[0] == dataset.pairs_dir.name


def _copy_file(source_path: Path, destination_path: Path) -> None:
    with atomic_path(destination_path) as temporary_path:
        shutil.copyfile(source_path, temporary_path)


def _copy_sources(dataset: Dataset, other: Dataset, rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    """Copy the sources that `dataset` lacks. Return the new manifest paths by (`source`, `source_hash`)."""
    own_sources = {row.source: row.source_hash for row in dataset.manifest.read_rows().values() if not row.origin}
    paths_by_hash = {digest: path for path, digest in own_sources.items() if digest and dataset.path(path).is_file()}
    # Sources with one path form one group, so the path of a deleted source is not free either.
    used_paths = {*own_sources, *get_train_sources(dataset).values()}
    new_paths = {}
    for path, digest in sorted({(row.source, row.source_hash) for row in rows if row.source and not row.origin}):
        if digest in paths_by_hash:
            new_paths[path, digest] = paths_by_hash[digest]
        elif not Path(path).is_absolute() and other.path(path).is_file():
            new_paths[path, digest] = _copy_source(dataset, other, path, used_paths)
    return new_paths


def _copy_source(dataset: Dataset, other: Dataset, manifest_path: str, used_paths: set[str]) -> str:
    """Copy a source to its name in `sources/` or, if another image has that name, to a subdirectory named `other`."""
    name = manifest_path.removeprefix(f"{other.sources_dir.name}/")
    for attempt in count():
        subdirectory = ("", other.root.name)[attempt] if attempt < 2 else f"{other.root.name}-{attempt}"
        new_path = PurePosixPath(dataset.sources_dir.name, subdirectory, name).as_posix()
        if (path := dataset.path(new_path)).exists():
            if filecmp.cmp(path, other.path(manifest_path), shallow=False):
                break
        elif new_path not in used_paths:
            _copy_file(other.path(manifest_path), path)
            break
    return new_path


def _copy_row(dataset: Dataset, other: Dataset, source_paths: dict[tuple[str, str], str], row: Row) -> Row:
    def convert_path(manifest_path: str) -> str:
        if not manifest_path or _is_pair_file(other, manifest_path):
            return manifest_path
        return dataset.to_manifest_path(other.path(manifest_path))

    for path in (row.moire, row.gt):
        if _is_pair_file(other, path) and other.path(path).is_file():
            _copy_file(other.path(path), dataset.path(path))
    source = source_paths.get((row.source, row.source_hash)) or convert_path(row.source)
    if record := read_record(other, row.id):
        candidates = [source if path == row.source else convert_path(path) for path in record.candidates]
        write_record(dataset, row.id, dataclasses.replace(record, candidates=candidates))
    return row._replace(
        capture=convert_path(row.capture), source=source, moire=convert_path(row.moire), gt=convert_path(row.gt)
    )
