"""Atomic file writes, file digests and JSON caches."""

import hashlib
import json
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"

_REPLACE_TIMEOUT_SECONDS = 10 if sys.platform == "win32" else 0
_REPLACE_RETRY_SECONDS = 0.05


@contextmanager
def atomic_path(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary path with the same suffix, which replaces `path` only if the block succeeds.

    `durable` calls fsync first, so that the file survives a power failure. Use it for data that cannot be rebuilt.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(6)}{path.suffix}")
    try:
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        _replace_file(temporary, path)
    except OSError as error:
        # Report the destination, since the temporary name means nothing to the user.
        if error.filename in (None, str(temporary)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _replace_file(source: Path, destination: Path) -> None:
    """Windows cannot replace a file that another process has open, so wait there for readers to finish."""
    deadline = time.monotonic() + _REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            source.replace(destination)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_REPLACE_RETRY_SECONDS)


def write_bytes(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write `data` to `path` atomically, creating its directory. See `atomic_path` for `durable`."""
    with atomic_path(path, durable=durable) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str, *, durable: bool = False) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    write_bytes(path, text.encode(), durable=durable)


def hash_file(path: Path) -> str:
    """Return the file's SHA-256 digest in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that a killed `atomic_path` left in `directory`. Hold the writers' lock."""
    for path in directory.glob(f"{PARTIAL_PREFIX}*"):
        path.unlink(missing_ok=True)


def read_json_cache(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if it is missing or corrupt. Use it only for what can be rebuilt."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}
