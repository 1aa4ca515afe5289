"""The identity of an image file, which an edit of its metadata does not change.

A file is identified by the file digest under which its image data was first seen. The history stores each file's
*content digest*, `DATA-RENDERING`: a digest of the image data, and one of the orientation and color profile. The suffix
`-restored` marks an output of `uhdm restore`.
"""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from uhdm_tools.core.files import hash_file
from uhdm_tools.core.prefetch import map_in_threads
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row, shorten_digest
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.provenance import read_restore_tag

_RESTORED_SUFFIX = "-restored"


def get_id_digest(row_id: str) -> str:
    """Return the file digest, in `shorten_digest` form, from which `make_photo_id` made `row_id`."""
    return "h" + row_id[1:].partition("-")[0]


def compute_source_hash(dataset: Dataset, path: Path) -> str:
    """Return the `source_hash` of one source file."""
    identities, file_digests = IdentityIndex(dataset), {str(path.absolute()): shorten_digest(hash_file(path))}
    identities.add_files(file_digests)
    identities.save()
    used_hashes = {row.source_hash for row in dataset.manifest.read_rows().values()}
    return identities.resolve_digests(file_digests, used_hashes, is_source=True).popitem()[1]


class IdentityIndex:
    """The content digests of all files that the dataset has seen."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._content_digests = dataset.manifest.history.get_content_digests()
        self._unsaved: dict[str, str] = {}

    def add_files(self, file_digests: Mapping[str, str]) -> None:
        """Compute the content digests of new files. `file_digests` is by manifest path."""
        new_paths = {digest: path for path, digest in file_digests.items() if digest not in self._content_digests}
        if new_paths:
            results = map_in_threads(
                _compute_content_digest, list(map(self._dataset.path, new_paths.values())), "Reading"
            )
            self._add_digests({digest: result for digest, result in zip(new_paths, results, strict=True) if result})

    def add_version1_rows(self, rows: Iterable[Row], file_digests: Mapping[str, str]) -> None:
        """Recognize photos whose metadata was edited before their content digest was stored, by name and pixels."""
        unknown_rows = [row for row in rows if get_id_digest(row.id) not in self._content_digests]
        paths_by_name = defaultdict(list)
        for path, digest in file_digests.items() if unknown_rows else ():
            if digest in self._content_digests:
                paths_by_name[posixpath.basename(path)].append(path)
        for row in unknown_rows:
            for path in paths_by_name[posixpath.basename(row.capture)]:
                is_candidate = path == row.capture or not self._dataset.path(row.capture).exists()
                if is_candidate and _is_same_photo(self._dataset, row, path):
                    self._add_digests({get_id_digest(row.id): self._content_digests[file_digests[path]]})
                    break

    def save(self) -> None:
        """Store the new content digests in the history."""
        self._dataset.manifest.history.add_content_digests(self._unsaved)
        self._unsaved = {}

    def is_restored(self, file_digest: str) -> bool:
        """Return whether the file is an output of `uhdm restore`."""
        return self._content_digests.get(file_digest, "").endswith(_RESTORED_SUFFIX)

    def resolve_digests(
        self, file_digests: Mapping[str, str], used_digests: Collection[str], *, is_source: bool
    ) -> dict[str, str]:
        """Return `file_digests` with each digest replaced by the one that identifies its image.

        Args:
            used_digests: The digests that the manifest refers to. They take precedence over the first seen.
            is_source: Whether the orientation and color profile must match too, since they change a ground truth.
        """
        keys = self._content_digests
        if not is_source:
            keys = {digest: content_digest.partition("-")[0] for digest, content_digest in keys.items()}
        identities: dict[str, str] = {}
        for digest in sorted(keys, key=lambda digest: digest not in used_digests):
            identities.setdefault(keys[digest], digest)
        return {
            path: digest if digest in used_digests or digest not in keys else identities[keys[digest]]
            for path, digest in file_digests.items()
        }

    def _add_digests(self, content_digests: Mapping[str, str]) -> None:
        self._content_digests |= content_digests
        self._unsaved |= content_digests


def _compute_content_digest(path: Path) -> str | None:
    """Return None if the file is unreadable."""
    from uhdm_tools.imaging.read import read_metadata, read_rgb_profile  # Deferred: a run with no new file is fast.

    try:
        metadata = read_metadata(path)
        data_digest = _hash_image_data(path, metadata.format)
        rendering_digest = hashlib.sha256(bytes([metadata.orientation]) + read_rgb_profile(path)).hexdigest()[:8]
    except Exception:  # Each codec has its own exception types. The command that decodes the file reports the cause.
        return None
    return f"{shorten_digest(data_digest)}-{rendering_digest}" + (_RESTORED_SUFFIX if read_restore_tag(path) else "")


def _hash_image_data(path: Path, image_format: str) -> str:
    """Hash the compressed data of a JPEG, the sensor data of a raw file, or else the decoded pixels."""
    from uhdm_tools.imaging.jpeg import strip_metadata
    from uhdm_tools.imaging.read import read_photo

    digest = hashlib.sha256()
    if image_format == "JPEG":
        data = strip_metadata(path.read_bytes())
        digest.update(data[20:] if data[6:11] == b"JFIF\0" else data[2:])  # The JFIF segment holds the resolution.
    elif image_format == "RAW":
        import rawpy

        with path.open("rb") as file, rawpy.imread(file) as raw:
            digest.update(raw.raw_image.tobytes())
    else:
        pixels = read_photo(path, upright=False)
        digest.update(repr(pixels.shape).encode() + pixels.tobytes())
    return digest.hexdigest()


def _is_same_photo(dataset: Dataset, row: Row, manifest_path: str) -> bool:
    """Return whether a file is the row's photo. Without a pair, only its path and camera can be compared."""
    import numpy as np

    from uhdm_tools.imaging.read import read_metadata, read_photo

    try:
        if not row.has_pair:
            is_comparable = manifest_path == row.capture and row.fault != "unreadable"
            return is_comparable and read_metadata(dataset.path(manifest_path)).camera == row.camera
        photo, moire = read_photo(dataset.path(manifest_path)), read_photo(dataset.path(row.moire))
    except ImageReadError:
        return False
    return np.array_equal(photo[row.crop_y or 0 :, row.crop_x or 0 :][: row.height, : row.width], moire)
