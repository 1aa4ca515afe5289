"""Orientation, cropping and downscaling of image arrays."""

import cv2
import numpy as np


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return the stored `pixels` rotated and mirrored as the EXIF `orientation`, from 1 to 8, specifies."""
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if flip is None else cv2.flip(pixels, flip)


def shrink_to_fit(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Downscale by area averaging to fit in `width` x `height`. Return `image` itself if it already fits."""
    scale = min(width / image.shape[1], height / image.shape[0])
    if scale >= 1:
        return image
    size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def crop_center(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the central `width` x `height` pixels, or fewer if the image is smaller: it is never padded."""
    top, left = max(0, image.shape[0] - height) // 2, max(0, image.shape[1] - width) // 2
    return np.ascontiguousarray(image[top : top + height, left : left + width])
