"""Sources are converted to sRGB from whichever color space their file declares."""

import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_photo, read_rgb_profile, read_source

FIXTURES = Path(__file__).parents[1] / "fixtures" / "images"
STORED_COLOR = (200, 80, 60)
P3_IN_SRGB = (216, 69, 50)
LINEAR_IN_SRGB = (229, 152, 133)
PIXELS = np.full((16, 16, 3), STORED_COLOR, np.uint8)
P3_CHROMATICITIES = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)


def write_png(path, chunks, mode="RGB"):
    info = PngImagePlugin.PngInfo()
    for chunk_type, data in chunks.items():
        info.add(chunk_type, data)
    Image.fromarray(PIXELS).convert(mode).save(path, pnginfo=info)
    return path


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ({b"cICP": bytes([12, 13, 0, 1])}, P3_IN_SRGB),
        ({b"cICP": bytes([1, 13, 0, 1]), b"gAMA": struct.pack(">I", 100000)}, STORED_COLOR),
        ({b"gAMA": struct.pack(">I", 100000)}, LINEAR_IN_SRGB),
        ({b"gAMA": struct.pack(">I", 45455)}, STORED_COLOR),
        ({b"gAMA": struct.pack(">I", 100000), b"sRGB": b"\0"}, STORED_COLOR),
        ({b"cHRM": P3_CHROMATICITIES}, P3_IN_SRGB),
        ({b"cHRM": bytes(32)}, STORED_COLOR),
    ],
)
def test_png_color_chunks(tmp_path, chunks, expected):
    path = write_png(tmp_path / "a.png", chunks)
    np.testing.assert_allclose(read_source(path)[0, 0], expected, atol=1)
    assert tuple(read_photo(path)[0, 0]) == STORED_COLOR


def test_gray_png_gamma(tmp_path):
    path = write_png(tmp_path / "a.png", {b"gAMA": struct.pack(">I", 100000)}, "L")
    assert read_photo(path)[0, 0, 0] == 114
    np.testing.assert_allclose(read_source(path)[0, 0], 178, atol=1)


def test_heic_nclx():
    np.testing.assert_allclose(read_source(FIXTURES / "nclx_display_p3.heic")[8, 8], P3_IN_SRGB, atol=2)


def test_avif_nclx(tmp_path):
    (tmp_path / "a.avif").write_bytes(imagecodecs.avif_encode(PIXELS, primaries=12, transfer=13))
    np.testing.assert_allclose(read_source(tmp_path / "a.avif")[8, 8], P3_IN_SRGB, atol=2)


def test_jpeg_xl_is_converted_or_rejected(tmp_path):
    path, primaries = tmp_path / "a.jxl", imagecodecs.JPEGXL.PRIMARIES.P3
    path.write_bytes(imagecodecs.jpegxl_encode(PIXELS, level=99, primaries=primaries))
    np.testing.assert_allclose(read_source(path)[8, 8], P3_IN_SRGB, atol=2)
    path.write_bytes(imagecodecs.jpegxl_encode(PIXELS, lossless=True, primaries=primaries))
    with pytest.raises(ImageReadError, match="other than sRGB"):
        read_source(path)


@pytest.mark.parametrize(("transfer", "name"), [(16, "PQ"), (18, "HLG"), (17, "transfer 17")])
def test_hdr_source_is_rejected_by_name(tmp_path, transfer, name):
    with pytest.raises(ImageReadError, match=name):
        read_source(write_png(tmp_path / "a.png", {b"cICP": bytes([9, transfer, 0, 1])}))


def test_profile_is_identified_by_its_colors_not_its_name(tmp_path):
    p3_profile = imagecodecs.cms_profile("displayp3")
    misnamed = p3_profile.replace("Display".encode("utf-16-be"), "sRGB P3".encode("utf-16-be"))
    assert misnamed != p3_profile
    Image.fromarray(PIXELS).save(tmp_path / "p3.jpg", icc_profile=misnamed, quality=100)
    np.testing.assert_allclose(read_source(tmp_path / "p3.jpg")[0, 0], P3_IN_SRGB, atol=2)
    assert read_rgb_profile(tmp_path / "p3.jpg") == misnamed

    Image.fromarray(PIXELS).save(tmp_path / "srgb.png", icc_profile=imagecodecs.cms_profile("srgb"))
    assert read_rgb_profile(tmp_path / "srgb.png") == b""
