"""Align the labelled photos, generate faulty copies, and align those among fault-free photos of the same set."""

import csv
import json
import shutil
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measure import run_uhdm
from uhdm_tools import Dataset, load_geometry

from .faults import FAULT_KINDS, Context, measure_visibility
from .labels import FAULT_FREE, LabelledPhoto, list_sources
from .scene import Scene, read_image, write_image

MIN_FAULT_FREE_PHOTOS = 3  # a smaller set cannot form a mostly fault-free session
MAX_PHOTO_ATTEMPTS = 50
MAX_PARAMETER_ATTEMPTS = 4


@dataclass(frozen=True)
class Verdict:
    """The manifest's columns for one photo. `crop` is None if no pair was written."""

    pair_id: str
    is_kept: bool
    fault: str
    reason: str
    source_name: str
    crop: tuple[int, int, int, int] | None


@dataclass(frozen=True)
class InjectedPhoto:
    """A faulty copy of `original`. If `source_path` is set, that file replaces the original's source."""

    kind: str
    original: LabelledPhoto
    path: Path
    source_path: Path | None
    parameters: dict[str, float]


def read_verdicts(dataset_directory: Path) -> dict[str, Verdict]:
    """Return the manifest's verdicts by the photo's file name."""
    with (dataset_directory / "data_manifest.csv").open(encoding="utf-8-sig", newline="") as file:
        return {
            Path(row["capture"]).name: Verdict(
                row["id"],
                row["status"] == "keep",
                row["fault"],
                row["reason"],
                Path(row["source"]).name,
                (int(row["crop_x"]), int(row["crop_y"]), int(row["width"]), int(row["height"])) if row["gt"] else None,
            )
            for row in csv.DictReader(file)
        }


@dataclass(frozen=True)
class Runner:
    real_directory: Path
    work_directory: Path
    worker_count: int | None
    reuse_datasets: bool

    def align_session(
        self, directory: Path, photos: Mapping[str, Path], sources: Mapping[str, Path]
    ) -> dict[str, Verdict]:
        """Copy `photos` and `sources` (file name to path) into `directory`, align them, and return verdicts by name."""
        inputs = json.dumps([photos, sources], default=str, sort_keys=True)
        inputs_path = directory / "inputs.json"
        # `align` skips finished pairs, so changed checks are only measured by a new dataset.
        if not (self.reuse_datasets and inputs_path.exists() and inputs_path.read_text(encoding="utf-8") == inputs):
            if directory.exists():
                shutil.rmtree(directory)
            for subdirectory, files in (("photos", photos), ("sources", sources)):
                (directory / subdirectory).mkdir(parents=True)
                for name, path in files.items():
                    shutil.copyfile(path, directory / subdirectory / name)
            options = ["--captures", directory / "photos", "--sources", directory / "sources"]
            worker_options = ["--workers", self.worker_count] if self.worker_count else []
            run_uhdm("align", *options, "--dataset", directory / "dataset", *worker_options)
            inputs_path.write_text(inputs, encoding="utf-8")
        return read_verdicts(directory / "dataset")

    def get_sources(self, set_name: str) -> dict[str, Path]:
        return {path.name: path for path in list_sources(self.real_directory, set_name)}

    def align_originals(self, photos: Sequence[LabelledPhoto]) -> dict[LabelledPhoto, Verdict]:
        """Align each set's unmodified photos against all of the set's sources."""
        verdicts: dict[LabelledPhoto, Verdict] = {}
        for set_name in sorted({photo.set_name for photo in photos}):
            members = [photo for photo in photos if photo.set_name == set_name]
            paths = {photo.path.name: photo.path for photo in members}
            by_name = self.align_session(
                self.work_directory / "originals" / set_name, paths, self.get_sources(set_name)
            )
            verdicts |= {photo: by_name[photo.path.name] for photo in members}
        return verdicts

    def inject_faults(
        self, verdicts: Mapping[LabelledPhoto, Verdict], kinds: Sequence[str], fault_count: int, seed: int
    ) -> list[InjectedPhoto]:
        """Return `fault_count` faulty photos, cycling through `kinds`. Existing files of this `seed` are reused."""
        directory = self.work_directory / f"seed-{seed}" / "injected"
        directory.mkdir(parents=True, exist_ok=True)
        photos_by_name = {photo.path.name: photo for photo in verdicts}
        injected = []
        for index in range(fault_count):
            kind = kinds[index % len(kinds)]
            stem = f"{kind}-{index // len(kinds):03}"
            record_path, source_path = directory / f"{stem}.json", directory / f"{stem}-source.jpg"
            if not record_path.exists():
                self._write_fault(verdicts, kind, np.random.default_rng([seed, zlib.crc32(stem.encode())]), record_path)
            record = json.loads(record_path.read_text(encoding="utf-8"))
            replacement = source_path if source_path.exists() else None
            original = photos_by_name[record["original"]]
            injected.append(InjectedPhoto(kind, original, directory / f"{stem}.jpg", replacement, record["parameters"]))
        return injected

    def _write_fault(
        self, verdicts: Mapping[LabelledPhoto, Verdict], kind_name: str, rng: np.random.Generator, record_path: Path
    ) -> None:
        """Resample the photo and the parameters until the fault is visible, then write it beside `record_path`."""
        kind = FAULT_KINDS[kind_name]
        # Flagged photos stay eligible, so that the sample does not depend on the checks.
        fault_free = [photo for photo in verdicts if photo.label == FAULT_FREE]
        set_sizes = Counter(photo.set_name for photo in fault_free)
        candidates = [photo for photo in fault_free if set_sizes[photo.set_name] >= MIN_FAULT_FREE_PHOTOS]
        sources = sorted({(photo.set_name, photo.source_path) for photo in verdicts if photo.source_path})
        for _ in range(MAX_PHOTO_ATTEMPTS):
            photo = candidates[rng.integers(len(candidates))]
            verdict = verdicts[photo]
            if verdict.crop is None or photo.source_path is None or verdict.source_name != photo.source_path.name:
                continue
            dataset = Dataset.open(self.work_directory / "originals" / photo.set_name / "dataset")
            photo_to_source = load_geometry(dataset, verdict.pair_id).photo_to_source
            context = Context(
                Scene(read_image(photo.path), read_image(photo.source_path), photo_to_source, verdict.crop),
                rng,
                [path for set_name, path in sources if set_name == photo.set_name and path != photo.source_path],
                [path for set_name, path in sources if set_name != photo.set_name],
            )
            for _ in range(MAX_PARAMETER_ATTEMPTS):
                injection = kind.inject(context)
                delta_e = measure_visibility(context.scene, injection, kind)
                if delta_e < kind.min_delta_e:
                    continue
                write_image(record_path.with_suffix(".jpg"), injection.photo)
                if injection.source is not None:
                    write_image(record_path.with_name(f"{record_path.stem}-source.jpg"), injection.source)
                values = injection.parameters | {"delta_e": delta_e}
                parameters = {name: round(float(value), 2) for name, value in values.items()}
                record = {"original": photo.path.name, "parameters": parameters}
                record_path.write_text(json.dumps(record), encoding="utf-8")
                return
        raise RuntimeError(f"no visible {kind_name} fault in {MAX_PHOTO_ATTEMPTS} sampled photos")

    def align_injected(
        self, photos: Sequence[LabelledPhoto], injected: Sequence[InjectedPhoto], fault_fraction: float
    ) -> list[tuple[InjectedPhoto, Verdict]]:
        """Align `injected` in sessions where they replace at most `fault_fraction` of a set's fault-free photos."""
        results = []
        for set_name in sorted({fault.original.set_name for fault in injected}):
            fault_free = [photo for photo in photos if photo.set_name == set_name and photo.label == FAULT_FREE]
            faults = [fault for fault in injected if fault.original.set_name == set_name]
            for index, batch in enumerate(pack_sessions(faults, max(1, int(fault_fraction * len(fault_free))))):
                # No fault-free photo of the same source remains for the checks to compare with.
                used_sources = {fault.original.source_path for fault in batch}
                paths = {photo.path.name: photo.path for photo in fault_free if photo.source_path not in used_sources}
                names = [f"{fault.original.path.stem}-{fault.path.name}" for fault in batch]
                sources = self.get_sources(set_name)
                for name, fault in zip(names, batch, strict=True):
                    paths[name] = fault.path
                    if fault.source_path and fault.original.source_path:
                        sources[fault.original.source_path.name] = fault.source_path
                directory = batch[0].path.parent.parent / "sessions" / f"{set_name}-{index:02}"
                verdicts = self.align_session(directory, paths, sources)
                results += [(fault, verdicts[name]) for name, fault in zip(names, batch, strict=True)]
        return results


def pack_sessions(faults: Sequence[InjectedPhoto], max_size: int) -> list[list[InjectedPhoto]]:
    """Group `faults` by first fit into batches of at most `max_size`, in which no source occurs twice."""
    batches: list[list[InjectedPhoto]] = []
    for fault in faults:
        for batch in batches:
            if len(batch) < max_size and all(
                fault.original.source_path != other.original.source_path for other in batch
            ):
                batch.append(fault)
                break
        else:
            batches.append([fault])
    return batches
