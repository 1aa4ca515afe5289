"""Recursive discovery of image files, with counts of skipped files."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from uhdm_tools.core.errors import UserError

RAW_SUFFIXES = frozenset({".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"})
HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
JPEG_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif"})
IMAGE_SUFFIXES = (
    RAW_SUFFIXES | HEIF_SUFFIXES | JPEG_SUFFIXES | {".png", ".tif", ".tiff", ".webp", ".avif", ".bmp", ".gif", ".jxl"}
)
MASTER_SUFFIX = ".master.tif"
MANIFEST_NAME = "data_manifest.csv"

_MAX_DEPTH = 100  # Path functions recurse, or take quadratic time, in the number of components.
_PROCESSED_SUFFIXES = JPEG_SUFFIXES | HEIF_SUFFIXES
_VIDEO_SUFFIXES = frozenset({".mov", ".mp4", ".m4v", ".avi", ".3gp", ".mp"})
_SIDECAR_SUFFIXES = frozenset({".aae", ".xmp", ".thm"})
_SYSTEM_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "lost+found"})


@dataclass(frozen=True)
class DiscoveredImages:
    """The result of `find_images`."""

    names: dict[Path, list[str]]
    """The image file names in each directory."""
    skipped: Counter[str]
    """The number of skipped files, by reason."""

    @cached_property
    def paths(self) -> list[Path]:
        return [directory / name for directory, names in self.names.items() for name in names]


def find_images(directory: Path, *, exclude: Iterable[Path] = ()) -> DiscoveredImages:
    """Find images recursively, in sorted order, skipping nested datasets and the directories in `exclude`.

    Of a raw file and its JPEG or HEIC sibling only the sibling is returned: it is what the phone displays.
    """
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory: check the path.")
    names_by_directory: dict[Path, list[str]] = {}
    skipped: Counter[str] = Counter()
    visited = {os.path.realpath(path) for path in exclude} - {os.path.realpath(directory)}
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_error, followlinks=True):
        if parent.count(os.sep) - str(directory).count(os.sep) > _MAX_DEPTH:
            top_directory = directory / Path(parent).relative_to(directory).parts[0]
            raise UserError(f"{top_directory} has over {_MAX_DEPTH} levels of nested directories: flatten or move it.")
        real_path = os.path.realpath(parent)
        if real_path in visited or (MANIFEST_NAME in names and "pairs" in subdirectories and parent != str(directory)):
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not _is_system_file(name))
        has_raw = not RAW_SUFFIXES.isdisjoint(map(_get_suffix, names))
        processed_stems = {
            _get_sibling_stem(name) for name in names if has_raw and _get_suffix(name) in _PROCESSED_SUFFIXES
        }
        all_names, image_names = set(names), names_by_directory.setdefault(Path(parent), [])
        for name in sorted(names):
            if reason := _get_skip_reason(name, processed_stems, all_names):
                skipped[reason] += 1
            else:
                image_names.append(name)
    return DiscoveredImages(names_by_directory, skipped)


def find_sources(directory: Path, *, exclude: Iterable[Path] = ()) -> list[Path]:
    """Return the source images under `directory`. Raise `UserError` if there are none."""
    sources = find_images(directory, exclude=exclude).paths if directory.is_dir() else []
    if not sources:
        raise UserError(
            f"There are no source images in {directory}: put the clean images there, specify their directory "
            "with --sources, or generate some with `uhdm documents`."
        )
    return sources


def _get_skip_reason(name: str, processed_stems: set[str], all_names: set[str]) -> str | None:
    suffix = _get_suffix(name)
    if _is_system_file(name):
        return "system files"
    if suffix in _VIDEO_SUFFIXES:
        return "videos"
    if suffix in _SIDECAR_SUFFIXES:
        return "sidecar files"
    if suffix not in IMAGE_SUFFIXES:
        return "other files"
    if suffix in RAW_SUFFIXES and _get_sibling_stem(name) in processed_stems:
        return "raw siblings"
    if name.endswith(MASTER_SUFFIX) and name.removesuffix(MASTER_SUFFIX) + ".png" in all_names:
        return "document masters"
    return None


def _raise_error(error: OSError) -> None:
    raise error


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def _get_sibling_stem(name: str) -> str:
    """Return the stem that a raw file and its sibling have in common."""
    # Pixel phones write X.RAW-01.COVER.jpg beside X.RAW-02.ORIGINAL.dng.
    return re.sub(r"\.raw-\d+\..*", "", os.path.splitext(name)[0].lower())
