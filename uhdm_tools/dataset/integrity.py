"""Verification of an image file against the digest and size in the manifest."""

from pathlib import Path
from typing import Literal, NamedTuple

from uhdm_tools.core.files import hash_file
from uhdm_tools.dataset.manifest import shorten_digest
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_metadata, read_photo


class IntegrityIssue(NamedTuple):
    kind: Literal["missing", "damaged", "mismatched"]
    detail: str = ""


def check_file_integrity(
    path: Path, expected_digest: str, expected_size: tuple[int | None, int | None] = (None, None)
) -> IntegrityIssue | None:
    """Return the file's integrity issue, or None if it has none.

    Args:
        expected_digest: In `shorten_digest` form, or empty to check only that the file decodes. A file that matches
            it was valid when it was hashed, and is not decoded again.
        expected_size: (width, height) in pixels. It is not checked if either value is None.
    """
    if not path.is_file():
        return IntegrityIssue("missing")
    try:
        if expected_digest != shorten_digest(hash_file(path)):
            read_photo(path)
            if expected_digest:
                return IntegrityIssue("mismatched", "its digest differs from the one in the manifest")
        if None not in expected_size:
            metadata = read_metadata(path)
            if (metadata.width, metadata.height) != expected_size:
                detail = "it is {} x {} px, but the manifest records {} x {}"
                return IntegrityIssue("mismatched", detail.format(metadata.width, metadata.height, *expected_size))
    except ImageReadError as error:
        return IntegrityIssue("damaged", error.cause.partition(";")[0])
    except OSError as error:
        return IntegrityIssue("damaged", f"it cannot be read ({error.strerror})")
    return None
