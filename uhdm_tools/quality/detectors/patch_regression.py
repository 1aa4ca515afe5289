"""Measure what a small patch of a photo shows that no filtering of the ground truth explains.

Sharpening, tone mapping and gamut mapping can make a feature of the source far stronger than a global model predicts,
but they cannot create one. A pointer or a changed character remains after a regression on filtered copies.
"""

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box
from uhdm_tools.registration.pyramid import average_channels

PATCH_SIZE = 56
_SMOOTHING_SIGMA_PX = 0.8  # Attenuates noise and the screen's pixel grid.
_BLUR_SIGMAS_PX = (1.0, 2.2)
_REGULARIZATION = 1e-3
_PEAK_AREA_PX = 30  # Less than the smallest pointer, and more than a speck of dust.
_MAX_MISSING_CONTRAST = 0.35  # Of the ground truth's.


def measure_unexplained_contrast(photo: np.ndarray, ground_truth: np.ndarray, patch: Box) -> float:
    """Return the peak of the regression's residual in `patch` above its median, in 8-bit levels.

    The images are (H, W, 3) uint8. The peak is the mean magnitude of the 30 most different pixels.
    """
    observed = average_channels(patch.crop(photo).astype(np.float32))
    source = patch.crop(ground_truth).astype(np.float32) / 255
    brightness = average_channels(source)
    narrow, wide = (cv2.GaussianBlur(source, (0, 0), sigma) for sigma in _BLUR_SIGMAS_PX)
    detail = brightness - average_channels(wide)
    gradients = [cv2.Sobel(brightness, -1, dx, 1 - dx) / 8 for dx in (0, 1)]
    ramps = np.indices(brightness.shape, np.float32) / PATCH_SIZE
    planes = [source, narrow, wide, source * source, np.sqrt(source), np.abs(detail), detail * brightness]
    stacked = np.dstack([observed, *planes, *gradients, *ramps])
    columns = cv2.GaussianBlur(stacked, (0, 0), _SMOOTHING_SIGMA_PX).reshape(observed.size, -1).astype(float)
    columns -= columns.mean(axis=0)
    target, basis = columns[:, 0], columns[:, 1:]
    coefficients = np.linalg.solve(basis.T @ basis + _REGULARIZATION * np.eye(basis.shape[1]), basis.T @ target)
    residual = target - basis @ coefficients
    # A gain of zero would explain content that is absent from the photo.
    expected = 255 * basis[:, :3].mean(axis=1)
    if target.std() < _MAX_MISSING_CONTRAST * expected.std():
        residual = target - expected
    magnitudes = np.sort(np.abs(residual))
    return float(magnitudes[-_PEAK_AREA_PX:].mean() - magnitudes[len(magnitudes) // 2])
