"""The photos and sources that are on disk, identified by their image data."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from uhdm_tools.align.job import Capture
from uhdm_tools.align.settings import AlignSettings
from uhdm_tools.align.source_priors import read_pairings
from uhdm_tools.core.errors import UserError
from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.align_state import AlignState
from uhdm_tools.dataset.digest_cache import DigestCache
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.identity import IdentityIndex, get_id_digest
from uhdm_tools.dataset.journal import Journal, JournalKind
from uhdm_tools.dataset.manifest import SPLITS, make_photo_id
from uhdm_tools.imaging.discovery import DiscoveredImages, find_images, find_sources

log = logging.getLogger(__name__)

_OWN_OUTPUTS = "uhdm outputs"


@dataclass(frozen=True)
class Inventory:
    """The inputs of one run. Paths are manifest paths."""

    captures: list[Capture]
    source_path_by_hash: dict[str, str]
    """The first of each set of identical files."""
    source_hash_by_path: dict[str, str]
    skipped: Counter[str]
    """The number of ignored files in `--captures`, by category."""
    output_paths: set[str]
    """The files in `--captures` that `restore` or `export` wrote."""
    state: AlignState
    """The remembered options, updated with those of this run."""
    identities: IdentityIndex


def scan_inventory(
    settings: AlignSettings,
    previous_state: AlignState,
    dataset: Dataset,
    digests: DigestCache,
    is_ready: Callable[[str], bool] | None = None,
) -> Inventory:
    """List and hash the photos and sources. `is_ready` takes a manifest path and excludes photos still being copied."""
    sources_directory = settings.sources or settings.dataset / previous_state.sources
    source_paths, photo_paths, journaled_paths, skipped = _list_files(settings, dataset, sources_directory)
    state = _update_state(previous_state, settings, dataset, sources_directory, photo_paths)
    pairings = _read_pairings(settings, state, dataset, photo_paths, source_paths)
    manifest_paths = dataset.to_manifest_paths([*source_paths, *photo_paths])
    for name in manifest_paths.values():
        if name.encode(errors="replace").decode() != name:
            raise UserError(f"The file name {name!a} is not valid Unicode, so the manifest cannot store it: rename it.")
    photo_paths = [path for path in photo_paths if is_ready is None or is_ready(manifest_paths[path])]

    rows, removed_ids = dataset.manifest.read_rows(), dataset.manifest.history.get_removed_ids()
    source_digests = digests.get_digests(manifest_paths[path] for path in source_paths)
    photo_digests = digests.get_digests(manifest_paths[path] for path in photo_paths)
    identities = IdentityIndex(dataset)
    identities.add_files(source_digests | photo_digests)
    identities.add_version1_rows(rows.values(), photo_digests)
    used_source_hashes = {row.source_hash for row in rows.values()}
    source_hashes = identities.resolve_digests(source_digests, used_source_hashes, is_source=True)
    photo_hashes = identities.resolve_digests(
        photo_digests, set(map(get_id_digest, [*rows, *removed_ids])), is_source=False
    )
    pair_digests = {digest for row in rows.values() for digest in row.pair_digests}

    captures: dict[str, Capture] = {}
    output_paths = set(dataset.to_manifest_paths(journaled_paths).values())
    for path in photo_paths:
        manifest_path = manifest_paths[path]
        if (digest := photo_digests.get(manifest_path)) is None:
            skipped["broken links"] += 1
        elif (row_id := make_photo_id(photo_hashes[manifest_path][1:])) in removed_ids:
            skipped["removed photos"] += 1
        elif identities.is_restored(digest) or (digest in pair_digests and row_id not in rows):
            skipped[_OWN_OUTPUTS] += 1
            output_paths.add(manifest_path)
        else:
            if row_id in captures:
                skipped["repeated photos"] += 1
                if row_id not in rows or rows[row_id].capture != manifest_path:  # A row stays with its own file.
                    continue
            directory_name = _get_screen_directory_name(path, settings.captures)
            captures[row_id] = Capture(
                row_id,
                manifest_path,
                state.options,
                screen_option=settings.screen,
                default_screen=state.screen if directory_name in ("", *state.screen_directories) else directory_name,
                paired_source_hash=source_hashes.get(manifest_paths[pairings[path]]) if path in pairings else None,
                file_digest=digest,
            )
    first_paths = {digest: path for path, digest in reversed(source_hashes.items())}
    source_path_by_hash = dict(reversed(first_paths.items()))
    return Inventory(
        list(captures.values()), source_path_by_hash, source_hashes, skipped, output_paths, state, identities
    )


def _list_files(
    settings: AlignSettings, dataset: Dataset, sources_directory: Path
) -> tuple[list[Path], list[Path], set[Path], Counter[str]]:
    """Return the sources, the photos, the journaled outputs, and the number of skipped files by category."""
    if not settings.captures.is_dir():
        raise UserError(f"--captures {settings.captures} is not a directory: check the path.")
    if settings.captures.resolve() == sources_directory.resolve():
        raise UserError(f"--captures and --sources are the same directory, {settings.captures}: store them separately.")
    managed_directories = [dataset.root / name for name in ("pairs", "report", *SPLITS)]
    source_paths = find_sources(sources_directory, exclude=[settings.captures, *managed_directories])
    discovered = find_images(settings.captures, exclude=[sources_directory, dataset.root, *managed_directories])
    output_paths = _find_journaled_files(discovered)
    photo_paths = [path for path in discovered.paths if path not in output_paths] if output_paths else discovered.paths
    skipped = discovered.skipped + Counter({_OWN_OUTPUTS: len(discovered.paths) - len(photo_paths)})
    if photo_paths or settings.watch:
        return source_paths, photo_paths, output_paths, skipped
    if skipped["videos"]:
        raise UserError(
            f"{settings.captures} has {format_count(skipped['videos'], 'video')} and no photos. Videos are not read: "
            "take still photos, or extract frames."
        )
    if skipped[_OWN_OUTPUTS]:
        raise UserError(f"{settings.captures} has only images that uhdm wrote: pass the original photos as --captures.")
    raise UserError(f"There are no photos in {settings.captures}: check --captures.")


def _find_journaled_files(discovered: DiscoveredImages) -> set[Path]:
    """Return the files that `export`, `report` and other commands wrote in the discovered directories."""
    journals = [Journal(directory, kind) for directory in discovered.names for kind in get_args(JournalKind)]
    return {
        journal.path.parent / name for journal in journals if journal.path.exists() for name in journal.read_entries()
    }


def _update_state(
    state: AlignState, settings: AlignSettings, dataset: Dataset, sources_directory: Path, photo_paths: Sequence[Path]
) -> AlignState:
    state = state._replace(
        sources=dataset.to_manifest_path(sources_directory), options=settings.override_options(state.options)
    )
    if settings.screen is not None:
        names = (
            {_get_screen_directory_name(path, settings.captures) for path in photo_paths} if settings.screen else set()
        )
        state = state._replace(screen=settings.screen, screen_directories=tuple(sorted(names - {""})))
    if settings.pairings is not None:
        pairings = dataset.to_manifest_path(settings.pairings)
        state = state._replace(pairings=pairings, pairings_captures=os.path.realpath(settings.captures))
    return state


def _read_pairings(
    settings: AlignSettings, state: AlignState, dataset: Dataset, photos: Sequence[Path], sources: Sequence[Path]
) -> Mapping[Path, Path]:
    """Read `--pairings`, or the file remembered for these `--captures` if it still exists and is valid."""
    if settings.pairings:
        return read_pairings(settings.pairings, photos, sources)
    if state.pairings_captures == os.path.realpath(settings.captures) and dataset.path(state.pairings).is_file():
        try:
            return read_pairings(dataset.path(state.pairings), photos, sources)
        except UserError as error:
            log.warning("The --pairings of an earlier run are not used: %s", error)
    return {}


def _get_screen_directory_name(photo_path: Path, captures_directory: Path) -> str:
    """Return the photo's top-level subdirectory, or "" if there is none or a camera named it."""
    directories = photo_path.parts[len(captures_directory.parts) : -1]
    name = directories[0] if directories else ""
    is_dcf_name = len(name) == 8 and name[:3].isdigit() and name[3:].isupper()  # Such as 100APPLE.
    return "" if is_dcf_name or name.upper() in ("DCIM", "CAMERA") else name
