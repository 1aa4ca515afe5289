"""Run every `python` code block of the README and the manual as a script, as a reader would."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "version1"
PYTHON_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def find_examples():
    pages = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
    examples = [
        pytest.param(textwrap.dedent(code), id=f"{page.name}-{number}")
        for page in pages
        for number, code in enumerate(PYTHON_BLOCK.findall(page.read_text(encoding="utf-8")), 1)
    ]
    assert examples
    return examples


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory, uhdm):
    """A directory with the paths that examples name: dataset/, photos/, photo.jpg, runs/esdnet/ and hub/."""
    directory = tmp_path_factory.mktemp("examples") / "inputs"
    shutil.copytree(FIXTURE_DIRECTORY, directory, symlinks=True)
    shutil.copytree(directory / "dataset" / "photos", directory / "photos")
    first_photo, *other_photos = sorted((directory / "photos").rglob("*.jpg"))
    shutil.copyfile(first_photo, directory / "photo.jpg")
    for photo in other_photos:  # One photo keeps the alignment example fast.
        photo.unlink()
    uhdm("export", "huggingface", "--dataset", directory / "dataset", "--out", directory / "hub")
    return directory


@pytest.mark.parametrize("code", find_examples())
def test_example_runs(code, example_inputs, tmp_path):
    directory = shutil.copytree(example_inputs, tmp_path / "work", symlinks=True)
    (directory / "example.py").write_text(code, encoding="utf-8")
    # USE_TORCH=0 stops `datasets` from importing torch, which takes seconds.
    environment = os.environ | {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "USE_TORCH": "0"}
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=directory, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
