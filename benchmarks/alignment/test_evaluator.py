"""The benchmark's evaluator detects the errors that it is meant to measure."""

import shutil
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from benchmarks.alignment import baselines
from benchmarks.alignment.capture_session import INJECTED_FAULTS, SessionSpec, create_session
from benchmarks.alignment.evaluator import check_accuracy_targets, evaluate_dataset, is_fault_free
from benchmarks.alignment.retrieval_stages import search_photos
from benchmarks.alignment.scenes import render_dead_leaves, render_woven_cloth
from tests.support.alignment_error import SEARCH_RADIUS_PX, measure_error
from uhdm_tools.capture.simulate.projection import make_grid
from uhdm_tools.capture.simulate.truth import read_truths
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.imaging.read import read_photo, read_source
from uhdm_tools.imaging.write import write_image


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    directory = tmp_path_factory.mktemp("session")
    for seed in range(3):
        write_image(directory / f"wall/{seed}.jpg", render_dead_leaves(np.random.default_rng(seed), (640, 360)))
    create_session(
        directory,
        SessionSpec(directory / "wall", seed=1, hand_held=True, fault_free_count=8, faulty_count=8, scale=0.15),
    )
    return directory


@pytest.fixture(scope="module")
def annotation(session):
    return next(
        candidate
        for candidate in read_truths(session / "photos")
        if is_fault_free(candidate) and "/photograph/" in candidate.source
    )


def render_ground_truth(session, annotation, shift=(0, 0)):
    coordinates = annotation.photo_to_source(make_grid(*map(range, annotation.view.photo_size)) + shift).astype(
        np.float32
    )
    return cv2.remap(read_source(session / annotation.source), coordinates, None, cv2.INTER_LANCZOS4)


@pytest.mark.parametrize("shift", [(0, 0), (0.2, 0), (-0.6, 0.8), (9, -12)])
def test_known_shift_is_measured(session, annotation, shift):
    blurred = cv2.GaussianBlur(render_ground_truth(session, annotation, shift), (0, 0), 0.6)[20:, 30:]
    error = measure_error(blurred, (30, 20), read_source(session / annotation.source), annotation)
    assert error.tile_count > 5
    assert error.mean == pytest.approx(np.hypot(*shift), abs=0.04, rel=0.01)


def test_sharpened_text_is_not_measured_as_shift(session):
    annotation = next(
        candidate
        for candidate in read_truths(session / "photos")
        if is_fault_free(candidate) and "/dense/" in candidate.source
    )
    exact = render_ground_truth(session, annotation)
    sharpened = cv2.addWeighted(exact, 1.5, cv2.GaussianBlur(exact, (0, 0), 1), -0.5, 0)
    assert measure_error(sharpened, (0, 0), read_source(session / annotation.source), annotation).p95 < 0.15


def test_unrelated_image_gets_maximum_error(session, annotation):
    other = render_dead_leaves(np.random.default_rng(99), annotation.view.photo_size)
    assert measure_error(other, (0, 0), read_source(session / annotation.source), annotation).mean == SEARCH_RADIUS_PX


def test_shift_by_one_period_is_detected(annotation):
    cloth = render_woven_cloth(np.random.default_rng(0), annotation.placement.source_size)
    coordinates = annotation.photo_to_source(make_grid(*map(range, annotation.view.photo_size))).astype(np.float32)
    period = min(range(15, 45), key=lambda step: cv2.absdiff(cloth[step:], cloth[:-step]).mean())
    exact, shifted = (cv2.remap(np.roll(cloth, step, 0), coordinates, None, cv2.INTER_LINEAR) for step in (0, period))
    assert measure_error(exact, (0, 0), cloth, annotation).p95 < 0.1
    assert measure_error(shifted, (0, 0), cloth, annotation).p95 > 10


@pytest.mark.parametrize("method", baselines.METHODS)
def test_baselines_align_an_easy_photo(session, annotation, method):
    source = read_source(session / annotation.source)
    aligned = baselines.align_source(method, read_photo(session / "photos" / annotation.photo), source)
    assert measure_error(aligned, (0, 0), source, annotation).mean < 1


def test_search_reports_deciding_stage(session, annotation, tmp_path):
    for name, path in (("photos", session / "photos" / annotation.photo), ("sources", session / annotation.source)):
        (tmp_path / name).mkdir()
        shutil.copy(path, tmp_path / name)
    (result,) = search_photos(tmp_path, worker_count=1)
    assert (result.stage, result.source) == ("features", Path(annotation.source).name)


def test_session_has_expected_contents_and_bad_pairs_miss_targets(session, tmp_path):
    annotations = read_truths(session / "photos")
    correct, shifted, wrong_source, *_ = fault_free = [
        annotation for annotation in annotations if is_fault_free(annotation)
    ]
    contents = Counter(annotation.source.split("/")[1] for annotation in fault_free)
    assert contents == {"plain": 2, "dense": 1, "one-line": 1, "photograph": 3, "document": 1}
    faulty = next(annotation for annotation in annotations if annotation.fault)
    with Dataset(tmp_path).manifest.edit() as rows:
        for index, annotation in enumerate([correct, shifted, wrong_source, faulty]):
            write_image(
                tmp_path / f"{index}.png",
                render_ground_truth(session, annotation, (2, 2) if annotation is shifted else (0, 0)),
            )
            source = "other.png" if annotation is wrong_source else annotation.source
            rows[f"p{index}"] = Row(f"p{index}", "keep", "", annotation.photo, source, "m.jpg", f"{index}.png", "keep")
    evaluations = evaluate_dataset(session, tmp_path)
    assert sorted(photo.injected_fault for photo in evaluations if photo.injected_fault) == sorted(INJECTED_FAULTS)
    assert {photo.annotation for photo in evaluations if photo.is_bad_and_kept} == {shifted, wrong_source}
    targets = {target.what: target for target in check_accuracy_targets(evaluations)}
    assert targets["Faulty photos kept"].measured == "1 of 8"
    assert not any(target.met for target in targets.values())
