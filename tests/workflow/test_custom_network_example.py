"""Follow the first example of docs/custom-networks.md, from the user's file to the table."""

import re
import shlex
import sys
from pathlib import Path

from tests.support.synthetic_datasets import add_pairs, make_scene
from uhdm_tools.imaging.write import write_image

PAGE_PATH = Path(__file__).parents[2] / "docs" / "custom-networks.md"


def test_example_reaches_the_table(uhdm, tmp_path, monkeypatch):
    code, commands = re.findall(r"^```\w+\n(.*?)^```", PAGE_PATH.read_text(encoding="utf-8"), re.M | re.S)[:2]
    assert len((code + commands).splitlines()) <= 20
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    add_pairs(tmp_path / "dataset", [make_scene(seed, 80, 64) for seed in range(10)])
    write_image(Path("photos/photo.png"), make_scene(10, 50, 40))
    Path("mynet.py").write_text(code, encoding="utf-8")
    for command in commands.replace("\\\n", "").splitlines():
        uhdm(*shlex.split(command.replace("--steps 100", "--steps 1"))[1:])
    assert Path("restored/photo.png").exists()
    table = Path("results/table.md").read_text(encoding="utf-8")
    assert "Mine" in table
    assert "DMCNN" in table
