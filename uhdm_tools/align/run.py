"""`uhdm align`: plan the outdated photos, process them in worker processes, and update the manifest."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NoReturn

from uhdm_tools.align.inventory import scan_inventory
from uhdm_tools.align.job import Job, Task, has_uncertain_source
from uhdm_tools.align.planner import TRANSIENT_FAULTS, Planner
from uhdm_tools.align.settings import AlignSettings
from uhdm_tools.align.source_priors import SlideshowLog
from uhdm_tools.align.summary import AlignSummary
from uhdm_tools.align.watcher import FileWatcher
from uhdm_tools.core.errors import UserError
from uhdm_tools.core.process_pool import WorkerCrash, WorkerPool
from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.align_state import AlignState, read_align_state, write_align_state
from uhdm_tools.dataset.batch_writer import BatchWriter
from uhdm_tools.dataset.digest_cache import DigestCache
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.database import describe_command
from uhdm_tools.dataset.identical_sources import write_identical_sources
from uhdm_tools.dataset.locks import lock_pair_files
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.slideshow_log import read_slideshow_log

log = logging.getLogger(__name__)

_WORKER_BYTES_PER_PIXEL = 20
_POLL_INTERVAL_SECONDS = 1.0


def align_photos(settings: AlignSettings) -> AlignSummary:
    """Pair every photo in `settings.captures` with its source. With `settings.watch`, run until interrupted."""
    dataset = Dataset(settings.dataset)
    digests = DigestCache(dataset)
    with WorkerPool(settings.workers, scheduler=settings.scheduler) as pool:
        if settings.watch:
            _watch_captures(settings, dataset, digests, pool)
        return _AlignRun(settings, dataset, digests, pool).process_photos()


def _watch_captures(settings: AlignSettings, dataset: Dataset, digests: DigestCache, pool: WorkerPool) -> NoReturn:
    watcher = FileWatcher(digests)
    summary = None
    processed_ids: set[str] = set()
    rejected_reasons: dict[str, str] = {}
    total_seconds = 0.0
    log.info("Watching %s. Press Ctrl-C to stop.", settings.captures)
    try:
        while True:
            run = _AlignRun(settings, dataset, digests, pool, watcher, rejected_reasons)
            summary = run.process_photos()
            if run.processed_ids:
                log.info("%s", summary.describe_progress(run.processed_ids))
                processed_ids |= run.processed_ids
                total_seconds += summary.seconds
            time.sleep(_POLL_INTERVAL_SECONDS)
    except KeyboardInterrupt:
        if summary and summary.rows:
            processed_count = sum(row.id in processed_ids for row in summary.rows)
            log.info("\n%s", replace(summary, processed_count=processed_count, seconds=total_seconds))
        raise


@dataclass
class _AlignRun:
    """One pass over the photos. `--watch` makes one per poll."""

    settings: AlignSettings
    dataset: Dataset
    digests: DigestCache
    pool: WorkerPool
    watcher: FileWatcher | None = None
    rejected_reasons: dict[str, str] = field(default_factory=dict)
    """By ID, why an attempt to redo a finished pair was rejected. `--watch` does not repeat these attempts."""
    processed_ids: set[str] = field(default_factory=set)
    _index_directory: Path | None = None

    def process_photos(self) -> AlignSummary:
        start_time = time.monotonic()
        dataset = self.dataset
        dataset.manifest.read_rows()  # Reports an invalid manifest before any long computation.
        is_ready = self.watcher.is_ready if self.watcher else None
        previous_state = read_align_state(dataset)
        inventory = scan_inventory(self.settings, previous_state, dataset, self.digests, is_ready)
        with lock_pair_files(dataset):
            slideshow = SlideshowLog(read_slideshow_log(dataset))
            planner = Planner(self.settings, dataset, inventory, self.digests, slideshow)
            try:
                old_rows = self._update_rows(planner, previous_state)
                self._run_phases(planner, old_rows)
                rows = dataset.manifest.read_rows()
                changed_sources, missing_sources = planner.find_unavailable_sources(rows)
                not_redone = self._describe_pairs_not_redone(planner, rows)
            finally:
                self.digests.save()
        return AlignSummary(
            self.settings,
            [rows[capture.id] for capture in inventory.captures if capture.id in rows],
            len(self.processed_ids),
            inventory.skipped,
            time.monotonic() - start_time,
            redone_count=sum(row_id in old_rows and old_rows[row_id].has_pair for row_id in self.processed_ids),
            not_redone=not_redone,
            changed_sources=changed_sources,
            missing_sources=missing_sources,
        )

    @cached_property
    def _command(self) -> str:
        return describe_command("align", self.settings)

    def _update_rows(self, planner: Planner, previous_state: AlignState) -> Mapping[str, Row]:
        """Store what needs no alignment: identities, moved files and options. Return the rows."""
        inventory = planner.inventory
        captures = {capture.id: capture for capture in inventory.captures}
        inventory.identities.save()
        with self.dataset.manifest.edit(self._command) as rows:
            for row_id, row in rows.items():
                capture = captures.get(row_id)
                if capture and row.origin:
                    raise UserError(f"{row.capture} belongs to an imported pair: align into another --dataset.")
                migrated_row = planner.migrate_row(capture, row, previous_state.options)
                rows[row_id] = planner.update_paths(capture, migrated_row) if capture else migrated_row
        write_align_state(self.dataset, inventory.state)
        write_identical_sources(self.dataset, inventory.source_hash_by_path)
        return rows

    def _run_phases(self, planner: Planner, old_rows: Mapping[str, Row]) -> None:
        manifest = self.dataset.manifest
        tasks = planner.plan_outdated(old_rows)
        if any(task.capture.id not in self.rejected_reasons for task in tasks):
            self._index_directory = self._build_index(planner)
            # The plan depends on which sources are readable, which is known only now.
            tasks = [task for task in planner.plan_outdated(old_rows) if task.capture.id not in self.rejected_reasons]
            self._log_redo_count(planner, tasks, old_rows)
            self._run_tasks(planner, tasks, "Aligning")
        self._run_tasks(planner, planner.plan_unmatched(manifest.read_rows()), "Retrying unmatched photos")
        new_ids = {row_id for row_id in self.processed_ids if not (row_id in old_rows and old_rows[row_id].has_pair)}
        if new_ids and planner.slideshow.intervals:
            # The cameras' clock offsets are now known, and they determine the screen that each photo shows.
            self._update_screen_names(planner, new_ids)
            tasks = planner.plan_screen_resolutions(manifest.read_rows(), new_ids)
            self._run_tasks(planner, tasks, "Applying screen resolutions")
        if self.processed_ids:
            self._prune_and_sort_rows(planner)

    def _log_redo_count(self, planner: Planner, tasks: list[Task], rows: Mapping[str, Row]) -> None:
        redo_count = sum(
            bool(task.capture.paired_source_hash) or planner.has_other_options(task.capture, row)
            for task in tasks
            if (row := rows.get(task.capture.id)) and row.has_pair
        )
        if redo_count:
            log.info("%s redoes %s.", self.settings.describe_pair_options(), format_count(redo_count, "finished pair"))

    def _update_screen_names(self, planner: Planner, new_ids: set[str]) -> None:
        captures = planner.list_captures(self.dataset.manifest.read_rows())
        with self.dataset.manifest.edit(self._command) as rows:
            for capture in captures:
                if (
                    capture.id in new_ids
                    and (row := rows.get(capture.id))
                    and row.screen in ("", capture.default_screen)
                ):
                    rows[row.id] = row._replace(screen=capture.resolve_screen(row.source, planner.slideshow).name)

    def _prune_and_sort_rows(self, planner: Planner) -> None:
        """Delete the rows of unreadable files that have since been replaced, and sort the rows by photo path."""
        current_ids = {capture.manifest_path: capture.id for capture in planner.inventory.captures}
        with self.dataset.manifest.edit(self._command) as rows:
            for row in list(rows.values()):
                if row.fault == "unreadable" and current_ids.get(row.capture, row.id) != row.id:
                    del rows[row.id]
            for row in sorted(rows.values(), key=lambda row: (row.capture, row.id)):
                rows[row.id] = rows.pop(row.id)

    def _describe_pairs_not_redone(self, planner: Planner, rows: Mapping[str, Row]) -> dict[str, str]:
        """Return, by photo path, why a pair that is corrupt or has other options than the explicit ones was left."""
        reasons = {rows[row_id].capture: reason for row_id, reason in self.rejected_reasons.items() if row_id in rows}
        source_hashes = planner.inventory.source_path_by_hash
        orphans = [
            (capture, row)
            for capture in planner.inventory.captures
            if (row := rows.get(capture.id)) and row.has_pair and row.source_hash not in source_hashes
        ]
        corrupt_ids = planner.find_corrupt_pairs({row.id: row for _, row in orphans})
        for capture, row in orphans:
            if row.id in corrupt_ids or planner.has_other_options(capture, row):
                reasons.setdefault(row.capture, f"The image that it shows, {row.source}, is no longer in --sources.")
        return reasons

    def _run_tasks(self, planner: Planner, tasks: list[Task], label: str) -> None:
        if not tasks:
            return
        self._index_directory = self._index_directory or self._build_index(planner)
        self._reserve_memory(task.capture.manifest_path for task in tasks)
        jobs = [Job(self.dataset.root, self._index_directory, task) for task in tasks]
        old_rows = self.dataset.manifest.read_rows()
        searched_inputs = {}
        with BatchWriter(self.dataset, self._command, on_saved=self._record_saved_row) as writer:
            for job, result in self.pool.run(_align_photo, jobs, label):
                row = _complete_row(planner, job.task, result)
                old_row = old_rows.get(row.id)
                if self.watcher and not self.watcher.accept_row(row):
                    continue
                if old_row is None or _is_improvement(job.task, old_row, row):
                    writer.add_row(row)
                elif job.task.known_source_hash or (job.task.capture.paired_source_hash and old_row.has_pair):
                    self.rejected_reasons[row.id] = row.reason
                elif old_row.has_pair and row.fault not in TRANSIENT_FAULTS:
                    searched_inputs[row.id] = planner.compute_inputs(job.task, old_row)
        if searched_inputs:
            with self.dataset.manifest.edit(self._command) as rows:
                rows.update(
                    {key: rows[key]._replace(inputs=searched_inputs[key]) for key in searched_inputs if key in rows}
                )

    def _record_saved_row(self, row: Row) -> None:
        self.processed_ids.add(row.id)
        if row.has_pair:
            for manifest_path, digest in zip((row.moire, row.gt), row.pair_digests, strict=True):
                self.digests.record_digest(manifest_path, digest)

    def _reserve_memory(self, manifest_paths: Iterable[str]) -> None:
        """Size the pool for the largest file: a 200 MP photo needs several times a worker's default memory."""
        from uhdm_tools.imaging.errors import MAX_PIXELS, ImageReadError
        from uhdm_tools.imaging.read import read_metadata

        if largest_path := max(manifest_paths, key=lambda path: self.digests.get_stat_key(path) or [], default=None):
            with suppress(ImageReadError):
                metadata = read_metadata(self.dataset.path(largest_path))
                self.pool.reserve_memory(_WORKER_BYTES_PER_PIXEL * min(metadata.width * metadata.height, MAX_PIXELS))

    def _build_index(self, planner: Planner) -> Path:
        """Index the sources that have no cached entry, and return the directory of the index of all readable ones."""
        from uhdm_tools.retrieval.index import INDEX_DIRECTORY, build_index, get_entry_path

        cache_directory = self.dataset.cache_dir / INDEX_DIRECTORY
        sources = planner.inventory.source_path_by_hash.copy()
        jobs = [
            (source_hash, self.dataset.path(manifest_path), entry_path)
            for source_hash, manifest_path in sources.items()
            if not (entry_path := get_entry_path(cache_directory, source_hash)).exists()
        ]
        self._reserve_memory(sources[source_hash] for source_hash, _, _ in jobs)
        for (source_hash, path, _), error in self.pool.run(_index_source, jobs, "Indexing sources"):
            if error is not None:
                log.warning(
                    "Skipped the source %s: %s.", path, error.reason if isinstance(error, WorkerCrash) else error
                )
                del sources[source_hash]
        if not sources:
            raise UserError("None of the sources can be read: replace them, or pass another directory as --sources.")
        planner.set_searched_sources(sources)
        return build_index(cache_directory, sources)


def _complete_row(planner: Planner, task: Task, result: Row | WorkerCrash) -> Row:
    """Convert a worker crash to a failed row, and add the columns that the main process computes."""
    capture = task.capture
    if isinstance(result, WorkerCrash):
        reason = f"Alignment failed because {result.reason}: run `uhdm align` again with fewer --workers."
        result = Row(capture.id, capture=capture.manifest_path).with_failure("crashed", reason)
    screen = capture.resolve_screen(result.source, planner.slideshow)
    options = capture.options._replace(screen_resolution=screen.resolution).format_cell() if result.has_pair else ""
    return result._replace(inputs=planner.compute_inputs(task, result), screen=screen.name, align_options=options)


def _is_improvement(task: Task, old_row: Row, new_row: Row) -> bool:
    """Return whether `new_row` should replace `old_row`. A finished pair gets another source only if it is certain."""
    if not old_row.has_pair:
        return new_row.has_pair or (new_row.fault, new_row.inputs) != (old_row.fault, old_row.inputs)
    if not new_row.has_pair or task.known_source_hash:
        return new_row.has_pair
    is_requested = (
        bool(task.capture.paired_source_hash) and has_uncertain_source(old_row) and old_row.status == "review"
    )
    return new_row.source_hash != old_row.source_hash and (is_requested or not has_uncertain_source(new_row))


# The worker entry points import lazily, so that the main process does not load the registration modules.
def _align_photo(job: Job) -> Row:
    from uhdm_tools.align.worker import align_photo

    _limit_to_one_thread()
    return align_photo(job)


def _index_source(job: tuple[str, Path, Path]) -> str | None:
    from uhdm_tools.retrieval.index import write_index_entry

    _limit_to_one_thread()
    _, source_path, entry_path = job
    return write_index_entry(source_path, entry_path)


@cache
def _limit_to_one_thread() -> None:
    """Make results reproducible, also on Dask workers: the thread count changes the order of floating-point sums."""
    import cv2
    from threadpoolctl import threadpool_limits

    cv2.setNumThreads(1)
    threadpool_limits(1)
