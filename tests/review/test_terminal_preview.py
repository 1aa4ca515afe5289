"""The terminal's preview image, and the protocols that display it."""

import base64
import re

import numpy as np
import pytest

from tests.support.review import decode_image, make_block_image, make_dataset, make_row
from uhdm_tools.dataset.geometry_record import GeometryRecord, write_record
from uhdm_tools.imaging.write import write_image
from uhdm_tools.review.pair_view import PairView
from uhdm_tools.review.terminal_graphics import ENCODERS, detect_graphics_protocol
from uhdm_tools.review.terminal_preview import PREVIEW_WIDTH, render_preview

# The interior of each panel of the preview's last row.
PHOTO_PANEL = np.s_[-290:-20, 20:380]
GROUND_TRUTH_PANEL = np.s_[-290:-20, 420:780]
DIFFERENCE_PANEL = np.s_[-290:-20, -380:-20]


def count_pixels(image, color):
    return (image == color).all(axis=-1).sum()


@pytest.mark.parametrize("shift", [(0, 1), (1, 0)])
def test_one_pixel_shift_is_visible_under_moire_and_color_cast(tmp_path, shift):
    row = make_row("a")
    dataset = make_dataset(tmp_path, [row])
    ground_truth = make_block_image(1)
    write_image(dataset.path(row.gt), ground_truth)
    y, x = np.mgrid[:240, :320]
    moire = 1 + 0.12 * np.sin((x + 0.6 * y)[..., None] / 6 + [0, 2, 4])

    def measure_colored_fraction(photo):
        write_image(dataset.path(row.moire), (photo * moire * [0.8, 0.7, 0.6] + 20).astype(np.uint8))
        panel = render_preview(PairView(dataset, row))[DIFFERENCE_PANEL].astype(int)
        return np.mean(abs(panel[..., 0] - panel[..., 2]) > 100)

    assert measure_colored_fraction(ground_truth) < 0.01
    assert measure_colored_fraction(np.roll(ground_truth, shift, (0, 1))) > 0.15


def test_preview_shows_fault_box_and_recorded_max_error_point(tmp_path):
    row = make_row("a", fault_box="1500 100 40 40")
    dataset = make_dataset(tmp_path, [row], (2000, 1000))
    write_record(dataset, "a", GeometryRecord(max_error_point=(300, 800)))
    photo = make_block_image(0, 2000, 1000)
    photo[100:140, 1500:1540] = (0, 0, 255)
    photo[680:920, 180:420, 1] = 255
    write_image(dataset.path(row.moire), photo)
    preview = render_preview(PairView(dataset, row))
    assert count_pixels(preview, (0, 0, 255)) >= 40 * 40
    assert np.median(preview[PHOTO_PANEL][..., 1]) == 255


def test_textureless_max_error_point_is_replaced_by_textured_region(tmp_path):
    row = make_row("a")
    dataset = make_dataset(tmp_path, [row], (900, 600))
    write_record(dataset, "a", GeometryRecord(max_error_point=(50, 50)))
    ground_truth = make_block_image(0, 900, 600)
    ground_truth[:, :500] = np.random.default_rng(0).integers(120, 126, (600, 500, 1))
    write_image(dataset.path(row.gt), ground_truth)
    panel = render_preview(PairView(dataset, row))[GROUND_TRUTH_PANEL]
    assert (panel == 210).all(axis=-1).mean() > 0.1


@pytest.mark.parametrize("size", [(1, 1), (33, 7), (9, 2001)])
@pytest.mark.parametrize("fault_box", ["", "0 0 1 1", "9000 -5 3 0", "left"])
def test_preview_magnifies_both_images_for_any_size_and_fault_box(tmp_path, size, fault_box):
    row = make_row("a", fault_box=fault_box)
    dataset = make_dataset(tmp_path, [row], with_images=False)
    colors = {row.moire: (11, 99, 177), row.gt: (55, 133, 211)}
    for manifest_path, color in colors.items():
        write_image(dataset.path(manifest_path), np.full((size[1], size[0], 3), color, np.uint8))
    preview = render_preview(PairView(dataset, row))
    assert preview.shape[1] == PREVIEW_WIDTH
    magnified_area = 5 * min(size[0], 77) * 5 * min(size[1], 57)
    assert count_pixels(preview[:, :400], colors[row.moire]) >= magnified_area
    assert count_pixels(preview[:, 400:800], colors[row.gt]) >= magnified_area


@pytest.mark.parametrize(
    ("environment", "expected_protocol"),
    [
        ({"TERM": "xterm-kitty"}, "kitty"),
        ({"TERM_PROGRAM": "iTerm.app"}, "iterm"),
        ({"WT_SESSION": "1"}, "sixel"),
        ({"TERM_PROGRAM": "iTerm.app", "TMUX": "1"}, "file"),
        ({"TERM": "xterm-256color"}, "file"),
    ],
)
def test_protocol_is_detected_from_environment(environment, expected_protocol):
    assert detect_graphics_protocol(environment) == expected_protocol


def test_kitty_and_iterm_encodings_are_lossless():
    image = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    chunks = re.findall(r"m=(\d);([^\x1b]*)", ENCODERS["kitty"](image))
    assert "".join(has_more for has_more, _ in chunks) == "1" * (len(chunks) - 1) + "0"
    kitty_payload = "".join(chunk for _, chunk in chunks)
    iterm_payload = ENCODERS["iterm"](image).partition(":")[2][:-1]
    for payload in (kitty_payload, iterm_payload):
        assert np.array_equal(decode_image(base64.b64decode(payload)), image)


def test_sixel_encoding_decodes_to_the_image():
    image = make_block_image(2, 75, 20) * np.array([1, 0, 1], np.uint8)
    text = re.sub(r"!(\d+)(.)", lambda run: run[2] * int(run[1]), ENCODERS["sixel"](image))
    palette = {index: rgb for index, *rgb in re.findall(r"#(\d+);2;(\d+);(\d+);(\d+)", text)}
    decoded = np.full((24, 75, 3), np.nan)
    for band_index, band in enumerate(text.split("-")):
        for color_index, characters in re.findall(r"#(\d+)([?-~]+)\$", band):
            for x, character in enumerate(characters):
                rows = [6 * band_index + bit for bit in range(6) if (ord(character) - 63) >> bit & 1]
                decoded[rows, x] = np.array(palette[color_index], float) * 2.55
    assert abs(decoded[:20] - image).max() < 2
