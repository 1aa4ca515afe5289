"""Compact fingerprints of source images, which checkpoints store so that near-duplicates are found in any dataset.

A checkpoint gets published, so a fingerprint has no thumbnail. The stored form is base64 of every second view hash
(16 x 32 bytes), then up to 48 `_KEYPOINT_DTYPE` records. Any prefix that ends at a whole item is also valid.
"""

import base64
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg

from uhdm_tools.splitting.hamming_search import search_descriptors
from uhdm_tools.splitting.near_duplicates import fit_homography, match_keypoints
from uhdm_tools.splitting.signatures import THUMBNAIL_SIZE_PX, Signature, unpack_descriptors, unpack_keypoints
from uhdm_tools.splitting.view_hashes import HASH_BYTES, VIEW_COUNT, compute_hash_distances

_VIEW_STRIDE = 2
_VIEW_BYTES = VIEW_COUNT // _VIEW_STRIDE * HASH_BYTES
_KEYPOINT_DTYPE = np.dtype([("point", np.uint8, 2), ("descriptor", np.uint8, HASH_BYTES)])
_POINT_UNIT_PX = THUMBNAIL_SIZE_PX / 255
_MAX_KEYPOINT_COUNT = 48
_CELL_SIZE_PX = 32  # Keypoints are taken from each cell in turn, so that a logo or a title cannot supply most of them.
_MAX_TOTAL_BYTES = 12 << 20  # Of all fingerprints of one run. From about 6,000 sources, each gets fewer keypoints.

_MAX_VIEW_DISTANCE = 44
_MAX_SAME_SCALE_VIEW_DISTANCE = 28
_MAX_DESCRIPTOR_DISTANCE = 44
_MAX_REPROJECTION_ERROR_PX = 3.0
_MIN_INSIDE_COUNT = 24  # A repeated fraction is taken of at least this many keypoints.
_MIN_REPEATED_FRACTION = 0.42
# Pages that share a template register with no displacement, so that case needs more evidence.
_MIN_STATIC_REPEATED_FRACTION = 0.65
_MAX_STATIC_DISPLACEMENT_PX = 4.0
_MAX_TEMPLATE_REPEATED_FRACTION = 0.3

_MAX_VOTE_DISTANCE = 40
_MIN_VOTE_COUNT = 3
_MAX_CANDIDATE_COUNT = 6  # Per image and orientation, from keypoints and again from view hashes.
_KEYPOINT_SEARCH_WINDOW = 2
_VIEW_SEARCH_WINDOW = 8


class _Fingerprint(NamedTuple):
    view_hashes: np.ndarray
    """(V, 32) uint8."""
    points: np.ndarray
    """(N, 2) float32, in thumbnail pixels."""
    descriptors: np.ndarray
    """(N, 32) uint8."""


def encode_fingerprint(signature: Signature, source_count: int) -> str:
    """Return the stored form of one of `source_count` images. The count limits its size."""
    points = unpack_keypoints(signature)
    cell_counts: Counter[tuple[float, ...]] = Counter()
    ranks = []
    for cell in map(tuple, (points // _CELL_SIZE_PX).tolist()):
        ranks.append(cell_counts[cell])
        cell_counts[cell] += 1
    max_bytes = max(HASH_BYTES, _MAX_TOTAL_BYTES // source_count)
    keypoint_count = min(_MAX_KEYPOINT_COUNT, max(0, max_bytes - _VIEW_BYTES) // _KEYPOINT_DTYPE.itemsize)
    indices = np.argsort(ranks, kind="stable")[:keypoint_count]
    keypoints = np.empty(len(indices), _KEYPOINT_DTYPE)
    keypoints["point"] = np.rint(points[indices] / _POINT_UNIT_PX)
    keypoints["descriptor"] = unpack_descriptors(signature.descriptors)[indices]
    view_hashes = unpack_descriptors(signature.view_hashes)[::_VIEW_STRIDE][: max_bytes // HASH_BYTES]
    return base64.b64encode(view_hashes.tobytes() + keypoints.tobytes()).decode()


def match_fingerprints(stored: Collection[str], signatures: Mapping[str, Sequence[Signature]]) -> set[str]:
    """Return the keys of the images that are near-duplicates of a `stored` fingerprint.

    Args:
        signatures: Both orientations of each image, by key.
    """
    fingerprints = [_decode_fingerprint(text) for text in stored if text]
    keys = [key for key, orientations in signatures.items() for _ in orientations]
    queries = [signature for orientations in signatures.values() for signature in orientations]
    if not (fingerprints and queries):
        return set()
    candidates = defaultdict(list)
    for field_name, max_distance, window, min_vote_count in (
        ("view_hashes", _MAX_VIEW_DISTANCE, _VIEW_SEARCH_WINDOW, 1),
        ("descriptors", _MAX_VOTE_DISTANCE, _KEYPOINT_SEARCH_WINDOW, _MIN_VOTE_COUNT),
    ):
        query_descriptors, query_owners = _concatenate([unpack_descriptors(getattr(q, field_name)) for q in queries])
        stored_descriptors, stored_owners = _concatenate([getattr(item, field_name) for item in fingerprints])
        query_indices, stored_indices, _ = search_descriptors(
            query_descriptors, stored_descriptors, max_distance, window
        )
        votes = Counter(zip(query_owners[query_indices].tolist(), stored_owners[stored_indices].tolist(), strict=True))
        candidate_counts: Counter[int] = Counter()
        for (query_index, stored_index), vote_count in votes.most_common():
            candidate_counts[query_index] += 1
            if vote_count >= min_vote_count and candidate_counts[query_index] <= _MAX_CANDIDATE_COUNT:
                candidates[query_index].append(fingerprints[stored_index])
    return {
        keys[index]
        for index in candidates
        if any(_is_near_duplicate(fingerprint, queries[index]) for fingerprint in candidates[index])
    }


def _decode_fingerprint(text: str) -> _Fingerprint:
    data = base64.b64decode(text)
    keypoints = np.frombuffer(data[_VIEW_BYTES:], _KEYPOINT_DTYPE)
    points = keypoints["point"] * np.float32(_POINT_UNIT_PX)
    return _Fingerprint(unpack_descriptors(data[:_VIEW_BYTES]), points, np.ascontiguousarray(keypoints["descriptor"]))


def _concatenate(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of all `arrays`, and the index of the array that each came from."""
    return np.concatenate(arrays), np.repeat(np.arange(len(arrays)), [len(array) for array in arrays])


def _is_near_duplicate(fingerprint: _Fingerprint, signature: Signature) -> bool:
    repeated_fraction, is_static = _register_keypoints(fingerprint, signature)
    if repeated_fraction >= (_MIN_STATIC_REPEATED_FRACTION if is_static else _MIN_REPEATED_FRACTION):
        return True
    if is_static and repeated_fraction <= _MAX_TEMPLATE_REPEATED_FRACTION:
        return False  # Two slides can differ only outside their central square.
    distances = compute_hash_distances(fingerprint.view_hashes, unpack_descriptors(signature.view_hashes))
    crop_distances = np.append(distances[0, _VIEW_STRIDE:], distances[1:, :_VIEW_STRIDE])
    same_scale_distance = distances[0, :_VIEW_STRIDE].min()
    return bool(same_scale_distance <= _MAX_SAME_SCALE_VIEW_DISTANCE or crop_distances.min() <= _MAX_VIEW_DISTANCE)


def _register_keypoints(fingerprint: _Fingerprint, signature: Signature) -> tuple[float, bool]:
    """Register the images. Return the fraction of stored keypoints that recur, and whether they are not displaced."""
    points, descriptors = unpack_keypoints(signature), unpack_descriptors(signature.descriptors)
    stored_indices, indices = match_keypoints(fingerprint.descriptors, descriptors)
    if (homography := fit_homography(fingerprint.points[stored_indices], points[indices])) is None:
        return 0.0, False
    projected = cv2.perspectiveTransform(fingerprint.points[None], homography)[0]
    is_near = np.linalg.norm(projected[:, None] - points, axis=2) <= _MAX_REPROJECTION_ERROR_PX
    is_similar = compute_hash_distances(fingerprint.descriptors, descriptors) <= _MAX_DESCRIPTOR_DISTANCE
    is_repeated = (is_near & is_similar).any(axis=1)
    height, width, *_ = simplejpeg.decode_jpeg_header(signature.gray_jpeg)
    inside_count = int(((projected >= 0) & (projected < (width, height))).all(axis=1).sum())
    is_static = np.linalg.norm(projected - fingerprint.points, axis=1) <= _MAX_STATIC_DISPLACEMENT_PX
    return int(is_repeated.sum()) / max(inside_count, _MIN_INSIDE_COUNT), bool(is_static[is_repeated].all())
