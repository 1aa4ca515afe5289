"""Conversion and validation of settings."""

from pathlib import Path

import pytest

from uhdm_tools import AlignSettings, EvalSettings, TrainSettings, UserError
from uhdm_tools.core.settings import parse_screen_size


def test_values_are_converted(monkeypatch):
    monkeypatch.setenv("UHDM_DATASET", "elsewhere")
    settings = AlignSettings(captures="photos", workers="2")
    assert (settings.captures, settings.workers, settings.dataset) == (Path("photos"), 2, Path("elsewhere"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("workers", 0), ("sources", ""), ("workers", 1.5), ("method", "flow"), ("watch", "no"), ("max_error", "nan")],
)
def test_invalid_value_error_names_the_option(name, value):
    with pytest.raises(UserError, match="--" + name.replace("_", "-")):
        AlignSettings(captures="photos", **{name: value})


def test_choices_ignore_case_and_spaces_after_commas():
    assert TrainSettings(precision="BF16").precision == "bf16"
    assert EvalSettings(metrics="psnr, SSIM").metrics == ("psnr", "ssim")


@pytest.mark.parametrize("text", ["3840x2160", " 3840 X 2160", "3840×2160", "3840*2160"])
def test_screen_size_accepts_common_spellings(text):
    assert parse_screen_size(text, "--size") == (3840, 2160)


@pytest.mark.parametrize("text", ["4K", "3840", "16x9", "38400x2160", "3840x2160x3"])
def test_invalid_screen_size_is_rejected(text):
    with pytest.raises(UserError, match=r"--size.*like 3840x2160"):
        parse_screen_size(text, "--size")
