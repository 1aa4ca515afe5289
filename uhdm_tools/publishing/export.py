"""The writer that the dataset exports share.

An export format calls `prepare_export`, plans an `ExportedPair` for each row, builds its index files and dataset
card, and passes them to `write_export`.
"""

import hashlib
import math
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.core.summary import Summary
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.external_pair import read_pair_at_published_size
from uhdm_tools.dataset.integrity import check_file_integrity
from uhdm_tools.dataset.manifest import SPLITS, Row, shorten_digest
from uhdm_tools.geometry.box import Size
from uhdm_tools.imaging.jpeg import encode_jpeg, strip_metadata
from uhdm_tools.imaging.metadata import ImageMetadata
from uhdm_tools.imaging.png import encode_png
from uhdm_tools.imaging.read import read_metadata, read_photo
from uhdm_tools.imaging.transforms import crop_center
from uhdm_tools.publishing.card_options import apply_stored_card_options, store_card_options
from uhdm_tools.publishing.credits import get_public_name
from uhdm_tools.publishing.output_directory import OutputDirectory, OutputFile, check_output_path, open_output_directory
from uhdm_tools.publishing.settings import ExportSettings
from uhdm_tools.splitting.run import ensure_split, format_split_counts
from uhdm_tools.splitting.versions import freeze_test_split

ImageFormat = Literal["JPEG", "PNG"]

CHECKSUMS_NAME = "SHA256SUMS"
PUBLIC_COLUMNS = {
    **dict.fromkeys(("id", "source", "camera", "screen", "content"), "string"),
    **dict.fromkeys(("number", "width", "height"), "int64"),
    **dict.fromkeys(("error_px", "moire_strength"), "float64"),
    "realigned": "bool",
}
"""The manifest columns that an export publishes, with their Arrow types."""

_JPEG_QUALITY = 100
_BATCH_PIXELS = 1_000_000


@dataclass(frozen=True)
class ExportSummary(Summary):
    output_directory: Path
    counts: dict[str, int]
    """The number of pairs written for each split, excluding those that are too small."""
    too_small_count: int
    test_digest: str | None
    notes: list[str]
    next_command: str

    def describe(self) -> str:
        counts = format_split_counts(self.counts)
        headline = f"Exported to {self.output_directory}: {counts} pairs, with README.md and {CHECKSUMS_NAME}."
        if self.test_digest:
            headline += f" Test digest: {self.test_digest}."
        return "\n".join([headline, *self.notes])

    def get_next_command(self) -> str:
        return self.next_command


class ExportedPair(NamedTuple):
    """How one row is exported."""

    row: Row
    names: tuple[str, str]
    """The paths of the moiré image and the ground truth in the export. The suffix, .jpg or .png, sets the format."""
    size: Size
    """The size of the central crop, after any rotation."""
    is_rotated: bool = False
    """Whether both images are rotated 90 degrees counterclockwise."""
    published_size: Size | None = None
    """If set, this realigned pair is first extended to this size with the borders of its published images."""
    metadata: tuple[ImageMetadata | None, ImageMetadata | None] = (None, None)
    """That of the row's two files, if planning has already read it."""


def prepare_export[Settings: ExportSettings](settings: Settings) -> tuple[Settings, Dataset, list[Row]]:
    """Open the dataset and update its split.

    Returns:
        `settings` with the stored card options, the dataset, and the rows to export, sorted by split and number.
    """
    dataset = Dataset.open(settings.dataset)
    if not dataset.kept():
        raise UserError(f"{settings.dataset} has no kept pairs: `{settings.format_command('status')}` shows why.")
    check_output_path(dataset, settings.out)
    ensure_split(settings.dataset)
    rows = [row for row in dataset.kept() if row.split]
    numbers = {row.number for row in rows} - {None}
    if not rows or len(numbers) < len(rows):
        raise UserError(
            f"The kept pairs of {settings.dataset} lack a split or a unique number: "
            f"run `{settings.format_command('split')}`."
        )
    rows.sort(key=lambda row: (SPLITS.index(row.split), row.number))
    return apply_stored_card_options(dataset, settings), dataset, rows


def get_pair_size(dataset: Dataset, row: Row) -> Size:
    """Return the pair's (width, height) from its row, or from its moiré file if the row has none."""
    if row.width and row.height:
        return row.width, row.height
    metadata = read_metadata(dataset.path(row.moire))
    return metadata.width, metadata.height


def get_public_values(dataset: Dataset, pair: ExportedPair) -> dict[str, Any]:
    """Return the pair's `PUBLIC_COLUMNS`. They contain no local path and no user-defined column."""
    width, height = pair.size
    public_row = pair.row._replace(source=get_public_name(dataset, pair.row.source), width=width, height=height)
    return {name: getattr(public_row, name) for name in PUBLIC_COLUMNS} | {"realigned": pair.row.realigned == "yes"}


def write_export(
    dataset: Dataset, settings: ExportSettings, pairs: Sequence[ExportedPair], documents: dict[str, bytes]
) -> None:
    """Write or update the images, then `documents` (content by relative path), and finally the checksums."""
    with open_output_directory(settings.out, "export") as directory:
        directory.remove_stale_files({name for pair in pairs for name in pair.names}, [*documents, CHECKSUMS_NAME])
        store_card_options(dataset, settings, "export", settings.out)
        freeze_test_split(dataset.root)
        # A small pair takes less time to copy than to hand to a thread, so small pairs are handed over in batches.
        batch_size = max(1, _BATCH_PIXELS // max(math.prod(pair.size) for pair in pairs))
        batches = list(batched(pairs, batch_size, strict=False))
        for _ in map_in_threads(partial(_write_pairs, dataset, directory), batches, "Exporting"):
            pass
        for name, data in documents.items():
            directory.write_file(name, data)
        checksums = "".join(f"{entry.digest}  {name}\n" for name, entry in sorted(directory.entries.items()))
        directory.write_file(CHECKSUMS_NAME, checksums.encode())


def _write_pairs(dataset: Dataset, directory: OutputDirectory, pairs: Sequence[ExportedPair]) -> None:
    files = []
    for pair in pairs:
        extended_images = None
        for role_index, (name, digest) in enumerate(zip(pair.names, pair.row.pair_digests, strict=True)):
            cache_key = _make_cache_key(pair, digest)
            if digest and directory.reuse_file(name, cache_key):
                continue
            manifest_path = (pair.row.moire, pair.row.gt)[role_index]
            data = _read_intact_file(dataset, pair.row, manifest_path, digest)
            image_format: ImageFormat = "JPEG" if name.endswith(".jpg") else "PNG"
            if pair.published_size is None:
                copy = _copy_image(dataset, manifest_path, data, pair, image_format, pair.metadata[role_index])
                data = copy or _encode_image(_read_pixels(dataset, pair.row, manifest_path), pair, image_format)
            else:
                extended_images = extended_images or read_pair_at_published_size(dataset, pair.row)
                copy = None
                if role_index == 0:  # At its published size, the moiré image is the published file.
                    data = dataset.path(pair.row.capture).read_bytes()
                    copy = _copy_image(dataset, pair.row.capture, data, pair, image_format)
                data = copy or _encode_image(extended_images[role_index], pair, image_format)
            files.append(OutputFile(name, data, cache_key))
    directory.write_files(files)


def _read_intact_file(dataset: Dataset, row: Row, manifest_path: str, digest: str) -> bytes:
    """Return the content of one of the row's files. Raise `UserError` unless it has `digest`."""
    with suppress(OSError), open(os.path.join(dataset.root, manifest_path), "rb") as file:
        if shorten_digest(hashlib.sha256(data := file.read()).hexdigest()) == digest:
            return data
    _require_integrity(dataset, row, manifest_path, digest)
    return dataset.path(manifest_path).read_bytes()  # It decodes, and the manifest has no digest for it.


def _read_pixels(dataset: Dataset, row: Row, manifest_path: str) -> np.ndarray:
    """Decode one of the row's files. Raise `UserError` unless it has the row's size."""
    image = read_photo(dataset.path(manifest_path))
    if image.shape[1::-1] != get_pair_size(dataset, row):
        _require_integrity(dataset, row, manifest_path, "")
    return image


def _require_integrity(dataset: Dataset, row: Row, manifest_path: str, digest: str) -> None:
    path = dataset.path(manifest_path)
    if issue := check_file_integrity(path, digest, get_pair_size(dataset, row)):
        raise UserError(f"{path} is {issue.kind}: run `uhdm verify` for the details and a fix.")


def _make_cache_key(pair: ExportedPair, digest: str) -> str:
    """Return a string of all inputs of an exported image. It is stored in the journal."""
    cache_key = f"{digest} {pair.size} {pair.is_rotated}"
    return f"{cache_key} {pair.row.id} {pair.row.source_hash}" if pair.published_size else cache_key


def _copy_image(
    dataset: Dataset,
    manifest_path: str,
    data: bytes,
    pair: ExportedPair,
    image_format: ImageFormat,
    metadata: ImageMetadata | None = None,
) -> bytes | None:
    """Return a file's `data` without metadata, or None if the image must be encoded again."""
    if pair.is_rotated:
        return None
    if image_format == "PNG":
        is_generated = manifest_path.rpartition("/")[0] == dataset.pairs_dir.name  # Those PNG files have no metadata.
        return data if is_generated and data.startswith(_make_png_header(pair.size)) else None
    metadata = metadata or read_metadata(dataset.path(manifest_path))
    is_whole = pair.size == (metadata.width, metadata.height)
    return strip_metadata(data) if is_whole and metadata.is_copyable("JPEG") else None


def _make_png_header(size: Size) -> bytes:
    """Return the signature and the start of the IHDR chunk of an 8-bit RGB PNG."""
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">IIBB", *size, 8, 2)


def _encode_image(image: np.ndarray, pair: ExportedPair, image_format: ImageFormat) -> bytes:
    if pair.is_rotated:
        image = cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE)
    image = crop_center(image, *pair.size)
    return encode_jpeg(image, _JPEG_QUALITY) if image_format == "JPEG" else encode_png(image)
