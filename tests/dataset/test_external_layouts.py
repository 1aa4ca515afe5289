import pytest

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.external_layouts import get_file_name_words, read_external_dataset


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    ("layout", "pairs"),
    [
        (
            "uhdm",
            [
                ("test/test/0000_moire.jpg", "test/test/0000_gt.jpg", "test"),
                ("train/train/pair_00/0000_moire.jpg", "train/train/pair_00/0000_gt.jpg", "train"),
                ("train/train/pair_mi_00/0000_moire.JPG", "train/train/pair_mi_00/0000_gt.jpg", "train"),
            ],
        ),
        (
            "fhdmi",
            [
                ("test/source/src_00001.png", "test/target/tar_00001.png", "test"),
                ("train/source/src_00001.png", "train/target/tar_00001.png", "train"),
            ],
        ),
        (
            "tip2018",
            [
                (
                    "testData/source/image_test_part1_01_source.png",
                    "testData/target/image_test_part1_01_target.png",
                    "test",
                ),
                ("trainData/source/a_source.png", "trainData/target/a_target.png", "train"),
            ],
        ),
        (
            "lcdmoire",
            [
                ("Training/moire/000001_3.jpg", "Training/clear/000001_3.jpg", "train"),
                ("ValidationMoire/000001_3.png", "ValidationClear/000001_3.png", "val"),
            ],
        ),
        (
            "folders",
            [("Moiré/a (1).jpg", "Ground Truth/a (1).png", ""), ("Moiré/b_moire.jpg", "Ground Truth/b_moire.png", "")],
        ),
    ],
)
def test_layouts_are_detected_with_their_splits(tmp_path, layout, pairs):
    create_files(tmp_path, *(name for pair in pairs for name in pair[:2]), "readme.txt", "__MACOSX/._0000_gt.jpg")
    external = read_external_dataset(tmp_path)
    assert external.layout == layout
    expected = [(tmp_path / moire, tmp_path / gt, split) for moire, gt, split in pairs]
    assert [(pair.moire, pair.gt, pair.split) for pair in external.pairs] == expected
    assert external.unpaired == []


def test_unmatched_and_ambiguous_images_are_unpaired(tmp_path):
    unpaired_names = ["1_moire.jpg", "2_gt.jpg", "2_gt.png", "2_moire.jpg", "teaser.png"]
    create_files(tmp_path, "0_moire.jpg", "0_gt.jpg", *unpaired_names)
    external = read_external_dataset(tmp_path)
    assert [pair.name for pair in external.pairs] == ["0"]
    assert [path.name for path in external.unpaired] == unpaired_names


@pytest.mark.parametrize(("directory", "split"), [("test", "test"), ("my_test_run", "")])
def test_root_directory_name_sets_the_split(tmp_path, directory, split):
    create_files(tmp_path / directory, "0_moire.jpg", "0_gt.jpg")
    assert read_external_dataset(tmp_path / directory).pairs[0].split == split


def test_gt_directory_pairs_two_directories_with_any_names(tmp_path):
    create_files(tmp_path, "a/test/x.jpg", "a/y.jpg", "b/test/x.png")
    external = read_external_dataset(tmp_path / "a", tmp_path / "b")
    assert external.pairs == [("test/x", tmp_path / "a/test/x.jpg", tmp_path / "b/test/x.png", "test")]
    assert external.unpaired == [tmp_path / "a/y.jpg"]
    with pytest.raises(UserError, match="no pairs"):
        read_external_dataset(tmp_path)


def test_file_name_words_exclude_words_that_only_name_directories():
    assert get_file_name_words("moire") == {"moire", "src", "source"}
    assert get_file_name_words("gt") == {"gt", "tar", "target"}


@pytest.mark.parametrize(
    ("test_directory", "origin_directory"),
    [("test", "test_origin"), ("test/test", "test/test_origin"), ("test/test", "test_origin/test_origin")],
)
def test_test_origin_is_skipped_only_beside_test(tmp_path, test_directory, origin_directory):
    for directory in (test_directory, origin_directory, "train/pair_00"):
        create_files(tmp_path, f"{directory}/0000_moire.jpg", f"{directory}/0000_gt.jpg")
    external = read_external_dataset(tmp_path)
    assert [pair.name for pair in external.pairs] == [f"{test_directory}/0000", "train/pair_00/0000"]
    assert external.unpaired == []
    assert len(read_external_dataset(tmp_path / origin_directory).pairs) == 1
