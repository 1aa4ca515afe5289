"""PNG encoding with the Up filter and ISA-L's deflate, which is faster than libpng at equal file size."""

import struct

import numpy as np
from isal import isal_zlib

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB_COLOR_TYPE = 2
_UP_FILTER = 2
_STRIP_ROW_COUNT = 64  # A strip stays in the CPU cache between filtering and compression.


def encode_png(rgb: np.ndarray, text: dict[str, str] | None = None, *, profile: bytes = b"") -> bytes:
    """Encode uint8 or uint16 (height, width, 3), with `text` as iTXt chunks and `profile` as the ICC profile."""
    height, width, _ = rgb.shape
    rows = np.ascontiguousarray(rgb, rgb.dtype.newbyteorder(">")).view(np.uint8).reshape(height, -1)
    chunks = [_make_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8 * rgb.itemsize, _RGB_COLOR_TYPE, 0, 0, 0))]
    chunks += [_make_chunk(b"iTXt", f"{key}\0\0\0\0\0{value}".encode()) for key, value in (text or {}).items()]
    if profile:
        chunks.append(_make_chunk(b"iCCP", b"profile\0\0" + isal_zlib.compress(profile)))
    compressor = isal_zlib.compressobj(1)
    filtered = np.full((_STRIP_ROW_COUNT, 1 + rows.shape[1]), _UP_FILTER, np.uint8)
    for top in range(0, height, _STRIP_ROW_COUNT):
        strip = rows[top : top + _STRIP_ROW_COUNT]
        scanlines = filtered[: len(strip)]
        scanlines[0, 1:] = strip[0] - rows[top - 1] if top else strip[0]
        np.subtract(strip[1:], strip[:-1], out=scanlines[1:, 1:])
        chunks.append(_make_chunk(b"IDAT", compressor.compress(scanlines.data)))
    chunks += [_make_chunk(b"IDAT", compressor.flush()), _make_chunk(b"IEND", b"")]
    return b"".join([_SIGNATURE, *chunks])


def _make_chunk(chunk_type: bytes, data: bytes) -> bytes:
    checksum = isal_zlib.crc32(data, isal_zlib.crc32(chunk_type))
    return b"".join([struct.pack(">I", len(data)), chunk_type, data, struct.pack(">I", checksum)])
