"""Raw development and metadata, on generated DNG files and headers."""

from datetime import datetime

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from uhdm_tools.imaging.metadata import get_camera_name, get_capture_time
from uhdm_tools.imaging.raw import parse_raw_exif
from uhdm_tools.imaging.read import read_metadata, read_photo
from uhdm_tools.imaging.transforms import apply_orientation

WHITE_LEVEL = 4095
IDENTITY_MATRIX = (1, 1, 0, 1, 0, 1, 0, 1, 1, 1, 0, 1, 0, 1, 0, 1, 1, 1)


def write_dng(path, highlight=3000, **extra_tags):
    """A 128 x 96 gray mosaic with one bright patch near its top left corner."""
    mosaic = np.full((96, 128), 1500, np.uint16)
    mosaic[20:36, 24:48] = highlight
    tags = {
        "DNGVersion": ("B", 4, (1, 4, 0, 0)),
        "Make": ("s", 0, "Acme"),
        "Model": ("s", 0, "One"),
        "CFARepeatPatternDim": ("H", 2, (2, 2)),
        "CFAPattern": ("B", 4, (0, 1, 1, 2)),
        "WhiteLevel": ("H", 1, WHITE_LEVEL),
        "ColorMatrix1": ("2i", 9, IDENTITY_MATRIX),
        "AsShotNeutral": ("2I", 3, (1, 1) * 3),
    } | extra_tags
    codes = {"CFAPattern": 33422}
    tifffile.imwrite(
        path, mosaic, photometric="cfa", extratags=[(codes.get(name, name), *tag) for name, tag in tags.items()]
    )
    return path


def test_exposure_does_not_depend_on_highlights(tmp_path):
    grays = {read_photo(write_dng(tmp_path / "a.dng", highlight))[70, 100, 1] for highlight in (2000, 3150, 3600)}
    assert grays == {163}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_default_crop_and_orientation_are_applied(tmp_path, orientation):
    active_area = {"ActiveArea": ("H", 4, (4, 6, 96, 128))}
    uncropped = read_photo(write_dng(tmp_path / "full.dng", **active_area))
    path = write_dng(
        tmp_path / "cropped.dng",
        Orientation=("H", 1, orientation),
        DefaultCropOrigin=("H", 2, (8, 4)),
        DefaultCropSize=("H", 2, (110, 84)),
        **active_area,
    )
    expected = apply_orientation(np.ascontiguousarray(uncropped[4:88, 8:118]), orientation)
    assert np.array_equal(read_photo(path), expected)
    metadata = read_metadata(path)
    assert (metadata.height, metadata.width, metadata.camera) == (*expected.shape[:2], "Acme One")


@pytest.mark.parametrize(
    ("prefix", "magic"),
    [
        pytest.param(b"", b"IIRO", id="orf"),
        pytest.param(b"", b"IIU\0", id="rw2"),
        pytest.param(b"\0\0\0\x18ftypcrx " + bytes(200) + b"CMT1", b"II*\0", id="cr3"),
        pytest.param(b"FUJIFILMCCD-RAW " + bytes(130) + b"\xff\xd8\xff\xe1\xff\xf0Exif\0\0", b"II*\0", id="raf"),
    ],
)
def test_exif_is_found_in_other_containers(prefix, magic):
    exif = Image.Exif()
    exif.endian = "<"
    exif.update({ExifTags.Base.Make: "Acme", ExifTags.Base.Model: "One", ExifTags.Base.DateTime: "2026:03:01 12:00:00"})
    parsed = parse_raw_exif(prefix + magic + exif.tobytes().removeprefix(b"Exif\0\0")[4:])
    assert get_camera_name(parsed) == "Acme One"
    assert get_capture_time(parsed) == datetime(2026, 3, 1, 12)
