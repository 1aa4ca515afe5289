import shutil

import pytest

from tests.support.synthetic_datasets import disable_figures, make_split_dataset
from uhdm_tools.dataset.directory import Dataset


@pytest.fixture(scope="package")
def template_directory(tmp_path_factory):
    return make_split_dataset(tmp_path_factory.mktemp("publishing") / "set").root


@pytest.fixture
def dataset(template_directory, tmp_path):
    return Dataset(shutil.copytree(template_directory, tmp_path / "set", symlinks=True))


@pytest.fixture
def no_figures(monkeypatch):
    disable_figures(monkeypatch)
