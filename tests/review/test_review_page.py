"""The review page in Chromium."""

import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, open_tab, serve_and_open_tab, wait_for_state  # noqa: F401
from tests.support.review import (
    decode_image,
    make_block_image,
    make_dataset,
    make_row,
    read_column,
    update_row,
    wait_until,
)
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.imaging.write import write_image
from uhdm_tools.review.queue import ReviewQueue
from uhdm_tools.review.settings import ReviewSettings
from uhdm_tools.review.web_api import ReviewServer

MARKUP = "<img src=x onerror=alert(1)>"
VIEWPORT = {"width": 900, "height": 600}  # A grid page has 4 x 2 tiles.


@pytest.fixture
def dataset(tmp_path):
    rows = [
        make_row("a", error_px=3.0, fault="glare", camera="One", reason=MARKUP, capture=f"photos/{MARKUP}.png"),
        make_row("b", error_px=2.0, fault="blur", camera=MARKUP),
        make_row("c", error_px=1.0, fault="blur", camera="One"),
        *(make_row(f"kept{index}", "keep") for index in range(4)),
        make_row("lost", "failed"),
    ]
    return make_dataset(tmp_path / "set", rows, (64, 48))


@pytest.fixture
def chromium(request):
    return request.getfixturevalue("browser")


def create_server(dataset, **options):
    settings = ReviewSettings(dataset=dataset.root, **options)
    return ReviewServer(ReviewQueue(Dataset(dataset.root), settings.sample), settings)


def open_review(chromium, dataset, **context_options):
    return serve_and_open_tab(chromium, create_server(dataset), viewport=VIEWPORT, **context_options)


def wait_for_row(tab, row_id, state="pair"):
    tab.wait_for_selector(f"body[data-state={state}][data-row-id='{row_id}']")


def press_key(tab, key, expected_row_id, expected_state="pair"):
    tab.keyboard.press(key)
    wait_for_row(tab, expected_row_id, expected_state)


def wait_for_tiles(tab, count):
    wait_for_state(tab, "grid")
    expect(tab.locator(".tile.displayed")).to_have_count(count)


def read_statuses(dataset):
    return " ".join(read_column(dataset)[row_id] for row_id in "abc")


def test_keys_decide_skip_undo_and_finish_after_confirmation(chromium, dataset):
    server = create_server(dataset)
    with serve_and_open_tab(chromium, server, viewport=VIEWPORT) as tab:
        wait_for_row(tab, "a")
        expect(tab.locator("#reason")).to_have_text(MARKUP)
        assert tab.locator("img[src=x]").count() == 0
        press_key(tab, "k", "b")
        press_key(tab, "d", "c")
        assert read_statuses(dataset) == "keep drop review"
        press_key(tab, "u", "b")
        assert read_statuses(dataset) == "keep review review"
        press_key(tab, "s", "c")
        press_key(tab, "d", "", "end")
        expect(tab.locator("#message")).to_contain_text("1 kept, 1 dropped, 1 not answered")
        expect(tab.locator("#tabs [data-argument=keep] b")).to_have_text("5")
        press_key(tab, "q", "", "confirmingFinish")
        press_key(tab, "Escape", "", "end")
        assert not server.finished.is_set()
        press_key(tab, "q", "", "confirmingFinish")
        press_key(tab, "Enter", "", "finished")
    assert server.finished.is_set()
    assert read_statuses(dataset) == "keep review drop"


def test_held_key_double_click_and_keys_during_a_stall_answer_one_pair_each(chromium, dataset):
    with open_review(chromium, dataset) as tab:
        wait_for_row(tab, "a")
        tab.keyboard.down("k")
        wait_for_row(tab, "b")
        tab.keyboard.down("k")
        tab.keyboard.up("k")
        assert read_statuses(dataset) == "keep review review"
        press_key(tab, "u", "a")

        tab.click("#keep")
        wait_for_row(tab, "b")
        tab.mouse.down(click_count=2)
        tab.mouse.up(click_count=2)

        stalled_routes = []
        tab.route("**/api/decide", lambda route: stalled_routes.append(route), times=1)
        tab.keyboard.type("dkkdu")
        expect(tab.locator("#busy")).to_be_visible()
        stalled_routes[0].continue_()
        wait_for_row(tab, "c")
    assert read_statuses(dataset) == "keep drop review"


def test_replaced_pair_is_displayed_again_before_it_can_be_answered(chromium, dataset):
    with open_review(chromium, dataset) as tab:
        wait_for_row(tab, "a")
        update_row(dataset, "a", pair_hash="h2", reason="New pixels.")
        press_key(tab, "k", "a")
        expect(tab.locator("#toast")).to_contain_text("not saved")
        expect(tab.locator("#reason")).to_have_text("New pixels.")
        assert read_statuses(dataset) == "review review review"
        press_key(tab, "d", "b")
    assert read_statuses(dataset) == "drop review review"


def test_two_tabs_neither_overwrite_nor_undo_each_other(chromium, dataset):
    with (
        create_server(dataset).serve_in_background() as url,
        open_tab(chromium, url, viewport=VIEWPORT) as first,
        open_tab(chromium, url, viewport=VIEWPORT) as second,
    ):
        wait_for_row(first, "a")
        wait_for_row(second, "a")
        press_key(first, "d", "b")
        press_key(first, "d", "c")
        press_key(second, "k", "a")
        expect(second.locator("#toast")).to_contain_text("not saved")
        expect(second.locator("#badges")).to_contain_text("Dropped")
        second.keyboard.press("u")
        expect(second.locator("#toast")).to_contain_text("nothing to undo")

        second.keyboard.press("g")
        wait_for_tiles(second, 3)
        second.keyboard.type("ak")
        expect(second.locator("#toast")).to_contain_text("not saved")
        expect(second.locator("#selection")).to_have_text("2 selected")
        assert read_statuses(dataset) == "drop drop review"
        wait_for_tiles(second, 3)
        press_key(second, "k", "a", "grid")
        assert read_statuses(dataset) == "keep drop keep"

        press_key(first, "u", "b")
        first.keyboard.press("u")
        expect(first.locator("#toast")).to_contain_text("Not undone")
    assert read_statuses(dataset) == "keep review keep"


def test_tab_reconnects_after_a_restart_and_answers_only_what_it_displays(chromium, dataset):
    with ExitStack() as serving:
        url = serving.enter_context(create_server(dataset).serve_in_background())

        def restart_server():
            assert serving.enter_context(create_server(dataset).serve_in_background()) == url

        with open_tab(chromium, url, viewport=VIEWPORT) as tab:
            tab.route(
                re.compile("/api/rows/c"), lambda route: route.abort()
            )  # The server stops before c is prefetched.
            tab.reload()
            wait_for_row(tab, "a")
            press_key(tab, "k", "b")
            serving.close()
            tab.keyboard.type("sd")
            wait_for_state(tab, "offline")
            tab.keyboard.press("d")
            tab.unroute_all()
            restart_server()
            wait_for_row(tab, "c")
            expect(tab.locator("#view")).to_be_visible()

            serving.close()
            tab.keyboard.press("d")
            wait_for_state(tab, "offline")
            restart_server()
            wait_for_row(tab, "c")
            expect(tab.locator("#toast")).to_contain_text("(drop c.png) was not saved")

            serving.close()
            tab.select_option("[name=camera]", "One")
            wait_for_state(tab, "offline")
            restart_server()
            expect(tab.locator("#position")).to_have_text("1 of 1")
            assert read_statuses(dataset) == "keep review review"
            press_key(tab, "u", "a")
    assert read_statuses(dataset) == "review review review"


def test_typing_in_a_filter_issues_no_command_and_reload_keeps_the_position(chromium, dataset):
    with open_review(chromium, dataset) as tab:
        wait_for_row(tab, "a")
        press_key(tab, "k", "b")
        tab.focus("[name=fault]")
        tab.keyboard.type("blur", delay=100)
        expect(tab.locator("#position")).to_have_text("1 of 2")
        press_key(tab, "Enter", "b")
        press_key(tab, "s", "c")
        tab.reload()
        wait_for_row(tab, "c")
        expect(tab.locator("[name=fault]")).to_have_value("blur")
        expect(tab.locator("#position")).to_have_text("2 of 2")
        tab.keyboard.type("k/dux")
        expect(tab.locator("#message")).to_contain_text("No photo matches")
        expect(tab.locator("[name=search]")).to_have_value("dux")
    assert read_statuses(dataset) == "keep review keep"


def test_grid_answers_only_the_selection_and_a_click_moves_the_cursor(chromium, dataset):
    with open_review(chromium, dataset) as tab:
        wait_for_row(tab, "a")
        tab.keyboard.press("g")
        wait_for_tiles(tab, 3)
        tab.locator(".tile").nth(1).click()
        wait_for_row(tab, "b", "grid")
        tab.locator(".tile").nth(2).click(modifiers=["Shift"])
        press_key(tab, "d", "c", "grid")
        expect(tab.locator(".tile .badge.drop")).to_have_count(2)
        tab.keyboard.press("d")
        expect(tab.locator("#toast")).to_contain_text("Nothing is selected")
        assert read_statuses(dataset) == "review drop drop"
        press_key(tab, "u", "b", "grid")
        expect(tab.locator(".tile .badge.review")).to_have_count(3)
        tab.locator(".tile").last.dblclick()
        wait_for_row(tab, "c")


def test_one_answer_settles_a_cause_once_every_pair_has_been_displayed(chromium, tmp_path):
    columns = {"fault": "mismatch", "fault_box": "20 20 8 8", "width": 64, "height": 48}
    rows = [make_row(f"s{index}", camera="One", **columns) for index in range(13)]
    rows.insert(3, make_row("other", camera="Two", **columns))
    dataset = make_dataset(tmp_path, rows, (64, 48))
    with open_review(chromium, dataset) as tab:
        wait_for_row(tab, "s0")
        expect(tab.locator("#same-cause")).to_contain_text("all 13")
        tab.keyboard.press("c")
        wait_for_tiles(tab, 8)
        expect(tab.locator(".tile").last).to_be_in_viewport(ratio=1)
        tab.keyboard.press("k")
        expect(tab.locator("#toast")).to_contain_text("not seen 5 selected pairs")
        assert set(read_column(dataset).values()) == {"review"}
        tab.keyboard.press("PageDown")
        wait_for_tiles(tab, 5)
        press_key(tab, "k", "other")
    assert read_column(dataset) == {row.id: "keep" for row in rows} | {"other": "review"}
    assert {path.name for path in (dataset.cache_dir / "review").iterdir()} == {f"s{index}" for index in range(13)}


@pytest.mark.parametrize("scale", [1, 2])
def test_viewer_opens_on_the_fault_at_one_pixel_per_device_pixel(chromium, tmp_path, scale):
    dataset = make_dataset(tmp_path, [make_row("a", fault_box="1180 890 40 20")], with_images=False)
    photo, ground_truth = make_block_image(1, 2001, 1501), make_block_image(2, 2001, 1501)
    write_image(dataset.path("pairs/a_moire.png"), photo)
    write_image(dataset.path("pairs/a_gt.png"), ground_truth)
    with open_review(chromium, dataset, device_scale_factor=scale) as tab:
        wait_for_row(tab, "a")
        box = tab.locator("#view").bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

        def capture_region(left, top, size):
            """The arguments are in device pixels from the center of the view."""
            screenshot = decode_image(tab.screenshot())
            return screenshot[int(y * scale + 0.5) + top :, int(x * scale + 0.5) + left :][:size, :size]

        def wait_for_pixels(image, center_x, center_y, offset=-200):
            expected = image[center_y - 50 :, center_x + offset :][:100, :100].astype(int)
            wait_until(
                lambda: abs(capture_region(offset, -50, 100) - expected).max() < 8, "the view to match the image"
            )

        tab.keyboard.press("2")
        wait_for_pixels(photo, 1200, 900)
        wait_for_pixels(ground_truth, 1200, 900, offset=100)
        assert capture_region(-20 - 2 * scale, 0, 1).ravel().tolist() == [0xFF, 0x4D, 0x63]
        tab.keyboard.press("5")
        tab.mouse.move(x - 100, y)
        tab.mouse.down()
        tab.mouse.move(x - 100 + 400 / scale, y + 100 / scale)
        tab.mouse.up()
        wait_for_pixels(ground_truth, 800, 800)
        with tab.expect_response(lambda response: "layers=difference" in response.url and response.ok):
            tab.keyboard.press("3")
        tab.keyboard.press("+")
        expect(tab.locator("#zoom")).to_have_text("200%")
        tab.keyboard.press("f")
        expect(tab.locator("#zoom")).to_have_text(f"{round(100 * scale * box['width'] / 2001)}%")


def test_spot_check_has_a_running_tally_that_survives_a_restart(chromium, dataset):
    with serve_and_open_tab(chromium, create_server(dataset, sample=2)) as tab:
        wait_for_state(tab, "pair")
        tab.keyboard.press("d")
        expect(tab.locator("#tally")).to_have_text("1 wrongly kept of 1 checked")
    with serve_and_open_tab(chromium, create_server(dataset, sample=2)) as tab:
        wait_for_state(tab, "pair")
        expect(tab.locator("#position")).to_have_text("2 of 2")
        tab.keyboard.press("k")
        expect(tab.locator("#message")).to_contain_text("2 of 2 checked, 1 had been wrongly kept")


def test_pair_with_a_missing_file_can_be_dropped_but_not_kept(chromium, dataset):
    dataset.path("pairs/a_gt.png").unlink()
    with open_review(chromium, dataset) as tab:
        wait_for_row(tab, "a")
        expect(tab.locator("#load-error")).to_contain_text("a_gt.png: the file is missing")
        tab.keyboard.press("k")
        expect(tab.locator("#toast")).to_contain_text("no readable pair")
        press_key(tab, "d", "b")
    assert read_statuses(dataset) == "drop review review"
