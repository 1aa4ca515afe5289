import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.synthetic_datasets import add_pairs, make_scene
from uhdm_tools import PairDataset, SplitSettings, split_dataset
from uhdm_tools.core.errors import UserError
from uhdm_tools.imaging.write import write_image
from uhdm_tools.loading.pairs import crop_scored_region, list_pairs, read_pair, read_test_pair


def test_pairs_come_from_the_manifest_and_not_the_links(tmp_path):
    dataset = add_pairs(tmp_path, [make_scene(seed, 128, 96) for seed in range(5)])
    split_dataset(SplitSettings(dataset=tmp_path, test=1))
    dropped, *others = list_pairs(tmp_path, "train")
    row = dataset.manifest.read_rows()[dropped.name]
    assert (dropped.camera, dropped.screen, dropped.content) == (row.camera, row.screen, "photo")
    dataset.manifest.decide([dropped.name], "drop")
    assert list_pairs(tmp_path, "train") == others
    dataset.manifest.path.unlink()
    assert list_pairs(tmp_path, "train") == others  # The history restores the manifest.
    dataset.manifest.path.unlink()
    (tmp_path / "history.sqlite").unlink()
    with pytest.raises(UserError, match="no dataset"):
        list_pairs(tmp_path, "train")


def test_tip2018_is_cropped_inside_its_border_and_resized(tmp_path):
    for name in ("source/a_source.png", "target/a_target.png"):
        write_image(tmp_path / "testData" / name, make_scene(0, 100, 83))
    (pair,) = list_pairs(tmp_path, "test")
    expected = Image.open(pair.gt).crop((16, 13, 83, 69)).resize((256, 256), Image.Resampling.BILINEAR)
    assert np.array_equal(read_test_pair(pair)[1], expected)
    assert PairDataset(tmp_path, "test", crop=256)[0][0].shape == (3, 256, 256)


def test_uhdm_is_center_cropped_to_4k(coordinate_pairs):
    image = np.zeros((3024, 4032, 3), np.uint8)
    image[432:-432, 96:-96] = 1
    region = crop_scored_region(coordinate_pairs[0]._replace(origin="uhdm"), image)
    assert region.shape == (2160, 3840, 3)
    assert region.all()


@pytest.mark.parametrize(("orientation", "gt_rotation_count"), [(3, 0), (3, 2), (6, 0), (6, -1)])
def test_external_pair_stays_aligned_if_only_the_photo_has_exif_orientation(tmp_path, orientation, gt_rotation_count):
    image = make_scene(0, 60, 48)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(image).save(tmp_path / "1_moire.png", exif=exif)
    write_image(tmp_path / "1_gt.png", np.rot90(image, gt_rotation_count))
    (pair,) = list_pairs(tmp_path, "test")
    assert np.array_equal(*read_pair(pair))


def test_pair_with_mismatched_sizes_is_rejected(coordinate_pairs):
    write_image(coordinate_pairs[0].gt, make_scene(0, 30, 30))
    with pytest.raises(UserError, match=r"0_gt\.png differ in size"):
        read_pair(coordinate_pairs[0])
