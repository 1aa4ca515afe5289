"""The source index in the dataset's cache: one entry per source, and an inverted file over all their features.

    INDEX_DIRECTORY/
        entries/HASH.npz    named by content, so a source is decoded once even if it is renamed
        index-DIGEST/       one .npy file per array, which workers memory-map, and sources.json

A source is identified by its position in `SourceIndex.paths`. Its *thumbnail* is a 64 x 64 RGB reduction that ignores
the aspect ratio.
"""

import hashlib
import io
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from uhdm_tools.core.files import atomic_path, write_text
from uhdm_tools.geometry.box import Size, get_size
from uhdm_tools.imaging.content import classify_content
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_metadata, read_source
from uhdm_tools.registration.features import Features, detect_features
from uhdm_tools.registration.periodic_patterns import find_periods
from uhdm_tools.registration.pyramid import Pyramid, average_channels, downsample, select_level
from uhdm_tools.retrieval.inverted_file import InvertedFile, Postings, learn_vocabulary

INDEX_DIRECTORY = "sources-1"
"""Increment the number if the stored keys or their contents change. Every source is then indexed again."""
THUMBNAIL_SIZE = 64

# The stored names, by their names in this module: the keys of an entry, and the .npy files of an index.
_ENTRY_KEYS = {
    "size": "size",
    "gray_level": "level",
    "gray_jpeg": "thumbnail",
    "thumbnail": "glance",
    "content": "content",
    "keypoints": "keypoints",
    "descriptors": "descriptors",
}
_ARRAY_FILES = {
    "vocabulary": "vocabulary.npy",
    "word_offsets": "starts.npy",
    "sources": "owners.npy",
    "signatures": "signatures.npy",
    "sizes": "sizes.npy",
    "thumbnails": "glances.npy",
}
_LISTING_FILE = "sources.json"

_MAX_GRAY_PIXELS = 600_000
_GRAY_JPEG_QUALITY = 97
_FEATURE_PIXELS = 170_000
_FEATURE_COUNT = 700
_DENSE_TEXT_CONTRAST = 4.5  # The mean absolute high-pass value, in gray levels.
_MIN_QUERY_FEATURES = 300
_QUERY_FEATURE_PERCENT = 30
_FEATURE_PSEUDOCOUNT = 200
_WORD_COUNT_RANGE = (8, 4096)
_MAX_VOCABULARY_SOURCES = 600


class IndexEntry:
    """The indexed data of one source, decoded on demand."""

    def __init__(self, path: Path) -> None:
        self._archive = np.load(io.BytesIO(path.read_bytes()))

    @cached_property
    def features(self) -> Features:
        return Features(self._read_array("keypoints"), self._read_array("descriptors"))

    @cached_property
    def gray(self) -> Pyramid:
        """The pyramid of the channel mean, from 0.6 MP or less."""
        plane = np.asarray(cv2.imdecode(self._read_array("gray_jpeg"), cv2.IMREAD_GRAYSCALE))
        return Pyramid(plane, self.size, int(self._read_array("gray_level")))

    @cached_property
    def periods(self) -> list[complex]:
        return find_periods(self.gray)

    @property
    def size(self) -> Size:
        width, height = self._read_array("size").tolist()
        return width, height

    @property
    def thumbnail(self) -> np.ndarray:
        return self._read_array("thumbnail")

    @property
    def content(self) -> str:
        """The result of `classify_content`."""
        return str(self._read_array("content"))

    def _read_array(self, name: str) -> np.ndarray:
        return self._archive[_ENTRY_KEYS[name]]


@dataclass(frozen=True)
class SourceIndex:
    """A handle to an index directory, whose files are read on demand."""

    directory: Path

    @property
    def paths(self) -> list[str]:
        """Each source's manifest path."""
        return self._listing["paths"]

    @property
    def hashes(self) -> list[str]:
        return self._listing["hashes"]

    @cached_property
    def index_by_hash(self) -> dict[str, int]:
        return {source_hash: source for source, source_hash in enumerate(self.hashes)}

    @property
    def sizes(self) -> np.ndarray:
        """(sources, 2): each width and height."""
        return self._arrays["sizes"]

    @property
    def thumbnails(self) -> np.ndarray:
        """(sources, 64, 64, 3) uint8."""
        return self._arrays["thumbnails"]

    @cached_property
    def gray_thumbnails(self) -> np.ndarray:
        """(sources, 64 * 64) uint8: the channel mean."""
        return average_channels(self.thumbnails.reshape(len(self.paths), -1, 3))

    @cached_property
    def red_blue_thumbnails(self) -> np.ndarray:
        """(sources, 64 * 64) int8: half of red minus blue."""
        halves = self.thumbnails.reshape(len(self.paths), -1, 3)[..., ::2] // 2
        return halves[..., 0].view(np.int8) - halves[..., 1].view(np.int8)

    @cached_property
    def inverted_file(self) -> InvertedFile:
        return InvertedFile(*(self._arrays[name] for name in InvertedFile._fields))

    def get_size(self, source: int) -> Size:
        width, height = self.sizes[source].tolist()
        return width, height

    def get_entry(self, source: int) -> IndexEntry:
        return _load_entry(get_entry_path(self.directory.parent, self.hashes[source]))

    def count_votes(self, features: Features) -> np.ndarray:
        """Return a (sources,) score of how many of a photo's `features` each source matches."""
        # Only the largest features vote: the small ones of a document are letters, which every document has.
        query_count = max(_MIN_QUERY_FEATURES, len(features.descriptors) * _QUERY_FEATURE_PERCENT // 100)
        votes = self.inverted_file.count_votes(features.descriptors[:query_count], len(self.paths))
        return votes * self._vote_normalization

    @cached_property
    def _vote_normalization(self) -> np.ndarray:
        """A source with more features receives more votes by chance."""
        feature_counts = np.bincount(self.inverted_file.sources, minlength=len(self.paths))
        return np.sqrt((_FEATURE_COUNT + _FEATURE_PSEUDOCOUNT) / (feature_counts + _FEATURE_PSEUDOCOUNT))

    @cached_property
    def _listing(self) -> dict[str, list[str]]:
        return json.loads((self.directory / _LISTING_FILE).read_bytes())

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(np.load(self.directory / file, mmap_mode="r")) for name, file in _ARRAY_FILES.items()}


_load_entry = lru_cache(maxsize=16)(IndexEntry)


@lru_cache(maxsize=2)
def open_index(directory: Path) -> SourceIndex:
    """Return this process's handle to the index in `directory`, so that its arrays are loaded once."""
    return SourceIndex(directory)


def open_latest_index(index_root: Path) -> SourceIndex | None:
    """Return the complete index under `index_root`, or None if there is none."""
    listings = sorted(index_root.glob(f"index-*/{_LISTING_FILE}"))
    return SourceIndex(listings[0].parent) if listings else None


def get_entry_path(index_root: Path, source_hash: str) -> Path:
    return index_root / "entries" / f"{source_hash}.npz"


def write_index_entry(source_path: Path, entry_path: Path) -> str | None:
    """Write the entry of one source. Return None on success, or the cause if the source cannot be read."""
    try:
        rgb, metadata = read_source(source_path), read_metadata(source_path)
    except ImageReadError as error:
        return error.cause
    level = select_level(rgb.size / 3, _MAX_GRAY_PIXELS)
    downsampled = downsample(rgb, level)
    gray = Pyramid.from_gray(downsampled, get_size(rgb), level)
    content = classify_content(rgb, metadata.text)
    features = _detect_source_features(gray, content)
    gray_plane = cv2.convertScaleAbs(gray.get_level(level))
    values: dict[str, Any] = {
        "size": get_size(rgb),
        "gray_level": level,
        "gray_jpeg": cv2.imencode(".jpg", gray_plane, [cv2.IMWRITE_JPEG_QUALITY, _GRAY_JPEG_QUALITY])[1],
        "thumbnail": cv2.resize(downsampled, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA),
        "content": content,
        "keypoints": features.keypoints,
        "descriptors": features.descriptors,
    }
    with atomic_path(entry_path) as temporary_path:
        np.savez(temporary_path, **{key: values[name] for name, key in _ENTRY_KEYS.items()})
    return None


def build_index(index_root: Path, sources: dict[str, str]) -> Path:
    """Build the index of `sources` incrementally from the previous index, which is then deleted.

    Args:
        index_root: The `INDEX_DIRECTORY` in a dataset's cache.
        sources: Manifest paths by source hash. Each must have an entry from `write_index_entry`.

    Returns:
        The directory to pass to `open_index`.
    """
    listing = json.dumps({"hashes": list(sources), "paths": list(sources.values())})
    directory = index_root / f"index-{hashlib.sha256(listing.encode()).hexdigest()[:16]}"
    stale_directories = [other for other in sorted(index_root.glob("index-*")) if other != directory]
    if not (directory / _LISTING_FILE).exists():
        previous = open_latest_index(index_root)
        directory.mkdir(parents=True, exist_ok=True)
        for name, array in _build_arrays(index_root, list(sources), previous).items():
            with atomic_path(directory / _ARRAY_FILES[name]) as temporary_path:
                np.save(temporary_path, array)
        write_text(directory / _LISTING_FILE, listing)  # Written last: it marks the index as complete.
    for stale_directory in stale_directories:
        (stale_directory / _LISTING_FILE).unlink(missing_ok=True)
        shutil.rmtree(stale_directory, ignore_errors=True)
    return directory


def _detect_source_features(gray: Pyramid, content: str) -> Features:
    """Detect features, and add finer ones for a landscape page of small text, which blurs at the default size."""
    features = detect_features(gray, _FEATURE_PIXELS, _FEATURE_COUNT)
    plane = gray.get_level(gray.first_level)
    is_dense = cv2.absdiff(plane, cv2.blur(plane, (3, 3))).mean() > _DENSE_TEXT_CONTRAST
    is_large_landscape = gray.size[0] > gray.size[1] and plane.size > 2 * _FEATURE_PIXELS
    if not (content == "document" and is_dense and is_large_landscape):
        return features
    fine_features = detect_features(gray, _MAX_GRAY_PIXELS, 2 * _FEATURE_COUNT)
    return Features(
        np.concatenate([features.keypoints, fine_features.keypoints]),
        np.concatenate([features.descriptors, fine_features.descriptors]),
    )


def _build_arrays(index_root: Path, hashes: list[str], previous: SourceIndex | None) -> dict[str, np.ndarray]:
    """Return the arrays named in `_ARRAY_FILES`, reading only the entries that `previous` lacks."""
    word_count = int(np.clip(2 * np.sqrt(len(hashes) * _FEATURE_COUNT), *_WORD_COUNT_RANGE))
    sizes = np.zeros((len(hashes), 2), np.int32)
    thumbnails = np.zeros((len(hashes), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)
    postings = []
    # With a vocabulary that is much too small, posting lists would be long and queries slow.
    if previous is None or len(previous.inverted_file.vocabulary) < word_count / 2:
        vocabulary = learn_vocabulary(_read_training_descriptors(index_root, hashes), word_count)
    else:
        vocabulary = previous.inverted_file.vocabulary
        index_by_hash = {source_hash: source for source, source_hash in enumerate(hashes)}
        new_sources = np.array([index_by_hash.get(source_hash, -1) for source_hash in previous.hashes], np.int32)
        is_retained = new_sources >= 0
        sizes[new_sources[is_retained]] = previous.sizes[is_retained]
        thumbnails[new_sources[is_retained]] = previous.thumbnails[is_retained]
        postings.append(previous.inverted_file.renumber_postings(new_sources))
    for source in np.flatnonzero(sizes[:, 0] == 0).tolist():
        entry = IndexEntry(get_entry_path(index_root, hashes[source]))
        sizes[source], thumbnails[source] = entry.size, entry.thumbnail
        postings.append(Postings.from_descriptors(entry.features.descriptors, source, vocabulary))
    return InvertedFile.from_postings(vocabulary, postings)._asdict() | {"sizes": sizes, "thumbnails": thumbnails}


def _read_training_descriptors(index_root: Path, hashes: list[str]) -> Iterator[np.ndarray]:
    for source_hash in sorted(hashes)[:_MAX_VOCABULARY_SOURCES]:  # Hash order is a deterministic random sample.
        yield IndexEntry(get_entry_path(index_root, source_hash)).features.descriptors
