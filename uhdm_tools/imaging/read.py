"""Image decoding: upright 8-bit RGB, or an `ImageReadError` that names the cause."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from uhdm_tools.imaging.color import convert_to_rgb, convert_to_uint8
from uhdm_tools.imaging.color_profile import get_non_srgb_profile, get_profile_mode
from uhdm_tools.imaging.errors import MAX_PIXELS, ImageReadError, check_image_size
from uhdm_tools.imaging.jpeg import decode_jpeg
from uhdm_tools.imaging.metadata import ImageMetadata, extract_metadata, get_orientation
from uhdm_tools.imaging.raw import decode_raw, is_raw_file, read_raw_metadata
from uhdm_tools.imaging.tiled_tiff import MAX_TILED_PIXELS, is_oversized_tiled_tiff, read_downscaled_tiff
from uhdm_tools.imaging.transforms import apply_orientation

_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")


def read_metadata(path: Path) -> ImageMetadata:
    """Return the header's metadata, without decoding the pixels."""
    with _translate_errors(path):
        if is_raw_file(path):
            return read_raw_metadata(path)
        with _open_image(path) as image:
            return extract_metadata(image)


def read_photo(path: Path, *, upright: bool = True) -> np.ndarray:
    """Return the file's own pixel values as uint8 (height, width, 3), with no color conversion.

    Args:
        upright: Whether to apply the EXIF orientation. The pairs of published datasets are aligned as stored.
    """
    return _read_image(path, as_source=False, upright=upright)


def read_source(path: Path) -> np.ndarray:
    """Return uint8 (height, width, 3) as the slideshow displays it: upright, in sRGB, composited over black.

    A tiled TIFF over the size limit, such as a 3000-dpi page, is downscaled as it is read.
    """
    return _read_image(path, as_source=True)


def read_rgb_profile(path: Path) -> bytes:
    """Return the ICC profile of `read_photo`'s values, such as Display P3. Empty for sRGB, or if there is none."""
    with _translate_errors(path):
        if is_raw_file(path):
            return b""
        with _open_image(path) as image:
            return get_non_srgb_profile(path, image) if get_profile_mode(image) == "RGB" else b""


def _read_image(path: Path, as_source: bool, upright: bool = True) -> np.ndarray:
    with _translate_errors(path):
        if is_raw_file(path):
            return decode_raw(path)
        with _open_image(path) as image:
            if as_source and is_oversized_tiled_tiff(image):
                return read_downscaled_tiff(path)
            check_image_size(path, *image.size)
            profile = get_non_srgb_profile(path, image) if as_source else b""
            # Read before decoding, so that it agrees with read_metadata. Pillow itself makes a TIFF upright.
            orientation = get_orientation(image) if upright and image.format != "TIFF" else 1
            return apply_orientation(_decode_pixels(path, image, profile), orientation)


def _decode_pixels(path: Path, image: Image.Image, profile: bytes) -> np.ndarray:
    """Decode as stored. Common files bypass Pillow, which is slower and accepts a JPEG with missing scan data."""
    if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
        pixels = decode_jpeg(path.read_bytes(), is_progressive="progressive" in image.info)
    elif image.format == "PNG" and image.mode == "RGB" and not image.info.keys() & {"transparency", "interlace"}:
        pixels = convert_to_uint8(imagecodecs.png_decode(path.read_bytes()))
    else:
        return convert_to_rgb(image, profile)
    return convert_to_rgb(Image.fromarray(pixels).convert(image.mode), profile) if profile else pixels


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Convert codec exceptions to `ImageReadError`, and suppress Pillow's warnings about unusual metadata."""
    try:
        if path.stat().st_size == 0:
            raise ImageReadError(path, "the file is empty; copy it again")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
            yield
    except (ImageReadError, ImportError):
        raise
    except FileNotFoundError as error:
        raise ImageReadError(path, "the file is missing") from error
    except PermissionError as error:
        raise ImageReadError(path, "permission to read it was denied") from error
    except Image.DecompressionBombError as error:
        raise ImageReadError(path, f"it is over the limit of {MAX_PIXELS // 10**6} MP; downscale it") from error
    except MemoryError as error:
        raise ImageReadError(path, "there is not enough memory to decode it") from error
    except UnidentifiedImageError as error:
        raise ImageReadError(path, "it is damaged or not a supported image format; save it as JPEG or PNG") from error
    except Exception as error:  # Each codec has its own exception types.
        detail = " ".join(str(error).split()).rstrip(".")
        raise ImageReadError(path, f"the file is truncated or damaged ({detail}); copy it again") from error


def _open_image(path: Path) -> Image.Image:
    # Pillow's defaults reject 200 MP photos and editors' XMP. check_image_size applies our limit before decoding.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_TILED_PIXELS)
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    with path.open("rb") as file:
        header = file.read(12)
    if header.startswith(_JPEG_XL_SIGNATURES):
        return _decode_jpeg_xl(path)
    if header[4:8] == b"ftyp" and header[8:11] != b"avi":
        import pillow_heif

        pillow_heif.register_heif_opener()
    return Image.open(path)


def _decode_jpeg_xl(path: Path) -> Image.Image:
    """Decode the first frame, upright and in sRGB. Pillow has no JPEG XL codec, and imagecodecs no header reader."""
    codec = imagecodecs.JPEGXL
    try:
        pixels = imagecodecs.jpegxl_decode(
            path.read_bytes(),
            index=0,
            primaries=codec.PRIMARIES.SRGB,
            transfer=codec.TRANSFER_FUNCTION.SRGB,
            whitepoint=codec.WHITE_POINT.D65,
        )
    except ValueError as error:
        cause = "it is a lossless JPEG XL in a color space other than sRGB; save it as PNG"
        raise ImageReadError(path, cause) from error
    image = Image.fromarray(convert_to_uint8(pixels))
    image.format = "JXL"
    return image
