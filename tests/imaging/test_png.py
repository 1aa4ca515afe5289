"""The PNG encoder, against Pillow's decoder."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.png import encode_png
from uhdm_tools.imaging.read import read_photo


def make_noise(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


@given(st.integers(1, 200) | st.sampled_from([63, 64, 65, 128]), st.integers(1, 400))
def test_round_trip_is_exact_at_any_size(height, width):
    pixels = make_noise(height, width)
    decoded = Image.open(io.BytesIO(encode_png(pixels, {"Content": "document"})))
    assert np.array_equal(decoded, pixels)
    assert decoded.info["Content"] == "document"


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.999])
def test_truncated_or_corrupt_file_is_rejected(tmp_path, fraction):
    data = encode_png(make_noise(150, 90))
    offset = int(fraction * len(data))
    for corrupt_data in (data[:offset], data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :]):
        (tmp_path / "a.png").write_bytes(corrupt_data)
        with pytest.raises(ImageReadError, match="damaged"):
            read_photo(tmp_path / "a.png")
