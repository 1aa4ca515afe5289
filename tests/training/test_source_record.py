"""Checkpoints record their sources and test digest, through fine-tuning."""

import json

import cv2

from tests.support.synthetic_datasets import add_pairs, make_scene, update_row
from tests.support.training import build_small_esdnet
from uhdm_tools.models.checkpoint import load_checkpoint, save_checkpoint
from uhdm_tools.splitting.versions import read_split_version


def make_dataset(root, train_image, test_image):
    dataset = add_pairs(root, [train_image, test_image])
    for row, split in zip(dataset.kept(), ("train", "test"), strict=True):
        update_row(dataset, row, split=split)
    return dataset


def test_near_duplicate_of_an_ancestor_run_is_reported_in_another_dataset(uhdm, tmp_path):
    def train_from(checkpoint_path, dataset):
        options = "--loss", "l1", "--crop", 32, "--steps", 1, "--device", "cpu", "--json"
        return uhdm(
            "train", "--dataset", dataset.root, "--init", checkpoint_path, "--out", dataset.root / "run", *options
        )

    scenes = [make_scene(seed, 96, 64) for seed in range(5)]
    first = make_dataset(tmp_path / "first", scenes[0], scenes[1])
    second = make_dataset(tmp_path / "second", scenes[2], scenes[3])
    third = make_dataset(tmp_path / "third", scenes[4], cv2.resize(scenes[0], (144, 96)))
    save_checkpoint(tmp_path / "initial.pt", build_small_esdnet())
    digest = json.loads(train_from(tmp_path / "initial.pt", first).stdout)["test_digest"]
    assert load_checkpoint(first.root / "run/last.pt").training["test_digest"] == digest
    assert read_split_version(first).frozen_digest == digest
    assert "inflates" not in train_from(first.root / "run/last.pt", second).stderr
    checkpoint_path = second.root / "run/last.pt"
    assert "was trained on the sources of 1 of the 1" in train_from(checkpoint_path, third).stderr
    result = uhdm("eval", "--dataset", third.root, "--checkpoint", checkpoint_path, "--metrics", "psnr")
    assert "was trained on the sources of 1 of the 1" in result.stdout
