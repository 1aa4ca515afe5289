"""Image metadata from file headers and EXIF."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from PIL import ExifTags, Image


@dataclass(frozen=True)
class ImageMetadata:
    """What an image file's header says. `width` and `height` are those of the upright image."""

    width: int
    height: int
    format: str
    """Pillow's format name, such as JPEG or PNG; RAW for raw files."""
    orientation: int
    """The EXIF orientation: 1 if the pixels are stored upright."""
    is_rgb8: bool
    camera: str
    software: str
    capture_time: datetime | None
    """By the camera's clock, which may be wrong. Timezone-aware if the file records its UTC offset."""
    text: dict[str, str]
    """Text chunks and comments, by key."""

    def is_copyable(self, image_format: str) -> bool:
        """Return whether the file is in `image_format`, and decodes to the same RGB pixels without its metadata."""
        return self.format == image_format and self.orientation == 1 and self.is_rgb8


def extract_metadata(image: Image.Image) -> ImageMetadata:
    """Return the metadata of an open image, without decoding its pixels."""
    orientation, exif = get_orientation(image), _get_exif(image)
    # Pillow already reports a TIFF's upright size.
    width, height = image.size[::-1] if orientation > 4 and image.format != "TIFF" else image.size
    return ImageMetadata(
        width=width,
        height=height,
        format="JPEG" if image.format == "MPO" else str(image.format),
        orientation=orientation,
        is_rgb8=image.mode == "RGB",
        camera=get_camera_name(exif),
        software=get_tag_text(exif, ExifTags.Base.Software),
        capture_time=get_capture_time(exif),
        text={key: value for key, value in image.info.items() if isinstance(key, str) and isinstance(value, str)},
    )


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8; 1 if the tag is absent or invalid."""
    orientation = _get_exif(image).get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def get_tag_text(exif: Image.Exif, tag: int) -> str:
    """Return a tag's printable characters, with whitespace normalized."""
    return " ".join("".join(filter(str.isprintable, str(exif.get(tag, "")))).split())


def get_camera_name(exif: Image.Exif) -> str:
    """Return the make and model, without repeating a make that the model includes."""
    make, model = get_tag_text(exif, ExifTags.Base.Make), get_tag_text(exif, ExifTags.Base.Model)
    model_includes_make = make and model.lower().startswith(make.split()[0].lower())
    return model if model_includes_make else f"{make} {model}".strip()


def get_capture_time(exif: Image.Exif) -> datetime | None:
    """Return DateTimeOriginal, or else DateTime, with its UTC offset if there is one. None if it is invalid."""
    tags = exif.get_ifd(ExifTags.IFD.Exif)
    if timestamp := tags.get(ExifTags.Base.DateTimeOriginal):
        offset = tags.get(ExifTags.Base.OffsetTimeOriginal)
    else:
        timestamp, offset = exif.get(ExifTags.Base.DateTime), tags.get(ExifTags.Base.OffsetTime)
    for suffix, suffix_format in ((str(offset)[:6], "%z"), ("", "")):
        with suppress(ValueError):
            return datetime.strptime(str(timestamp)[:19] + suffix, "%Y:%m:%d %H:%M:%S" + suffix_format)
    return None


def _get_exif(image: Image.Image) -> Image.Exif:
    # PngImageFile.getexif also reads an eXIf chunk after the pixel data, which the specification forbids.
    return Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
