"""Selection of the most detailed region."""

import numpy as np

from uhdm_tools.imaging.detail import find_detailed_region


def test_corners_are_preferred_to_stronger_parallel_edges():
    image = np.zeros((100, 200, 3), np.uint8)
    image[:, 10:60:4] = 255
    image[60:80, 150:170] = np.random.default_rng(0).integers(0, 100, (20, 20, 1))
    np.testing.assert_allclose(find_detailed_region(image, 20, 20), (150, 60), atol=2)


def test_window_larger_than_the_image_starts_at_the_origin():
    assert find_detailed_region(np.zeros((8, 8, 3), np.uint8), 20, 20) == (0, 0)
