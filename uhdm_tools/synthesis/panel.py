"""Subpixel layouts as two-dimensional Fourier series."""

import numpy as np
from numpy.typing import NDArray

# (horizontal, vertical) in cycles per panel pixel, one of each conjugate pair. Lens blur removes higher harmonics.
# Only PenTile has the half-integer ones.
HARMONICS = np.array(
    [
        *[(1, 0), (2, 0), (3, 0), (0, 1), (0, 2), (1, 1), (1, -1), (2, 1), (2, -1)],
        *[(0.5, 0.5), (0.5, -0.5), (1.5, 0.5), (1.5, -0.5), (0.5, 1.5), (0.5, -1.5)],
    ]
)
# Subpixel centers (x, y) of red, green and blue, in panel pixels.
RGB_STRIPE_CENTERS = np.array([(-1 / 3, 0), (0, 0), (1 / 3, 0)])
PENTILE_CENTERS = np.array([(0.5, 0.5), (0, 0), (-0.5, 0.5)])


def compute_fourier_coefficients(
    aperture: NDArray[np.floating], is_pentile: NDArray[np.bool_], is_bgr: NDArray[np.bool_]
) -> NDArray[np.complexfloating]:
    """Return the (N, harmonic, RGB) coefficients of N panels whose channels each average 1.

    Args:
        aperture: (N, 2) width and height of a subpixel's emitting rectangle, in panel pixels.
        is_pentile: (N,) diamond PenTile, with red and blue on a checkerboard, instead of vertical stripes.
        is_bgr: (N,) swap red and blue.
    """
    centers = np.where(is_pentile[:, None, None], PENTILE_CENTERS, RGB_STRIPE_CENTERS)
    centers = np.where(is_bgr[:, None, None], centers[:, ::-1], centers)
    is_on_checkerboard = is_pentile[:, None, None] & np.array([True, False, True])
    is_present = (HARMONICS[:, :1] % 1 == 0) | is_on_checkerboard
    amplitude = np.sinc(HARMONICS * aperture[:, None]).prod(-1, keepdims=True)
    return np.asarray(is_present * amplitude * np.exp(-2j * np.pi * HARMONICS @ centers.swapaxes(1, 2)))
