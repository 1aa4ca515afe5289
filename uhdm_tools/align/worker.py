"""The pipeline for one photo, which runs in a worker process: retrieve, register, check and save."""

import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from uhdm_tools.align.job import Capture, Job, Task
from uhdm_tools.align.pair_builder import build_pair, format_sentence, save_pair
from uhdm_tools.align.source_priors import SlideshowLog
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import GeometryRecord, read_record, write_record
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.pair_files import get_staging_area
from uhdm_tools.dataset.slideshow_log import LOG_DIRECTORY, read_slideshow_log
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_metadata, read_photo
from uhdm_tools.quality.aligned_pair import AlignedPair
from uhdm_tools.quality.checks import MIN_PAIR_SIZE
from uhdm_tools.quality.cross_fade_indexed import check_indexed_cross_fade
from uhdm_tools.quality.fault import Fault
from uhdm_tools.registration.coarse_to_fine import GOOD_CORRELATION
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.retrieval.cascade import RetrievalCascade
from uhdm_tools.retrieval.index import SourceIndex, open_index
from uhdm_tools.retrieval.mirror import find_mirrored_source
from uhdm_tools.retrieval.source_cache import SourceCache
from uhdm_tools.retrieval.verification import CLEAR_PEAK_RATIO

# Stored keys of `GeometryRecord.scores`, which are read back when a photo is reprocessed.
_MATCH_SCORE_KEY = "likeness"
_PEAK_RATIO_KEY = "lead"

_MAX_ASPECT_RATIO = 16  # The coarse pyramid levels of a more elongated photo have too few rows to register.
_MAX_WEAK_MATCH_ERROR_PX = 1.5
_AMBIGUOUS_MATCH_FAULT = Fault(
    "unmeasurable", "the pattern repeats, so the source or the position in it is ambiguous: inspect the pair"
)


class _Retrieval(NamedTuple):
    record: GeometryRecord
    """The candidates, and the match's coarse geometry and scores."""
    source_index: int | None = None
    runner_up_index: int | None = None
    """A near-duplicate of the source."""


def align_photo(job: Job) -> Row:
    """Process one photo and return its row. The pair's files are written, but the manifest is not.

    An error in the photo or its source becomes a failed row, so that it does not stop the batch.

    Raises:
        OSError: A failure that would also affect other photos, such as a full disk.
    """
    capture = job.task.capture
    row = Row(capture.id, capture=capture.manifest_path)
    try:
        return _run_pipeline(job, row)
    except ImageReadError as error:
        if error.path == job.dataset_directory / row.capture:
            return row.with_failure("unreadable", format_sentence(error.cause))
        return row.with_failure("crashed", f"The source {error.path.name} cannot be read: {error.cause}.")
    except OSError, UserError:
        raise
    except Exception as error:
        message = " ".join(str(error).split())
        return row.with_failure(
            "crashed", f"Alignment failed with an internal error ({type(error).__name__}: {message})."
        )


def _run_pipeline(job: Job, row: Row) -> Row:
    dataset = Dataset(job.dataset_directory)
    index = open_index(job.index_directory)
    source_cache = SourceCache(dataset, index)
    slideshow = _load_slideshow_log(dataset)
    capture = job.task.capture
    photo_path = dataset.path(capture.manifest_path)
    metadata, photo = read_metadata(photo_path), MultiscaleImage(read_photo(photo_path))
    row = row._replace(camera=metadata.camera)
    if min(photo.size) < MIN_PAIR_SIZE:
        width, height = photo.size
        reason = f"The image is {width} x {height} px, below the minimum of {MIN_PAIR_SIZE} px: remove it."
        return row.with_failure("small", reason)
    if max(photo.size) > _MAX_ASPECT_RATIO * min(photo.size):
        width, height = photo.size
        reason = f"The image is {width} x {height} px, over the maximum aspect ratio of {_MAX_ASPECT_RATIO}: crop it."
        return row.with_failure("small", reason)

    record, source_index, runner_up_index = _retrieve_source(job.task, dataset, index, photo, slideshow)
    pair = None
    if source_index is not None and record.initial_geometry:
        display_size = capture.resolve_screen(index.paths[source_index], slideshow).resolution
        initial_geometry = Geometry.from_json(record.initial_geometry)
        pair = build_pair(photo, source_cache.get_rgb(source_index), initial_geometry, capture.options, display_size)
    if source_index is None or pair is None or not _is_match_confirmed(record, pair):
        write_record(get_staging_area(dataset), capture.id, GeometryRecord(candidates=record.candidates))
        return row.with_failure("no-source", _describe_missing_source(capture, photo, index))

    near_duplicate = None if runner_up_index is None else (runner_up_index, source_cache.get_gray(runner_up_index))
    pair = check_indexed_cross_fade(pair, photo, index, source_index, near_duplicate)
    if record.scores.get(_PEAK_RATIO_KEY, math.inf) < CLEAR_PEAK_RATIO:
        pair = replace(pair, faults=[*pair.faults, _AMBIGUOUS_MATCH_FAULT])
    row = row._replace(
        source=index.paths[source_index],
        source_hash=index.hashes[source_index],
        content=index.get_entry(source_index).content,
    )
    return save_pair(get_staging_area(dataset), row, pair, record, photo_path, metadata, capture.options)


def _retrieve_source(
    task: Task,
    dataset: Dataset,
    index: SourceIndex,
    photo: MultiscaleImage,
    slideshow: SlideshowLog,
) -> _Retrieval:
    capture = task.capture
    record = read_record(dataset, capture.id) if task.known_source_hash else None
    # An earlier release decoded a raw photo without its default crop, so the stored geometry may not apply.
    if record and record.initial_geometry and Geometry.from_json(record.initial_geometry).photo_size == photo.size:
        return _Retrieval(record, index.index_by_hash[str(task.known_source_hash)])

    if required_hash := task.known_source_hash or capture.paired_source_hash:
        priors = [index.index_by_hash[required_hash]]
    else:
        logged_paths = [] if capture.capture_time is None else slideshow.list_sources_near(capture.capture_time)
        priors = [index.paths.index(path) for path in logged_paths if path in index.paths]
    cascade = RetrievalCascade(photo, index, priors, is_restricted_to_priors=bool(required_hash))
    if task.neighbor_ids is None:
        match = cascade.search_by_content()
    else:
        neighbors = (read_record(dataset, row_id) for row_id in task.neighbor_ids)
        poses = [Geometry.from_json(neighbor.geometry) for neighbor in neighbors if neighbor and neighbor.geometry]
        match = cascade.search_from_neighbors(poses)

    candidates = [index.paths[candidate_index] for candidate_index in cascade.list_candidates()]
    if match is None:
        return _Retrieval(GeometryRecord(candidates=candidates))
    scores = {_MATCH_SCORE_KEY: match.match_score}
    if math.isfinite(match.peak_ratio):
        scores[_PEAK_RATIO_KEY] = match.peak_ratio
    record = GeometryRecord(candidates=candidates, initial_geometry=match.geometry.as_json(), scores=scores)
    return _Retrieval(record, match.source, cascade.runner_up)


def _is_match_confirmed(record: GeometryRecord, pair: AlignedPair) -> bool:
    """Accept a match with a low score only if its pair has no fault, other than a slight misalignment."""
    if record.is_manual or record.scores[_MATCH_SCORE_KEY] >= GOOD_CORRELATION:
        return True
    is_nearly_aligned = pair.error_px is not None and pair.error_px < _MAX_WEAK_MATCH_ERROR_PX
    return all(fault.code == "misaligned" and is_nearly_aligned for fault in pair.faults)


def _describe_missing_source(capture: Capture, photo: MultiscaleImage, index: SourceIndex) -> str:
    if (source_index := find_mirrored_source(photo, index)) is not None:
        name = Path(index.paths[source_index]).name
        return f"The photo is a mirror image of {name}, as front cameras save it: flip it, or use the rear camera."
    manual_hint = "register it manually with `uhdm review --web`"
    if not capture.paired_source_hash:
        return f"No source matches the photo: add its source, retake it, or {manual_hint}."
    name = Path(index.paths[index.index_by_hash[capture.paired_source_hash]]).name
    return f"The photo does not match {name}, its source in --pairings: correct that row, or {manual_hint}."


def _load_slideshow_log(dataset: Dataset) -> SlideshowLog:
    """Return the log, parsed again only if the names or sizes of its files have changed."""
    paths = sorted((dataset.root / LOG_DIRECTORY).glob("*.jsonl"))
    return _read_cached_slideshow_log(dataset.root, tuple((path.name, path.stat().st_size) for path in paths))


@lru_cache(maxsize=1)
def _read_cached_slideshow_log(dataset_directory: Path, _cache_key: object) -> SlideshowLog:
    return SlideshowLog(read_slideshow_log(Dataset(dataset_directory)))
