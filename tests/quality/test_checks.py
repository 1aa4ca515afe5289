"""The checks flag every faulty pair, and pass difficult fault-free ones."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.capture_session import CaptureSession, write_source_page
from tests.support.synthetic_datasets import make_scene
from tests.support.tile_correlation import translate_image
from uhdm_tools.align.manual_registration import register_manually
from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.imaging.read import read_source
from uhdm_tools.imaging.write import write_image
from uhdm_tools.quality.checks import find_faults
from uhdm_tools.quality.measurements import PairMeasurements
from uhdm_tools.registration.multiscale_image import MultiscaleImage

REASON_KEYWORDS = {
    "shake": "shake",
    "defocus": "focus",
    "glare": "glare",
    "pointer": "pointer",
    "notification": "notification",
    "finger": "finger",
    "cross-fade": "cross-fade",
}


def make_cloud_image(seed):
    """Return fractal noise with no edges or keypoints."""
    rng = np.random.default_rng(seed)
    octaves = [
        cv2.resize(rng.normal(size=(size, 2 * size)), (960, 540), interpolation=cv2.INTER_CUBIC) * 40 / size**0.8
        for size in (3, 9, 27, 81)
    ]
    return np.clip(sum(octaves)[..., None] + (120, 130, 145), 0, 255).astype(np.uint8)


def make_text_page(seed):
    """Return a page of small random words. All such pages have nearly the same thumbnail."""
    rng = np.random.default_rng(seed)
    image = np.full((540, 960, 3), 235, np.uint8)
    for y in range(12, 540, 12):
        words = ("".join(rng.choice(list("aeinorstlmw"), rng.integers(2, 9))) for _ in range(50))
        cv2.putText(image, " ".join(words), (4, y), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (20, 20, 20), 1, cv2.LINE_AA)
    return image


def make_large_text_page():
    return cv2.resize(make_text_page(0)[:270, :480], None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)


def make_centered_gaussian(sigma):
    squared_radius = np.add.outer((np.arange(540) - 270) ** 2, (np.arange(960) - 480) ** 2)
    return np.exp(-squared_radius / (2 * sigma**2))[..., None]


def measure_pair(photo, ground_truth):
    return PairMeasurements.from_crop(MultiscaleImage(photo), Box(0, 0, *get_size(photo)), ground_truth, 0)


def check_pair(photo, ground_truth, noise_std=2, scores=None):
    """Add Gaussian noise to `photo`, and return the pair's faults."""
    noise = np.random.default_rng(0).normal(0, noise_std, photo.shape)
    pair = measure_pair(np.clip(photo + noise, 0, 255).round().astype(np.uint8), ground_truth)
    return find_faults(pair, 0.7, max(pair.size), {} if scores is None else scores)


def read_matches(session):
    """Return each photo's (status, matched source), and the expected values if all are kept with the true source."""
    annotated_rows = session.read_annotated_rows()
    actual = [(row.status, Path(row.source).name) for row, _ in annotated_rows]
    return actual, [("keep", annotation.source) for _, annotation in annotated_rows]


@pytest.fixture
def session(tmp_path):
    return CaptureSession(tmp_path)


@pytest.fixture(scope="module")
def rows_by_injected_fault(tmp_path_factory):
    session = CaptureSession(tmp_path_factory.mktemp("faults"))
    for number, kind in enumerate(("code", "web", "spreadsheet")):
        write_source_page(session.sources_directory, kind, number)
    write_image(session.sources_directory / "scene.png", make_scene(4, 960, 540))
    session.simulate(count=7, spoilt=1.0, framing="fill")
    session.align()
    return {annotation.fault.kind: (row, annotation) for row, annotation in session.read_annotated_rows()}


@pytest.mark.parametrize("kind", REASON_KEYWORDS)
def test_injected_fault_is_flagged_with_its_cause_and_location(rows_by_injected_fault, kind):
    row, annotation = rows_by_injected_fault[kind]
    assert row.status == "review"
    assert REASON_KEYWORDS[kind] in row.reason.lower()
    if kind in ("shake", "defocus", "cross-fade"):
        assert "whole image" in row.reason
    else:
        reported, expected = Box(*map(int, row.fault_box.split())), Box(*annotation.fault.box)
        reported_center = np.add(reported[:2], (row.crop_x, row.crop_y)) + np.divide(reported.size, 2)
        expected_center = np.add(expected[:2], np.divide(expected.size, 2))
        assert (np.abs(reported_center - expected_center) <= np.add(expected.size, reported.size) / 2).all()


def test_stored_score_keys_are_stable():
    ground_truth, scores = make_text_page(0), {}
    assert check_pair(ground_truth, ground_truth, scores=scores) == []
    expected = (
        "blur smear evenness hue_shift hues_kept foreign_hues darkening brightening stray_light discoloration "
        "saturation border_occlusion sliver washed_out veil veil_limit intruder intruder_limit intruder_evidence blend "
        "blend_extent blend_sharpness"
    )
    assert list(scores) == expected.split()


def test_slides_that_differ_by_one_line_are_distinguished_and_a_missing_one_is_flagged(session):
    slides = [write_source_page(session.sources_directory, "slide", 3, revision) for revision in range(4)]
    session.simulate(framing="fill")
    slides[3].unlink()
    assert session.align().counts["review"] == 1
    for row, annotation in session.read_annotated_rows():
        if annotation.source == slides[3].name:
            assert row.status == "review"
            assert "source" in row.reason
        else:
            assert (row.status, Path(row.source).name) == ("keep", annotation.source)


def test_larger_copy_of_a_source_is_selected(session):
    large_path = session.sources_directory / "large.png"
    write_image(large_path, make_scene(6, 960, 540))
    session.simulate()
    small = cv2.resize(read_source(large_path), (640, 360), interpolation=cv2.INTER_AREA)
    write_image(session.sources_directory / "a small copy.png", small)
    session.align()
    assert [(row.status, row.source) for row in session.read_rows()] == [("keep", "sources/large.png")]


def test_source_is_distinguished_from_its_recolored_copies(session):
    rgb = make_scene(6, 960, 540)
    ycrcb = cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)
    write_image(session.sources_directory / "colour.png", rgb)
    write_image(session.sources_directory / "grey.png", ycrcb[..., [0, 0, 0]])
    write_image(session.sources_directory / "other hues.png", cv2.cvtColor(ycrcb[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB))
    session.simulate(moire="weak")
    session.align()
    actual, expected = read_matches(session)
    assert actual == expected
    assert len(set(actual)) == 3


def test_photo_of_a_grayscale_copy_is_a_color_mismatch():
    ground_truth = make_scene(6, 960, 540)
    (fault,) = check_pair(cv2.cvtColor(ground_truth, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, axis=2), ground_truth)
    assert fault.code == "mismatch"
    assert "colors" in fault.reason


def test_low_texture_sources_are_identified_and_never_kept_misaligned(session):
    for seed in range(4):
        write_image(session.sources_directory / f"cloud{seed}.png", make_cloud_image(seed))
    session.simulate(moire="weak")
    assert session.align().counts["keep"] >= 3
    for row, annotation in session.read_annotated_rows():
        assert Path(row.source).name == annotation.source
        if row.status == "keep":
            assert session.measure_true_p95(row, annotation) < 1


def test_cross_fade_to_an_isoluminant_source_is_detected(session):
    isoluminant = (make_scene(5, 960, 540)[..., :1].astype(int) - 128) * (1, 0, -1) * 0.9 + 128
    cloud_path = session.sources_directory / "cloud.png"
    write_image(session.sources_directory / "hue.png", isoluminant.round().astype(np.uint8))
    write_image(cloud_path, make_cloud_image(1))
    noise = np.random.default_rng(0).normal(0, 2, isoluminant.shape)
    photo = 0.8 * make_cloud_image(1) + 0.2 * isoluminant + noise
    write_image(session.photos_directory / "a.png", photo.round().astype(np.uint8))
    (row,) = session.align().rows
    assert row.fault == "cross-fade"
    assert "hue.png" in row.reason
    corners = [[0, 0], [959, 0], [959, 539], [0, 539]]
    manual_row, _ = register_manually(session.dataset, row.id, cloud_path, corners, corners)
    assert (manual_row.status, manual_row.fault) == ("review", "cross-fade")


@pytest.mark.parametrize(
    ("background_color", "texture_std", "finger_color"),
    [((80, 55, 40), 0, (120, 73, 48)), ((130, 25, 70), 0, (115, 70, 55)), ((110, 80, 60), 100, (110, 80, 60))],
    ids=["brightness", "hue", "texture"],
)
def test_low_contrast_finger_is_detected(background_color, texture_std, finger_color):
    ground_truth = make_scene(3, 640, 480) // 4 + np.array([70, 45, 30], np.uint8)
    rng = np.random.default_rng(0)
    texture = cv2.GaussianBlur(rng.normal(0, texture_std, (150, 200)), (0, 0), 4)
    ground_truth[:150, :200] = background_color + texture[..., None]
    photo = ground_truth + rng.integers(0, 5, ground_truth.shape)
    alpha = cv2.GaussianBlur(cv2.circle(np.zeros((480, 640)), (80, 30), 70, 1, -1), (0, 0), 15)[..., None]
    assert check_pair(photo, ground_truth, noise_std=0) == []
    reason = check_pair(photo + alpha * (finger_color - photo), ground_truth, noise_std=0)[0].reason
    assert "finger" in reason
    assert "top left" in reason


def test_changed_heading_is_a_mismatch_not_glare():
    ground_truth, photo = (make_scene(3, 640, 480) // 4 for _ in range(2))
    for image, text in ((ground_truth, "lit ill"), (photo, "WAMBO")):
        cv2.putText(image, text, (150, 250), cv2.FONT_HERSHEY_SIMPLEX, 3, (230, 230, 230), 24)
    photo += np.random.default_rng(0).integers(0, 5, photo.shape, np.uint8)
    fault = check_pair(photo, ground_truth, noise_std=0)[0]
    assert fault.code == "mismatch"
    assert "another version" in fault.reason


@pytest.mark.parametrize("strength", [0.5, 0.75])
def test_veiling_glare_on_text_is_detected(strength):
    ground_truth = make_text_page(0)
    (fault,) = check_pair(ground_truth + strength * make_centered_gaussian(90) * (235 - ground_truth), ground_truth)
    assert fault.code == "glare"
    assert "center" in fault.reason


def test_saturating_glare_on_a_bright_source_is_detected():
    ground_truth = make_cloud_image(0) // 4 + np.array([197, 197, 196], np.uint8)
    assert check_pair(ground_truth, ground_truth) == []
    (fault,) = check_pair(ground_truth + 150 * make_centered_gaussian(50), ground_truth)
    assert fault.code == "glare"
    assert "center" in fault.reason


def test_motion_blur_is_detected_under_strong_sharpening():
    ground_truth = make_large_text_page()

    def render_photo(motion_px):
        encoded = 255 * cv2.blur((ground_truth / 235) ** 2.2, (motion_px, 1)) ** (1 / 2.2)
        return encoded + 4 * (encoded - cv2.GaussianBlur(encoded, (0, 0), 2))

    assert "blur" not in [fault.code for fault in check_pair(render_photo(1), ground_truth)]
    assert "shake" in check_pair(render_photo(7), ground_truth)[0].reason


def test_defocus_is_detected_under_noise_and_sharpening():
    ground_truth = make_large_text_page()
    disk = np.clip(4.5 - np.hypot(*np.indices((9, 9)) - 4), 0, 1)
    photo = 235 * cv2.filter2D((ground_truth / 235) ** 2.2, -1, disk / disk.sum()) ** (1 / 2.2)
    photo += 0.8 * (photo - cv2.GaussianBlur(photo, (0, 0), 1.4))
    photo += np.random.default_rng(1).normal(0, 5, photo.shape)
    assert "focus" in check_pair(photo, ground_truth)[0].reason


def test_cross_fade_to_unindexed_color_patches_is_detected():
    ground_truth = make_text_page(0)
    patches = np.random.default_rng(0).uniform(0, 255, (14, 22, 2)) @ np.array([[1, 0.5, 0], [0, 0.5, 1]])
    other = cv2.resize(patches, (960, 540), interpolation=cv2.INTER_NEAREST)
    assert [fault.code for fault in check_pair(0.8 * ground_truth + 0.2 * other, ground_truth)] == ["cross-fade"]


@pytest.mark.parametrize("channels", [[0, 1, 2], [1, 1, 1]], ids=["color", "gray"])
def test_cross_fade_to_an_unindexed_scene_is_detected(channels):
    ground_truth, other = make_text_page(0), make_scene(2, 960, 540)[..., channels]
    assert [fault.code for fault in check_pair(0.8 * ground_truth + 0.2 * other, ground_truth)] == ["cross-fade"]


@pytest.mark.parametrize("channel_gains", [(1, 1, 1), (1, -1, 1)], ids=["gray", "color"])
def test_low_frequency_curved_moire_is_not_a_cross_fade(channel_gains):
    ground_truth = make_scene(3, 960, 540) // 2 + 64
    y, x = np.indices((540, 960))
    bands = np.sin((x - 300) * (y - 200) / 1500 + x / 40)[..., None] * channel_gains
    assert check_pair(ground_truth + 15 * bands, ground_truth) == []


@pytest.mark.parametrize(("alpha", "expected_fault"), [(0, ""), (0.2, "cross-fade")])
def test_cross_fade_between_pages_that_differ_by_one_small_line(session, alpha, expected_fault):
    first = np.vstack([np.hstack([make_text_page(seed), make_text_page(seed + 1)]) for seed in (0, 2)])
    second = first.copy()
    second[291:303, 300:420] = make_text_page(4)[291:303, 300:420]
    write_image(session.sources_directory / "first.png", first)
    write_image(session.sources_directory / "second.png", second)
    photo = cv2.GaussianBlur((1 - alpha) * first + alpha * second, (0, 0), 0.7)
    photo = photo + np.random.default_rng(0).normal(0, 3, first.shape)
    write_image(session.photos_directory / "a.png", photo.astype(np.uint8))
    assert [(row.source, row.fault) for row in session.align().rows] == [("sources/first.png", expected_fault)]


def test_cross_fade_between_two_text_pages_is_detected(session):
    for seed in range(16):
        write_image(session.sources_directory / f"{seed}.png", make_text_page(seed))
    photo = 0.94 * make_text_page(1) + 0.06 * make_text_page(6) + np.random.default_rng(0).normal(0, 2, (540, 960, 3))
    write_image(session.photos_directory / "a.png", photo.astype(np.uint8))
    (row,) = session.align().rows
    assert row.fault == "cross-fade"
    assert "6.png" in row.reason


def test_title_only_slides_are_kept_and_cropped_inside_the_bezel(session):
    for number, title in enumerate(("Results so far", "Any questions?", "What we know")):
        slide = np.full((540, 960, 3), 250, np.uint8)
        cv2.putText(slide, title, (340, 280), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (20, 20, 20), 2, cv2.LINE_AA)
        write_image(session.sources_directory / f"{number}.png", slide)
    session.simulate(framing="whole", moire="weak")
    assert session.align().counts["keep"] == 3
    for row, annotation in session.read_annotated_rows():
        corners = annotation.photo_to_source(Box(row.crop_x, row.crop_y, row.width, row.height).make_grid(2))
        assert (corners >= -0.5).all()
        assert (corners <= (959.5, 539.5)).all()


@pytest.mark.parametrize(
    ("shift_px", "tolerance_px"), [(0, 0.05), (0.5, 0.05), (1, 0.05), (3, 0.05), (6, 0.05), (8, 0.25)]
)
def test_alignment_error_matches_a_known_shift(shift_px, tolerance_px):
    ground_truth = make_scene(7, 640, 480)
    photo = translate_image(ground_truth, 0.6 * shift_px, 0.8 * shift_px)
    error_px = measure_pair(photo, ground_truth).alignment_error.error_px
    assert error_px >= shift_px - tolerance_px
    assert error_px <= 1.4 * shift_px + 0.05  # Large shifts are overestimated, which is conservative.
