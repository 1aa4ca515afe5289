"""Grouping of the pairs that show one source or its near-duplicates. A group in two splits is leakage.

Each image is compared only with the few that share the most descriptors with it, so the number of comparisons is
linear in the number of sources.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from uhdm_tools.core.progress import create_progress_bar
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.splitting.hamming_search import match_descriptors, search_descriptors
from uhdm_tools.splitting.near_duplicates import (
    MAX_VIEW_DISTANCE,
    MIN_CONTAINED_OVERLAP,
    MIN_DUPLICATE_OVERLAP,
    measure_overlaps,
)
from uhdm_tools.splitting.signature_cache import Candidate, SignatureCache, get_image_key, open_signature_cache
from uhdm_tools.splitting.signatures import unpack_descriptors
from uhdm_tools.splitting.view_hashes import HASH_BYTES, VIEW_COUNT

_MAX_CANDIDATE_COUNT = 24  # Per image and orientation.
_MAX_FAILED_COMPARISON_COUNT = 4  # Per image and orientation.
_MAX_CONTAINING_GROUP_COUNT = 3  # An image that is contained in more groups is a shared template.
_MIN_VOTE_COUNT = 3  # A similar ORB descriptor is one vote. A similar color hash is sufficient alone.
_MAX_LOCAL_HAMMING_DISTANCE = 36
_MAX_COLOR_HAMMING_DISTANCE = 32
_MAX_CROP_CANDIDATE_COUNT = 2  # Per image.
_QUERY_VIEW_COUNT = 3  # The largest views of each image are searched for among all views.
_VIEW_SEARCH_WINDOW = 6


def group_sources(dataset: Dataset, rows: Sequence[Row]) -> dict[str, str]:
    """Return the group ID of each row, by row ID. A group's ID is the smallest row ID in it."""
    keys = [get_image_key(dataset, row) for row in rows]
    with open_signature_cache(dataset) as cache:
        # Of the rows that share a source, the first is read.
        readable_keys = cache.add_signatures(dict(zip(reversed(keys), reversed(rows), strict=True)))
        if (duplicate_groups := cache.load_groups(readable_keys)) is None:
            duplicate_groups = _group_near_duplicates(cache, readable_keys)
            cache.save_groups(readable_keys, duplicate_groups)
    groups = DisjointSet(dict.fromkeys(keys))
    for first_key, *other_keys in duplicate_groups:
        for key in other_keys:
            groups.merge(first_key, key)
    first_key_by_source: dict[str, str] = {}
    for source, key in {(row.source, key) for row, key in zip(rows, keys, strict=True) if row.source}:
        groups.merge(key, first_key_by_source.setdefault(source, key))  # A source that was edited has two keys.
    roots = {key: groups[key] for key in groups}
    group_id_by_root: dict[str, str] = {}
    for row_id, key in sorted(zip((row.id for row in rows), keys, strict=True)):
        group_id_by_root.setdefault(roots[key], row_id)
    return {row.id: group_id_by_root[roots[key]] for row, key in zip(rows, keys, strict=True)}


def find_leaks(rows: Sequence[Row], group_ids: dict[str, str]) -> list[list[Row]]:
    """Return the assigned rows of each group that is in more than one split. `group_ids` is from `group_sources`."""
    groups = defaultdict(list)
    for row in rows:
        if row.split:
            groups[group_ids[row.id]].append(row)
    return [group for group in groups.values() if len({row.split for row in group}) > 1]


def describe_leak(leak: Sequence[Row]) -> str:
    """Name one source from each split of the group, such as `a.png (train) and a-small.jpg (test)`."""
    source_by_split = {row.split: row.source or row.gt for row in leak}
    return " and ".join(f"{source_by_split[split]} ({split})" for split in SPLITS if split in source_by_split)


def _group_near_duplicates(cache: SignatureCache, keys: list[str]) -> list[list[str]]:
    """Return the groups of `keys` that have more than one member."""
    if len(keys) < 2:
        return []
    groups = DisjointSet(keys)
    cached_overlaps, new_overlaps = cache.load_overlaps(), {}
    failure_counts: Counter[tuple[str, int]] = Counter()
    containers = defaultdict(list)
    crop_candidates = _list_crop_candidates(cache, keys)
    candidates = crop_candidates | _list_voted_candidates(cache, keys)
    for candidate in create_progress_bar("Comparing sources", candidates, delay=0.5):
        first_key, second_key, mirrored = candidate
        searches = (first_key, mirrored), (second_key, mirrored)
        is_exhausted = all(failure_counts[search] >= _MAX_FAILED_COMPARISON_COUNT for search in searches)
        if is_exhausted or groups.connected(first_key, second_key):
            continue
        if (overlaps := cached_overlaps.get(candidate)) is None:
            signatures = cache.load_signature(first_key, 0), cache.load_signature(second_key, mirrored)
            overlaps = new_overlaps[candidate] = measure_overlaps(*signatures)
        if min(overlaps) >= MIN_DUPLICATE_OVERLAP:
            groups.merge(first_key, second_key)
        elif max(overlaps) >= MIN_CONTAINED_OVERLAP:
            contained_key, container_key = (
                (first_key, second_key) if overlaps[0] > overlaps[1] else (second_key, first_key)
            )
            containers[contained_key].append((min(overlaps), container_key))
        elif candidate not in crop_candidates:
            failure_counts.update(searches)
    cache.save_overlaps(new_overlaps)
    _merge_contained_images(containers, groups)
    return [sorted(group) for group in groups.subsets() if len(group) > 1]


def _merge_contained_images(containers: dict[str, list[tuple[float, str]]], groups: DisjointSet) -> None:
    """Merge each image with those that contain it. `containers` lists them by key, as (overlap, container's key).

    A step of a slide build joins all later steps. An empty template, which every slide contains, joins only the most
    similar one, because it would otherwise merge the entire deck.
    """
    for key, matches in containers.items():
        _, best_key = max(matches)
        groups.merge(key, best_key)
    non_template_keys = [
        key
        for key, matches in containers.items()
        if len({groups[container_key] for _, container_key in matches}) <= _MAX_CONTAINING_GROUP_COUNT
    ]
    for key in non_template_keys:
        for _, container_key in containers[key]:
            groups.merge(key, container_key)


def _list_crop_candidates(cache: SignatureCache, keys: list[str]) -> dict[Candidate, None]:
    """Return, for each image, the few others of which it is most likely a central crop. The best come first."""
    hashes = unpack_descriptors(b"".join(cache.load_field(keys, "view_hashes"))).reshape(len(keys), 2, VIEW_COUNT, -1)
    queries, database = hashes[:, :, :_QUERY_VIEW_COUNT].reshape(-1, HASH_BYTES), hashes[:, 0].reshape(-1, HASH_BYTES)
    query_indices, database_indices, distances = search_descriptors(
        queries, database, MAX_VIEW_DISTANCE, _VIEW_SEARCH_WINDOW
    )
    crop_indices, orientations = np.divmod(query_indices // _QUERY_VIEW_COUNT, 2)
    matches = np.column_stack([crop_indices, database_indices // VIEW_COUNT, orientations])
    matches = matches[np.argsort(distances, kind="stable")]
    candidates: dict[Candidate, None] = {}
    candidate_counts: Counter[int] = Counter()
    for crop_index, original_index, mirrored in matches[matches[:, 0] != matches[:, 1]].tolist():
        candidate = keys[min(crop_index, original_index)], keys[max(crop_index, original_index)], mirrored
        if candidate not in candidates and candidate_counts[crop_index] < _MAX_CROP_CANDIDATE_COUNT:
            candidates[candidate] = None
            candidate_counts[crop_index] += 1
    return candidates


def _list_voted_candidates(cache: SignatureCache, keys: list[str]) -> dict[Candidate, None]:
    """Return the pairs of images that share descriptors, in descending order of votes."""
    candidates: dict[Candidate, None] = {}
    candidate_counts: Counter[tuple[str, int]] = Counter()
    for first_index, second_index in _rank_signature_pairs(cache, keys):
        first_key, second_key = keys[first_index // 2], keys[second_index // 2]
        mirrored = (first_index ^ second_index) & 1  # Mirroring both images is equivalent to mirroring neither.
        candidate = first_key, second_key, mirrored
        if first_key == second_key or candidate in candidates:
            continue
        if min(candidate_counts[first_key, mirrored], candidate_counts[second_key, mirrored]) < _MAX_CANDIDATE_COUNT:
            candidates[candidate] = None
            candidate_counts.update([(first_key, mirrored), (second_key, mirrored)])
    return candidates


def _rank_signature_pairs(cache: SignatureCache, keys: list[str]) -> Iterator[tuple[int, int]]:
    """Return the pairs of signatures with enough votes, best first, indexed as in `SignatureCache.load_field`."""

    def collect_votes(field_name: str, max_distance: int) -> np.ndarray:
        blobs = cache.load_field(keys, field_name)
        owners = np.repeat(np.arange(len(blobs), dtype=np.int32), [len(blob) // HASH_BYTES for blob in blobs])
        descriptors = unpack_descriptors(b"".join(blobs)).view("<u8")
        blobs.clear()
        return match_descriptors(descriptors, owners, max_distance)

    local_votes = collect_votes("descriptors", _MAX_LOCAL_HAMMING_DISTANCE)
    color_votes = collect_votes("color_hash", _MAX_COLOR_HAMMING_DISTANCE)
    votes = np.concatenate([local_votes, *[color_votes] * _MIN_VOTE_COUNT])
    packed_pairs, vote_counts = np.unique(votes, return_counts=True)
    is_supported = vote_counts >= _MIN_VOTE_COUNT
    ranked_pairs = packed_pairs[is_supported][np.argsort(-vote_counts[is_supported], kind="stable")]
    return zip((ranked_pairs >> 32).tolist(), (ranked_pairs & 0xFFFFFFFF).tolist(), strict=True)
