"""`uhdm import`: add an external dataset in place, measure its misalignment, and optionally correct it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.process_pool import WorkerCrash, run_jobs
from uhdm_tools.dataset.batch_writer import BatchWriter
from uhdm_tools.dataset.digest_cache import DigestCache
from uhdm_tools.dataset.directory import Dataset, is_managed_path
from uhdm_tools.dataset.external_layouts import read_external_dataset
from uhdm_tools.dataset.history.database import describe_command
from uhdm_tools.dataset.locks import get_split_lock, lock_pair_files
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.importing.rows import (
    REALIGN_ATTEMPTED,
    find_moved_splits,
    find_up_to_date_ids,
    make_external_rows,
    update_paths,
)
from uhdm_tools.importing.settings import ImportSettings
from uhdm_tools.importing.summary import ImportSummary
from uhdm_tools.splitting.links import assign_numbers, write_links
from uhdm_tools.splitting.source_groups import describe_leak, find_leaks, group_sources


class _ImportJob(NamedTuple):
    dataset_directory: Path
    row: Row
    realign: bool


def import_dataset(settings: ImportSettings) -> ImportSummary:
    """Add an external dataset's pairs to the manifest, with their splits. A re-run processes only what has changed."""
    dataset = Dataset(settings.dataset)
    for directory in filter(None, (settings.folder, settings.gt)):
        if is_managed_path(dataset, directory):
            raise UserError(f"--dataset {settings.dataset} overlaps the files in {directory}: pass a new directory.")
        if Dataset(directory).manifest.path.exists():
            raise UserError(f"{directory} is already a dataset: pass it to the other commands as --dataset.")
    external = read_external_dataset(settings.folder, settings.gt, exclude=[dataset.root])
    dataset.manifest.read_rows()  # Reports an invalid manifest before any long computation.
    command = describe_command("import", settings)
    with lock_pair_files(dataset):
        digests = DigestCache(dataset)
        try:
            external_rows = make_external_rows(dataset, external, digests, dataset.manifest.read_rows())
            moved_ids = _update_moved_rows(dataset, external_rows, command)
            jobs = _plan_jobs(dataset, external_rows, digests, settings.realign)
            failed_rows = _import_pairs(dataset, jobs, settings.workers, command)
        finally:
            digests.save()
        _finalize_split(dataset, [row for row in external_rows if row.id not in failed_rows], command)

    kept_rows, manifest_rows = dataset.kept(), dataset.manifest.read_rows()
    split_count = len({row.split for row in kept_rows} - {""})
    leaks = find_leaks(kept_rows, group_sources(dataset, kept_rows)) if split_count > 1 else []
    rows = [
        row
        for external_row in external_rows
        if (row := failed_rows.get(external_row.id) or manifest_rows.get(external_row.id))
    ]
    photo_paths = {row.capture for row in rows}
    return ImportSummary(
        layout=external.layout,
        rows=rows,
        unpaired=external.unpaired,
        leaks=list(map(describe_leak, leaks)),
        moved=[f"{row.capture}: {row.split}" for row in external_rows if row.id in moved_ids],
        reassigned=[
            f"{row.capture}: {manifest_rows[row.id].split or 'no split'}"
            for row in external_rows
            if row.id in manifest_rows and row.split not in ("", manifest_rows[row.id].split)
        ],
        other_pair_count=sum(row.capture not in photo_paths for row in kept_rows),
        settings=settings,
    )


def _update_moved_rows(dataset: Dataset, external_rows: Sequence[Row], command: str) -> set[str]:
    """Record the paths of files that have moved, and return the IDs of the rows whose split has followed."""
    with dataset.manifest.edit(command) as rows:
        new_splits = find_moved_splits(dataset, rows, external_rows)
        rows.update({row.id: update_paths(rows[row.id], row) for row in external_rows if row.id in rows})
        rows.update({row_id: rows[row_id]._replace(split=split) for row_id, split in new_splits.items()})
    return set(new_splits)


def _plan_jobs(dataset: Dataset, external_rows: Sequence[Row], digests: DigestCache, realign: bool) -> list[_ImportJob]:
    """Return a job for each pair that is not up to date."""
    rows = dataset.manifest.read_rows()
    up_to_date_ids = find_up_to_date_ids(rows, external_rows, digests, realign)
    # A run without --realign never reverts a realignment.
    realigned_ids = {row.id for row in rows.values() if row.inputs == REALIGN_ATTEMPTED}
    return [
        _ImportJob(dataset.root, row, realign or row.id in realigned_ids)
        for row in external_rows
        if row.id not in up_to_date_ids
    ]


def _import_pairs(dataset: Dataset, jobs: list[_ImportJob], worker_count: int | None, command: str) -> dict[str, Row]:
    """Run `jobs`. Return by ID the failures that are not saved, because the file belongs to a finished pair."""
    finished_paths = {row.capture for row in dataset.manifest.read_rows().values() if row.has_pair}
    failed_rows = {}
    with BatchWriter(dataset, command) as writer:
        for job, result in run_jobs(_import_pair, jobs, label="Importing", workers=worker_count):
            if isinstance(result, WorkerCrash):
                result = job.row.with_failure("crashed", f"Import failed because {result.reason}: run it again.")
            if not result.has_pair and result.capture in finished_paths:
                failed_rows[result.id] = result
            else:
                writer.add_row(result)
    return failed_rows


def _import_pair(job: _ImportJob) -> Row:
    from uhdm_tools.importing.worker import import_pair  # Only workers load the registration modules.

    return import_pair(*job)


def _finalize_split(dataset: Dataset, external_rows: Sequence[Row], command: str) -> None:
    """Delete the rows of replaced files, restore the external order, number the rows and write the split's links."""
    current_ids = {row.capture: row.id for row in external_rows}
    with get_split_lock(dataset):
        with dataset.manifest.edit(command) as rows:
            for row in list(rows.values()):
                if row.origin and current_ids.get(row.capture, row.id) != row.id:
                    del rows[row.id]
            for row_id in current_ids.values():
                if row_id in rows:
                    rows[row_id] = rows.pop(row_id)
            assign_numbers(rows)
        write_links(dataset, rows.values())
