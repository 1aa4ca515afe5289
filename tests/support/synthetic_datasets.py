"""Synthetic images and datasets of any size, for tests and benchmarks. No real photo is used."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from uhdm_tools.core.files import hash_file
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row, make_photo_id, shorten_digest
from uhdm_tools.imaging.write import write_image

CAMERAS = ("iPhone XR", "iPhone 13", "Redmi K30 Pro")
SCREENS = ("LG 27UL650-W", "AOC U2790PQU", "Philips 243S7EHMB")


def make_scene(seed: int, width: int = 384, height: int = 256) -> np.ndarray:
    """Return a (height, width, 3) uint8 image of random triangles on a gradient, textured everywhere."""
    rng = np.random.default_rng(seed)
    image = cv2.resize(rng.integers(0, 256, (4, 6, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(120):
        corners = rng.uniform((0, 0), (width, height)) + rng.normal(0, width / 30, (3, 2))
        cv2.fillPoly(image, [corners.astype(np.int32)], rng.integers(0, 256, 3).tolist(), cv2.LINE_AA)
    return image


def add_moire(image: np.ndarray) -> np.ndarray:
    """Return the image with reduced contrast and sinusoidal color bands."""
    y, x = np.ogrid[: image.shape[0], : image.shape[1]]
    bands = 12 * np.sin((0.21 * x + 0.13 * y)[..., None] + (0, 2.1, 4.2))
    return np.clip(0.85 * image + 15 + bands, 0, 255).astype(np.uint8)


def add_pairs(
    root: Path, sources: Sequence[np.ndarray], captures_per_source: int = 1, *, suffix: str = ".png"
) -> Dataset:
    """Add kept pairs of each source to the dataset, with the files and columns that `align` would write.

    `suffix` selects the format of the moiré images.
    """
    dataset = Dataset(root)
    with dataset.manifest.edit() as rows:
        for image in sources:
            source_path = dataset.sources_dir / f"s{len(rows):05d}.png"
            write_image(source_path, image)
            for _ in range(captures_per_source):
                row = _write_pair(dataset, len(rows), source_path, image, suffix)
                rows[row.id] = row
    return dataset


def with_current_digests(dataset: Dataset, row: Row) -> Row:
    """Return the row with the digests of its pair's files as they are on disk."""
    return row.with_pair_digests(*(shorten_digest(hash_file(dataset.path(path))) for path in (row.moire, row.gt)))


def update_row(dataset: Dataset, row: Row, **cells) -> Row:
    """Save `row` with `cells` replaced, and return the saved row."""
    with dataset.manifest.edit() as rows:
        rows[row.id] = row._replace(**cells)
    return rows[row.id]


def _write_pair(dataset: Dataset, index: int, source_path: Path, image: np.ndarray, suffix: str) -> Row:
    row_id = make_photo_id(hashlib.sha256(str(index).encode()).hexdigest())
    moire_path = dataset.pairs_dir / f"{row_id}_moire{suffix}"
    gt_path = dataset.pairs_dir / f"{row_id}_gt.png"
    write_image(moire_path, add_moire(image) ^ np.uint8(index % 2))
    write_image(gt_path, image)
    rng = np.random.default_rng(index)
    row = Row(
        row_id,
        status="keep",
        verdict="keep",
        capture=f"/photos/IMG_{index:04d}.JPG",
        source=dataset.to_manifest_path(source_path),
        moire=dataset.to_manifest_path(moire_path),
        gt=dataset.to_manifest_path(gt_path),
        crop_x=0,
        crop_y=0,
        width=image.shape[1],
        height=image.shape[0],
        error_px=round(rng.lognormal(-1.6, 0.4), 3),
        measured=0.9,
        camera=CAMERAS[index % 3],
        screen=SCREENS[index // 3 % 3],
        content="photo",
        moire_strength=round(rng.gamma(4, 2), 2),
        source_hash=shorten_digest(hash_file(source_path)),
    )
    return with_current_digests(dataset, row)


def make_split_dataset(root: Path) -> Dataset:
    """Write 10 pairs of 96 x 64 px from 5 sources, with JPEG and PNG moiré images, split into 6, 2 and 2."""
    from uhdm_tools import SplitSettings, split_dataset

    add_pairs(root, [make_scene(seed, 96, 64) for seed in range(3)], 2, suffix=".jpg")
    dataset = add_pairs(root, [make_scene(seed, 96, 64) for seed in range(3, 5)], 2)
    split_dataset(SplitSettings(dataset=root, test=2, val=2))
    return dataset


def disable_figures(monkeypatch) -> None:
    """Omit the datasheet's sections with figures, which take most of a small export's time."""
    monkeypatch.setattr("uhdm_tools.publishing.datasheet._describe_quality", lambda *arguments: [])
    monkeypatch.setattr("uhdm_tools.publishing.datasheet._describe_samples", lambda *arguments: [])
