"""`uhdm export uhdm` on an imported and realigned dataset."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.synthetic_datasets import add_moire, make_scene
from uhdm_tools import Dataset, ImportSettings, UhdmExportSettings, UserError, export_uhdm, import_dataset
from uhdm_tools.dataset.manifest import ROLES
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.transforms import crop_center
from uhdm_tools.imaging.write import write_image

PUBLISHED_SIZE = (368, 240)


def make_aligned_gt(seed):
    return make_scene(seed)[8:-8, 8:-8]


@pytest.fixture(scope="module")
def realigned_dataset(tmp_path_factory):
    """One train and one test pair, whose published ground truth is shifted by (2, 1) pixels."""
    root = tmp_path_factory.mktemp("realigned")
    for seed, split in ((1, "train"), (2, "test")):
        write_image(root / f"download/{split}/0000_moire.jpg", add_moire(make_aligned_gt(seed)))
        write_image(root / f"download/{split}/0000_gt.jpg", make_scene(seed)[9:-7, 10:-6])
    import_dataset(ImportSettings(folder=root / "download", dataset=root / "set", realign=True, workers=1))
    return Dataset(root / "set")


@pytest.mark.parametrize(("crop_size", "rotation_count"), [(PUBLISHED_SIZE, 0), ((240, 368), 1), ((367, 240), 0)])
def test_realigned_pair_is_extended_to_its_published_size(
    realigned_dataset, tmp_path, monkeypatch, no_figures, crop_size, rotation_count
):
    def apply_export_transform(image):
        return crop_center(np.rot90(image, rotation_count), *crop_size).astype(int)

    monkeypatch.setattr("uhdm_tools.publishing.export_uhdm.UHDM_TEST_SIZE", crop_size)
    monkeypatch.setattr("uhdm_tools.publishing.export_uhdm._TRAIN_DIRECTORY_PREFIXES", {crop_size: "pair"})
    (row,) = realigned_dataset.kept("train")
    settings = UhdmExportSettings(dataset=realigned_dataset.root, out=tmp_path / "out")
    summary = export_uhdm(settings)
    assert (summary.counts["train"], summary.counts["test"], summary.too_small_count) == (1, 1, 0)
    assert "still the published one" in str(summary)

    record = pd.read_csv(settings.out / "pairs.csv").set_index("id").loc[row.id]
    left, top, right, bottom = record.filter(like="unrepaired_")
    listed_mask = np.zeros(crop_size[::-1], bool)
    listed_mask[top : crop_size[1] - bottom, left : crop_size[0] - right] = True
    crop_mask = np.zeros(PUBLISHED_SIZE[::-1], bool)
    crop_mask[row.crop_y :, row.crop_x :][: row.height, : row.width] = True
    is_realigned = apply_export_transform(crop_mask) > 0
    assert np.array_equal(listed_mask, is_realigned)
    assert not is_realigned.all()

    moire, gt = (read_photo(settings.out / record[role]) for role in ROLES)
    published_moire, published_gt = (
        apply_export_transform(read_photo(Path(path))) for path in (row.capture, row.source)
    )
    assert np.abs(moire - published_moire).max() <= (0 if crop_size == PUBLISHED_SIZE else 4)
    assert np.abs(gt - published_gt)[~is_realigned].max() <= 4
    assert np.abs(gt - apply_export_transform(make_aligned_gt(1)))[is_realigned].mean() < 1.6

    source_path = Path(row.source)
    original_content = source_path.read_bytes()
    write_image(source_path, make_scene(9, *PUBLISHED_SIZE))
    try:
        with pytest.raises(UserError, match=r"0000_gt\.jpg is mismatched"):
            export_uhdm(dataclasses.replace(settings, out=tmp_path / "second"))
    finally:
        source_path.write_bytes(original_content)
