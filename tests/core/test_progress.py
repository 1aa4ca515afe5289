"""Progress bars appear on a terminal and never in piped output."""

import io
import re
import shutil
import sys
from pathlib import Path

import pytest

from uhdm_tools.core.progress import create_progress_bar
from uhdm_tools.training import loop

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version1"


@pytest.mark.parametrize(
    ("is_tty", "enabled", "expected"), [(True, True, True), (True, False, False), (False, True, False)]
)
def test_bar_is_drawn_only_on_a_tty(monkeypatch, is_tty, enabled, expected):
    stream = io.StringIO()
    stream.isatty = lambda: is_tty
    monkeypatch.setattr(sys, "stderr", stream)
    assert list(create_progress_bar("Counting", range(3), enabled=enabled)) == [0, 1, 2]
    assert ("Counting" in stream.getvalue()) == expected


def test_piped_output_has_plain_lines_only(uhdm, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy", symlinks=True))
    monkeypatch.setattr(loop, "STEP_LOG_INTERVAL_SECONDS", 0)
    output = uhdm("simulate", "--sources", "dataset/sources", "--out", "photos", "--scale", 0.1, "--count", 1).output
    output += uhdm("train", "--init", "esdnet-init.pt", "--loss", "l1", "--crop", 32, "--steps", 1).output
    assert not re.search(r"[\r\x1b]", output)
    assert re.search(r"^Epoch \d, step 1: loss \d\.\d{4}$", output, re.MULTILINE)
