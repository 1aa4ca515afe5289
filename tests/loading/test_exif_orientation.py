"""Reading an external pair whose two files differ in EXIF orientation."""

from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.synthetic_datasets import make_scene
from uhdm_tools.dataset import external_pair
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image
from uhdm_tools.loading.pairs import PairFiles, read_pair


@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_pair_that_matches_only_upright_is_decoded_once(tmp_path, monkeypatch, suffix, orientation):
    photo_path = tmp_path / f"moire{suffix}"
    gt_path = tmp_path / "gt.png"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(make_scene(0, 60, 48)).save(photo_path, exif=exif)
    write_image(gt_path, read_photo(photo_path))
    reader = Mock(wraps=read_photo)
    monkeypatch.setattr(external_pair, "read_photo", reader)
    np.testing.assert_array_equal(*read_pair(PairFiles("1", photo_path, gt_path)))
    assert reader.call_count == 2
