"""Matching a method's output files to pairs."""

from pathlib import Path

import pytest

from uhdm_tools.core.errors import UserError
from uhdm_tools.evaluation.output_matching import match_outputs
from uhdm_tools.loading.pairs import PairFiles


def match_file_names(directory, file_names, photo_names, link_numbers=None):
    """Create `file_names` in `directory`, and return the one that matches each photo."""
    for name in file_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    pairs = [
        PairFiles(name, Path(name), Path(), name, number=link_numbers and link_numbers[index])
        for index, name in enumerate(photo_names)
    ]
    output_paths = match_outputs(directory, pairs)
    return [output_paths[pair].relative_to(directory).as_posix() for pair in pairs]


@pytest.mark.parametrize(
    ("output_names", "other_names", "photo_names", "link_numbers"),
    [
        (["test_0001_ESDNet.png"], ["test_00011_ESDNet.png", "0001_gt.png"], ["0001_moire.jpg"], None),
        (["0001_moire.png"], ["0001.png"], ["0001_moire.jpg"], None),
        (["00007.PNG"], ["tar_00007.png"], ["src_00007.png"], None),
        (["b/0001_moire.png", "a/0001_moire.png"], [], ["train/b/0001_moire.jpg", "train/a/0001_moire.jpg"], None),
        (["0002.png", "0001.png"], [], ["a_moire.jpg", "b_moire.jpg"], [2, 1]),
    ],
)
def test_documented_output_names_match(tmp_path, output_names, other_names, photo_names, link_numbers):
    assert match_file_names(tmp_path, output_names + other_names, photo_names, link_numbers) == output_names


@pytest.mark.parametrize(
    ("file_names", "photo_names", "link_numbers", "expected_message"),
    [
        (["0001_gt.png"], ["0001_moire.jpg"], None, "no output"),
        (["0001_a.png", "0001_b.png"], ["0001_moire.jpg"], None, "keep only one"),
        (["0001.png"], ["a/0001_moire.jpg", "b/0001_moire.jpg"], None, "subdirectories"),
        (["0001.png", "0002.png"], ["0001_moire.jpg", "0002_moire.jpg"], [2, 1], "numbered differently"),
    ],
)
def test_missing_or_ambiguous_output_is_rejected(tmp_path, file_names, photo_names, link_numbers, expected_message):
    with pytest.raises(UserError, match=expected_message):
        match_file_names(tmp_path, file_names, photo_names, link_numbers)
