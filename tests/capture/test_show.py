"""The slideshow without a browser: progress per source, the log, and the shutter command."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.camera import StandInCamera
from tests.support.review import TIMEOUT_SECONDS, make_block_image, make_dataset, make_row, update_row, wait_until
from uhdm_tools.capture.show.server import SlideshowServer
from uhdm_tools.capture.show.settings import ShowSettings
from uhdm_tools.capture.show.shutter import run_shutter_command
from uhdm_tools.capture.show.slideshow import Slideshow
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.slideshow_log import SlideshowLogWriter, read_slideshow_log
from uhdm_tools.imaging.write import write_image

SIZES = (800, 600), (320, 240)


@pytest.fixture
def dataset(tmp_path):
    dataset = Dataset(tmp_path / "set")
    for name in "12345":
        add_source(dataset, name)
    return dataset


@pytest.fixture
def camera(tmp_path):
    return StandInCamera(tmp_path / "camera")


def add_source(dataset, name):
    write_image(dataset.sources_dir / f"{name}.png", make_block_image(0, 16, 16))


def run_slideshow(dataset, quit_on=None, **options):
    """Do what the page does, until the end or until source `quit_on` is displayed. Return the displayed names."""
    slideshow = Slideshow(ShowSettings(dataset=dataset.root, **options))
    names = []
    while quit_on not in names and (source := slideshow.progress.get_next_source()):
        if slideshow.load_image(source) is not None:
            names.append(Path(source).stem)
            slideshow.start_display("tab", source, *SIZES)
            if slideshow.settings.shutter:
                slideshow.take_photo("tab")
            slideshow.end_display("tab", is_done=quit_on not in names)
    return " ".join(names)


def write_manifest(dataset, kept_names):
    """Write the manifest as `align` would after a slideshow run."""
    rows = [make_row(name, "keep", source=f"sources/{name}.png") for name in kept_names]
    make_dataset(dataset.root, rows, with_images=False)
    os.utime(dataset.manifest.path, (time.time(),) * 2)  # The file system's clock is coarser than the log's.


def test_corrupt_and_truncated_log_lines_are_skipped(dataset, caplog):
    writer = SlideshowLogWriter(dataset, "", False)
    writer.start_display("sources/1.png", *SIZES)
    writer.start_display("sources/2.png", *SIZES)
    with writer.path.open("a", encoding="utf-8") as file:
        file.write('[1]\n{"time": 17')
    first, second = read_slideshow_log(dataset)
    assert first.start <= first.end <= second.start < second.end
    assert (first.resolution, first.displayed_size, first.screen_label) == (*SIZES, "800x600")
    assert "line 4" in caplog.text


def test_each_screen_resumes_separately_and_then_starts_a_new_round(dataset):
    assert run_slideshow(dataset, "3", screen="left") == "1 2 3"
    assert run_slideshow(dataset, "2", screen="right") == "1 2"
    assert run_slideshow(dataset, screen="left") == "3 4 5"
    assert run_slideshow(dataset, "2", screen="left") == "1 2"
    assert run_slideshow(dataset, screen="left") == "2 3 4 5"
    assert run_slideshow(dataset, screen="right") == "2 3 4 5"


def test_added_sources_are_displayed_once_and_repeat_no_other(dataset):
    run_slideshow(dataset, "4")
    add_source(dataset, "1b")
    assert run_slideshow(dataset) == "4 5 1b"
    add_source(dataset, "2b")
    assert run_slideshow(dataset) == "2b"


def test_removing_the_resume_source_repeats_no_other(dataset):
    run_slideshow(dataset, "3")
    dataset.path("sources/3.png").unlink()
    assert run_slideshow(dataset) == "4 5"


def test_unreadable_last_source_does_not_block_a_new_round(dataset):
    dataset.path("sources/5.png").write_bytes(b"not an image")
    assert run_slideshow(dataset) == "1 2 3 4"
    assert run_slideshow(dataset) == "1 2 3 4"
    add_source(dataset, "5")
    assert run_slideshow(dataset) == "5"


def test_run_with_start_is_resumed_without_it(dataset):
    assert run_slideshow(dataset, "4", start=3) == "3 4"
    assert run_slideshow(dataset) == "4 5 1 2"
    assert run_slideshow(dataset, "3", start=2) == "2 3"
    assert run_slideshow(dataset) == "3 4 5"


def test_interrupted_run_with_start_says_how_to_resume(uhdm, dataset, monkeypatch):
    def interrupt_server(_server):
        raise KeyboardInterrupt

    monkeypatch.setattr(SlideshowServer, "serve_until_finished", interrupt_server)
    result = uhdm("show", "--dataset", dataset.root, "--start", 3, ok=False)
    assert result.exit_code == 130
    assert "without --start" in result.output


def test_reshoot_resumes_until_the_manifest_changes(dataset):
    run_slideshow(dataset)
    write_manifest(dataset, "13")
    assert run_slideshow(dataset, "4", reshoot=True) == "2 4"
    assert run_slideshow(dataset, "5", reshoot=True) == "4 5"
    write_manifest(dataset, "134")
    assert run_slideshow(dataset, reshoot=True) == "2 5"


def test_reshoot_omits_sources_not_reached_and_rejects_an_empty_list(dataset):
    run_slideshow(dataset, "3")
    write_manifest(dataset, "13")
    assert run_slideshow(dataset, reshoot=True) == "2"
    assert run_slideshow(dataset) == "3 4 5"
    write_manifest(dataset, "12345")
    with pytest.raises(UserError, match="--reshoot"):
        run_slideshow(dataset, reshoot=True)
    update_row(dataset, "4", status="drop")
    assert run_slideshow(dataset, reshoot=True) == "4"


def test_capture_number_never_repeats_across_runs_screens_and_reshoots(dataset, camera):
    run_slideshow(dataset, "2", shutter=camera.command)
    run_slideshow(dataset, "1", shutter=camera.command, screen="right")
    write_manifest(dataset, "1")
    run_slideshow(dataset, shutter=camera.command, reshoot=True)
    names = {number: Path(path).stem for number, path in camera.read_photos().items()}
    assert names == {1: "1", 2: "2", 3: "1", 4: "2"}


def test_capture_number_exceeds_those_of_a_version1_shoot(dataset, camera):
    writer = SlideshowLogWriter(dataset, "", False)
    writer.start_display("sources/4.png", *SIZES)
    writer.end_display(is_done=True)
    run_slideshow(dataset, "5", shutter=camera.command)
    assert list(camera.read_photos()) == [6]


def test_black_ink_on_transparency_is_skipped_with_its_cause(dataset, caplog):
    rgba = np.zeros((16, 16, 4), np.uint8)
    rgba[4:8, :, 3] = 255
    Image.fromarray(rgba).save(dataset.sources_dir / "2.png")
    assert run_slideshow(dataset) == "1 3 4 5"
    assert "2.png: it is entirely black" in caplog.text


def test_only_the_displaying_tab_can_shoot_or_advance(dataset, camera):
    slideshow = Slideshow(ShowSettings(dataset=dataset.root, shutter=camera.command))
    slideshow.start_display("first", "sources/1.png", *SIZES)
    slideshow.start_display("second", "sources/1.png", *SIZES)
    with pytest.raises(UserError, match="Another window"):
        slideshow.take_photo("first")
    slideshow.end_display("first", is_done=True)
    assert slideshow.progress.get_next_source() == "sources/1.png"
    slideshow.take_photo("second")
    with pytest.raises(UserError, match="Another window"):
        slideshow.start_display("first", "sources/1.png", *SIZES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--start", 6], "last image is number 5"),
        (["--sources", "absent"], "absent"),
        (["--interval", 0], "--interval 0"),
        (["--host", ""], "--host"),
    ],
)
def test_invalid_option_is_named(uhdm, dataset, options, message):
    assert message in uhdm("show", "--dataset", dataset.root, *options, ok=False).output


def test_file_name_reaches_the_shutter_command_uninterpreted(tmp_path, camera):
    source = tmp_path / "é $(echo a) `echo b`; & %PATH% {name}'.png"
    run_shutter_command(camera.command, source, 7, TIMEOUT_SECONDS)
    assert camera.read_photos() == {7: str(source)}


def test_shutter_timeout_kills_the_process_tree(tmp_path, camera, monkeypatch):
    original_wait = subprocess.Popen.wait
    camera_processes = []

    def wait_after_start(process, timeout=None):
        if not camera_processes:
            wait_until(camera.pid_file.exists, "the shutter command to start")
            camera_processes.append(psutil.Process(int(camera.pid_file.read_text())))
        return original_wait(process, timeout)

    def has_exited():
        with suppress(psutil.NoSuchProcess):
            return camera_processes[0].status() == psutil.STATUS_ZOMBIE
        return True

    monkeypatch.setattr(subprocess.Popen, "wait", wait_after_start)
    camera.blocked_file.touch()
    with pytest.raises(UserError, match="--shutter-timeout"):
        run_shutter_command(f"{camera.command} && echo done", tmp_path, 1, 0.01)
    wait_until(has_exited, "the shell's child process to exit")
