"""`train/`, `val/` and `test/`: the manifest's split as NNNN_moire and NNNN_gt links, for external tools.

A link is a symbolic link, a hard link or a copy. It is described by a `JournalEntry`, whose `provenance` is the target
(relative to the link, or absolute outside the dataset) and whose `digest` identifies a hard link or a copy.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import atomic_path, hash_file
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.journal import Journal, JournalEntry
from uhdm_tools.dataset.manifest import ROLES, SPLITS, Row, shorten_digest

LinkFunction = Callable[[str, str], None]
"""Takes the target and the link's path."""

_PROBE_NAME = ".link-probe"
_WINDOWS_LONG_PATH_PREFIX = "\\\\?\\"


def assign_numbers(rows: dict[str, Row]) -> None:
    """Give each row that has a split a permanent, unique `number`. `rows` is modified in place."""
    ids_by_number: dict[int, str] = {}
    for row in sorted(rows.values()):
        if row.number is not None:
            ids_by_number.setdefault(row.number, row.id)
    unnumbered = [
        row for row in rows.values() if row.split and (row.number is None or ids_by_number[row.number] != row.id)
    ]
    unnumbered.sort(key=lambda row: (SPLITS.index(row.split), row.capture, row.id))
    for number, row in enumerate(unnumbered, max(ids_by_number, default=-1) + 1):
        rows[row.id] = row._replace(number=number)


def find_stale_links(dataset: Dataset, rows: Iterable[Row]) -> list[str]:
    """Return the sorted names of the links that are missing, have the wrong target, or are obsolete."""
    expected = _list_expected_links(rows)
    existing = _scan_split_directories(dataset)
    journaled = Journal(dataset.root, "links").read_entries()
    invalid_names = [name for name, link in expected.items() if not _matches_link(dataset, existing, name, link)]
    obsolete_names = [name for name in journaled if name in existing and name not in expected]
    return sorted(invalid_names + obsolete_names)


def write_links(dataset: Dataset, rows: Iterable[Row]) -> None:
    """Update the split directories to match `rows`, deleting only journaled links. The caller holds the split lock."""
    expected = _list_expected_links(rows)
    existing = _scan_split_directories(dataset)
    journal = Journal(dataset.root, "links")
    journaled = journal.read_entries()
    valid_names = {name for name, link in expected.items() if _matches_link(dataset, existing, name, link)}
    removable_names = {
        name
        for name in journaled.keys() - valid_names
        if any(_matches_link(dataset, existing, name, link) for link in journaled[name])
    }
    if unmanaged_names := (expected.keys() & existing.keys()) - valid_names - removable_names:
        path = dataset.root / min(unmanaged_names)
        raise UserError(f"{path} is not a link that `uhdm split` created: move it, and run the command again.")
    missing_targets = {name: link.provenance for name, link in expected.items() if name not in valid_names}
    if not missing_targets and journaled == {name: [link] for name, link in expected.items()}:
        return
    # This order keeps every existing link in the journal, at whatever point the process is killed.
    for name in removable_names:
        os.unlink(f"{dataset.root}/{name}")
    journal.rewrite_entries(expected)
    if missing_targets:
        _create_links(dataset, missing_targets)


def _list_expected_links(rows: Iterable[Row]) -> dict[str, JournalEntry]:
    links = {}
    for row in rows:
        if row.is_kept and row.split and row.number is not None:
            for role, manifest_path, digest in zip(ROLES, (row.moire, row.gt), row.pair_digests, strict=True):
                suffix = os.path.splitext(manifest_path)[1].lower()
                target = manifest_path if os.path.isabs(manifest_path) else f"../{manifest_path}"
                links[f"{row.split}/{row.number:04d}_{role}{suffix}"] = JournalEntry(digest, target)
    return links


def _scan_split_directories(dataset: Dataset) -> dict[str, str]:
    """Return the target of each entry of the split directories; empty if it is not a symbolic link."""
    targets = {}
    for split in SPLITS:
        with suppress(FileNotFoundError), os.scandir(dataset.root / split) as entries:
            for entry in entries:
                targets[f"{split}/{entry.name}"] = os.readlink(entry.path) if entry.is_symlink() else ""
    return targets


def _matches_link(dataset: Dataset, existing: dict[str, str], name: str, link: JournalEntry) -> bool:
    """Return whether the entry `name` is `link`, in any mode: copying a dataset can turn its links into files."""
    if name not in existing:
        return False
    if symlink_target := existing[name]:
        return symlink_target.removeprefix(_WINDOWS_LONG_PATH_PREFIX) == os.path.normpath(link.provenance)
    path = dataset.root / name
    with suppress(OSError):
        if path.samefile(path.parent / link.provenance):
            return True
    return path.is_file() and shorten_digest(hash_file(path)) == link.digest


def _create_links(dataset: Dataset, targets_by_name: dict[str, str]) -> None:
    splits = sorted({name.partition("/")[0] for name in targets_by_name})
    for split in splits:
        (dataset.root / split).mkdir(exist_ok=True)
    create_link = _select_link_function(dataset.root / splits[0], targets_by_name.values())
    for name, target in targets_by_name.items():
        create_link(target, f"{dataset.root}/{name}")


def _select_link_function(split_directory: Path, targets: Collection[str]) -> LinkFunction:
    """Return the first of symbolic link, hard link and copy that works for all `targets`.

    Windows restricts symbolic links to some users, hard links cannot cross file systems, and exFAT has neither. The
    result is not stored, because a dataset can move to another file system between runs.
    """
    probe_path = split_directory / _PROBE_NAME
    probe_path.unlink(missing_ok=True)
    target_by_directory = {os.path.dirname(target): target for target in targets}
    for create_link in (_create_symbolic_link, _create_hard_link):
        with suppress(OSError):
            for target in target_by_directory.values():
                create_link(target, str(probe_path))
                probe_path.unlink()
            return create_link
    return _create_copy


def _create_symbolic_link(target: str, path: str) -> None:
    os.symlink(os.path.normpath(target), path)


def _create_hard_link(target: str, path: str) -> None:
    os.link(Path(path).parent / target, path)


def _create_copy(target: str, path: str) -> None:
    with atomic_path(Path(path)) as temporary_path:
        shutil.copyfile(Path(path).parent / target, temporary_path)
