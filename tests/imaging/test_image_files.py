"""Image decoding: valid files are upright with the right values, and errors name the cause."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from tests.support.synthetic_datasets import make_scene
from uhdm_tools.core.errors import UserError
from uhdm_tools.imaging import errors, tiled_tiff
from uhdm_tools.imaging.discovery import find_images
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.jpeg import encode_jpeg, strip_metadata
from uhdm_tools.imaging.png import encode_png
from uhdm_tools.imaging.read import read_metadata, read_photo, read_source

IMAGE = make_scene(0, 96, 64)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_upright(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[274] = orientation
    Image.fromarray(IMAGE).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert np.array_equal(read_photo(path), expected)
    assert (
        (read_metadata(path).height, read_metadata(path).width)
        == expected.shape[:2]
        == ((96, 64) if orientation > 4 else (64, 96))
    )


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_gray_is_rescaled(tmp_path, suffix):
    Image.fromarray(IMAGE[..., 0].astype(np.uint16) * 257).save(tmp_path / f"a{suffix}")
    assert np.array_equal(read_source(tmp_path / f"a{suffix}")[..., 2], IMAGE[..., 0])


def test_transparency_is_composited_over_black(tmp_path):
    Image.new("RGBA", (4, 4), (200, 100, 0, 128)).save(tmp_path / "a.png")
    assert read_source(tmp_path / "a.png")[0, 0].tolist() == [100, 50, 0]


def test_icc_profile_is_applied_to_sources_only(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    Image.new("RGB", (4, 4), (255, 0, 0)).save(tmp_path / "a.png", icc_profile=swapped)
    assert read_photo(tmp_path / "a.png")[0, 0].tolist() == [255, 0, 0]
    assert np.allclose(read_source(tmp_path / "a.png")[0, 0], (0, 255, 0), atol=2)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jpg", b"", "empty"),
        ("a.jpg", encode_jpeg(IMAGE)[:-900], "truncated"),
        ("a.jpg", encode_jpeg(IMAGE)[:-900] + b"\xff\xd9", "truncated"),
        ("a.png", encode_png(IMAGE)[:-900], "truncated"),
        ("a.heic", b"\0\0\0\x18ftypheic" + bytes(50), "damaged"),
        ("a.dng", b"II*\0" + bytes(50), "damaged"),
        ("a.jpg", b"<html>", "not a supported image"),
    ],
    ids=range(7),
)
def test_corrupt_file_error_names_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ImageReadError, match=cause):
        read_photo(tmp_path / name)


def test_jpeg_xl_dng_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.dng", IMAGE)
    with tifffile.TiffFile(tmp_path / "a.dng", mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(52546)
    with pytest.raises(ImageReadError, match="JPEG XL"):
        read_photo(tmp_path / "a.dng")


@pytest.mark.parametrize("size", [17_000, 100_000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, size):
    data = bytearray(encode_png(IMAGE))
    data[16:24] = struct.pack(">II", size, size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(ImageReadError, match="over the limit of 260 MP"):
        read_source(tmp_path / "a.png")


def test_oversized_tiled_tiff_is_downscaled(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "MAX_PIXELS", 1000)
    monkeypatch.setattr(tiled_tiff, "MAX_PIXELS", 1000)
    monkeypatch.setattr(tiled_tiff, "MAX_DOWNSCALED_SIZE_PX", 100)
    tifffile.imwrite(tmp_path / "a.tif", IMAGE.repeat(4, 0).repeat(4, 1), tile=(80, 80), compression="zlib")
    assert np.array_equal(read_source(tmp_path / "a.tif"), IMAGE)


@pytest.mark.parametrize("progressive", [False, True])
def test_strip_metadata_preserves_only_the_pixels(progressive):
    file, exif = io.BytesIO(), Image.Exif()
    exif[271] = "SECRET maker"
    Image.fromarray(IMAGE).save(file, "JPEG", exif=exif, comment="SECRET", xmp=b"SECRET", progressive=progressive)
    stripped = strip_metadata(file.getvalue() + b"SECRET video \xff\xd9")
    assert b"SECRET" not in stripped
    assert np.array_equal(Image.open(io.BytesIO(stripped)), Image.open(file))


def test_master_tiff_beside_its_page_is_skipped(tmp_path):
    for name in ("a.png", "a.master.tif", "b.master.tif", "c.dng"):
        (tmp_path / name).touch()
    assert [path.name for path in find_images(tmp_path).paths] == ["a.png", "b.master.tif", "c.dng"]


def test_real_files_decode_upright_with_expected_values(shared):
    directory = shared / "real" / "formats"
    images = {path.name: read_source(path) for path in directory.iterdir()}
    for name, image in images.items():
        metadata = read_metadata(directory / name)
        assert image.dtype == np.uint8
        assert (
            image.shape
            == read_photo(directory / name).shape
            == (
                metadata.height,
                metadata.width,
                3,
            )
        )
    for tag in (0, 3, 5, 6):
        assert np.abs(images[f"Landscape_{tag}.jpg"].astype(int) - images["Landscape_1.jpg"]).mean() < 6
    assert images["arrow.heic"].shape[:2] == (4032, 3024)
    assert images["canon_eos_6d.dng"].shape[1] > 1000
    assert images["L_16__128x128.png"].mean() == pytest.approx(128, abs=2)


def test_deeply_nested_directories_are_refused(tmp_path):
    tmp_path.joinpath(*"d" * 102).mkdir(parents=True)
    with pytest.raises(UserError, match="over 100 levels of nested directories"):
        find_images(tmp_path)
