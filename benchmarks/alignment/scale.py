"""`uhdm align` at the size of a real dataset. The exit status is 1 if a target is missed.

    python -m benchmarks.alignment.scale sources --photographs WALLPAPERS [--count 5000] [--work DIRECTORY]
    python -m benchmarks.alignment.scale rerun [--count 5000] [--work DIRECTORY]

`sources` aligns one session among 50 sources and again among COUNT, half of them documents. `rerun` times a second run
over COUNT finished small photos. With --work, the generated files are reused.
"""

import argparse
import struct
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from benchmarks.alignment.capture_session import SessionSpec, add_session_options, get_or_create_session
from benchmarks.alignment.evaluator import (
    PhotoEvaluation,
    check_accuracy_targets,
    compute_median_error,
    evaluate_dataset,
    print_photos,
)
from benchmarks.alignment.scenes import render_dead_leaves
from benchmarks.measure import Cost, Target, print_table, print_targets, run_uhdm
from uhdm_tools.capture.simulate.run import simulate_photos
from uhdm_tools.capture.simulate.settings import SimulateSettings
from uhdm_tools.core.files import hash_file, write_bytes
from uhdm_tools.core.process_pool import run_jobs
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row, make_photo_id
from uhdm_tools.documents.pages import GeneratedPage
from uhdm_tools.documents.run import write_page
from uhdm_tools.documents.settings import PageKind
from uhdm_tools.imaging.discovery import find_sources
from uhdm_tools.imaging.write import write_image

BASELINE_SOURCE_COUNT = 50
ADDED_SOURCE_COUNT = 10
DISTRACTOR_SIZE = 960, 540
DISTRACTOR_SEED = 10**7  # Above any session's seed, so that no distractor duplicates a session's page.


class ScaleResult(NamedTuple):
    source_count: int
    indexing: Cost
    aligning: Cost
    updating: Cost
    evaluations: list[PhotoEvaluation]


def _write_distractor(directory: Path, index: int) -> Path:
    """Write a document for an odd `index`, and a dead-leaves image for an even one."""
    if index % 2:
        kinds = get_args(PageKind)
        page = GeneratedPage(kinds[index % len(kinds)], DISTRACTOR_SEED, index, DISTRACTOR_SIZE)
        path = directory / f"{page.name}.png"
        if not path.exists():
            write_page(page, directory, DISTRACTOR_SIZE)
    elif not (path := directory / f"leaves-{index}.jpg").exists():
        write_image(path, render_dead_leaves(np.random.default_rng(index), DISTRACTOR_SIZE), quality=90)
    return path


def write_distractors(directory: Path, count: int) -> list[Path]:
    paths = dict(run_jobs(partial(_write_distractor, directory), range(count), label="Writing distractors"))
    return [Path(str(paths[index])) for index in range(count)]


def _link_files(files: list[Path], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for file in files:
        (directory / file.name).hardlink_to(file)


def align_with_distractors(
    session: Path, distractors: list[Path], added: list[Path], output_directory: Path
) -> ScaleResult:
    """Time indexing, aligning and updating. Indexing and updating each run on one photo from outside the session."""
    dataset = Dataset(output_directory / "dataset")
    sources = [*find_sources(session / "sources"), *distractors]
    _link_files(sources, dataset.sources_dir)
    single_photo_settings = SimulateSettings(
        sources=session / "sources" / "photograph", out=output_directory / "one", count=1, scale=0.25
    )
    simulate_photos(single_photo_settings)
    align = partial(run_uhdm, "align", "--dataset", dataset.root, "--captures")
    indexing, aligning = align(single_photo_settings.out), align(session / "photos")
    evaluations = evaluate_dataset(session, dataset.root)
    _link_files(added, dataset.sources_dir)
    simulate_photos(replace(single_photo_settings, seed=1))
    return ScaleResult(len(sources), indexing, aligning, align(single_photo_settings.out), evaluations)


def benchmark_source_count(work_directory: Path, spec: SessionSpec, count: int) -> list[Target]:
    session = get_or_create_session(work_directory, spec)
    session_source_count = len(find_sources(session / "sources"))
    distractors = write_distractors(work_directory / "extra", max(count - session_source_count, 0) + ADDED_SOURCE_COUNT)
    baseline, large = results = [
        align_with_distractors(
            session,
            distractors[: max(total - session_source_count, 0)],
            distractors[-ADDED_SOURCE_COUNT:],
            Path(tempfile.mkdtemp(dir=work_directory)),
        )
        for total in (BASELINE_SOURCE_COUNT, count)
    ]
    print(f"--seed {spec.seed}: {len(large.evaluations)} simulated hand-held photos\n")
    print_photos(photo for photo in large.evaluations if not photo.meets_targets)
    print_table(
        (
            "sources",
            "index, s",
            f"add {ADDED_SOURCE_COUNT}, s",
            "s per photo",
            "peak MB",
            "kept",
            "median pair: mean / p95",
        ),
        [
            (
                result.source_count,
                f"{result.indexing.seconds:.1f}",
                f"{result.updating.seconds:.1f}",
                f"{result.aligning.seconds / len(result.evaluations):.2f}",
                f"{result.aligning.peak_mb:.0f}",
                sum(photo.row.is_kept for photo in result.evaluations),
                "{:.3f} / {:.3f}".format(
                    *compute_median_error(photo.error for photo in result.evaluations if not photo.injected_fault)
                ),
            )
            for result in results
        ],
    )
    slowdown, update_ratio = (
        large.aligning.seconds / baseline.aligning.seconds,
        large.updating.seconds / large.indexing.seconds,
    )
    return [
        *check_accuracy_targets(large.evaluations),
        Target(
            f"Time per photo against {baseline.source_count} sources",
            "within 1.5x",
            f"{slowdown:.2f}x",
            slowdown <= 1.5,
        ),
        Target(
            f"Adding {ADDED_SOURCE_COUNT} sources",
            "under a tenth of indexing all",
            f"{update_ratio:.1%}",
            update_ratio < 0.1,
        ),
    ]


def benchmark_rerun(work_directory: Path, count: int) -> list[Target]:
    """Align a few photos, and duplicate them with their rows and pairs. A JPEG comment gives each copy a new ID."""
    directory = Path(tempfile.mkdtemp(dir=work_directory))
    dataset, photos = Dataset(directory / "dataset"), directory / "photos"
    write_distractors(dataset.sources_dir, 20)
    simulate_photos(SimulateSettings(sources=dataset.sources_dir, out=photos, hand_held=True, scale=0.25))
    align = partial(run_uhdm, "align", "--captures", photos, "--dataset", dataset.root)
    align()
    originals = dataset.kept()
    with dataset.manifest.edit() as rows:
        for index in range(count - len(rows)):
            copy = _duplicate_pair(dataset, originals[index % len(originals)], index)
            rows[copy.id] = copy
    align()  # Caches the digests of the copies, as a run that had aligned them would have.
    last_write_time = max(path.stat().st_mtime for path in dataset.pairs_dir.iterdir())
    seconds = align().seconds
    is_unchanged = last_write_time == max(path.stat().st_mtime for path in dataset.pairs_dir.iterdir())
    is_met = seconds < 5 and is_unchanged and len(dataset.manifest.read_rows()) == count
    return [Target(f"Re-run over {count} finished photos", "under 5 s", f"{seconds:.2f} s", is_met)]


def _duplicate_pair(dataset: Dataset, row: Row, index: int) -> Row:
    jpeg, path = Path(row.capture).read_bytes(), Path(row.capture).with_name(f"IMG_{index:05}.jpg")
    write_bytes(path, jpeg[:2] + struct.pack(">HHI", 0xFFFE, 6, index) + jpeg[2:])
    new_id = make_photo_id(hash_file(path))
    for manifest_path in (row.moire, row.gt, dataset.to_manifest_path(dataset.get_record_path(row.id))):
        dataset.path(manifest_path.replace(row.id, new_id)).hardlink_to(dataset.path(manifest_path))
    moire, gt = (manifest_path.replace(row.id, new_id) for manifest_path in (row.moire, row.gt))
    return row._replace(id=new_id, capture=dataset.to_manifest_path(path), moire=moire, gt=gt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="part", required=True)
    for name in ("sources", "rerun"):
        subparser = subparsers.add_parser(name)
        subparser.add_argument("--count", type=int, default=5000)
        subparser.add_argument("--work", type=Path)
    add_session_options(subparsers.choices["sources"], fault_free_count=40, faulty_count=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = options.work or Path(temporary_directory)
        if options.part == "rerun":
            targets = benchmark_rerun(work_directory, options.count)
        else:
            spec = SessionSpec(
                options.photographs, options.seed, True, options.fault_free_count, options.faulty_count, options.scale
            )
            targets = benchmark_source_count(work_directory, spec, options.count)
    sys.exit(not print_targets(targets))


if __name__ == "__main__":
    main()
