"""The manifest rows of an external dataset: their IDs, and which of them are up to date."""

from collections.abc import Iterable, Mapping
from itertools import count

from uhdm_tools.dataset.digest_cache import DigestCache
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.external_layouts import ExternalDataset
from uhdm_tools.dataset.history.identity import IdentityIndex, get_id_digest
from uhdm_tools.dataset.manifest import Row, make_photo_id

REALIGN_ATTEMPTED = "realign"
"""The `inputs` value of a row that `--realign` has processed, whether or not it was corrected."""
_EMPTY_DIGEST = "h"  # For a broken link.


def make_external_rows(
    dataset: Dataset, external: ExternalDataset, digests: DigestCache, manifest_rows: Mapping[str, Row]
) -> list[Row]:
    """Return a row for each external pair that was not removed, with its ID, paths and digests but no measurements."""
    manifest_paths = dataset.to_manifest_paths(path for pair in external.pairs for path in (pair.moire, pair.gt))
    file_digests = digests.get_digests(manifest_paths.values())
    identities = IdentityIndex(dataset)
    identities.add_files(file_digests)
    identities.save()
    removed_ids = dataset.manifest.history.get_removed_ids()
    id_digests = set(map(get_id_digest, [*manifest_rows, *removed_ids]))
    photo_hashes = identities.resolve_digests(file_digests, id_digests, is_source=False)
    used_source_hashes = {row.source_hash for row in manifest_rows.values()}
    source_hashes = identities.resolve_digests(file_digests, used_source_hashes, is_source=True)
    photo_paths = {manifest_paths[pair.moire] for pair in external.pairs}
    rows: dict[str, Row] = {}

    def is_id_available(row_id: str, photo_path: str, split: str) -> bool:
        """An imported row with this ID is reused, unless it belongs to a second copy of the photo."""
        if row_id in rows:
            return False
        if (old_row := manifest_rows.get(row_id)) is None:
            return True
        if not old_row.origin or old_row.capture == photo_path:
            return bool(old_row.origin)
        # A dataset can contain one photo twice, even in two splits. In any other case the photo has moved.
        is_in_other_split = split not in ("", old_row.split) and digests.get_stat_key(old_row.capture)
        return not (old_row.capture in photo_paths or is_in_other_split)

    for pair in external.pairs:
        moire_path, gt_path = manifest_paths[pair.moire], manifest_paths[pair.gt]
        moire_digest, gt_digest = (file_digests.get(path, _EMPTY_DIGEST) for path in (moire_path, gt_path))
        base_id = make_photo_id(photo_hashes.get(moire_path, _EMPTY_DIGEST)[1:])
        candidate_ids = (base_id if copy_number == 1 else f"{base_id}-{copy_number}" for copy_number in count(1))
        row_id = next(row_id for row_id in candidate_ids if is_id_available(row_id, moire_path, pair.split))
        rows[row_id] = Row(
            row_id,
            capture=moire_path,
            source=gt_path,
            moire=moire_path,
            gt=gt_path,
            split=pair.split,
            origin=external.layout,
            source_hash=source_hashes.get(gt_path, _EMPTY_DIGEST),
        ).with_pair_digests(moire_digest, gt_digest)
    return [row for row in rows.values() if row.id not in removed_ids]


def update_paths(old_row: Row, new_row: Row) -> Row:
    """Return `old_row` with the external files' paths from `new_row`. Paths in `pairs/` are unchanged."""
    new_paths = {old_row.capture: new_row.capture, old_row.source: new_row.source}
    return old_row._replace(
        capture=new_row.capture,
        source=new_row.source,
        moire=new_paths.get(old_row.moire, old_row.moire),
        gt=new_paths.get(old_row.gt, old_row.gt),
    )


def find_moved_splits(
    dataset: Dataset, manifest_rows: Mapping[str, Row], external_rows: Iterable[Row]
) -> dict[str, str]:
    """Return the new split, by ID, of each pair that has moved to another split's directory and can follow it.

    A pair does not follow if the user has changed its split, or if it would enter test after its source was in train.
    """
    new_splits = {
        row.id: row.split
        for row in external_rows
        if (old_row := manifest_rows.get(row.id))
        and old_row.capture != row.capture
        and row.split not in ("", old_row.split)
    }
    train_sources = dataset.manifest.history.get_train_sources() if new_splits else {}
    for row_id, versions in dataset.manifest.history.get_versions(new_splits).items():
        old_row = manifest_rows[row_id]
        published_split = next(row.split for *_, row in versions if row and row.capture == old_row.capture)
        if old_row.split != published_split or (new_splits[row_id] == "test" and old_row.source_hash in train_sources):
            del new_splits[row_id]
    return new_splits


def find_up_to_date_ids(
    manifest_rows: Mapping[str, Row], external_rows: Iterable[Row], digests: DigestCache, realign: bool
) -> set[str]:
    """Return the IDs of `external_rows` whose manifest rows are complete and whose files are unchanged."""
    complete_rows = [
        old_row
        for new_row in external_rows
        if (old_row := manifest_rows.get(new_row.id)) and old_row.has_pair
        if old_row.source_hash == new_row.source_hash
        if not realign or old_row.inputs == REALIGN_ATTEMPTED
    ]
    file_digests = digests.get_digests(path for row in complete_rows for path in (row.moire, row.gt))
    return {
        row.id
        for row in complete_rows
        if (file_digests.get(row.moire), file_digests.get(row.gt)) == row.pair_digests
        if row.realigned != "yes" or digests.get_stat_key(f"pairs/{row.id}.json")
    }
