"""The comment that identifies an image file as an output of `uhdm restore`."""

import re
from pathlib import Path
from typing import NamedTuple

# This text is stored in users' files, so its wording must not change.
_TAG_TEMPLATE = "uhdm restore: photo {photo_digest}, method {method_key}."
_TAG_PATTERN = re.compile(rb"uhdm restore: photo (\w+), method ([\w-]+)\.")
_TAG_SEARCH_BYTES = 256


class RestoreTag(NamedTuple):
    """Tells a later run whether a file is up to date, and whether it may be replaced."""

    photo_digest: str
    method_key: str  # checkpoint digest, precision, format, color space and the digest of a user's network

    def format_comment(self) -> str:
        return _TAG_TEMPLATE.format(**self._asdict())


def read_restore_tag(path: Path) -> RestoreTag | None:
    """Return None if `path` is unreadable or is not an output of `uhdm restore`."""
    try:
        with path.open("rb") as file:
            match = _TAG_PATTERN.search(file.read(_TAG_SEARCH_BYTES))
    except OSError:
        return None
    return RestoreTag(match[1].decode(), match[2].decode()) if match else None
