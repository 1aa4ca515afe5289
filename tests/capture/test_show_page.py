"""The slideshow page in Chromium."""

import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import browser, open_tab, serve_and_open_tab, wait_for_state  # noqa: F401
from tests.support.camera import StandInCamera
from tests.support.review import decode_image, make_block_image, wait_until
from uhdm_tools.capture.show.server import SlideshowServer
from uhdm_tools.capture.show.settings import ShowSettings
from uhdm_tools.capture.show.slideshow import Slideshow
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.slideshow_log import read_slideshow_log
from uhdm_tools.imaging.read import read_source
from uhdm_tools.imaging.write import write_image

VIEWPORT = {"width": 640, "height": 480}


@pytest.fixture
def dataset(tmp_path):
    dataset = Dataset(tmp_path / "set")
    for number in range(1, 5):
        write_image(dataset.sources_dir / f"{number}.png", make_block_image(number, 64, 48))
    return dataset


@pytest.fixture
def camera(tmp_path):
    return StandInCamera(tmp_path / "camera")


@pytest.fixture
def open_slideshow(request, dataset):
    def open_slideshow(device_scale_factor=1, **options):
        return serve_and_open_tab(
            request.getfixturevalue("browser"),
            create_server(dataset, **options),
            viewport=VIEWPORT,
            device_scale_factor=device_scale_factor,
        )

    return open_slideshow


def create_server(dataset, **options):
    return SlideshowServer(Slideshow(ShowSettings(dataset=dataset.root, **options)))


def start_slideshow(tab):
    for label in ("Full screen", "Start"):
        expect(tab.locator("body[data-state=checklist] #begin")).to_have_text(label)
        tab.keyboard.press("Space")


def wait_for_image(tab, number):
    tab.wait_for_selector(f"body[data-state=displayed][data-number='{number}']")


def press_key(tab, key, expected_state):
    tab.keyboard.press(key)
    tab.wait_for_selector(f"body[data-state={expected_state}]")


def list_displayed(dataset):
    """Return the logged source names; a name has a "?" if its display ended before it was done."""
    intervals = read_slideshow_log(dataset)
    return " ".join(Path(interval.source).stem + ("" if interval.is_done else "?") for interval in intervals)


def list_photographed(camera):
    return " ".join(Path(path).stem for path in camera.read_photos().values())


@pytest.mark.parametrize("scale", [1, 1.25, 2])
def test_one_source_pixel_is_one_device_pixel_on_black(dataset, open_slideshow, scale):
    source_path = dataset.sources_dir / "1.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (201, 303, 4), np.uint8)).save(source_path)
    with open_slideshow(scale) as tab:
        start_slideshow(tab)
        wait_for_image(tab, 1)
        screenshot = decode_image(tab.screenshot())
        assert tab.evaluate("getComputedStyle(document.elementFromPoint(9, 9)).cursor") == "none"
    width, height = round(640 * scale), round(480 * scale)
    expected = np.zeros((height, width, 3), np.uint8)
    expected[(height - 201) // 2 :, (width - 303) // 2 :][:201, :303] = read_source(source_path)
    assert np.array_equal(screenshot, expected)
    interval = read_slideshow_log(dataset)[0]
    assert (interval.resolution, interval.displayed_size) == ((width, height), (303, 201))


def test_keys_double_click_viewpoint_prompt_and_quit(dataset, open_slideshow):
    write_image(dataset.sources_dir / "2.png", make_block_image(2, 1280, 480))
    with open_slideshow(shots_per_viewpoint=2, screen="left", start=1) as tab:
        with tab.expect_response(lambda response: "2.png" in response.url):  # Preloading.
            start_slideshow(tab)
        wait_for_image(tab, 1)
        tab.mouse.click(50, 50)
        wait_for_image(tab, 2)
        tab.mouse.down(click_count=2)
        tab.mouse.up(click_count=2)
        tab.evaluate("document.dispatchEvent(new Event('fullscreenchange'))")  # A late event for entering it.
        assert tab.get_attribute("body", "data-state") == "displayed"
        press_key(tab, "ArrowRight", "viewpoint")
        tab.keyboard.press("PageUp")
        wait_for_image(tab, 2)
        press_key(tab, "Space", "viewpoint")
        tab.keyboard.press("Space")
        wait_for_image(tab, 3)
        press_key(tab, "q", "finished")
        expect(tab.locator("#notice-text")).to_contain_text("2 images left: run the command without --start")
    assert list_displayed(dataset) == "1 2 2 3?"
    interval = read_slideshow_log(dataset)[1]
    assert (interval.displayed_size, interval.screen) == ((640, 240), "left")


def test_timer_displays_sources_added_during_the_run_and_end_card_names_skipped_ones(dataset, open_slideshow):
    dataset.path("sources/3.png").write_bytes(b"not an image")
    with open_slideshow(interval=0.01) as tab:
        write_image(dataset.sources_dir / "1b.png", make_block_image(0, 64, 48))
        start_slideshow(tab)
        wait_for_state(tab, "finished")
        expect(tab.locator("#skipped")).to_contain_text("3.png")
    assert list_displayed(dataset) == "1 2 4 1b"


@pytest.mark.parametrize(
    "script",
    [
        "document.exitFullscreen()",
        "document.getElementById('screen').style.right = '9px'; dispatchEvent(new Event('resize'))",
    ],
)
def test_display_change_while_settling_cancels_the_shutter(dataset, camera, open_slideshow, script):
    with open_slideshow(shutter=camera.command, settle=600) as tab:
        tab.clock.install()
        start_slideshow(tab)
        wait_for_state(tab, "settling")
        tab.evaluate(script)
        wait_for_state(tab, "checklist")
        tab.clock.fast_forward(601_000)
        expect(tab.locator("#plan")).to_contain_text("image 1 of 4")
        press_key(tab, "q", "finished")
    assert not camera.pid_file.exists()
    assert list_displayed(dataset) == "1?"


def test_pause_neither_repeats_a_photo_nor_loses_the_viewpoint_prompt(camera, open_slideshow):
    with open_slideshow(shutter=camera.command, settle=0, start=3, shots_per_viewpoint=1) as tab:
        camera.blocked_file.touch()
        start_slideshow(tab)
        wait_for_state(tab, "shooting")
        tab.keyboard.press("p")
        camera.blocked_file.unlink()
        wait_for_state(tab, "paused")
        press_key(tab, "Space", "viewpoint")
        tab.keyboard.press("Space")
        wait_for_image(tab, 4)
        press_key(tab, "p", "paused")
        press_key(tab, "Space", "finished")
    assert list_photographed(camera) == "3 4"


def test_reload_during_the_shutter_command_does_not_repeat_the_photo(dataset, camera, open_slideshow):
    with open_slideshow(shutter=camera.command, settle=0, start=3, interval=0) as tab:
        camera.blocked_file.touch()
        start_slideshow(tab)
        wait_until(camera.pid_file.exists, "the shutter command to start")
        tab.reload()
        wait_for_state(tab, "preparing")
        camera.blocked_file.unlink()
        start_slideshow(tab)
        wait_for_state(tab, "finished")
    assert list_photographed(camera) == "3 4"
    assert list_displayed(dataset) == "3 4"


def test_shutter_runs_inside_its_display_interval_and_is_retried_after_a_failure(dataset, camera, open_slideshow):
    camera.unplugged_file.touch()
    with open_slideshow(shutter=camera.command, start=3, interval=0, settle=0.1) as tab:
        start_slideshow(tab)
        expect(tab.locator("#notice-text")).to_contain_text("status 1: no device")
        camera.unplugged_file.unlink()
        press_key(tab, "Space", "finished")
    assert list_displayed(dataset) == "3? 3 4"
    assert list_photographed(camera) == "3 4"
    for number, interval in zip(camera.read_photos(), read_slideshow_log(dataset)[1:], strict=True):
        photo_time = (camera.directory / f"{number}.photo").stat().st_mtime
        assert interval.start + 0.08 < photo_time < interval.end < time.time()


def test_tab_continues_after_a_server_restart(dataset, request):
    first_server = create_server(dataset)
    serving = first_server.serve_in_background()
    with open_tab(request.getfixturevalue("browser"), serving.__enter__(), viewport=VIEWPORT) as tab:
        start_slideshow(tab)
        wait_for_image(tab, 1)
        tab.keyboard.press("Space")
        wait_for_image(tab, 2)
        serving.__exit__(None, None, None)
        first_server.slideshow.end_display()
        press_key(tab, "Space", "failed")
        with create_server(dataset).serve_in_background():
            tab.keyboard.press("Space")
            wait_for_image(tab, 2)
            press_key(tab, "q", "finished")
    assert list_displayed(dataset) == "1 2? 2?"
