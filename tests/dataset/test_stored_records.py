"""The stored keys of the JSON formats. Rewriting what release 0.1.0 wrote must reproduce its content."""

import json
import shutil
from pathlib import Path

import pytest

from uhdm_tools import Dataset, UserError
from uhdm_tools.dataset.align_state import read_align_state, write_align_state
from uhdm_tools.dataset.geometry_record import read_record, write_record
from uhdm_tools.dataset.slideshow_log import SlideshowLogWriter, read_displayed_sources, read_slideshow_log

VERSION1_DATASET = Dataset(Path(__file__).parents[1] / "fixtures" / "version1" / "dataset")
ROW_ID = "pce2ff7b523a9b9f"


def read_events(path):
    """Return the events of a slideshow log, with every time set to 0."""
    return [json.loads(line) | {"time": 0} for line in path.read_text().splitlines()]


def test_geometry_record_is_rewritten_identically(tmp_path):
    dataset = Dataset(tmp_path)
    write_record(dataset, ROW_ID, read_record(VERSION1_DATASET, ROW_ID))
    assert dataset.get_record_path(ROW_ID).read_text() == VERSION1_DATASET.get_record_path(ROW_ID).read_text()


@pytest.mark.parametrize("content", ["", "{", "[]", "{}", "null"])
def test_corrupt_geometry_record_counts_as_missing(tmp_path, content):
    dataset = Dataset(tmp_path)
    dataset.pairs_dir.mkdir()
    dataset.get_record_path(ROW_ID).write_text(content)
    assert read_record(dataset, ROW_ID) is None


def test_newer_geometry_record_is_rejected(tmp_path):
    dataset = Dataset(tmp_path)
    dataset.pairs_dir.mkdir()
    dataset.get_record_path(ROW_ID).write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="format_version 2"):
        read_record(dataset, ROW_ID)


def test_align_state_keeps_its_version1_keys(tmp_path):
    dataset = Dataset(tmp_path)
    write_align_state(dataset, read_align_state(VERSION1_DATASET))
    new_state, old_state = (
        json.loads((root / "align.json").read_bytes()) for root in (tmp_path, VERSION1_DATASET.root)
    )
    assert old_state.items() <= new_state.items()


def test_slideshow_log_is_rewritten_identically(tmp_path):
    writer = SlideshowLogWriter(Dataset(tmp_path), "bench", False)
    for interval in read_slideshow_log(VERSION1_DATASET):
        writer.start_display(interval.source, interval.resolution, interval.displayed_size)
        writer.end_display(is_done=interval.is_done)
    (version1_path,) = (VERSION1_DATASET.root / "slideshow").iterdir()
    assert read_events(writer.path) == read_events(version1_path)


def test_displayed_sources_match_the_parsed_log(tmp_path):
    shutil.copytree(VERSION1_DATASET.root / "slideshow", tmp_path / "slideshow")
    dataset = Dataset(tmp_path)
    SlideshowLogWriter(dataset, '"source": "x"', False).start_display('sources/é "1"\\.png', (8, 6), (8, 6))
    sources = {interval.source for interval in read_slideshow_log(dataset)}
    assert len(sources) == 7
    assert read_displayed_sources(dataset) == sources
