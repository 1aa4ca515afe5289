"""Time and memory of `uhdm documents` and `uhdm simulate`. The exit status is 1 if a target is missed.

    python -m benchmarks.sources [--photograph FILE] [--seed N]

Each figure is one command in a new process with one worker, including start-up.
"""

import argparse
import secrets
import shutil
import sys
import tempfile
from pathlib import Path
from typing import get_args

import numpy as np
from reportlab.pdfgen.canvas import Canvas

from benchmarks.alignment.scenes import render_dead_leaves
from benchmarks.measure import Cost, Target, print_targets, run_uhdm
from uhdm_tools.documents.settings import PageKind
from uhdm_tools.imaging.write import write_image

PHOTO_COUNT = 4


def make_page_target(label: str, cost: Cost) -> Target:
    measured = f"{cost.seconds:.1f} s, {cost.peak_mb:.0f} MB"
    return Target(f"documents, 3000 dpi: {label}", "10 s, 500 MB", measured, cost.seconds <= 10 and cost.peak_mb <= 500)


def write_photo_slide(photograph: Path, path: Path) -> Path:
    """Write a slide of the size that PowerPoint exports: 40000 x 22500 at 3000 dpi."""
    canvas = Canvas(str(path), (960, 540))
    canvas.drawImage(str(photograph), 320, 50, 600, 400)
    canvas.drawString(40, 490, "A photograph over half the slide")
    canvas.save()
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photograph", type=Path, help="a JPEG for the PDF slide; default: a generated 6 MP image")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: random")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        sources, photograph = work_directory / "sources", work_directory / "photograph.jpg"
        if options.photograph:
            shutil.copyfile(options.photograph, photograph)
        else:
            write_image(photograph, render_dead_leaves(np.random.default_rng(options.seed), (3000, 2000)), quality=90)
        documents = "documents", "--count", 1, "--seed", options.seed, "--out", sources
        targets = [make_page_target(kind, run_uhdm(*documents, "--kinds", kind)) for kind in get_args(PageKind)]
        pdf = write_photo_slide(photograph, work_directory / "talk.pdf")
        targets.append(make_page_target("PDF slide, half photograph", run_uhdm(*documents, "--pdf", pdf)))
        simulate = (
            "simulate",
            "--sources",
            sources,
            "--out",
            work_directory / "photos",
            "--seed",
            options.seed,
            "--hand-held",
        )
        cost = run_uhdm(*simulate, "--count", PHOTO_COUNT, "--cameras", "iphone-13", "--workers", 1)
    seconds = cost.seconds / PHOTO_COUNT
    targets.append(Target("simulate: a 12 MP photo", "3 s", f"{seconds:.1f} s, {cost.peak_mb:.0f} MB", seconds <= 3))
    print(f"--seed {options.seed}\n")
    sys.exit(not print_targets(targets))


if __name__ == "__main__":
    main()
