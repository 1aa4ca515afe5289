"""`uhdm simulate`: render every capture of a plan, and store each photo with its annotation."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from uhdm_tools.capture.simulate.plan import CaptureSpec, plan_captures
from uhdm_tools.capture.simulate.render import render_photo
from uhdm_tools.capture.simulate.schema import format_plan
from uhdm_tools.capture.simulate.settings import SimulateSettings
from uhdm_tools.capture.simulate.truth import Annotation, get_annotation_path, write_annotation
from uhdm_tools.core.files import hash_file, write_bytes
from uhdm_tools.core.process_pool import WorkerCrash, run_jobs
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.imaging.discovery import find_sources
from uhdm_tools.imaging.errors import ImageReadError

log = logging.getLogger(__name__)

MEMORY_PER_WORKER = 900 * 2**20


@dataclass(frozen=True)
class SimulateSummary(Summary):
    """`photos` lists every photo of the plan that exists, including the `existing_count` from earlier runs."""

    sources: Path
    out: Path
    photos: tuple[Path, ...]
    fault_count: int
    existing_count: int
    failed_count: int

    @property
    def exit_code(self) -> int:
        return 1 if self.failed_count else 0

    def describe(self) -> str:
        counts = {"with a fault": self.fault_count, "already present": self.existing_count, "failed": self.failed_count}
        details = "".join(f", {count} {label}" for label, count in counts.items() if count)
        return f"Simulated photos in {self.out}: {len(self.photos)}{details}."

    def get_next_command(self) -> str:
        return f"uhdm align --captures {quote_shell_argument(self.out)} --sources {quote_shell_argument(self.sources)}"


def simulate_photos(settings: SimulateSettings) -> SimulateSummary:
    """Photograph the sources on simulated screens with simulated phones, and store the true geometry."""
    captures = plan_captures(settings, find_sources(settings.sources))
    return render_captures(captures, settings.sources, settings.out, settings.workers)


def render_captures(
    captures: Sequence[CaptureSpec], sources: Path, out: Path, workers: int | None = None
) -> SimulateSummary:
    """Render the missing photos into `out`.

    File names contain a digest of the plan and its sources, so a re-run resumes and another plan overwrites nothing.
    """
    plan_digest = _compute_plan_digest(captures)
    names = {
        capture: f"{capture.viewpoint.view.screen.name}/SIM_{plan_digest}_{capture.number:04}.jpg"
        for capture in captures
    }
    missing = [(capture, name) for capture, name in names.items() if not _is_complete(out, name)]
    write_capture = partial(_write_capture, sources, out)
    failed_count = 0
    for (capture, _), failure in run_jobs(
        write_capture, missing, label="simulate", workers=workers, memory_per_worker=MEMORY_PER_WORKER
    ):
        if failure is not None:
            log.warning(
                "Could not simulate a photo of %s: %s",
                capture.source.name,
                failure.reason if isinstance(failure, WorkerCrash) else failure,
            )
            failed_count += 1
            del names[capture]
    fault_count = sum(capture.fault is not None for capture in names)
    photos = tuple(out / name for name in names.values())
    return SimulateSummary(sources, out, photos, fault_count, len(captures) - len(missing), failed_count)


def _compute_plan_digest(captures: Sequence[CaptureSpec]) -> str:
    digests = {path: Path(hash_file(path)) for path in {capture.source for capture in captures}}
    by_content = [replace(capture, source=digests[capture.source], fades_to=None) for capture in captures]
    # Effects are not in the schema, so that a plan without them has the digest under which it was first stored.
    effects = "".join(effect for capture in captures for effect in capture.effects)
    return hashlib.sha256((format_plan(by_content) + effects).encode()).hexdigest()[:8]


def _is_complete(out: Path, name: str) -> bool:
    return (out / name).exists() and get_annotation_path(out, name).exists()


def _write_capture(sources: Path, out: Path, job: tuple[CaptureSpec, str]) -> str | None:
    """Write one photo and its annotation. Return the error message if a source is unreadable."""
    capture, name = job
    try:
        photo = render_photo(capture)
    except ImageReadError as error:
        return str(error)
    viewpoint = capture.viewpoint
    annotation = Annotation(
        photo=name,
        source=capture.source.relative_to(sources).as_posix(),
        camera=viewpoint.camera.model,
        viewpoint=viewpoint.number,
        framing=viewpoint.framing,
        moire=viewpoint.moire,
        view=viewpoint.view,
        placement=photo.placement,
        fault=photo.fault,
    )
    write_bytes(out / name, photo.jpeg)
    write_annotation(out, annotation)
    return None
