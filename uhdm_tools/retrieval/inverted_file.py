"""An inverted file over the features of all sources, with Hamming embedding (Jégou, Douze and Schmid, 2008).

Each descriptor is quantized to a visual word and stored as a posting: its source and a 128-bit binary signature.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from uhdm_tools.registration.features import DESCRIPTOR_LENGTH

_PROBE_COUNT = 2  # Visual words searched per query descriptor.
_MAX_HAMMING_DISTANCE = 28
_HAMMING_WEIGHT_SCALE = 13.0
_DISTANCE_BITS = 5  # A packed vote is a query index, a source and a Hamming distance, from high bits to low.
_SOURCE_BITS = 32

_SAMPLES_PER_WORD = 20
_KMEANS_ITERATIONS = 4
_KMEANS_BATCH_SIZE = 4096


class Postings(NamedTuple):
    """Postings in any order."""

    words: np.ndarray
    """(n,) int16."""
    sources: np.ndarray
    """(n,) int32."""
    signatures: np.ndarray
    """(2, n) uint64."""

    @classmethod
    def from_descriptors(cls, descriptors: np.ndarray, source: int, vocabulary: np.ndarray) -> Postings:
        words = _compute_similarities(descriptors, vocabulary).argmax(axis=1).astype(np.int16)
        return cls(words, np.full(len(descriptors), source, np.int32), _compute_signatures(descriptors))


class InvertedFile(NamedTuple):
    vocabulary: np.ndarray
    """(words, 128) float32 unit vectors."""
    word_offsets: np.ndarray
    """(words + 1,): the postings of word w are those from `word_offsets[w]` up to `word_offsets[w + 1]`."""
    sources: np.ndarray
    """(postings,) int32."""
    signatures: np.ndarray
    """(2, postings) uint64."""

    @classmethod
    def from_postings(cls, vocabulary: np.ndarray, parts: list[Postings]) -> InvertedFile:
        words = np.concatenate([part.words for part in parts])
        order = np.argsort(words, kind="stable")
        return cls(
            vocabulary=vocabulary,
            word_offsets=np.searchsorted(words[order], np.arange(len(vocabulary) + 1)),
            sources=np.concatenate([part.sources for part in parts])[order],
            signatures=np.ascontiguousarray(np.concatenate([part.signatures for part in parts], axis=1)[:, order]),
        )

    def renumber_postings(self, new_sources: np.ndarray) -> Postings:
        """Return the postings with each source s replaced by `new_sources[s]`, omitting those that map to -1."""
        words = np.repeat(np.arange(len(self.vocabulary), dtype=np.int16), np.diff(self.word_offsets))
        sources = new_sources[self.sources]
        is_retained = sources >= 0
        return Postings(words[is_retained], sources[is_retained], self.signatures[:, is_retained])

    def count_votes(self, descriptors: np.ndarray, source_count: int) -> np.ndarray:
        """Return each source's sum of weighted votes from (n, 128) query `descriptors`.

        A descriptor votes once per source, through its nearest posting, and with less weight if it matches many
        sources (burstiness normalization; Jégou, Douze and Schmid, 2009).
        """
        if not len(descriptors) or not len(self.sources):
            return np.zeros(source_count)
        queries, postings, distances = self._find_near_postings(descriptors)
        # After one sort, the nearest posting is the first of each (query, source) pair.
        packed_votes = np.sort((queries << _SOURCE_BITS | self.sources[postings]) << _DISTANCE_BITS | distances)
        packed_votes = packed_votes[np.diff(packed_votes >> _DISTANCE_BITS, prepend=-1) > 0]
        queries = packed_votes >> (_SOURCE_BITS + _DISTANCE_BITS)
        sources = packed_votes >> _DISTANCE_BITS & (2**_SOURCE_BITS - 1)
        weights_by_distance = np.exp(-((np.arange(2**_DISTANCE_BITS) / _HAMMING_WEIGHT_SCALE) ** 2))
        weights = weights_by_distance[packed_votes & (2**_DISTANCE_BITS - 1)]
        query_totals = np.bincount(queries, weights)[queries]
        return np.bincount(sources, weights * np.sqrt(weights / query_totals), source_count)

    def _find_near_postings(self, descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the query index, posting index and Hamming distance of each match within the distance limit."""
        probe_count = min(_PROBE_COUNT, len(self.vocabulary))
        similarities = _compute_similarities(descriptors, self.vocabulary)
        words = np.argpartition(-similarities, probe_count - 1, axis=1)[:, :probe_count]
        list_starts = self.word_offsets[words].ravel()
        list_lengths = self.word_offsets[words + 1].ravel() - list_starts
        list_ends = np.cumsum(list_lengths)
        postings = np.repeat(list_starts - list_ends + list_lengths, list_lengths) + np.arange(list_ends[-1])
        counts_by_query = list_lengths.reshape(words.shape).sum(axis=1)
        first_half, second_half = (
            np.bitwise_count(np.repeat(query_bits, counts_by_query) ^ posting_bits.take(postings))
            for query_bits, posting_bits in zip(_compute_signatures(descriptors), self.signatures, strict=True)
        )
        distances = first_half + second_half
        matches = np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)
        matches_by_query = np.diff(np.searchsorted(matches, np.cumsum(counts_by_query)), prepend=0)
        return np.repeat(np.arange(len(descriptors)), matches_by_query), postings[matches], distances[matches]


def learn_vocabulary(descriptor_arrays: Iterable[np.ndarray], word_count: int) -> np.ndarray:
    """Return (word_count, 128) visual words, by seeded spherical k-means on a sample of the descriptors."""
    rng = np.random.default_rng(0)
    placeholder = np.ones((1, DESCRIPTOR_LENGTH), np.uint8)  # Keeps the sample nonempty if no source has features.
    sample = rng.permutation(np.concatenate([placeholder, *descriptor_arrays]))[: _SAMPLES_PER_WORD * word_count]
    batches = np.array_split(sample, len(sample) // _KMEANS_BATCH_SIZE + 1)
    centers = sample[rng.integers(len(sample), size=word_count)].astype(np.float32)
    for _ in range(_KMEANS_ITERATIONS):
        centers = _normalize_rows(centers)
        words = np.concatenate([_compute_similarities(batch, centers).argmax(axis=1) for batch in batches])
        centers += np.stack([np.bincount(words, column, word_count) for column in sample.T], axis=1)
    return _normalize_rows(centers)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)


def _compute_similarities(descriptors: np.ndarray, vocabulary: np.ndarray) -> np.ndarray:
    return descriptors.astype(np.float32) @ vocabulary.T


def _compute_signatures(descriptors: np.ndarray) -> np.ndarray:
    """Return (2, n) uint64 signatures, with a bit set for each dimension above the descriptor's median."""
    median_index = DESCRIPTOR_LENGTH // 2 - 1
    medians = np.partition(descriptors, median_index, axis=1)[:, median_index, None]
    return np.packbits(descriptors > medians, axis=1).view(np.uint64).T
