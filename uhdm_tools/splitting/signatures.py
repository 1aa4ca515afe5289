"""The data by which two images are compared. Changing it requires a new cache name in signature_cache.py."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from uhdm_tools.splitting.view_hashes import HASH_BYTES, compute_view_hashes

THUMBNAIL_SIZE_PX = 384
COLOR_GRID_SIZE = 12

_MIN_THUMBNAIL_SIDE_PX = 24
_MAX_UPSCALING = 2
_THUMBNAIL_JPEG_QUALITY = 88
_MIN_GRAY_RANGE = 85  # Limits contrast stretching to a gain of 3.
_MAX_KEYPOINT_COUNT = 192
_COLOR_MEAN_WEIGHT = 0.8  # The mean is not fully removed, so that uniform images of different levels hash differently.
_COLOR_OFFSET = 25
# Hyperplanes of the color hash, a random-projection hash (Charikar, STOC 2002).
_HYPERPLANES = np.random.default_rng(0).standard_normal((3 * COLOR_GRID_SIZE**2, 8 * HASH_BYTES)).astype(np.float32)


class Signature(NamedTuple):
    """One image in one orientation, serialized for the cache."""

    gray_jpeg: bytes
    """The contrast-stretched grayscale thumbnail."""
    color_grid: bytes
    """(12, 12, 3) uint8 RGB."""
    color_hash: bytes
    """(1, 32) uint8, of `color_grid`."""
    keypoints: bytes
    """(N, 2) float32 (x, y) in the thumbnail, strongest first."""
    descriptors: bytes
    """(N, 32) uint8: the ORB descriptor (Rublee et al., ICCV 2011) of each keypoint."""
    view_hashes: bytes
    """(VIEW_COUNT, 32) uint8, from `compute_view_hashes`."""


def unpack_descriptors(data: bytes) -> np.ndarray:
    """Return serialized hashes or descriptors as (N, 32) uint8."""
    return np.frombuffer(data, np.uint8).reshape(-1, HASH_BYTES)


def unpack_keypoints(signature: Signature) -> np.ndarray:
    """Return the keypoints as (N, 2) float32."""
    return np.frombuffer(signature.keypoints, np.float32).reshape(-1, 2)


def compute_signatures(rgb: np.ndarray) -> tuple[Signature, Signature]:
    """Return the signatures of an (H, W, 3) uint8 image and of its reflection, since ORB is only rotation-invariant."""
    scale = min(THUMBNAIL_SIZE_PX / max(rgb.shape[:2]), _MAX_UPSCALING)
    height, width = (max(_MIN_THUMBNAIL_SIDE_PX, round(length * scale)) for length in rgb.shape[:2])
    thumbnail = cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    color_grid = cv2.resize(thumbnail, (COLOR_GRID_SIZE, COLOR_GRID_SIZE), interpolation=cv2.INTER_AREA)
    gray = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
    view_hashes, mirrored_view_hashes = compute_view_hashes(gray)
    min_level, max_level = cv2.minMaxLoc(gray)[:2]
    gain = 255 / max(max_level - min_level, _MIN_GRAY_RANGE)
    gray = cv2.convertScaleAbs(gray, alpha=gain, beta=-gain * min_level)
    max_count = round(_MAX_KEYPOINT_COUNT * max(gray.shape) / THUMBNAIL_SIZE_PX)
    detector = cv2.ORB.create(max_count, scaleFactor=1.19, nlevels=6, edgeThreshold=8, fastThreshold=6)
    blurred = cv2.GaussianBlur(gray, (5, 5), sigmaX=1.0)
    keypoints, descriptors = detector.detectAndCompute(blurred, None)
    signature = _make_signature(gray, color_grid, view_hashes, keypoints, descriptors)
    # The reflection has the reflected keypoints, so only their descriptors are computed.
    for keypoint in keypoints:
        keypoint.pt = width - 1 - keypoint.pt[0], keypoint.pt[1]
        keypoint.angle = (180 - keypoint.angle) % 360
    keypoints, descriptors = detector.compute(cv2.flip(blurred, 1), keypoints)
    mirrored_gray, mirrored_grid = cv2.flip(gray, 1), cv2.flip(color_grid, 1)
    return signature, _make_signature(mirrored_gray, mirrored_grid, mirrored_view_hashes, keypoints, descriptors)


def _make_signature(
    gray: np.ndarray,
    color_grid: np.ndarray,
    view_hashes: np.ndarray,
    keypoints: Sequence[cv2.KeyPoint],
    descriptors: np.ndarray,
) -> Signature:
    centered_colors = color_grid.ravel() - np.float32(_COLOR_MEAN_WEIGHT * color_grid.mean() + _COLOR_OFFSET)
    order = np.argsort([-keypoint.response for keypoint in keypoints], kind="stable")[:_MAX_KEYPOINT_COUNT]
    return Signature(
        gray_jpeg=cv2.imencode(".jpg", gray, (cv2.IMWRITE_JPEG_QUALITY, _THUMBNAIL_JPEG_QUALITY))[1].tobytes(),
        color_grid=color_grid.tobytes(),
        color_hash=np.packbits(centered_colors @ _HYPERPLANES > 0).tobytes(),
        keypoints=np.asarray(cv2.KeyPoint.convert(keypoints))[order].tobytes() if keypoints else b"",
        descriptors=descriptors[order].tobytes() if keypoints else b"",
        view_hashes=view_hashes.tobytes(),
    )
