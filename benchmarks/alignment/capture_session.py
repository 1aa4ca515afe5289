"""Simulate the benchmark's capture session: its sources, its fault-free photos and its faulty ones.

    python -m benchmarks.alignment.capture_session DIRECTORY --photographs WALLPAPERS [--hand-held] [--seed N]

DIRECTORY gets `sources/<content>/`, `photos/` with their annotations, and `withheld/`: slides that were photographed
but are missing from `sources/`, which instead has a near-duplicate of each that differs by one line.
"""

import argparse
import hashlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, cycle
from pathlib import Path
from typing import Any, get_args

import cv2
import numpy as np

from benchmarks.alignment.scenes import DIFFICULT_SCENES
from uhdm_tools.capture.simulate.plan import CaptureSpec, plan_captures
from uhdm_tools.capture.simulate.presets import SCREENS
from uhdm_tools.capture.simulate.projection import Placement, View, is_inside
from uhdm_tools.capture.simulate.run import render_captures
from uhdm_tools.capture.simulate.settings import FaultKind, SimulateSettings
from uhdm_tools.documents.pages import GeneratedPage
from uhdm_tools.documents.run import write_page
from uhdm_tools.documents.settings import PageKind
from uhdm_tools.imaging.discovery import find_sources
from uhdm_tools.imaging.read import read_source
from uhdm_tools.imaging.transforms import shrink_to_fit
from uhdm_tools.imaging.write import write_image

MISSING_SOURCE = "absent"
INJECTED_FAULTS: tuple[Any, ...] = (*get_args(FaultKind), MISSING_SOURCE)
# A quarter textureless or periodic, a quarter dense text or near-duplicate slides, and half ordinary images.
CONTENTS = ("plain", "photograph", "dense", "photograph", "plain", "photograph", "one-line", "document")
LOW_DETAIL_FRACTION = 0.35  # Of the photographs, which count as "plain".
MIN_LINE_CONTRAST = 40  # In gray levels, for a pixel to belong to the line in which two slides differ.
MIN_VISIBLE_LINE_FRACTION = 0.6


@dataclass(frozen=True)
class SessionSpec:
    photographs: Path
    seed: int
    hand_held: bool
    fault_free_count: int = 64
    faulty_count: int = 16
    scale: float = 1.0


class SourceFactory:
    """Writes a new source of a requested content category."""

    def __init__(self, directory: Path, spec: SessionSpec) -> None:
        self._directory, self._seed = directory, spec.seed
        self._rng = np.random.default_rng(spec.seed)
        self._screen_size = round(3840 * spec.scale), round(2160 * spec.scale)
        self._numbers = count(1)
        by_detail = sorted(find_sources(spec.photographs), key=_measure_detail)
        low_detail_count = int(len(by_detail) * LOW_DETAIL_FRACTION)
        self._photographs = {
            "plain": self._iter_photographs(by_detail[:low_detail_count]),
            "photograph": self._iter_photographs(by_detail[low_detail_count:]),
        }
        self._scenes, self._is_generated = cycle(DIFFICULT_SCENES.items()), cycle([True, False])
        self._kinds: dict[str, Iterator[PageKind]] = {
            "dense": cycle(["paper", "spreadsheet", "code"]),
            "document": cycle(["web", "slide", "paper"]),
        }

    def write_source(self, content: str, view: View) -> Path:
        if content in ("one-line", MISSING_SOURCE):
            return self._write_near_duplicate_slides(view, withhold=content == MISSING_SOURCE)
        if content in self._kinds:
            return self._write_page(self._create_page(next(self._kinds[content])), f"sources/{content}")
        if (content != "plain" or not next(self._is_generated)) and (copy := next(self._photographs[content], None)):
            return self._write_photograph(*copy, content)
        if content == "photograph":  # All photographs have been used.
            return self.write_source("document", view)
        scene_name, render_scene = next(self._scenes)
        path = self._directory / f"sources/plain/{scene_name}-{next(self._numbers)}.png"
        write_image(path, render_scene(self._rng, self._screen_size))
        return path

    def _iter_photographs(self, photographs: list[Path]) -> Iterator[tuple[Path, bool]]:
        """Yield each photograph, and then each one mirrored, which no camera pose maps to the original."""
        order = self._rng.permutation(len(photographs))
        return ((photographs[index], is_mirrored) for is_mirrored in (False, True) for index in order)

    def _write_photograph(self, original: Path, is_mirrored: bool, content: str) -> Path:
        path = self._directory / "sources" / content / f"{next(self._numbers)}-{original.name}"
        if is_mirrored:
            path = path.with_name(f"{path.stem}-mirrored.jpg")
            write_image(path, read_source(original)[:, ::-1], quality=95)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, path)
        return path

    def _create_page(self, kind: PageKind) -> GeneratedPage:
        return GeneratedPage(kind, self._seed, next(self._numbers), self._screen_size)

    def _write_page(self, page: GeneratedPage, directory: str) -> Path:
        write_page(page, self._directory / directory, self._screen_size)
        return self._directory / directory / f"{page.name}.png"

    def _write_near_duplicate_slides(self, view: View, withhold: bool) -> Path:
        """Write two slides and return the displayed one. The line that differs must be visible in the photo."""
        while True:
            first, revision = self._create_page("slide"), int(self._rng.integers(2))
            displayed = self._write_page(
                replace(first, revision=revision), "withheld" if withhold else "sources/one-line"
            )
            other = self._write_page(replace(first, revision=1 - revision), "sources/one-line")
            is_different = cv2.absdiff(read_source(displayed), read_source(other))[..., 1] > MIN_LINE_CONTRAST
            source_points = np.argwhere(is_different)[::7, ::-1]
            screen_points = Placement.fit(self._screen_size, view.screen).source_to_screen(source_points)
            photo_points = view.screen_to_photo(screen_points)
            if len(photo_points) and is_inside(photo_points, view.photo_size).mean() > MIN_VISIBLE_LINE_FRACTION:
                return displayed
            displayed.unlink()
            other.unlink()


def _measure_detail(photograph: Path) -> float:
    """Return the median local magnitude of the Laplacian."""
    gray = shrink_to_fit(read_source(photograph), 900, 900).mean(-1)
    return float(np.median(cv2.blur(np.abs(cv2.Laplacian(gray, -1)), (15, 15))))


def create_session(directory: Path, spec: SessionSpec) -> None:
    settings = SimulateSettings(
        sources=directory / "sources",
        out=directory / "photos",
        count=spec.fault_free_count + spec.faulty_count,
        seed=spec.seed,
        screens=tuple(SCREENS),
        hand_held=spec.hand_held,
        scale=spec.scale,
    )
    # The simulator plans the poses. The sources and faults are assigned here.
    poses = plan_captures(settings, [settings.sources])
    rng = np.random.default_rng([spec.seed, 1])
    shuffled = [poses[index] for index in rng.permutation(len(poses))]
    factory = SourceFactory(directory, spec)
    captures = [
        replace(pose, source=factory.write_source(content, pose.viewpoint.view))
        for pose, content in zip(shuffled[: spec.fault_free_count], cycle(CONTENTS))
    ]
    displayed = [capture.source for capture in captures]
    for index, (pose, kind) in enumerate(zip(shuffled[spec.fault_free_count :], cycle(INJECTED_FAULTS))):
        if kind == MISSING_SOURCE:
            captures.append(replace(pose, source=factory.write_source(MISSING_SOURCE, pose.viewpoint.view)))
        else:
            over_text = kind == "pointer" and index < len(INJECTED_FAULTS)
            captures.append(_inject_fault(pose, kind, displayed, over_text, rng))
    render_captures(sorted(captures, key=lambda capture: capture.number), directory, settings.out)


def get_or_create_session(work_directory: Path, spec: SessionSpec) -> Path:
    """Return the directory of the session of `spec`, simulating it unless it exists in `work_directory`."""
    directory = work_directory / f"session-{spec.seed}-{hashlib.sha256(repr(spec).encode()).hexdigest()[:6]}"
    if not directory.exists():
        work_directory.mkdir(parents=True, exist_ok=True)
        partial_directory = Path(tempfile.mkdtemp(prefix="partial-", dir=work_directory))
        create_session(partial_directory, spec)
        partial_directory.rename(directory)
    return directory


def _inject_fault(
    pose: CaptureSpec, kind: FaultKind, displayed: list[Path], over_text: bool, rng: np.random.Generator
) -> CaptureSpec:
    candidates = [displayed[index] for index in rng.permutation(len(displayed))]
    source = next((path for path in candidates if over_text and path.parent.name == "dense"), candidates[0])
    fades_to = next(path for path in candidates if path != source) if kind == "cross-fade" else None
    return replace(pose, source=source, fault=kind, fades_to=fades_to)


def add_session_options(
    parser: argparse.ArgumentParser,
    fault_free_count: int = SessionSpec.fault_free_count,
    faulty_count: int = SessionSpec.faulty_count,
) -> None:
    parser.add_argument("--photographs", type=Path, required=True, help="a directory of sharp real photographs")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: random")
    parser.add_argument(
        "--sound", type=int, default=fault_free_count, dest="fault_free_count", help="fault-free photos"
    )
    parser.add_argument("--spoilt", type=int, default=faulty_count, dest="faulty_count", help="photos with a fault")
    parser.add_argument("--scale", type=float, default=1.0, help="photo size factor; below 1 for a quick run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--hand-held", action="store_true")
    add_session_options(parser)
    options = vars(parser.parse_args())
    directory, spec = options.pop("directory"), SessionSpec(**options)
    if directory.exists():
        parser.error(f"{directory} exists; specify a new directory")
    create_session(directory, spec)
    print(f"{directory}: {spec}")


if __name__ == "__main__":
    main()
