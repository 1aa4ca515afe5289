import pytest

from tests.support.synthetic_datasets import add_pairs, make_scene
from uhdm_tools import SplitSettings, split_dataset
from uhdm_tools.imaging.write import write_image
from uhdm_tools.loading.pairs import select_protocol
from uhdm_tools.training.data_selection import hold_out_validation_pairs, select_pairs


def test_holdout_takes_complete_sources_and_is_preserved_on_resume(tmp_path):
    add_pairs(tmp_path, [make_scene(seed, 128, 96) for seed in range(6)], 3)
    split_dataset(SplitSettings(dataset=tmp_path, test=3))
    original = select_pairs(tmp_path)
    splits = hold_out_validation_pairs(tmp_path, original)
    assert (len(splits.train), len(splits.val), splits.test) == (12, 3, original.test)
    assert not {pair.source for pair in splits.val} & {pair.source for pair in splits.train}

    previous_pair = splits.train[0]
    resumed = hold_out_validation_pairs(tmp_path, original, {previous_pair.name})
    assert {pair.source for pair in resumed.val} == {previous_pair.source}


@pytest.mark.parametrize(
    ("protocol", "moire", "gt", "split_directories"),
    [
        ("uhdm", "0001_moire.jpg", "0001_gt.jpg", ("train/train/pair_00", "test")),
        ("fhdmi", "source/src_00001.png", "target/tar_00001.png", ("train", "test")),
        ("tip2018", "source/a_source.png", "target/a_target.png", ("trainData", "testData")),
        ("lcdmoire", "moire/1.png", "clear/1.png", ("train", "val")),
    ],
)
def test_published_layouts_are_read_as_downloaded(tmp_path, protocol, moire, gt, split_directories):
    train_paths, test_paths = ((tmp_path / name / moire, tmp_path / name / gt) for name in split_directories)
    for path in (*train_paths, *test_paths):
        write_image(path, make_scene(0, 60, 48))
    splits = select_pairs(tmp_path)
    assert [(pair.moire, pair.gt) for pair in splits.train] == [train_paths]
    assert [(pair.moire, pair.gt) for pair in splits.test] == [test_paths]
    assert not splits.val
    assert select_protocol(splits.train) == protocol
