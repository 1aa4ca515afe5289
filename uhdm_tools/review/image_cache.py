"""Decoded pairs and thumbnails for the review page. All that is stored of a row is in .cache/review/ROW_ID/."""

import hashlib
from functools import lru_cache

import numpy as np

from uhdm_tools.core.files import write_bytes
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.imaging.jpeg import encode_jpeg
from uhdm_tools.imaging.read import read_photo, read_source
from uhdm_tools.imaging.transforms import shrink_to_fit
from uhdm_tools.review.pair_view import PairView

_MAX_CACHED_PAIRS = 6  # Each takes 100 MB at 12 MP.
_MAX_CACHED_SOURCE_THUMBNAILS = 500
_THUMBNAIL_SIZE = 480
_THUMBNAIL_QUALITY = 85
_MIN_FAULT_CROP_WIDTH_PX = 120
_FAULT_CROP_MARGIN = 2  # The crop's width, as a multiple of the fault's longer edge.
_SEPARATOR_WIDTH_PX = 4


class ImageCache:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._load_pair = lru_cache(_MAX_CACHED_PAIRS)(lambda row, _file_versions: PairView(dataset, row))
        self._load_source_thumbnail = lru_cache(_MAX_CACHED_SOURCE_THUMBNAILS)(
            lambda source, _file_version: _encode_thumbnail(read_source(dataset.path(source)))
        )

    def get_pair(self, row: Row) -> PairView:
        row = row._replace(status="", decided_by="")  # A decision changes no pixel.
        return self._load_pair(row, self._get_file_versions(row))

    def get_thumbnail(self, row: Row, *, is_fault_crop: bool) -> bytes:
        """Return a JPEG of the row's photo, or with `is_fault_crop`, of its fault in the photo and the ground truth."""
        cache_key = ascii((row.pair_hash, self._get_file_versions(row), is_fault_crop and row.fault_box))
        path = (
            self._dataset.cache_dir / "review" / row.id / f"{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}.jpg"
        )
        if not path.exists():
            if is_fault_crop:
                image = _render_fault_crop(PairView(self._dataset, row))
            else:
                image = read_photo(self._dataset.path(row.moire or row.capture))
            write_bytes(path, _encode_thumbnail(image))
        return path.read_bytes()

    def get_source_thumbnail(self, source: str) -> bytes:
        """Return a JPEG of the source with this manifest path."""
        return self._load_source_thumbnail(source, self._get_file_version(source))

    def _get_file_versions(self, row: Row) -> tuple[tuple[int, int] | None, ...]:
        return tuple(map(self._get_file_version, (row.moire, row.gt) if row.has_pair else (row.capture,)))

    def _get_file_version(self, manifest_path: str) -> tuple[int, int] | None:
        """Return the file's size and modification time, or None if it is missing, which decoding then reports."""
        try:
            status = self._dataset.path(manifest_path).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


def _encode_thumbnail(image: np.ndarray) -> bytes:
    return encode_jpeg(shrink_to_fit(image, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE), _THUMBNAIL_QUALITY)


def _render_fault_crop(pair: PairView) -> np.ndarray:
    """Return the region around the fault, in the photo on the left and in the ground truth on the right."""
    fault_size = max(pair.local_fault_box.size) if pair.local_fault_box else 0
    width = max(_MIN_FAULT_CROP_WIDTH_PX, _FAULT_CROP_MARGIN * fault_size)
    box = pair.make_centered_box(pair.initial_center, width, width * 4 // 3)
    photo, ground_truth = (
        shrink_to_fit(pair.render_region(layer, box), _THUMBNAIL_SIZE // 2, _THUMBNAIL_SIZE)
        for layer in ("photo", "toned")
    )
    return np.hstack([photo, np.zeros((len(photo), _SEPARATOR_WIDTH_PX, 3), np.uint8), ground_truth])
