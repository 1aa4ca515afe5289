"""`uhdm align` end to end: pairs, options, re-runs and invalid files."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.support.alignment_error import measure_error
from tests.support.capture_session import CaptureSession
from tests.support.review import wait_until
from uhdm_tools import UserError
from uhdm_tools.align.manual_registration import register_manually
from uhdm_tools.dataset.geometry_record import read_record
from uhdm_tools.imaging.read import read_metadata, read_photo, read_source
from uhdm_tools.imaging.write import write_image


def snapshot_pairs(session):
    return {row.id: (row.status, row.source, row.pair_hash) for row in session.read_rows()}


def read_statuses(session):
    return [row.status for row in session.read_rows()]


def test_each_photo_is_registered_to_its_source_with_subpixel_error(aligned_session):
    dataset, annotated_rows = aligned_session.dataset, aligned_session.read_annotated_rows()
    assert {annotation.framing for _, annotation in annotated_rows} == {"fill", "whole"}
    for row, annotation in annotated_rows:
        assert (row.status, row.decided_by, row.source) == ("keep", "auto", f"sources/{annotation.source}")
        ground_truth, source = read_photo(dataset.path(row.gt)), read_source(dataset.path(row.source))
        error = measure_error(ground_truth, (row.crop_x, row.crop_y), source, annotation)
        assert error.p95 < 0.3
        assert error.overhang_px == 0
        assert aligned_session.measure_true_p95(row, annotation) < 0.4
        assert row.error_px == pytest.approx(error.p95, abs=0.3)
        assert row.screen == "LG 27UL650-W"
        assert row.camera
        assert row.content == ("photo" if "scene" in row.source else "document")


def test_photo_is_cropped_without_resampling_and_stripped_of_metadata(aligned_session):
    for row in aligned_session.read_rows():
        photo, moire_path = read_photo(Path(row.capture)), aligned_session.dataset.path(row.moire)
        crop = photo[row.crop_y : row.crop_y + row.height, row.crop_x : row.crop_x + row.width]
        with Image.open(moire_path) as moire:
            assert np.array_equal(moire, crop)
            assert not moire.getexif()
        is_unchanged = crop.shape == photo.shape and read_metadata(Path(row.capture)).orientation == 1
        assert moire_path.suffix == (".jpg" if is_unchanged else ".png")


def test_renamed_files_are_tracked_without_reprocessing(session):
    old_row = session.read_rows()[0]
    Path(old_row.capture).rename(session.photos_directory / "=renamed (1) é.JPG")
    session.dataset.path(old_row.source).rename(session.sources_directory / "moved.png")
    assert session.align().processed_count == 0
    row = session.dataset.manifest.read_rows()[old_row.id]
    assert (Path(row.capture).name, row.source) == ("=renamed (1) é.JPG", "sources/moved.png")
    assert row.pair_hash == old_row.pair_hash


def test_corrupt_pair_is_rebuilt_and_keeps_its_decision(session):
    first, second = session.read_rows()[:2]
    session.dataset.manifest.decide([first.id], "drop")
    snapshot = snapshot_pairs(session)
    session.dataset.path(first.gt).write_bytes(b"corrupt")
    session.dataset.get_record_path(second.id).unlink()
    assert session.align().processed_count == 2
    assert snapshot_pairs(session) == snapshot


def test_memory_card_with_duplicates_and_other_files_gives_one_row_per_photo(aligned_session, tmp_path):
    card = tmp_path / "card"
    photo_paths = [Path(row.capture) for row in aligned_session.read_rows()]
    for directory, index in (("phone a", 0), ("phone b/DCIM", 1), ("second copy", 1)):
        (card / directory).mkdir(parents=True)
        shutil.copy(photo_paths[index], card / directory / "IMG_0001.JPG")
    pillow_heif.from_pillow(Image.fromarray(read_photo(photo_paths[2]))).save(card / "写真 [2].HEIC", quality=95)
    for name in ("IMG_0001.DNG", "IMG_0001.MOV", "IMG_0001.AAE", "._IMG_0001.JPG", "Thumbs.db"):
        (card / "phone a" / name).write_bytes(b"skipped")
    (card / "partial.jpg").write_bytes(photo_paths[3].read_bytes()[:20000])
    (card / "empty 1.jpg").touch()
    (card / "empty 2.jpg").touch()
    (card / "text.png").write_text("not an image")

    session = CaptureSession(card)  # The dataset is inside --captures.
    summary = session.align(captures=card, sources=aligned_session.sources_directory)
    assert summary.counts == {"keep": 3, "review": 0, "drop": 0, "failed": 4}
    expected = {"system files": 2, "videos": 1, "sidecar files": 1, "raw siblings": 1, "repeated photos": 1}
    assert summary.as_json()["passed_over"] == expected
    rows = {Path(row.capture).name: row for row in summary.rows}
    assert "truncated" in rows["partial.jpg"].reason
    assert "empty" in rows["empty 2.jpg"].reason
    assert rows["text.png"].fault == "unreadable"

    shutil.copy(photo_paths[3], card / "partial.jpg")
    summary = session.align(captures=card, sources=aligned_session.sources_directory)
    assert (summary.processed_count, summary.counts["keep"], len(session.read_rows())) == (1, 4, 7)


def test_blank_and_tiny_images_do_not_affect_other_pairs(session):
    snapshot = snapshot_pairs(session)
    for width, height in ((1, 1), (3000, 2), (640, 360)):
        write_image(session.sources_directory / f"blank {width}.png", np.full((height, width, 3), 255, np.uint8))
        write_image(session.photos_directory / f"black {width}.png", np.zeros((height, width, 3), np.uint8))
    assert [row.fault for row in session.align().rows if row.id not in snapshot] == ["small", "small", "no-source"]
    assert snapshot.items() <= snapshot_pairs(session).items()


def test_copy_of_a_source_among_the_photos_is_flagged(session):
    shutil.copy(session.sources_directory / "scene 1.png", session.photos_directory / "screenshot.png")
    assert [row.fault for row in session.align().rows if row.status != "keep"] == ["copy"]


def test_homography_method_reports_its_residual_error(session):
    rows = session.align(method="homography").rows
    assert read_statuses(session) == ["keep"] * 4
    assert max(row.error_px for row in rows) > 0.4
    for row, annotation in session.read_annotated_rows():
        assert not np.any(read_record(session.dataset, row.id).geometry["coefficients"])
        assert row.error_px > 0.7 * session.measure_true_p95(row, annotation)


def test_camera_colors_match_the_mean_color_of_the_photo(session):
    def measure_max_mean_difference():
        pairs = (
            [read_photo(session.dataset.path(path)) for path in (row.moire, row.gt)] for row in session.read_rows()
        )
        return max(np.abs(moire.mean((0, 1)) - gt.mean((0, 1))).max() for moire, gt in pairs)

    assert measure_max_mean_difference() > 3
    session.align(gt_colours="camera")
    assert measure_max_mean_difference() < 3


def test_screen_resolution_limits_ground_truth_detail(session):
    def measure_second_derivatives():
        images = (read_photo(session.dataset.path(row.gt)).astype(int) for row in session.read_rows())
        return np.array([np.abs(np.diff(image, 2, axis=0)).mean() for image in images])

    before = measure_second_derivatives()
    rows = session.align(screen_resolution="320x180").rows
    assert (measure_second_derivatives() < 0.8 * before).all()
    assert {row.gt_detail for row in rows} == {"screen 320x180"}


def test_slideshow_log_identifies_the_screen_despite_a_clock_offset(session):
    events = []
    for screen, height, delay in (("photographed", 540, 0), ("other", 360, 9000)):
        for index, row in enumerate(session.read_rows()):
            start = read_metadata(Path(row.capture)).capture_time.timestamp() - 4000 + delay * (1 + index)
            event = {"event": "up", "source": row.source, "screen": screen, "reshoot": False, "format_version": 1}
            events.append(event | {"time": start, "resolution": [960, height], "displayed": [960, height]})
            events.append({"event": "down", "time": start + 2, "done": True})
    log_path = session.dataset.root / "slideshow" / "run.jsonl"
    log_path.parent.mkdir()
    log_path.write_text("".join(json.dumps(event) + "\n" for event in events))
    assert session.align().processed_count == 0  # The log does not change finished pairs.
    for path in (session.dataset.manifest.path, session.dataset.manifest.history.path):
        path.unlink()
    assert {(row.screen, row.gt_detail) for row in session.align().rows} == {("photographed", "screen 960x540")}
    assert session.align().processed_count == 0


def test_pairings_restrict_the_search_and_are_verified(session):
    first, second = session.read_rows()[:2]
    csv_path = session.root / "pairs.csv"
    lines = [f"{Path(row.capture).name};{Path(first.source).name}" for row in (first, second)]
    csv_path.write_text("\r\n".join(["Photo;Source", *lines, ";"]), encoding="utf-8-sig")
    options = {"dataset": session.root / "new", "sources": session.sources_directory}
    rows = session.align(pairings=csv_path, **options).rows
    assert [row.status for row in rows] == ["keep", "failed", "keep", "keep"]
    assert "--pairings" in rows[1].reason
    assert session.align(**options).processed_count == 0
    csv_path.write_text("photo,source\nnone.jpg,scene 1.png\n")
    with pytest.raises(UserError, match=r"row 2.*'none\.jpg' is not in --captures"):
        session.align(pairings=csv_path)


def test_manual_registration_is_preserved_by_a_rerun(session):
    row, annotation = session.read_annotated_rows()[0]
    photo_points = np.array([[0.2, 0.2], [0.8, 0.2], [0.8, 0.8], [0.2, 0.8]]) * (row.width, row.height)
    photo_points += row.crop_x, row.crop_y
    source_path, source_points = session.dataset.path(row.source), annotation.photo_to_source(photo_points)
    with pytest.raises(UserError, match="same order"):
        register_manually(session.dataset, row.id, source_path, photo_points, source_points[::-1])
    manual_row, _ = register_manually(session.dataset, row.id, source_path, photo_points + 4, source_points)
    assert manual_row.status == "keep"
    assert session.measure_true_p95(manual_row, annotation) < 0.4
    assert session.align().processed_count == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--captures", "absent"], "--captures absent is not a directory"),
        (["--captures", "photos", "--sources", "absent"], "absent"),
        (["--captures", "photos", "--sources", "photos"], "the same directory"),
        (["--captures", "photos", "--screen-resolution", "4K"], "3840x2160"),
    ],
)
def test_invalid_option_is_reported(uhdm, aligned_session, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(aligned_session.root)
    assert expected_message in uhdm("align", *arguments, ok=False).output


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_watch_processes_only_complete_files(aligned_session, tmp_path):
    session = CaptureSession(tmp_path)
    session.photos_directory.mkdir()
    first_bytes, second_bytes = (Path(row.capture).read_bytes() for row in aligned_session.read_rows()[:2])
    stalled_path = session.photos_directory / "a stalled.jpg"
    stalled_path.write_bytes(second_bytes[:30000])
    (session.photos_directory / "b.jpg").write_bytes(first_bytes)
    command = [sys.executable, "-m", "uhdm_tools", "align", "--captures", "photos", "--watch", "--workers", "1"]
    command += ["--sources", aligned_session.sources_directory]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            wait_until(session.read_rows, "the first row", 240)
            assert read_statuses(session) == ["keep"]
            stalled_path.write_bytes(second_bytes)
            wait_until(lambda: read_statuses(session) == ["keep", "keep"], "the second row", 240)
            process.send_signal(signal.SIGINT)
            assert "Next: uhdm train" in process.communicate(timeout=120)[1]
            assert process.returncode == 130
        finally:
            process.kill()


def test_dask_cluster_that_loses_a_worker_gives_the_local_result(aligned_session, tmp_path):
    distributed = pytest.importorskip("distributed")
    session = CaptureSession(tmp_path)
    shutil.copytree(aligned_session.sources_directory, session.sources_directory)
    loopback_options = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=0, **loopback_options) as cluster, distributed.Client(cluster) as client:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads", "1"]
        command += ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1", "--local-directory", tmp_path / "dask"]
        processes = [subprocess.Popen([*command, "--name", name], stderr=subprocess.DEVNULL) for name in "ab"]

        def is_first_worker_aligning():
            workers = (worker for worker in list(cluster.scheduler.workers.values()) if worker.name == "a")
            return any("align_photo" in str(task.key) for worker in workers for task in list(worker.processing))

        try:
            client.wait_for_workers(2, timeout=120)
            with ThreadPoolExecutor() as executor:
                future = executor.submit(session.align, captures=aligned_session.photos_directory, scheduler=address)
                wait_until(is_first_worker_aligning, "worker a to start a photo", 240)
                processes[0].kill()
                future.result(timeout=120)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    assert session.read_rows() == aligned_session.read_rows()


def test_real_photos_are_matched_and_pointers_are_flagged(shared, tmp_path):
    directory = shared / "real" / "screen-photos" / "close-ups"
    rows = CaptureSession(tmp_path).align(captures=directory / "photos", sources=directory / "sources").rows
    assert {Path(row.capture).stem: (Path(row.source).stem, row.status) for row in rows} == {
        "photo3": ("screenshot3", "keep"),
        "photo6": ("screenshot6", "review"),
        "photo10": ("screenshot10", "review"),
    }
