"""`uhdm split` on a dataset directory: its links, summary and stored options."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support.synthetic_datasets import add_pairs, make_scene, update_row
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import ROLES
from uhdm_tools.splitting.run import ensure_split, split_dataset
from uhdm_tools.splitting.settings import SplitSettings
from uhdm_tools.splitting.state import read_split_settings, write_split_state

VERSION1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version1" / "dataset"


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    return add_pairs(tmp_path_factory.mktemp("split") / "set", [make_scene(seed, 96, 64) for seed in range(10)], 3).root


@pytest.fixture
def dataset(template_directory, tmp_path):
    return Dataset(shutil.copytree(template_directory, tmp_path / "my set"))


def run_split(dataset, **options):
    return split_dataset(SplitSettings(dataset=dataset.root, **options))


def assert_links_match_manifest(dataset):
    contents = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in dataset.root.glob("[tv]*/0*")}
    expected_contents = {}
    for row in filter(lambda row: row.split, dataset.kept()):
        for role in ROLES:
            path = dataset.path(getattr(row, role))
            expected_contents[f"{row.split}/{row.number:04d}_{role}{path.suffix}"] = path.read_bytes()
    assert contents == expected_contents


def get_link_mode(path):
    if path.is_symlink():
        return "symbolic"
    return "hard" if path.stat().st_nlink > 1 else "copy"


@pytest.mark.parametrize(
    ("denied_calls", "expected_mode"), [([], "symbolic"), (["symlink"], "hard"), (["symlink", "link"], "copy")]
)
def test_links_track_the_manifest_and_preserve_other_files(dataset, tmp_path, monkeypatch, denied_calls, expected_mode):
    for name in denied_calls:
        monkeypatch.setattr(os, name, Mock(side_effect=PermissionError))
    assert run_split(dataset).counts == {"train": 27, "val": 0, "test": 3}
    assert [get_link_mode(path) for path in dataset.root.glob("[tv]*/*")] == [expected_mode] * 60
    assert [getattr(os, name).call_count for name in denied_calls] == [1] * len(denied_calls)
    (dataset.root / "train/notes.txt").write_text("user data")
    dataset = Dataset(dataset.root.rename(tmp_path / "moved"))
    assert_links_match_manifest(dataset)
    numbers = {row.id: row.number for row in dataset.kept()}
    dropped_id = dataset.kept("train")[0].id
    dataset.manifest.decide([dropped_id], "drop")
    run_split(dataset, fresh=True, seed=5, val=3)
    assert dataset.manifest.read_rows()[dropped_id].split == ""
    assert {row.id: row.number for row in dataset.manifest.read_rows().values()} == numbers
    assert_links_match_manifest(dataset)
    assert (dataset.root / "train/notes.txt").read_text() == "user data"


@pytest.mark.parametrize("preserves_symlinks", [True, False])
def test_links_of_a_version1_dataset_are_updated(tmp_path, preserves_symlinks):
    dataset = Dataset(shutil.copytree(VERSION1_DIRECTORY, tmp_path / "set", symlinks=preserves_symlinks))
    dataset.manifest.decide([dataset.kept("train")[0].id], "drop")
    assert run_split(dataset).counts == {"train": 1, "val": 1, "test": 1}
    assert_links_match_manifest(dataset)


def test_version1_split_state_is_rewritten_identically(tmp_path):
    version1_dataset = Dataset(VERSION1_DIRECTORY)
    write_split_state(Dataset(tmp_path), read_split_settings(version1_dataset), version1_dataset.kept())
    assert json.loads((tmp_path / "split.json").read_text()) == json.loads(
        (VERSION1_DIRECTORY / "split.json").read_text()
    )


def test_user_file_with_a_link_name_is_not_replaced(dataset):
    run_split(dataset)
    path = dataset.root / "train/0000_gt.png"
    path.unlink()
    path.write_text("user data")
    with pytest.raises(UserError, match=r"0000_gt\.png is not a link"):
        run_split(dataset)
    assert path.read_text() == "user data"


def test_requesting_too_many_pairs_fails_and_assigns_nothing(dataset, uhdm):
    output = uhdm("split", "--dataset", dataset.root, "--train", 30, "--test", 10, ok=False).output
    assert "40 pairs, but only 30 are kept" in output
    assert [row.split for row in dataset.kept()] == [""] * 30


def test_summary_reports_relaxed_constraints(dataset):
    assert "The test split has 3 pairs instead of 4" in str(run_split(dataset, train=26, test=4))
    assert "assigned pairs keep their split" in str(run_split(dataset, test=15, reset_counts=True))
    train_row, test_row = dataset.kept("train")[0], dataset.kept("test")[0]
    update_row(dataset, test_row, source=train_row.source, source_hash=train_row.source_hash)  # `align` corrected it.
    assert "1 pair changed split to prevent leakage" in str(ensure_split(dataset.root))
    assert dataset.manifest.read_rows()[test_row.id].split == "train"


def test_ensure_split_preserves_counts_and_holdout(dataset):
    assert ensure_split(dataset.root).counts["test"] == 3
    run_split(dataset, fresh=True, hold_out_camera="iPhone XR", train=10)
    assert ensure_split(dataset.root) is None
    add_pairs(dataset.root, [make_scene(99, 96, 64)], 3)
    assert ensure_split(dataset.root).counts["train"] == 10
    run_split(dataset)
    assert {row.camera for row in dataset.kept("test")} == {"iPhone XR"}
    assert {row.camera for row in dataset.kept("train")} == {"iPhone 13", "Redmi K30 Pro"}
    with pytest.raises(UserError, match="'iPhone 13'"):
        run_split(dataset, hold_out_camera="iphone13")


def test_random_split_reports_its_leakage(dataset):
    summary = run_split(dataset, random=True, test=10)
    assert summary.counts == {"train": 20, "val": 0, "test": 10}
    leaked_sources = {row.source for row in dataset.kept("train")} & {row.source for row in dataset.kept("test")}
    assert f"{len(leaked_sources)} sources in several splits" in str(summary)


def test_split_interrupted_before_writing_links_is_completed_by_ensure_split(dataset, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("uhdm_tools.splitting.run.write_links", Mock(side_effect=KeyboardInterrupt))
        run_split(dataset, test=6)
    assert ensure_split(dataset.root).counts["test"] == 6
    assert_links_match_manifest(dataset)
