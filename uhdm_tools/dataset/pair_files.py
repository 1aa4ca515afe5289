"""The files of a pair in `pairs/`: staging, installation, backup and deletion.

A command writes new files to a staging directory. They replace a finished pair's files only when its row is replaced.
"""

import os
import shutil
from itertools import product

from uhdm_tools.core.files import atomic_path
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import ROLES, Row

BACKUP_DIRECTORY = ".replaced"
STAGING_DIRECTORY = "staging"


def get_staging_area(dataset: Dataset, name: str = "batch") -> Dataset:
    """Return a directory with a dataset's layout, for new pair files. Concurrent writers use different `name`s."""
    return Dataset(dataset.cache_dir / STAGING_DIRECTORY / name)


def list_pair_names(row_id: str) -> list[str]:
    """Return the names of all files that a row can have in `pairs/`, with the geometry record last."""
    return [*(f"{row_id}_{role}.{suffix}" for role, suffix in product(ROLES, ("png", "jpg"))), f"{row_id}.json"]


def _list_referenced_names(row: Row) -> list[str]:
    *image_names, record_name = list_pair_names(row.id)
    return [*(name for name in image_names if row.moire.endswith(name) or row.gt.endswith(name)), record_name]


def install_pair(dataset: Dataset, staging: Dataset, row: Row) -> None:
    """Move the files of `row` that exist in `staging` into `dataset`."""
    for name in _list_referenced_names(row):
        if (staged_path := staging.pairs_dir / name).exists():
            with atomic_path(dataset.pairs_dir / name) as temporary_path:
                shutil.move(staged_path, temporary_path)


def delete_pair_files(dataset: Dataset, row_id: str) -> None:
    """Delete all files of a row from `pairs/`."""
    for name in list_pair_names(row_id):
        (dataset.pairs_dir / name).unlink(missing_ok=True)


def remove_replaced_files(dataset: Dataset, row: Row) -> None:
    """Delete the row's images in `pairs/` that it no longer references. Call it after the manifest is saved."""
    for name in set(list_pair_names(row.id)).difference(_list_referenced_names(row)):
        (dataset.pairs_dir / name).unlink(missing_ok=True)


def back_up_pair(dataset: Dataset, row: Row) -> None:
    """Copy the files of `row`, so that the edit that replaces them can be undone."""
    backup = _locate_backup(dataset, row)
    backup.pairs_dir.mkdir(parents=True, exist_ok=True)
    for name in _list_referenced_names(row):
        if (dataset.pairs_dir / name).exists():
            with atomic_path(backup.pairs_dir / name) as temporary_path:
                shutil.copyfile(dataset.pairs_dir / name, temporary_path)


def get_backup(dataset: Dataset, row: Row) -> Dataset | None:
    """Return the copy that `back_up_pair` made of this version of the pair, for `install_pair`, if there is one."""
    backup = _locate_backup(dataset, row)
    is_complete = all((backup.pairs_dir / name).exists() for name in _list_referenced_names(row)[:-1])
    return backup if backup.pairs_dir.is_dir() and is_complete else None


def _locate_backup(dataset: Dataset, row: Row) -> Dataset:
    return Dataset(dataset.root / BACKUP_DIRECTORY / row.id / (os.fsencode(row.pair_hash).hex() or "failed"))
