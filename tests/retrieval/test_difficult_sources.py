"""Periodic and nearly textureless sources are either registered correctly or flagged for review."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.capture_session import CaptureSession, write_source_page
from tests.support.patterns import make_grid_pattern
from uhdm_tools.geometry.mapping import Geometry
from uhdm_tools.imaging.read import read_source
from uhdm_tools.imaging.write import write_image
from uhdm_tools.registration.features import detect_features
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.registration.pyramid import Pyramid
from uhdm_tools.retrieval.cascade import RetrievalCascade
from uhdm_tools.retrieval.index import SourceIndex, build_index, get_entry_path, write_index_entry


def index_sources(directory, paths):
    for path in paths:
        write_index_entry(path, get_entry_path(directory, path.stem))
    return SourceIndex(build_index(directory, {path.stem: path.name for path in paths}))


def make_cascade(directory, paths, photo_rgb):
    index = index_sources(directory, paths)
    return RetrievalCascade(MultiscaleImage(photo_rgb), index)


def test_close_up_of_document_votes_for_its_source(tmp_path):
    paths = [
        write_source_page(tmp_path, kind, number)
        for kind in ("slide", "web", "code", "spreadsheet")
        for number in range(8)
    ]
    index = index_sources(tmp_path, paths)
    correct_count = 0
    for source, path in enumerate(paths):
        close_up = cv2.resize(read_source(path)[150:370, 250:540], None, fx=4, fy=4)
        votes = index.count_votes(detect_features(Pyramid(close_up[..., 2]), 200_000, 1000))
        correct_count += votes.argmax() == source
    assert correct_count >= 26


def test_match_records_deciding_stage(tmp_path):
    paths = [write_source_page(tmp_path, "code", number) for number in range(2)]
    match = make_cascade(tmp_path, paths, read_source(paths[1])[20:520, 40:900].copy()).search_by_content()
    assert (match.source, match.stage) == (1, "features")


def test_frame_filling_grids_match_correct_source_and_period(tmp_path):
    session = CaptureSession(tmp_path)
    for period_px in (24, 30, 40):
        write_image(session.sources_directory / f"{period_px}.png", make_grid_pattern(period_px, 6, seed=period_px))
    session.simulate(framing="fill", moire="weak")
    session.align()
    results = session.read_annotated_rows()
    assert len(results) == 3
    for row, annotation in results:
        assert row.status == "keep"
        assert Path(row.source).name == annotation.source
        assert session.measure_true_p95(row, annotation) < 0.5


@pytest.mark.parametrize(
    ("framing", "expected_status", "expected_fault"), [("fill", "review", "unmeasurable"), ("whole", "keep", "")]
)
def test_exactly_periodic_grid_is_kept_only_with_visible_boundary(tmp_path, framing, expected_status, expected_fault):
    session = CaptureSession(tmp_path)
    write_image(session.sources_directory / "grid.png", make_grid_pattern(30, 0))
    session.simulate(framing=framing, moire="weak")
    for options in ({}, {"gt_format": "jpeg"}):  # The second run reads the peak ratio from the geometry record.
        session.align(**options)
        assert [(row.status, row.fault) for row in session.read_rows()] == [(expected_status, expected_fault)]


def test_stripes_are_registered_from_large_offset_along_them(tmp_path):
    y, x = np.indices((1080, 1920))
    perturbation = cv2.GaussianBlur(np.random.default_rng(0).normal(size=x.shape), (0, 0), 25)
    stripe_indices = ((y + 5 * perturbation / perturbation.std()) // 230).astype(int) % 5
    source = np.dstack([np.uint8([40, 200, 90, 240, 140])[stripe_indices]] * 3)
    write_image(tmp_path / "stripes.png", source)
    cascade = make_cascade(tmp_path, [tmp_path / "stripes.png"], source[40:1040, 300:1600].copy())
    offset_homography = np.array([[1, 0, 550], [0, 1, 40], [0, 0, 1.0]])
    neighbor_geometry = Geometry.from_homography(offset_homography, cascade.photo.size, (1920, 1080))
    match = cascade.search_from_neighbors([neighbor_geometry])
    points = neighbor_geometry.domain.make_grid(8)
    assert np.abs(match.geometry.photo_to_source(points) - points - (300, 40)).mean() < 2
    assert match.stage == "neighbor_poses"


def test_small_object_on_uniform_background_is_identified(tmp_path):
    session = CaptureSession(tmp_path)
    for number, background in enumerate([(90, 130, 200), (200, 170, 120), (120, 150, 130)]):
        image = np.full((540, 960, 3), background, np.uint8)
        corners = np.add([(0, -16), (11, -3), (2, 20), (-9, 0)], (440 + 40 * number, 230 + 30 * number))
        write_image(
            session.sources_directory / f"{number}.png", cv2.fillPoly(image, [corners], (120, 20, 20), cv2.LINE_AA)
        )
    session.simulate(framing="fill", moire="strong")
    session.align()
    matched_sources = {annotation.source: Path(row.source).name for row, annotation in session.read_annotated_rows()}
    assert matched_sources == {name: name for name in ("0.png", "1.png", "2.png")}
