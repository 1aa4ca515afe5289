"""3 x 3 homographies of (x, y) points, with pixel centers at integers."""

import numpy as np

from uhdm_tools.geometry.box import Size


def project_points(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply `homography` to points of shape (..., 2). Points on its vanishing line become inf or NaN."""
    homogeneous = points @ homography[:, :2].T + homography[:, 2]
    with np.errstate(divide="ignore", invalid="ignore"):
        return homogeneous[..., :2] / homogeneous[..., 2:]


def make_resize_homography(size: Size, new_size: Size) -> np.ndarray:
    """Return the homography from an image to a resized copy. Their outer edges coincide, as in `cv2.resize`."""
    scale_x, scale_y = np.divide(new_size, size)
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def make_similarity_homography(scale_rotation: complex, translation: complex) -> np.ndarray:
    """Return the homography that maps x + iy to `scale_rotation * (x + iy) + translation`."""
    real, imaginary = scale_rotation.real, scale_rotation.imag
    return np.array([[real, -imaginary, translation.real], [imaginary, real, translation.imag], [0, 0, 1]])
