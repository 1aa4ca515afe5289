import numpy as np
import pytest

from uhdm_tools.imaging.write import write_image
from uhdm_tools.loading.pairs import PairFiles


@pytest.fixture
def coordinate_pairs(tmp_path):
    """Six 20 x 19 pairs. Each photo pixel is (row, column, pair index), and the ground truth is its negative."""
    pairs = []
    for index in range(6):
        moire = np.dstack([*np.mgrid[:19, :20], np.full((19, 20), index)]).astype(np.uint8)
        pair = PairFiles(str(index), tmp_path / f"{index}_moire.png", tmp_path / f"{index}_gt.png")
        write_image(pair.moire, moire)
        write_image(pair.gt, 255 - moire)
        pairs.append(pair)
    return pairs
