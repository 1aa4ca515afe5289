from unittest.mock import Mock

import pytest
import torch

from tests.support.synthetic_datasets import add_pairs, make_scene
from uhdm_tools.evaluation import cost
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image
from uhdm_tools.loading.pairs import list_pairs


@pytest.fixture(autouse=True)
def offline_torch_hub(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", Mock(side_effect=OSError("offline")))


@pytest.fixture(autouse=True)
def few_timed_runs(monkeypatch):
    monkeypatch.setattr(cost, "_MIN_TIMED_SECONDS", 0)


@pytest.fixture
def dataset(tmp_path):
    """Six test pairs: two captures of each of three sources."""
    dataset = add_pairs(tmp_path / "dataset", [make_scene(seed, 64, 48) for seed in range(3)], 2)
    with dataset.manifest.edit() as rows:
        rows.update({key: row._replace(number=index, split="test") for index, (key, row) in enumerate(rows.items())})
    return dataset


@pytest.fixture
def output_directory(dataset, tmp_path):
    """Outputs that differ from the ground truth by one 8-bit level, named after the links."""
    for pair in list_pairs(dataset.root, "test"):
        write_image(tmp_path / f"outputs/{pair.number:04d}_moire.png", read_photo(pair.gt) ^ 1)
    return tmp_path / "outputs"
