"""`uhdm remove`: erase pairs and everything derived from them, for example after a consent request."""

import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count, replace_unprintable
from uhdm_tools.dataset.digest_cache import DigestCache
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.identity import IdentityIndex, get_id_digest
from uhdm_tools.dataset.locks import lock_pair_files
from uhdm_tools.dataset.manifest import Row, make_photo_id
from uhdm_tools.dataset.pair_files import BACKUP_DIRECTORY, STAGING_DIRECTORY, delete_pair_files
from uhdm_tools.dataset.publications import delete_report_samples, list_exports
from uhdm_tools.editing.row_selection import RowSelector
from uhdm_tools.editing.settings import RemoveSettings
from uhdm_tools.retrieval.index import INDEX_DIRECTORY, get_entry_path
from uhdm_tools.splitting.run import refresh_links
from uhdm_tools.splitting.signature_cache import erase_signatures

_MAX_LISTED_PATHS = 20


@dataclass(frozen=True)
class RemoveSummary(Summary):
    """The result of `remove_pairs`."""

    removed_ids: list[str]
    originals: list[Path]
    """The photos, and the sources of no other pair, that still exist. No command deletes an original."""
    report_files: list[Path]
    """The deleted files of reports, which may have shown a removed pair."""
    exports: list[Path]
    """The exports, which still contain the removed pairs."""
    was_trained: bool
    settings: RemoveSettings

    def describe(self) -> str:
        return "\n".join(map(replace_unprintable, self._iter_lines()))

    def get_next_command(self) -> str:
        return self.settings.format_command("report" if self.report_files else "status")

    def _iter_lines(self) -> Iterator[str]:
        if not self.removed_ids:
            yield "These pairs were already removed."
            return
        pairs = format_count(len(self.removed_ids), "pair")
        yield f"Erased {pairs} permanently: files, links, caches, previews and history."
        lists = {
            "Deleted the report files that show sample pairs": self.report_files,
            "Originals are never deleted, so delete these yourself if they must go": self.originals,
            "Export again, or delete, to remove the pairs from": self.exports,
        }
        for title, paths in lists.items():
            if paths:
                yield f"{title}:"
                yield from (f"  {path}" for path in paths[:_MAX_LISTED_PATHS])
                if len(paths) > _MAX_LISTED_PATHS:
                    yield f"  and {len(paths) - _MAX_LISTED_PATHS:,} more"
        if self.was_trained:
            yield "Existing checkpoints may have been trained on these pairs."


def remove_pairs(settings: RemoveSettings) -> RemoveSummary:
    """Erase the selected pairs permanently. Only digests remain, which stop `align` and `import` from adding them."""
    dataset = Dataset.open(settings.dataset)
    with lock_pair_files(dataset):
        digests, identities = DigestCache(dataset), IdentityIndex(dataset)
        rows = _select_rows(dataset, settings, digests, identities)
        removed_ids = {row.id for row in rows}
        other_rows = [row for row in dataset.manifest.read_rows().values() if row.id not in removed_ids]
        used_hashes = {row.source_hash for row in other_rows}
        unused_sources = {
            row.source_hash: row.source for row in rows if row.source and row.source_hash not in used_hashes
        }
        was_trained = any(row.split == "train" for row in rows)
        report_files = []
        if rows:
            # A photo must be recognized even after an edit of its metadata.
            photo_digests = digests.get_digests(row.capture for row in rows)
            identities.add_files(photo_digests)
            identities.add_version1_rows(rows, photo_digests)
            identities.save()
            # The rows are erased last, so that the same command completes a run that was killed.
            _delete_derived_files(dataset, removed_ids, unused_sources.keys())
            report_files = delete_report_samples(dataset)
            digests.forget_paths(path for row in rows for path in (row.capture, row.moire, row.gt))
            digests.forget_paths(unused_sources.values())
            digests.save()
            dataset.manifest.erase(removed_ids)
        refresh_links(dataset)
    original_paths = map(dataset.path, dict.fromkeys([*(row.capture for row in rows), *unused_sources.values()]))
    originals = [path for path in original_paths if path.is_file()]
    return RemoveSummary(sorted(removed_ids), originals, report_files, list_exports(dataset), was_trained, settings)


def _select_rows(
    dataset: Dataset, settings: RemoveSettings, digests: DigestCache, identities: IdentityIndex
) -> list[Row]:
    """Return the rows that are not removed yet. A photo that has moved or is a copy is found by its identity."""
    selector, removed_ids = RowSelector(dataset), dataset.manifest.history.get_removed_ids()
    rows: dict[str, Row] = {}
    for target in settings.pairs:
        selected_rows, row_id = selector.select_rows(target, is_recursive=settings.recursive), target
        if not selected_rows and Path(target).is_file():
            path = dataset.to_manifest_path(Path(target))
            identities.add_files(file_digests := digests.get_digests([path]))
            digests.forget_paths([path])
            used_digests = set(map(get_id_digest, [*dataset.manifest.read_rows(), *removed_ids]))
            row_id = make_photo_id(identities.resolve_digests(file_digests, used_digests, is_source=False)[path][1:])
            selected_rows = selector.select_rows(row_id)
        if not selected_rows and row_id not in removed_ids:
            raise UserError(f"No pair in {settings.dataset} has the id or file {target!r}: nothing was removed.")
        rows.update((row.id, row) for row in selected_rows)
    return list(rows.values())


def _delete_derived_files(dataset: Dataset, row_ids: Collection[str], source_hashes: Collection[str]) -> None:
    """Delete the files of `row_ids`, and the cached data of `source_hashes`, which no other row uses."""
    cache_directory = dataset.cache_dir
    directories = [cache_directory / STAGING_DIRECTORY, cache_directory / "thumbnails"]  # The latter is from version 1.
    for row_id in row_ids:
        delete_pair_files(dataset, row_id)
        directories += [dataset.root / BACKUP_DIRECTORY / row_id, cache_directory / "review" / row_id]
    (cache_directory / "review-preview.png").unlink(missing_ok=True)
    if source_hashes:
        erase_signatures(dataset, source_hashes)
        directories += (cache_directory / INDEX_DIRECTORY).glob("index-*")  # It has a thumbnail of every source.
        for source_hash in source_hashes:
            get_entry_path(cache_directory / INDEX_DIRECTORY, source_hash).unlink(missing_ok=True)
    for directory in filter(Path.is_dir, directories):
        shutil.rmtree(directory)
