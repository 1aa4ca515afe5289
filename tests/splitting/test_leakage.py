"""Constraints that outlast one split: stored options, earlier training sources, and the frozen test split."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from tests.support.synthetic_datasets import add_pairs, make_scene, update_row
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.undo import undo_entry
from uhdm_tools.loading.pairs import list_pairs
from uhdm_tools.splitting.leakage import list_leakage
from uhdm_tools.splitting.run import ensure_split, split_dataset
from uhdm_tools.splitting.settings import SplitSettings
from uhdm_tools.splitting.signature_cache import erase_signatures, open_signature_cache
from uhdm_tools.splitting.versions import compute_test_digest, freeze_test_split, read_split_version

VERSION1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version1" / "dataset"


def make_scenes(seeds):
    return [make_scene(seed, 96, 64) for seed in seeds]


@pytest.fixture
def dataset(tmp_path):
    """Six sources with one pair each. The first two are in test."""
    dataset = add_pairs(tmp_path / "set", make_scenes(range(6)))
    for index, row in enumerate(dataset.kept()):
        update_row(dataset, row, split="test" if index < 2 else "train")
    run_split(dataset)
    return dataset


def run_split(dataset, **options):
    return split_dataset(SplitSettings(dataset=dataset.root, **options))


def get_splits(dataset):
    return [row.split for row in dataset.manifest.read_rows().values()]


def test_options_are_remembered_until_reset(dataset, uhdm):
    run_split(dataset, fresh=True, train=2, test=1, seed=4)
    splits, state = get_splits(dataset), (dataset.root / "split.json").read_bytes()
    summary = json.loads(uhdm("split", "--dataset", dataset.root, "--json").stdout)
    assert (summary["counts"], summary["unassigned"]) == ({"train": 2, "val": 0, "test": 1}, 3)
    assert (get_splits(dataset), (dataset.root / "split.json").read_bytes()) == (splits, state)
    assert run_split(dataset, val=1).counts == {"train": 2, "val": 1, "test": 1}
    assert run_split(dataset, reset_counts=True).counts == {"train": 4, "val": 1, "test": 1}


@pytest.mark.parametrize("loss", ["dropped", "dropped without source or cache", "row deleted"])
def test_reshot_training_source_never_enters_test(dataset, loss, uhdm):
    old_row = dataset.kept("train")[0]
    add_pairs(dataset.root, [cv2.resize(make_scene(2, 96, 64), (144, 96))])
    with dataset.manifest.edit() as rows:
        rows[old_row.id] = old_row.with_decision("drop")
        if loss == "row deleted":
            del rows[old_row.id]
    if "without" in loss:
        dataset.path(old_row.source).unlink()
        shutil.rmtree(dataset.cache_dir)
    assert run_split(dataset, test=3).counts == {"train": 4, "val": 0, "test": 2}
    assert list_leakage(dataset.root, "test") == []


def test_training_pair_moved_to_test_manually_is_reported_and_moved_back(dataset, uhdm):
    update_row(dataset, dataset.kept("train")[0], split="test")
    assert "was in train earlier" in uhdm("verify", "--dataset", dataset.root, ok=False).output
    assert list_leakage(dataset.root, "test") == [
        "the source of 1 test pair, or a near-duplicate, was in train earlier"
    ]
    assert run_split(dataset).moved_count == 1
    assert run_split(dataset, fresh=True, test=5).counts["test"] == 5
    assert list_leakage(dataset.root, "test") == []


def test_reshot_test_source_does_not_enter_train(dataset):
    dataset.manifest.decide([dataset.kept("test")[0].id], "drop")
    run_split(dataset)
    add_pairs(dataset.root, make_scenes([0]))
    run_split(dataset)
    assert get_splits(dataset)[-1] == "test"


def test_new_holdout_of_trained_sources_requires_fresh(dataset):
    with pytest.raises(UserError, match="add --fresh"):
        run_split(dataset, hold_out_camera=dataset.kept()[2].camera)
    assert get_splits(dataset) == ["test"] * 2 + ["train"] * 4


def test_frozen_test_split_changes_only_on_request(dataset):
    digest = run_split(dataset).test_digest
    assert digest == compute_test_digest(dataset.root, list_pairs(dataset.root, "test"))
    freeze_test_split(dataset.root)
    add_pairs(dataset.root, make_scenes([0, *range(10, 40)]))
    summary = ensure_split(dataset.root)
    assert (summary.counts["train"], summary.unassigned_count, summary.test_digest) == (34, 1, digest)
    test_id = dataset.kept("test")[1].id
    dataset.manifest.decide([test_id], "drop")
    assert f"no longer the one that was exported or scored ({digest})" in str(run_split(dataset))
    dataset.manifest.decide([test_id], "keep")
    assert run_split(dataset).test_digest == digest
    assert not run_split(dataset, fresh=True, seed=1).is_frozen
    undo_entry(dataset, dataset.manifest.history.get_latest_entry_id())
    summary = run_split(dataset)
    assert (summary.test_digest, summary.is_frozen) == (digest, True)
    assert run_split(dataset, unfreeze=True).counts["test"] == 3


def test_new_source_that_bridges_train_and_frozen_test_is_unassigned(tmp_path):
    panorama = make_scene(1, 660, 256)
    left, middle, right = (np.ascontiguousarray(panorama[:, start : start + 384]) for start in (0, 130, 260))
    dataset = add_pairs(tmp_path, [left, right])
    assert run_split(dataset).counts == {"train": 1, "val": 0, "test": 1}
    freeze_test_split(dataset.root)
    splits = get_splits(dataset)
    add_pairs(tmp_path, [middle])
    run_split(dataset)
    assert get_splits(dataset) == [*splits, ""]
    assert list_leakage(dataset.root, "test") == []


def test_version1_test_split_counts_as_frozen(tmp_path):
    dataset = Dataset(shutil.copytree(VERSION1_DIRECTORY, tmp_path / "set", symlinks=True))
    assert read_split_version(dataset).frozen_ids == {dataset.kept("test")[0].id}


def test_read_only_dataset_is_checked_from_its_cache_without_a_write(dataset, monkeypatch):
    contents = {path: path.read_bytes() for path in dataset.root.rglob("*") if path.is_file()}
    monkeypatch.setattr("os.access", lambda *arguments: False)
    monkeypatch.setattr("uhdm_tools.splitting.signature_cache.read_source", Mock(side_effect=AssertionError))
    assert list_leakage(dataset.root, "test") == []
    freeze_test_split(dataset.root)
    assert {path: path.read_bytes() for path in dataset.root.rglob("*") if path.is_file()} == contents


def test_erased_signature_leaves_no_bytes_in_the_cache(dataset):
    source_hash = dataset.kept()[0].source_hash
    with open_signature_cache(dataset) as cache:
        color_grid = cache.load_signature(source_hash, 0).color_grid
    (cache_path,) = dataset.cache_dir.glob("likeness*")
    shutil.copyfile(cache_path, dataset.cache_dir / "likeness-2.sqlite")
    assert color_grid in cache_path.read_bytes()
    erase_signatures(dataset, [source_hash])
    assert not any(color_grid in path.read_bytes() for path in dataset.cache_dir.glob("likeness*"))
