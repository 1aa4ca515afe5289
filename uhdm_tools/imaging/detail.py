"""Selection of the image region that shows misalignment and moiré best."""

import cv2
import numpy as np


def find_detailed_region(rgb: np.ndarray, width: int, height: int) -> tuple[int, int]:
    """Return the (left, top) of the `width` x `height` window of `rgb` with the most corner structure.

    The score is the Shi-Tomasi minimum eigenvalue (Shi and Tomasi, CVPR 1994), because a shift in any direction is
    visible only where edges run both ways. A window larger than the image is reduced to the image's size.
    """
    width, height = min(width, rgb.shape[1]), min(height, rgb.shape[0])
    cornerness = cv2.cornerMinEigenVal(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), 3)
    window_means = cv2.blur(cornerness, (width, height), anchor=(0, 0))
    left, top = cv2.minMaxLoc(window_means[: rgb.shape[0] - height + 1, : rgb.shape[1] - width + 1])[3]
    return left, top
