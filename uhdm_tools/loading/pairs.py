"""List the pairs of a split and read their pixels, from a manifest or from a published dataset as downloaded."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.external_layouts import UHDM_TEST_SIZE, get_layout_protocol, read_external_dataset
from uhdm_tools.dataset.external_pair import read_external_pair
from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.imaging.read import read_metadata, read_photo
from uhdm_tools.imaging.transforms import crop_center

log = logging.getLogger(__name__)

UNASSIGNED_SPLIT = ""
TIP2018_SIZE = 256  # edge length in pixels after resizing
TIP2018_JITTER_PX = 6  # maximum random offset of the central region during training

ImagePair = tuple[np.ndarray, np.ndarray]
"""A photo and its ground truth: uint8 RGB arrays of the same shape (H, W, 3)."""


class PairFiles(NamedTuple):
    """The paths and metadata of one pair."""

    name: str
    """Unique within its dataset."""
    moire: Path
    gt: Path
    source: str = ""
    """Equal for pairs that are known to show the same source image."""
    origin: str = ""
    """The layout of the published dataset that the pair comes from, if any."""
    size: tuple[int, int] | None = None
    """Width and height in pixels from the manifest; None in an external dataset."""
    number: int | None = None
    """NNNN in the names of the links that `uhdm split` creates."""
    camera: str = ""
    screen: str = ""
    content: str = ""
    realigned: bool = False


def is_external_dataset(directory: Path) -> bool:
    """Return whether `directory` is a published dataset as downloaded.

    A native dataset whose manifest is missing does not count, because its links may be stale.
    """
    dataset = Dataset(directory)
    native_paths = (dataset.manifest.path, dataset.pairs_dir, dataset.sources_dir)
    return directory.is_dir() and not any(path.exists() for path in native_paths)


def list_splits(directory: Path) -> dict[str, list[PairFiles]]:
    """Return the kept pairs by split: train, val, test and `UNASSIGNED_SPLIT`. Split links are never read."""
    splits: dict[str, list[PairFiles]] = {split: [] for split in (*SPLITS, UNASSIGNED_SPLIT)}
    if is_external_dataset(directory):
        external = read_external_dataset(directory)
        if external.unpaired:
            log.warning("Skipped %d unpaired images, such as %s.", len(external.unpaired), external.unpaired[0])
        for name, moire, gt, split in external.pairs:
            splits[split].append(PairFiles(name, moire, gt, source=name, origin=external.layout))
    else:
        dataset = Dataset.open(directory)
        # Sorting the manifest in a spreadsheet must not change a run.
        for row in sorted(dataset.kept(), key=lambda row: row.id):
            splits[row.split].append(_convert_row(dataset, row))
    if not splits["test"] and select_protocol(splits["val"]) == "lcdmoire":
        # LCDMoire's test ground truth was never released. Published scores are on its validation pairs, so those must
        # not be used for model selection.
        splits["val"], splits["test"] = [], splits["val"]
    return splits


def list_pairs(directory: Path, split: str) -> list[PairFiles]:
    """Return the pairs of `split`, or all pairs of an external dataset that has no split directories."""
    splits = list_splits(directory)
    if is_external_dataset(directory) and not any(splits[name] for name in SPLITS):
        return splits[UNASSIGNED_SPLIT]
    return splits.get(split, [])


def select_protocol(pairs: Sequence[PairFiles]) -> BenchmarkProtocol:
    """Return the protocol of the benchmark that all `pairs` come from, or "uhdm" if there is no such benchmark."""
    origins = {pair.origin for pair in pairs}
    return get_layout_protocol(origins.pop() if len(origins) == 1 else "")


def _convert_row(dataset: Dataset, row: Row) -> PairFiles:
    return PairFiles(
        name=row.id,
        moire=dataset.path(row.moire),
        gt=dataset.path(row.gt),
        source=row.source_hash or row.source or row.id,
        origin=row.origin,
        size=(row.width, row.height) if row.width and row.height else None,
        number=row.number,
        camera=row.camera,
        screen=row.screen,
        content=row.content,
        realigned=row.realigned == "yes",
    )


def read_pair(pair: PairFiles) -> ImagePair:
    """Read both images at full size.

    External pairs are read as the benchmarks' loaders read them, ignoring EXIF orientation, unless the two images
    match only with it applied.
    """
    paths = pair.moire, pair.gt
    moire, gt = map(read_photo, paths) if pair.size else read_external_pair(paths, upright=False)[0]
    if moire.shape != gt.shape:
        raise UserError(f"{pair.moire} and {pair.gt} differ in size: replace them, or drop the pair.")
    return moire, gt


def read_test_pair(pair: PairFiles) -> ImagePair:
    """Read the scored region of both images."""
    moire, gt = read_pair(pair)
    return crop_scored_region(pair, moire), crop_scored_region(pair, gt)


def crop_scored_region(pair: PairFiles, image: np.ndarray) -> np.ndarray:
    """Return the central 3840 x 2160 for UHDM, the region inside the black border for TIP2018, else all of `image`."""
    if pair.origin == "tip2018":
        return _crop_tip2018_border(image)
    return crop_center(image, *UHDM_TEST_SIZE) if pair.origin == "uhdm" else image


def get_usable_size(pair: PairFiles) -> tuple[int, int]:
    """Return the width and height in pixels of the region that training crops are sampled from."""
    if pair.origin == "tip2018":
        return TIP2018_SIZE, TIP2018_SIZE
    if pair.size is None:
        metadata = read_metadata(pair.moire)
        return metadata.width, metadata.height
    return pair.size


def sample_crop(pair: PairFiles, images: ImagePair, crop_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the same square of both `images`, at a uniformly random position, as (2, crop_size, crop_size, 3)."""
    moire, gt = images
    if pair.origin == "tip2018":
        offset_x, offset_y = rng.integers(-TIP2018_JITTER_PX, TIP2018_JITTER_PX, 2, endpoint=True).tolist()
        moire, gt = (_crop_tip2018_border(image, offset_x, offset_y) for image in images)
    height, width = gt.shape[:2]
    if crop_size > min(height, width):
        raise UserError(f"{pair.moire} is {width} x {height} px, smaller than the manifest records: run `uhdm verify`.")
    top = rng.integers(height - crop_size, endpoint=True)
    left = rng.integers(width - crop_size, endpoint=True)
    return np.stack([image[top : top + crop_size, left : left + crop_size] for image in (moire, gt)])


def _crop_tip2018_border(image: np.ndarray, offset_x: int = 0, offset_y: int = 0) -> np.ndarray:
    """Return the central two thirds, resized with Pillow because the published scores depend on its bilinear filter."""
    height, width = image.shape[:2]
    top, left = max(0, height // 6 + offset_y), max(0, width // 6 + offset_x)
    center = image[top : height * 5 // 6 + offset_y, left : width * 5 // 6 + offset_x]
    return np.array(Image.fromarray(center).resize((TIP2018_SIZE, TIP2018_SIZE), Image.Resampling.BILINEAR))
