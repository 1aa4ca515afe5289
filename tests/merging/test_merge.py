"""`uhdm merge`: files, decisions, the split, and leakage between the two datasets."""

import shutil
from pathlib import Path

import cv2
import pytest

from tests.support.synthetic_datasets import add_pairs, make_scene, update_row
from uhdm_tools import MergeSettings, SplitSettings, load_geometry, merge_datasets, split_dataset
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.align_state import read_row_options
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.identity import get_id_digest
from uhdm_tools.splitting.versions import freeze_test_split

VERSION1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version1" / "dataset"


def make_dataset(root, scenes, splits):
    """Write a pair of each scene, in the given splits. Source names collide between datasets, and IDs do not."""
    dataset = add_pairs(root, scenes)
    with dataset.manifest.edit() as rows:
        for row, split in zip(list(rows.values()), splits, strict=True):
            del rows[row.id]
            paths = {role: getattr(row, role).replace(row.id, row.id + root.name) for role in ("moire", "gt")}
            for role, path in paths.items():
                dataset.path(getattr(row, role)).rename(dataset.path(path))
            rows[row.id + root.name] = row._replace(id=row.id + root.name, split=split, **paths)
    split_dataset(SplitSettings(dataset=root))
    return dataset


def make_scenes(*seeds):
    return [make_scene(seed, 96, 64) for seed in seeds]


def run_merge(dataset, other):
    return merge_datasets(MergeSettings(dataset=dataset.root, other=other.root))


def get_splits(dataset):
    return [row.split for row in dataset.manifest.read_rows().values()]


@pytest.fixture
def dataset(tmp_path):
    return make_dataset(tmp_path / "a", make_scenes(0, 1, 2), ["train", "test", "test"])


def test_merge_copies_pairs_decisions_and_split_and_is_idempotent(dataset, tmp_path, uhdm):
    other = make_dataset(tmp_path / "b", make_scenes(3, 4, 5), ["train", "test", "val"])
    dropped_row = update_row(other, other.kept("val")[0].with_decision("drop"), reason="thumb", extra=(("lab", "B"),))
    own_rows = dict(dataset.manifest.read_rows())
    assert "Added 3 rows" in uhdm("merge", other.root, "--dataset", dataset.root).output
    rows = dict(dataset.manifest.read_rows())
    assert own_rows.items() <= rows.items()
    assert get_splits(dataset)[3:] == ["train", "test", ""]
    assert len({row.number for row in dataset.kept()}) == 5
    merged_row = rows[dropped_row.id]
    assert (merged_row.status, merged_row.reason, merged_row.extra) == ("drop", "thumb", (("lab", "B"),))
    assert run_merge(dataset, other).added_count == 0
    assert dataset.manifest.read_rows() == rows
    shutil.rmtree(other.root)
    uhdm("verify", "--dataset", dataset.root)


def test_source_that_was_in_either_train_split_leaves_test(dataset, tmp_path):
    scenes = [cv2.resize(scene, (144, 96)) for scene in make_scenes(0, 1, 7)]
    other = make_dataset(tmp_path / "b", scenes, ["test", "train", "train"])
    with other.manifest.edit() as rows:
        del rows[other.kept("train")[0].id]
    summary = run_merge(dataset, other)
    assert summary.split.moved_count == 2
    assert "To prevent leakage, 1 test pair of" in str(summary)
    assert get_splits(dataset) == ["train", "train", "test", "train", "train"]


def test_frozen_test_split_grows_only_on_request(dataset, tmp_path):
    other = make_dataset(tmp_path / "b", make_scenes(3, 4), ["train", "test"])
    freeze_test_split(dataset.root)
    run_merge(dataset, other)
    assert get_splits(dataset)[3:] == ["train", ""]
    split_dataset(SplitSettings(dataset=dataset.root, unfreeze=True))
    assert get_splits(dataset)[3:] == ["train", "test"]


def test_shared_photo_takes_a_decision_unless_it_has_its_own(dataset, tmp_path):
    other = Dataset(shutil.copytree(dataset.root, tmp_path / "copy", symlinks=True))
    first_id, second_id, third_id = dataset.manifest.read_rows()
    other.manifest.decide([first_id, second_id], "drop")
    dataset.manifest.decide([second_id], "keep")
    dataset.manifest.erase([third_id])
    summary = run_merge(dataset, other)
    assert (summary.decision_count, summary.conflicting_ids) == (1, [second_id])
    assert [row.status for row in dataset.manifest.read_rows().values()] == ["drop", "keep"]


def test_photo_with_edited_metadata_is_not_added_twice(dataset, tmp_path):
    other = make_dataset(tmp_path / "b", make_scenes(0), ["train"])
    own_id, other_id = dataset.kept()[0].id, other.kept()[0].id
    dataset.manifest.history.add_content_digests({get_id_digest(own_id): "pixels-upright"})
    other.manifest.history.add_content_digests({get_id_digest(other_id): "pixels-rotated"})
    other.manifest.decide([other_id], "drop")
    assert run_merge(dataset, other).added_count == 0
    assert dataset.manifest.read_rows()[own_id].status == "drop"


def test_version1_dataset_merges_into_a_new_directory(tmp_path, uhdm):
    other = Dataset(shutil.copytree(VERSION1_DIRECTORY, tmp_path / "old", symlinks=True))
    dataset = Dataset(tmp_path / "new")
    assert run_merge(dataset, other).split.is_frozen
    for row in other.manifest.read_rows().values():
        merged_row = dataset.manifest.read_rows()[row.id]
        assert read_row_options(dataset, merged_row) == read_row_options(other, row)
        assert merged_row._replace(align_options="") == row._replace(capture=other.path(row.capture).as_posix())
        assert load_geometry(dataset, row.id).as_json() == load_geometry(other, row.id).as_json()
    uhdm("verify", "--dataset", dataset.root)


def test_invalid_other_dataset_is_rejected_and_adds_nothing(dataset, tmp_path):
    other = make_dataset(tmp_path / "b", make_scenes(3), ["train"])
    other.path(other.kept()[0].gt).unlink()
    for invalid, message in ((other, "is missing"), (dataset, "itself"), (Dataset(tmp_path), "has no manifest")):
        with pytest.raises(UserError, match=message):
            run_merge(dataset, invalid)
    assert len(dataset.manifest.read_rows()) == 3
