"""What real phones and screens do is not a fault, and subtle faults are flagged with one cause."""

import cv2
import numpy as np
import pytest

from tests.quality.test_checks import check_pair, make_text_page
from tests.support.synthetic_datasets import make_scene
from uhdm_tools.capture.simulate.effects import apply_isp_effects

WIDTH, HEIGHT = 640, 480
SEPIA = (1.2, 0.95, 0.7)


@pytest.fixture(scope="module")
def scene():
    return make_scene(6, WIDTH, HEIGHT)


def make_tinted_copy(rgb, tint, strength=1.0):
    toned = np.clip(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] * np.array(tint), 0, 255)
    return (rgb + strength * (toned - rgb)).round().astype(np.uint8)


def make_gaussian(x, y, sigma):
    rows, columns = np.indices((HEIGHT, WIDTH))
    return np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2))[..., None]


def apply_in_linear_light(rgb, gain=1.0, offset=0.0):
    return 255 * np.minimum((rgb / 255) ** 2.2 * gain + offset, 1) ** (1 / 2.2)


@pytest.mark.parametrize(("tint", "strength"), [((1, 1, 1), 1), (SEPIA, 0.75)], ids=["gray", "sepia"])
def test_copy_is_flagged_on_the_screen_and_among_the_sources(scene, tint, strength):
    copy = make_tinted_copy(scene, tint, strength)
    assert "copy was displayed" in check_pair(copy, scene)[0].reason
    assert "the source is a gray or tinted copy" in check_pair(scene, copy)[0].reason


@pytest.mark.parametrize("chirp_rate", [0, 0.001], ids=["broad", "crossing the frequency of the text lines"])
def test_colored_moire_on_a_gray_page_is_not_a_gray_copy(chirp_rate):
    page = make_text_page(0)[:HEIGHT, :WIDTH]
    rows, columns = np.indices((HEIGHT, WIDTH))
    bands = np.sin((columns * rows / 9000 + columns / 30 + chirp_rate * rows**2)[..., None] + (0, 2.1, 4.2))
    assert check_pair(page * (0.8 + 0.12 * bands), page) == []


@pytest.mark.parametrize("rotation_count", range(4))
def test_notification_sliver_is_flagged_on_every_edge(scene, rotation_count):
    is_covered = np.zeros((HEIGHT, WIDTH), bool)
    is_covered[:4, 200:330] = True
    source, is_covered = (np.rot90(image, rotation_count).copy() for image in (scene // 2, is_covered))
    (fault,) = check_pair(np.where(is_covered[..., None], 200, source), source)
    assert "notification" in fault.reason
    assert fault.box.crop(is_covered).sum() > 0.8 * is_covered.sum()
    assert fault.box.area < 0.02 * WIDTH * HEIGHT


@pytest.mark.parametrize(
    ("cause", "gain", "offset"),
    [("shadow", 1 - 0.55 * make_gaussian(20, 240, 70), 0), ("glare", 1, 0.35 * make_gaussian(320, 240, 40))],
    ids=["shadow", "glare"],
)
def test_soft_fault_is_reported_with_one_cause(scene, cause, gain, offset):
    source = scene // 2 + 70
    (fault,) = check_pair(apply_in_linear_light(source, gain, offset), source)
    assert [name for name in ("shadow", "glare", "finger", "notification") if name in fault.reason] == [cause]


def test_one_changed_digit_is_flagged():
    source, photo = (np.copy(make_text_page(0)[:HEIGHT, :WIDTH]) for _ in range(2))
    for image, text in ((source, "1 418"), (photo, "1 478")):
        image[225:262, 280:380] = 235
        cv2.putText(image, text, (290, 250), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (20, 20, 20), 2, cv2.LINE_AA)
    assert [fault.code for fault in check_pair(cv2.GaussianBlur(photo, (0, 0), 0.7), source)] == ["mismatch"]


def test_phone_processing_is_not_a_fault(scene):
    luma, red, blue = cv2.split(cv2.cvtColor(scene, cv2.COLOR_RGB2YCrCb))
    effects = "tone-mapping", "gamut-mapping", "denoising"
    luma, blue, red = cv2.split(apply_isp_effects(cv2.merge([luma, blue, red]), effects, np.random.default_rng(0)))
    assert check_pair(cv2.cvtColor(cv2.merge([luma, red, blue]), cv2.COLOR_YCrCb2RGB), scene) == []


def test_clipped_highlights_and_backlight_glow_are_not_faults(scene):
    glow = 0.012 * make_gaussian(WIDTH, HEIGHT, 150) * (0.7, 0.9, 1.4)
    assert check_pair(apply_in_linear_light(scene, gain=1.7, offset=glow), scene) == []
