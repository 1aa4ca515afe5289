"""The color space that a file declares, as an ICC profile: from ICC data, CICP code points, or PNG gAMA and cHRM."""

import io
import math
import re
import struct
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageCms

from uhdm_tools.imaging.errors import ImageReadError

# White, red, green and blue (x, y), and transfer functions, by code point (ITU-T H.273, tables 2 and 3).
_SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_SMPTE_170_CHROMATICITIES = (0.3127, 0.329, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07)
_CHROMATICITIES_BY_CODE = {
    1: _SRGB_CHROMATICITIES,
    2: _SRGB_CHROMATICITIES,  # Unspecified.
    5: (0.3127, 0.329, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: _SMPTE_170_CHROMATICITIES,
    7: _SMPTE_170_CHROMATICITIES,
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
# None is the sRGB curve, which also stands for BT.709's camera curve: that one is not meant to be inverted on display.
_GAMMA_BY_CODE = {**dict.fromkeys((1, 2, 6, 13, 14, 15)), 4: 2.2, 5: 2.8, 8: 1.0}
_HDR_NAME_BY_CODE = {16: "PQ", 18: "HLG"}

_PNG_SRGB_GAMMA = 0.45455  # What the PNG specification tells sRGB encoders to write in gAMA.
_AVIF_HEADER_BYTES = 1 << 16
_PROBE_LEVELS = (0, 16, 48, 96, 160, 208, 255)
_MAX_SRGB_DEVIATION_LEVELS = 2  # Published sRGB profiles differ from each other by rounding.


def get_non_srgb_profile(path: Path, image: Image.Image) -> bytes:
    """Return the ICC profile of `image`, which was opened from `path`.

    Returns:
        Empty bytes if the color space is sRGB or undeclared, or if the profile is invalid, which browsers ignore too.

    Raises:
        ImageReadError: The file declares an HDR or unsupported transfer function, or unsupported primaries.
    """
    mode = get_profile_mode(image)
    profile = _get_declared_profile(path, image, mode)
    return profile if profile and _differs_from_srgb(profile, mode) else b""


def get_profile_mode(image: Image.Image) -> str:
    """Return the Pillow mode of the image's color channels: CMYK, L or RGB."""
    return "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"


@lru_cache(maxsize=16)
def build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    """Return the transform from images of `mode` in the ICC `profile` to sRGB."""
    return ImageCms.buildTransform(
        ImageCms.ImageCmsProfile(io.BytesIO(profile)),
        ImageCms.createProfile("sRGB"),
        mode,
        "RGB",
        flags=ImageCms.Flags.NOCACHE,  # Threads share the transform.
    )


def _get_declared_profile(path: Path, image: Image.Image, mode: str) -> bytes:
    # In PNG the precedence is cICP, iCCP, sRGB, then cHRM and gAMA. In HEIF and AVIF the ICC profile comes first.
    icc_profile = image.info.get("icc_profile") or b""
    if icc_profile and image.format != "PNG":
        return icc_profile
    if code_points := _read_code_points(path, image):
        return _convert_code_points(path, mode, *code_points)
    if icc_profile or image.format != "PNG" or "srgb" in image.info:
        return icc_profile
    file_gamma = image.info.get("gamma") or _PNG_SRGB_GAMMA
    gamma = None if math.isclose(file_gamma, _PNG_SRGB_GAMMA, rel_tol=0.01) else 1 / file_gamma
    return _create_profile(mode, image.info.get("chromaticity", _SRGB_CHROMATICITIES), gamma)


def _read_code_points(path: Path, image: Image.Image) -> tuple[int, int] | None:
    """Return the CICP (primaries, transfer function). Pillow exposes them for neither PNG nor AVIF."""
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    if image.format == "AVIF":
        with path.open("rb") as file:
            match = re.search(rb"colrnclx(....)", file.read(_AVIF_HEADER_BYTES), re.DOTALL)
        return struct.unpack(">HH", match[1]) if match else None
    if image.format == "PNG":
        with path.open("rb") as file:
            file.seek(8)
            while (header := file.read(8))[4:] not in (b"IDAT", b""):
                if header[4:] == b"cICP":
                    return struct.unpack("BB", file.read(2))
                file.seek(int.from_bytes(header[:4]) + 4, io.SEEK_CUR)
    return None


def _convert_code_points(path: Path, mode: str, primaries: int, transfer: int) -> bytes:
    if transfer in _HDR_NAME_BY_CODE:
        raise ImageReadError(path, f"it is an HDR image ({_HDR_NAME_BY_CODE[transfer]}); export it as SDR sRGB")
    if primaries not in _CHROMATICITIES_BY_CODE or transfer not in _GAMMA_BY_CODE:
        cause = f"its color space (CICP primaries {primaries}, transfer {transfer}) is not supported; export it as sRGB"
        raise ImageReadError(path, cause)
    return _create_profile(mode, _CHROMATICITIES_BY_CODE[primaries], _GAMMA_BY_CODE[transfer])


@lru_cache(maxsize=16)
def _create_profile(mode: str, chromaticities: tuple[float, ...], gamma: float | None) -> bytes:
    if chromaticities == _SRGB_CHROMATICITIES and gamma is None:
        return b""
    options: dict[str, Any] = {"transferfunction": "srgb"} if gamma is None else {"gamma": gamma}
    if mode != "L":
        options["primaries"] = chromaticities[2:]
    try:
        return imagecodecs.cms_profile("gray" if mode == "L" else "rgb", whitepoint=chromaticities[:2], **options)
    except (ValueError, imagecodecs.CmsError):
        return b""


@lru_cache(maxsize=16)
def _differs_from_srgb(profile: bytes, mode: str) -> bool:
    """Compare by converting test colors, since a profile's name can say sRGB while its primaries are P3."""
    try:
        transform = build_srgb_transform(profile, mode)
    except (OSError, ImageCms.PyCMSError):
        return False
    if mode == "CMYK":
        return True
    probe = Image.fromarray(np.array([list(product(_PROBE_LEVELS, repeat=3))], np.uint8)).convert(mode)
    deviation = np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB")))
    return bool(deviation.max() > _MAX_SRGB_DEVIATION_LEVELS)
