"""The sources that a checkpoint was trained on, and their overlap with the pairs of any dataset."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

from uhdm_tools.core.files import hash_file
from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row, shorten_digest
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_source
from uhdm_tools.splitting.signature_cache import open_signature_cache
from uhdm_tools.splitting.signatures import Signature, compute_signatures
from uhdm_tools.splitting.source_fingerprints import encode_fingerprint, match_fingerprints
from uhdm_tools.splitting.versions import PairPaths

SourceFingerprints = Mapping[str, str]
"""The result of `encode_fingerprint` by source digest. It is empty for a source that could not be read."""

# Keys of a checkpoint's `training` dict. `training.schema` defines the others.
SOURCES_KEY = "sources"  # `SourceFingerprints`, including those of --init. Release 0.1.0 did not store it.
FINGERPRINTS_KEY = "pairs"
INIT_FINGERPRINTS_KEY = "init_pairs"

_MATCH_BATCH_SIZE = 1000  # Images whose signatures are in memory at once.

_Signatures = tuple[Signature, ...]  # Both orientations, or none if the image is unreadable or already known.


def fingerprint_pairs(directory: Path, pairs: Sequence[PairPaths], known: SourceFingerprints) -> dict[str, str]:
    """Return `known` with the fingerprints of the sources of `pairs`. In an external dataset, `gt` is the source."""
    source_count = len({row.source_hash or row.id for row in _get_rows(directory, pairs)}) or len(pairs)
    return _add_fingerprints(known, _iter_pair_signatures(directory, pairs, known), source_count)


def fingerprint_images(paths: Sequence[Path], known: SourceFingerprints) -> dict[str, str]:
    """Return `known` with the fingerprints of the source images at `paths`."""
    return _add_fingerprints(known, _iter_file_signatures(paths, known), len(paths))


def get_trained_fingerprints(training: Mapping[str, Any]) -> dict[str, int]:
    """Return the pair fingerprints in a checkpoint's `training` dict, including those of runs that it fine-tunes."""
    return training.get(INIT_FINGERPRINTS_KEY, {}) | training.get(FINGERPRINTS_KEY, {})


def find_trained_pairs[Pair: PairPaths](
    training: Mapping[str, Any], directory: Path, pairs: Sequence[Pair]
) -> list[Pair]:
    """Return the `pairs` whose source, or a near-duplicate of it, a checkpoint was trained on.

    Args:
        training: The checkpoint's `training` dict.
        directory: The native or external dataset of `pairs`.
    """
    names = _match_pair_fingerprints(get_trained_fingerprints(training), directory, pairs)
    if trained := training.get(SOURCES_KEY):
        items = zip(pairs, _iter_pair_signatures(directory, pairs, trained), strict=True)
        for batch in batched(items, _MATCH_BATCH_SIZE):
            duplicate_keys = match_fingerprints(trained.values(), dict(item for _, item in batch))
            names.update(pair.name for pair, (key, _) in batch if key in trained or key in duplicate_keys)
    return [pair for pair in pairs if pair.name in names]


def _match_pair_fingerprints(total_sizes: Mapping[str, int], directory: Path, pairs: Sequence[PairPaths]) -> set[str]:
    """Return the names of the `pairs` that are in `total_sizes`, or that share their source with a row that is."""
    names = set()
    for pair in pairs:
        with suppress(FileNotFoundError):
            if total_sizes.get(pair.name) == pair.moire.stat().st_size + pair.gt.stat().st_size:
                names.add(pair.name)
    if total_sizes and (dataset := Dataset(directory)).manifest.path.is_file():
        rows = dataset.manifest.read_rows().values()
        source_hashes = {row.source_hash for row in rows if row.id in total_sizes} - {""}
        names.update(row.id for row in rows if row.source_hash in source_hashes)
    return names


def _add_fingerprints(
    known: SourceFingerprints, items: Iterator[tuple[str, _Signatures]], source_count: int
) -> dict[str, str]:
    fingerprints = dict(known)
    for key, signatures in items:
        if key and key not in fingerprints:
            fingerprints[key] = encode_fingerprint(signatures[0], source_count) if signatures else ""
    return fingerprints


def _get_rows(directory: Path, pairs: Sequence[PairPaths]) -> list[Row]:
    """Return the manifest row of each pair, or none for an external dataset."""
    manifest = Dataset(directory).manifest
    rows = manifest.read_rows() if manifest.path.is_file() else {}
    return [rows[pair.name] for pair in pairs] if all(pair.name in rows for pair in pairs) else []


def _iter_pair_signatures(
    directory: Path, pairs: Sequence[PairPaths], known_keys: Collection[str]
) -> Iterator[tuple[str, _Signatures]]:
    """Yield the key and the signatures of each pair's source."""
    if not (rows := _get_rows(directory, pairs)):
        yield from _iter_file_signatures([pair.gt for pair in pairs], known_keys)
        return
    dataset = Dataset(directory)
    # Without a digest the cache key contains a path, which must not reach a checkpoint.
    rows = [row if row.source_hash else row._replace(source_hash=_hash_source(dataset, row)) for row in rows]
    with open_signature_cache(dataset) as cache:
        new_keys = set(
            cache.add_signatures({row.source_hash: row for row in rows if row.source_hash not in known_keys})
        )
        load_signatures = lru_cache(_MATCH_BATCH_SIZE)(lambda key: tuple(cache.load_signature(key, i) for i in (0, 1)))
        for row in rows:
            yield row.source_hash, load_signatures(row.source_hash) if row.source_hash in new_keys else ()


def _hash_source(dataset: Dataset, row: Row) -> str:
    paths = filter(Path.is_file, map(dataset.path, (row.source, row.gt)))
    return next((shorten_digest(hash_file(path)) for path in paths), row.id)


def _iter_file_signatures(paths: Sequence[Path], known_keys: Collection[str]) -> Iterator[tuple[str, _Signatures]]:
    def read_signatures(path: Path) -> tuple[str, _Signatures]:
        key = ""
        with suppress(OSError, ImageReadError):
            if (key := shorten_digest(hash_file(path))) not in known_keys:
                return key, compute_signatures(read_source(path))
        return key, ()

    return map_in_threads(read_signatures, paths, "Reading sources")
