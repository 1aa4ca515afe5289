"""Valid files that strict or default decoders reject or misread. The fixtures show R = 4x, G = 5y, B = 255 - 3x."""

import io
from datetime import UTC, datetime
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.jpeg import strip_metadata
from uhdm_tools.imaging.read import read_metadata, read_photo, read_source

FIXTURES = Path(__file__).parents[1] / "fixtures" / "images"
Y, X = np.mgrid[:48, :64]
GRADIENT = np.dstack([4 * X, 5 * Y, 255 - 3 * X]).astype(np.uint8)


@pytest.mark.parametrize("read", [read_photo, read_source])
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("no_eoi.jpg", 8),
        ("no_eoi_with_trailer.jpg", 8),
        ("jpeg_content.dng", 8),
        ("large_xmp.png", 0),
        ("lossless.jxl", 0),
        ("exif_after_idat_rgb.png", 0),
        ("exif_after_idat_rgba.png", 0),
    ],
)
def test_file_decodes_silently_and_agrees_with_its_metadata(read, name, tolerance, capfd, caplog):
    np.testing.assert_allclose(read(FIXTURES / name), GRADIENT.astype(int), atol=tolerance)
    metadata = read_metadata(FIXTURES / name)
    assert (metadata.width, metadata.height, metadata.orientation) == (64, 48, 1)
    assert capfd.readouterr().err + caplog.text == ""


def test_transparent_16_bit_gray_is_black():
    assert read_source(FIXTURES / "gray16_trns.png").max() == 0


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("tail", [b"", b"\xff\xd9", bytes(5000)], ids=["cut", "end marker", "zero fill"])
def test_jpeg_with_missing_scan_data_is_rejected(tmp_path, mode, progressive, tail):
    file = io.BytesIO()
    Image.fromarray(GRADIENT).convert(mode).save(file, "JPEG", quality=95, progressive=progressive)
    (tmp_path / "a.jpg").write_bytes(file.getvalue()[:-30] + tail)
    with pytest.raises(ImageReadError, match="truncated"):
        read_photo(tmp_path / "a.jpg")


@pytest.mark.parametrize("trailer", [b"", b"SECRET location", bytes(40) + b"SECRET \xff\x3f\0\4 SECRET \xff\xd9"])
def test_strip_metadata_removes_a_trailer_that_follows_no_end_marker(trailer):
    data = (FIXTURES / "no_eoi.jpg").read_bytes()
    assert strip_metadata(data + trailer) == strip_metadata(data + b"\xff\xd9")


def test_interlaced_png_decodes_silently(capfd, caplog):
    pixels = read_source(FIXTURES / "interlaced.png")
    assert capfd.readouterr().err + caplog.text == ""
    expected = imagecodecs.spng_decode((FIXTURES / "interlaced.png").read_bytes())
    np.testing.assert_allclose(pixels, expected / (np.iinfo(expected.dtype).max / 255), atol=1)


@pytest.mark.parametrize(
    ("offset", "expected"),
    [("+09:00", datetime(2026, 3, 1, 3, tzinfo=UTC)), ("   :  ", datetime(2026, 3, 1, 12))],
)
def test_capture_time_uses_the_utc_offset(tmp_path, offset, expected):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update(
        {ExifTags.Base.DateTimeOriginal: "2026:03:01 12:00:00", ExifTags.Base.OffsetTimeOriginal: offset}
    )
    Image.fromarray(GRADIENT).save(tmp_path / "a.jpg", exif=exif)
    assert read_metadata(tmp_path / "a.jpg").capture_time == expected
