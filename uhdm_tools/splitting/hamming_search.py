"""Approximate search among 256-bit descriptors by the sorted neighborhood method (Hernández and Stolfo, 1995).

Descriptors are sorted by several of their substrings in turn, and only neighbors in each order are compared, so the
number of comparisons is linear.
"""

import numpy as np

_CHUNK_SIZE = 1 << 18  # Descriptors per step, which bounds the temporary arrays.
_NEIGHBOR_WINDOW = 2  # Each descriptor is compared with this many successors in sorted order.


def match_descriptors(descriptors: np.ndarray, owners: np.ndarray, max_distance: int) -> np.ndarray:
    """Find similar descriptors within one set, with one pass for each 64-bit word.

    Args:
        descriptors: (N, 4) uint64.
        owners: (N,) index of the image that each descriptor belongs to.
        max_distance: Largest Hamming distance of a match, in bits.

    Returns:
        One int64 per match between different owners: the lower owner in the high 32 bits, the other in the low.
    """
    packed_pairs = [np.empty(0, np.int64)]
    for word in descriptors.T:
        order = np.argsort(word, kind="stable")
        for start in range(0, len(order), _CHUNK_SIZE):
            indices = order[start : start + _CHUNK_SIZE + _NEIGHBOR_WINDOW]
            chunk = descriptors.take(indices, axis=0)
            chunk_owners = owners[indices].astype(np.int64)
            for offset in range(1, _NEIGHBOR_WINDOW + 1):
                distances = _count_differing_bits(chunk[offset:], chunk[:-offset])
                is_match = (distances <= max_distance) & (chunk_owners[offset:] != chunk_owners[:-offset])
                first, second = chunk_owners[offset:][is_match], chunk_owners[:-offset][is_match]
                packed_pairs.append(np.minimum(first, second) << 32 | np.maximum(first, second))
    return np.concatenate(packed_pairs)


def search_descriptors(
    queries: np.ndarray, database: np.ndarray, max_distance: int, window: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the descriptors in `database` that are similar to each query, with one pass for each 16-bit word.

    Args:
        queries: (N, 32) uint8. A descriptor of all zeros matches nothing.
        database: (M, 32) uint8.
        max_distance: Largest Hamming distance of a match, in bits.
        window: The number of neighbors to compare on each side of a query, in each pass.

    Returns:
        The query index, the database index and the distance of each match, each (K,).
    """
    query_indices, database_indices = np.flatnonzero(queries.any(axis=1)), np.flatnonzero(database.any(axis=1))
    query_words, database_words = queries.view("<u8"), database.view("<u8")
    valid_queries = query_words[query_indices]
    packed_pairs = [np.empty(0, np.int64)]
    for word_index in range(16 if len(database_indices) else 0):
        keys = _get_sort_keys(database, word_index)[database_indices]
        order = np.argsort(keys, kind="stable")
        positions = np.searchsorted(keys[order], _get_sort_keys(queries, word_index)[query_indices])
        sorted_indices = database_indices[order]
        for offset in range(-window, window):
            neighbors = sorted_indices.take(positions + offset, mode="clip")
            is_match = _count_differing_bits(valid_queries, database_words.take(neighbors, axis=0)) <= max_distance
            packed_pairs.append(query_indices[is_match] << 32 | neighbors[is_match])
    first, second = np.divmod(np.unique(np.concatenate(packed_pairs)), 1 << 32)
    return first, second, _count_differing_bits(query_words[first], database_words[second])


def _get_sort_keys(descriptors: np.ndarray, word_index: int) -> np.ndarray:
    """Return the 32 bits that start at a 16-bit word of (N, 32) uint8 `descriptors`, wrapping around at the end."""
    words = descriptors.view(">u2")
    return words[:, word_index].astype(np.uint32) << 16 | words[:, (word_index + 1) % words.shape[1]]


def _count_differing_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N,) Hamming distances between the rows of two (N, 4) uint64 arrays."""
    counts = np.bitwise_count(first ^ second)
    return counts[:, 0].astype(np.int16) + counts[:, 1] + counts[:, 2] + counts[:, 3]  # Faster than a short-axis sum.
