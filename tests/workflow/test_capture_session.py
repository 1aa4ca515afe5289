"""Manual registration of simulated photos, from the review page to the saved pair."""

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, serve_and_open_tab, wait_for_state  # noqa: F401
from tests.support.capture_session import SCREEN_SIZE, CaptureSession, write_source_page
from tests.support.review import make_block_image, wait_until
from uhdm_tools.capture.simulate.truth import read_truths
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.geometry_record import GeometryRecord, load_geometry, read_record, write_record
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.imaging.read import read_photo, read_source
from uhdm_tools.imaging.write import write_image
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.point_registration import register_from_points
from uhdm_tools.review.queue import ReviewQueue
from uhdm_tools.review.settings import ReviewSettings
from uhdm_tools.review.web_api import ReviewServer

PICKER_MARGIN = 26
SOURCE_POINTS = np.array([[0.3, 0.3], [0.7, 0.3], [0.7, 0.7], [0.3, 0.7]]) * SCREEN_SIZE


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """One photo of a spreadsheet, whose repeating rows attract an imprecise pose to the wrong line."""
    session = CaptureSession(tmp_path_factory.mktemp("session"))
    write_source_page(session.sources_directory, "spreadsheet", 1).rename(session.sources_directory / "table.png")
    session.simulate(framing="whole")
    return session


def read_images(session):
    (annotation,) = read_truths(session.photos_directory)
    photo = read_photo(session.photos_directory / annotation.photo)
    return annotation, photo, read_source(session.sources_directory / "table.png")


def click_image_point(tab, selector, image_size, point):
    box = tab.locator(selector).bounding_box()
    canvas_origin, canvas_size = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])
    scale = min((canvas_size - 2 * PICKER_MARGIN) / image_size)
    tab.mouse.click(*(canvas_origin + canvas_size / 2 + (point + 0.5 - np.array(image_size) / 2) * scale).round())


@pytest.mark.parametrize(("point_index", "offset"), [(0, (0, -45)), (2, (-50, 0)), (3, (-35, 35))])
def test_one_imprecise_point_does_not_displace_the_registration(session, point_index, offset):
    annotation, photo, source = read_images(session)
    photo_points = annotation.source_to_photo(SOURCE_POINTS)
    photo_points[point_index] += offset
    geometry = register_from_points(
        MultiscaleImage(photo).gray, MultiscaleImage(source).gray, photo_points, SOURCE_POINTS
    )
    grid = Box(0, 0, *SCREEN_SIZE).make_grid(12)
    assert np.linalg.norm(geometry.source_to_photo(grid) - annotation.source_to_photo(grid), axis=1).max() < 3


def test_blurred_photo_with_exact_points_is_reported_as_blurred(session):
    annotation, photo, source = read_images(session)
    blurred = MultiscaleImage(cv2.GaussianBlur(photo, (0, 0), 12))
    with pytest.raises(UserError, match="too blurred"):
        register_from_points(
            blurred.gray, MultiscaleImage(source).gray, annotation.source_to_photo(SOURCE_POINTS), SOURCE_POINTS
        )


def test_failed_photo_is_rescued_in_the_page_and_the_rescue_is_undone(session, request):
    dataset = session.dataset
    annotation, photo, _ = read_images(session)
    write_image(dataset.sources_dir / "wrong.png", make_block_image(0, *SCREEN_SIZE))
    for index in range(25):
        write_image(dataset.sources_dir / f"filler{index}.png", make_block_image(index, 16, 16))
    photo_path = dataset.to_manifest_path(session.photos_directory / annotation.photo)
    failed_row = Row("a", capture=photo_path, fault="no-source", reason="No match.")
    with dataset.manifest.edit() as rows:
        rows["a"] = failed_row
    write_record(dataset, "a", GeometryRecord(candidates=["sources/wrong.png"]))
    photo_points = annotation.source_to_photo(SOURCE_POINTS)

    server = ReviewServer(ReviewQueue(dataset), ReviewSettings(dataset=dataset.root))
    with serve_and_open_tab(request.getfixturevalue("browser"), server) as tab:

        def submit_points():
            expect(tab.locator("#rescue-message")).not_to_contain_text("Loading")
            tab.click("#rescue-clear")
            for photo_point, source_point in zip(photo_points, SOURCE_POINTS, strict=True):
                click_image_point(tab, "#rescue-source", SCREEN_SIZE, source_point)
                click_image_point(tab, "#rescue-photo", get_size(photo), photo_point + 2)
            tab.keyboard.press("Enter")

        wait_for_state(tab, "end")
        tab.keyboard.press("t")
        wait_for_state(tab, "pair")
        tab.keyboard.press("r")
        stalled_routes = []
        tab.route("**/rescue", lambda route: stalled_routes.append(route), times=1)
        submit_points()
        # Playwright delivers a routed request only during one of its own calls.
        wait_until(lambda: tab.title() and stalled_routes, "the rescue request")
        tab.keyboard.press("Escape")
        tab.keyboard.press("Escape")
        stalled_routes[0].continue_()
        expect(tab.locator("#rescue-message")).to_contain_text("does not match")
        expect(tab.locator("#rescue-message")).to_be_visible()
        assert dataset.manifest.read_rows()["a"] == failed_row

        tab.click("#more-sources")
        tab.click("#candidates [title='sources/table.png']")
        submit_points()
        expect(tab.locator("#properties")).to_contain_text("table.png")
        row = dataset.manifest.read_rows()["a"]
        assert (row.source, row.has_pair, row.decided_by) == ("sources/table.png", True, "auto")
        assert abs(load_geometry(dataset, "a").source_to_photo(SOURCE_POINTS) - photo_points).max() < 0.3

        tab.keyboard.press("u")
        expect(tab.locator("#reason")).to_have_text("No match.")
    assert dataset.manifest.read_rows()["a"] == failed_row
    assert read_record(dataset, "a").candidates == ["sources/wrong.png"]
    assert not dataset.path(row.gt).exists()
