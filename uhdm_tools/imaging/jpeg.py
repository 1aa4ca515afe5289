"""JPEG decoding and encoding, and lossless removal of metadata."""

import io
import re
import struct
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import Image

DEFAULT_JPEG_QUALITY = 98

# Marker codes (ITU-T T.81, table B.1).
_VALID_MARKERS = frozenset(range(0xC0, 0xFF))
_END_OF_IMAGE = 0xD9
_END_MARKER = bytes([0xFF, _END_OF_IMAGE])
_START_OF_SCAN = 0xDA
_COMMENT = 0xFE
_APPLICATION_MARKERS = range(0xE0, 0xF0)
_JFIF = 0xE0
_ICC_PROFILE = 0xE2
_ADOBE = 0xEE
# Within scan data 0xFF is followed by 0x00, a restart marker, or more 0xFF.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PROFILE_BYTES_PER_SEGMENT = 65519
# libjpeg-turbo warnings about files that some phones write, whose pixel data is complete.
_HARMLESS_JPEG_WARNINGS = ("extraneous bytes", "Invalid SOS", "JFIF revision", "Adobe color", "subsampling")


def decode_jpeg(data: bytes, *, is_progressive: bool) -> np.ndarray:
    """Decode a YCbCr or gray JPEG to uint8 (height, width, 3) as stored. Raise if scan data is missing.

    A file without its end-of-image marker, as Samsung writes panoramas, is accepted if its scan is complete. That
    cannot be verified for a progressive file, which also decodes without its last scans.
    """
    try:
        return _decode_strictly(data)
    except ValueError:
        if is_progressive:
            raise
        return _decode_strictly(_terminate_first_scan(data))


def _decode_strictly(data: bytes) -> np.ndarray:
    try:
        return simplejpeg.decode_jpeg(data, strict=True)
    except ValueError as error:
        if not any(warning in str(error) for warning in _HARMLESS_JPEG_WARNINGS):
            raise
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def encode_jpeg(
    rgb: np.ndarray, quality: int = DEFAULT_JPEG_QUALITY, *, comment: str = "", profile: bytes = b""
) -> bytes:
    """Encode uint8 (height, width, 3) at 4:4:4: chroma subsampling would erase color moiré and blur colored text.

    Args:
        comment: Written directly after the JFIF segment, so that it can be read from the file's first bytes.
        profile: The ICC profile.
    """
    jpeg = simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), quality=quality, colorsubsampling="444")
    segments = [_make_segment(_COMMENT, comment.encode())] if comment else []
    offsets = range(0, len(profile), _PROFILE_BYTES_PER_SEGMENT)
    for sequence_number, offset in enumerate(offsets, 1):
        header = b"ICC_PROFILE\0" + bytes([sequence_number, len(offsets)])
        segments.append(_make_segment(_ICC_PROFILE, header + profile[offset : offset + _PROFILE_BYTES_PER_SEGMENT]))
    jfif_end = 4 + int.from_bytes(jpeg[4:6])  # The JFIF segment must come first.
    return b"".join([jpeg[:jfif_end], *segments, jpeg[jfif_end:]]) if segments else jpeg


def strip_metadata(data: bytes) -> bytes:
    """Remove EXIF, GPS, XMP, profiles, thumbnails, comments and trailing data (gain maps, video).

    The result decodes to the same stored pixels but has no orientation tag, so use it only on upright files.
    """
    segments = [data[:2]]
    for marker, segment in _list_terminated_segments(data):
        # The JFIF and Adobe segments define the color encoding, so their fixed fields stay.
        if marker == _JFIF and segment[4:9] == b"JFIF\0":
            segments.append(b"\xff\xe0\x00\x10" + segment[4:16] + b"\0\0")
        elif marker == _ADOBE and segment[4:9] == b"Adobe":
            segments.append(b"\xff\xee\x00\x0e" + segment[4:16])
        elif marker not in _APPLICATION_MARKERS and marker != _COMMENT:
            segments.append(segment)
    return b"".join(segments)


def _list_terminated_segments(data: bytes) -> list[tuple[int, bytes]]:
    """Return the segments of `_iter_segments`, ending in an end-of-image marker even if `data` has none."""
    segments = list(_iter_segments(data))
    markers = [marker for marker, _ in segments]
    if markers[-1] == _END_OF_IMAGE and _VALID_MARKERS.issuperset(markers):
        return segments
    return list(_iter_segments(_cut_after_scan(data)))


def _cut_after_scan(data: bytes) -> bytes:
    """Without an end-of-image marker a trailer looks like scan data, so find the scan's end by bisection."""
    unterminated = _terminate_first_scan(data).removesuffix(_END_MARKER)

    def is_complete(length: int) -> bool:
        try:
            simplejpeg.decode_jpeg(unterminated[:length] + _END_MARKER, min_height=1, min_width=1, strict=True)
        except ValueError as error:
            return "extraneous bytes" in str(error)
        return True

    return unterminated[: bisect_left(range(len(unterminated)), True, key=is_complete)] + _END_MARKER


def _iter_segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each marker code with its whole segment, up to the end of the image. A scan includes its coded data."""
    position = 2
    while match := _MARKER.search(data, position):
        start, marker = match.start(), match[0][1]
        if marker == _END_OF_IMAGE:
            yield marker, _END_MARKER
            return
        position = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if marker == _START_OF_SCAN:
            next_marker = _MARKER.search(data, position)
            position = next_marker.start() if next_marker else len(data)
        yield marker, data[start:position]


def _terminate_first_scan(data: bytes) -> bytes:
    segments = [data[:2]]
    for marker, segment in _iter_segments(data):
        segments.append(segment)
        if marker == _START_OF_SCAN:
            break
    # Zeros are valid scan data, so the zero fill of an interrupted copy would pass for the rest of the image.
    trimmed = b"".join(segments).rstrip(b"\0")
    return trimmed + (b"\0" if trimmed.endswith(b"\xff") else b"") + _END_MARKER


def _make_segment(marker: int, data: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data
