"""`uhdm restore`: remove moiré from photos."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import hash_file, write_bytes
from uhdm_tools.core.prefetch import prefetch
from uhdm_tools.core.progress import create_progress_bar
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count
from uhdm_tools.imaging.discovery import find_images
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.jpeg import encode_jpeg
from uhdm_tools.imaging.png import encode_png
from uhdm_tools.imaging.provenance import RestoreTag, read_restore_tag
from uhdm_tools.imaging.read import read_photo, read_rgb_profile
from uhdm_tools.inference.settings import RestoreSettings
from uhdm_tools.loading.color_space import OutputColorSpace, get_output_color_space
from uhdm_tools.models.bundled import resolve_checkpoint_path
from uhdm_tools.models.catalog import get_model_name
from uhdm_tools.models.checkpoint import load_checkpoint
from uhdm_tools.models.restorer import APPROXIMATE_NOTE, Restorer
from uhdm_tools.models.user_network import hash_user_code
from uhdm_tools.runtime.device import get_codec_thread_count, get_precision_name, select_device, select_dtype
from uhdm_tools.runtime.out_of_memory import InsufficientMemoryError

log = logging.getLogger(__name__)

_DIGEST_LENGTH = 16
_EARLIER_OUTPUTS = "earlier outputs"


@dataclass
class RestoreSummary(Summary):
    """The result of `restore_photos`.

    Attributes:
        out: The output file or directory; None if the outputs are beside the photos.
        method: The model name, precision and device.
        restored: The outputs that this run wrote.
        up_to_date: The outputs that an earlier run had written with the same settings.
        failed: The cause of each failure, by photo.
        skipped: The number of files that are not photos, by reason.
        is_approximate: Whether a photo ran in overlapping tiles, whose result differs from an untiled one.
    """

    out: Path | None
    method: str
    restored: list[Path] = field(default_factory=list)
    up_to_date: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    is_approximate: bool = False
    seconds: float = 0

    @property
    def exit_code(self) -> int:
        return int(bool(self.failed))

    def describe(self) -> str:
        photos = format_count(len(self.restored), "photo")
        outputs = self.restored + self.up_to_date
        if len(outputs) == 1:
            location = f"as {outputs[0]}"
        else:
            location = f"into {self.out}" if self.out else "as *-restored files beside the originals"
        if len(outputs) == len(self.up_to_date) == 1:
            lines = [f"Already restored {location} ({self.method})."]
        else:
            lines = [f"Restored {photos} {location} in {self.seconds:.1f} s ({self.method})."]
            if self.up_to_date:
                lines.append(f"Already restored: {len(self.up_to_date)}.")
        if self.is_approximate:
            lines.append(APPROXIMATE_NOTE)
        if self.skipped:
            reasons = ", ".join(f"{reason} {file_count}" for reason, file_count in self.skipped.items())
            lines.append(f"Skipped: {reasons}.")
        if self.failed:
            lines.append(f"Failed: {len(self.failed)}.")
            lines += [f"  {path}: {cause}" for path, cause in self.failed.items()]
        return "\n".join(lines)


class _RestoreJob(NamedTuple):
    photo_path: Path
    output_path: Path
    tag: RestoreTag


def restore_photos(settings: RestoreSettings) -> RestoreSummary:
    """Restore each photo, upright and at full size. A failed photo does not stop the others."""
    start_time = time.perf_counter()
    relative_paths, skipped = _find_photos(settings)
    if settings.output_file:
        _check_output_file(settings.output_file, list(relative_paths))
    checkpoint_path = resolve_checkpoint_path(settings.checkpoint)
    checkpoint = load_checkpoint(checkpoint_path, settings.model)
    device = select_device(settings.device)
    restorer = Restorer(checkpoint.model, device, select_dtype(settings.precision, device))
    precision = get_precision_name(restorer.dtype)
    method = f"{get_model_name(checkpoint.model)}, {precision}, {device.type}"
    summary = RestoreSummary(settings.out, method, skipped=skipped)
    color_space = get_output_color_space(checkpoint.training)
    method_key = f"{hash_file(checkpoint_path)[:_DIGEST_LENGTH]}-{precision}-{settings.output_format}-{color_space}"
    method_key += hash_user_code(checkpoint.model)[:_DIGEST_LENGTH]
    jobs = list(_plan_jobs(relative_paths, settings, method_key, summary))
    _run_jobs(jobs, restorer, 16 if settings.output_format == "png16" else 8, color_space, summary)
    summary.is_approximate = restorer.approximate_count > 0
    summary.seconds = time.perf_counter() - start_time
    return summary


def _find_photos(settings: RestoreSettings) -> tuple[dict[Path, Path], Counter[str]]:
    """Return each distinct photo's path relative to the input that contains it, and the skipped file counts."""
    by_resolved_path: dict[Path, tuple[Path, Path]] = {}
    skipped: Counter[str] = Counter()
    for input_path in settings.inputs:
        if input_path.is_dir():
            images = find_images(input_path, exclude=[settings.out] if settings.out else [])
            skipped += images.skipped
            output_directory = (settings.out or input_path).resolve()
            for path in images.paths:
                if path.resolve().is_relative_to(output_directory) and read_restore_tag(path):
                    skipped[_EARLIER_OUTPUTS] += 1
                else:
                    by_resolved_path.setdefault(path.resolve(), (path, path.relative_to(input_path)))
        elif input_path.exists():
            by_resolved_path.setdefault(input_path.resolve(), (input_path, Path(input_path.name)))
        else:
            raise UserError(f"{input_path} does not exist: name photos, or directories of photos.")
    if not by_resolved_path:
        raise UserError(f"There are no photos in {', '.join(map(str, settings.inputs))}: check the path.")
    return dict(by_resolved_path.values()), skipped


def _check_output_file(path: Path, photo_paths: Sequence[Path]) -> None:
    if len(photo_paths) > 1:
        raise UserError(
            f"--out is {path}, which names one file, but there are {len(photo_paths)} photos: name a directory."
        )
    if path.exists() and (path.samefile(photo_paths[0]) or not read_restore_tag(path)):
        raise UserError(f"--out {path} already exists and would be overwritten: choose another name.")


def _plan_jobs(
    relative_paths: dict[Path, Path], settings: RestoreSettings, method_key: str, summary: RestoreSummary
) -> Iterator[_RestoreJob]:
    """Yield a job for each photo without an up-to-date output, and record the other photos in `summary`."""
    digests = {}
    for photo_path in relative_paths:
        try:
            digests[photo_path] = hash_file(photo_path)[:_DIGEST_LENGTH]
        except OSError as error:
            summary.failed[photo_path] = f"it cannot be opened ({error.strerror})"
    # A shell wildcard also matches the outputs that an earlier run wrote beside the photos.
    input_digests = set(digests.values())
    for photo_path in list(digests):
        if (tag := read_restore_tag(photo_path)) and tag.photo_digest in input_digests:
            summary.skipped[_EARLIER_OUTPUTS] += 1
            del digests[photo_path]
    reserved_keys = set(map(_get_path_key, digests))
    for photo_path, digest in digests.items():
        output_path = settings.output_file or _reserve_output_path(
            photo_path, relative_paths[photo_path], digest, settings, reserved_keys
        )
        tag = RestoreTag(digest, method_key)
        if read_restore_tag(output_path) == tag:
            summary.up_to_date.append(output_path)
        else:
            yield _RestoreJob(photo_path, output_path, tag)


def _reserve_output_path(
    photo_path: Path, relative_path: Path, digest: str, settings: RestoreSettings, reserved_keys: set[str]
) -> Path:
    """Return the first candidate path that is unused or contains an earlier output of the photo with `digest`."""
    base_path = settings.out / relative_path if settings.out else photo_path
    candidates = _iter_candidate_paths(base_path.with_suffix(".jpg" if settings.output_format == "jpg" else ".png"))
    if settings.out is None:
        next(candidates)  # Beside the photo, its own stem would not tell the two apart.
    path = preferred_path = next(candidates)
    while _get_path_key(path) in reserved_keys or not _is_writable(path, digest):
        path = next(candidates)
    reserved_keys.add(_get_path_key(path))
    if path != preferred_path and not path.exists():
        log.info("Writing %s as %s, because %s is in use.", photo_path, path, preferred_path.name)
    return path


def _is_writable(output_path: Path, photo_digest: str) -> bool:
    existing_tag = read_restore_tag(output_path)
    return existing_tag.photo_digest == photo_digest if existing_tag else not output_path.exists()


def _get_path_key(path: Path) -> str:
    """Return a key that is equal for paths of one file. On macOS and Windows that includes differences of case."""
    return str(path.resolve()).casefold()


def _iter_candidate_paths(path: Path) -> Iterator[Path]:
    yield path
    yield path.with_stem(f"{path.stem}-restored")
    for number in count(2):
        yield path.with_stem(f"{path.stem}-restored-{number}")


def _run_jobs(
    jobs: Sequence[_RestoreJob],
    restorer: Restorer,
    bits: Literal[8, 16],
    color_space: OutputColorSpace,
    summary: RestoreSummary,
) -> None:
    """Run the network in this thread, while other threads decode the next photos and encode the previous ones."""
    thread_count = get_codec_thread_count(restorer.device)
    pending_writes: deque[Future[None]] = deque()
    with closing(prefetch(_read_input, jobs, thread_count)) as reads, ThreadPoolExecutor(thread_count) as writer:
        for job, read in create_progress_bar("Restoring", reads, total=len(jobs), unit="photo"):
            try:
                photo, icc_profile = read.result()
                restored = restorer.restore(photo, bits)
            except ImageReadError as error:
                summary.failed[job.photo_path] = error.cause
                continue
            except InsufficientMemoryError as error:
                summary.failed[job.photo_path] = str(error)
                continue
            icc_profile = icc_profile if color_space == "input" else b""
            pending_writes.append(writer.submit(_write_output, job, restored, icc_profile))
            summary.restored.append(job.output_path)
            if len(pending_writes) > thread_count:
                pending_writes.popleft().result()
        for write in pending_writes:
            write.result()


def _read_input(job: _RestoreJob) -> tuple[np.ndarray, bytes]:
    return read_photo(job.photo_path), read_rgb_profile(job.photo_path)


def _write_output(job: _RestoreJob, image: np.ndarray, icc_profile: bytes) -> None:
    comment = job.tag.format_comment()
    if job.output_path.suffix.lower() == ".png":
        write_bytes(job.output_path, encode_png(image, {"Comment": comment}, profile=icc_profile))
    else:
        write_bytes(job.output_path, encode_jpeg(image, comment=comment, profile=icc_profile))
