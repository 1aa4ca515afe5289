"""Measure near-duplicate recall and false groups: python -m benchmarks.near_duplicates DIRECTORY...

The images under the directories must be distinct. For each transform, the originals and their transformed copies, saved
as JPEG, are grouped as one dataset. The copies are also matched with the originals' checkpoint fingerprints.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measure import Target, print_table, print_targets
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.imaging.discovery import find_images
from uhdm_tools.imaging.read import read_source
from uhdm_tools.imaging.write import write_image
from uhdm_tools.splitting.signature_cache import get_image_key, open_signature_cache
from uhdm_tools.splitting.source_fingerprints import encode_fingerprint, match_fingerprints
from uhdm_tools.splitting.source_groups import group_sources

JPEG_QUALITY = 85


def crop_image(image: np.ndarray, fraction: float, position: float = 0.5) -> np.ndarray:
    """Return `fraction` of each side. `position` is 0 for the top left corner, and 1 for the bottom right."""
    height, width = (round(length * fraction) for length in image.shape[:2])
    top, left = round((image.shape[0] - height) * position), round((image.shape[1] - width) * position)
    return image[top : top + height, left : left + width]


TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "central 1/2": partial(crop_image, fraction=1 / 2),
    "central 1/3": partial(crop_image, fraction=1 / 3),
    "off-center 3/4": partial(crop_image, fraction=3 / 4, position=0.1),
    "off-center 1/2": partial(crop_image, fraction=1 / 2, position=0.2),
    "resized and mirrored": lambda image: cv2.resize(
        image[:, ::-1], None, fx=0.4, fy=0.4, interpolation=cv2.INTER_AREA
    ),
}
MIN_RECALLS = {"central 1/2": 0.95, "central 1/3": 0.8}


def count_fingerprint_matches(dataset: Dataset, trained_rows: list[Row], scored_rows: list[Row]) -> int:
    """Count the `scored_rows` that match a fingerprint of `trained_rows`. Their signatures must be cached."""
    with open_signature_cache(dataset) as cache:
        trained = [cache.load_signature(get_image_key(dataset, row), 0) for row in trained_rows]
        scored = {row.id: [cache.load_signature(get_image_key(dataset, row), i) for i in (0, 1)] for row in scored_rows}
    return len(match_fingerprints([encode_fingerprint(signature, len(trained)) for signature in trained], scored))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--only", default="", help="Apply only the transforms that start with this prefix.")
    options = parser.parse_args()
    paths = [path.resolve() for directory in options.directories for path in find_images(directory).paths]
    transforms = {name: transform for name, transform in TRANSFORMS.items() if name.startswith(options.only)}
    table_rows, targets = [], []
    with tempfile.TemporaryDirectory() as directory:
        dataset = Dataset(directory)
        originals = [Row(f"original-{index}", source=str(path)) for index, path in enumerate(paths)]
        copies_by_transform = defaultdict(list)
        for index, path in enumerate(paths):
            image = read_source(path)
            for transform_index, (name, transform) in enumerate(transforms.items()):
                copy = Row(f"copy-{index}", source=f"sources/{transform_index}-{index}.jpg")
                write_image(dataset.path(copy.source), np.ascontiguousarray(transform(image)), quality=JPEG_QUALITY)
                copies_by_transform[name].append(copy)
        for name, copies in copies_by_transform.items():
            group_ids = group_sources(dataset, [*originals, *copies])
            grouped_count = sum(
                group_ids[original.id] == group_ids[copy.id] for original, copy in zip(originals, copies, strict=True)
            )
            false_count = len(originals) - len({group_ids[row.id] for row in originals})
            recall = f"{grouped_count} of {len(paths)} ({grouped_count / len(paths):.0%})"
            matched_count = count_fingerprint_matches(dataset, originals, copies)
            wrong_count = sum(count_fingerprint_matches(dataset, originals[i::2], copies[1 - i :: 2]) for i in (0, 1))
            table_rows.append((name, recall, false_count, matched_count, wrong_count))
            if min_recall := MIN_RECALLS.get(name):
                targets.append(Target(name, f"{min_recall:.0%}", recall, grouped_count >= min_recall * len(paths)))
    print_table(
        ("transform", "grouped", "originals wrongly merged", "fingerprint matched", "wrongly matched"), table_rows
    )
    return 0 if print_targets(targets) else 1


if __name__ == "__main__":
    sys.exit(main())
