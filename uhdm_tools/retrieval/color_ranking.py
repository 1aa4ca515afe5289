"""Rank sources by the similarity of their color distribution to a photo's, which needs no pose."""

import cv2
import numpy as np

from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.retrieval.index import THUMBNAIL_SIZE, SourceIndex

_LOG_OFFSET = 25  # Added to 8-bit values, to limit noise in the shadows.
_QUANTILES = np.linspace(0.05, 0.95, 7)
_BRIGHTNESS_WEIGHT = 0.4  # Relative to chromaticity.
_OFFSET_WEIGHT = 0.5  # Of a distribution's mean, relative to its shape.
_ROUGHNESS_WEIGHT = 0.15
_LOG_ROUGHNESS_TOLERANCE = 0.4
_THUMBNAIL_SAMPLES = slice(10, 56, 4)


def rank_by_color(photo: MultiscaleImage, index: SourceIndex, sources: np.ndarray) -> list[int]:
    """Return `sources` sorted by the distance between their central colors and the photo's, nearest first."""
    width, height = get_size(photo.preview)
    photo_colors = Box(width // 4, height // 4, width // 2, height // 2).crop(photo.preview)[::3, ::3].reshape(-1, 3)
    source_colors = index.thumbnails[:, _THUMBNAIL_SAMPLES, _THUMBNAIL_SAMPLES][sources].reshape(len(sources), -1, 3)
    differences = _compute_color_quantiles(source_colors) - _compute_color_quantiles(photo_colors)
    # White balance and exposure shift an entire distribution, so its shape has more weight than its mean.
    offsets = differences.mean(axis=2, keepdims=True)
    distances = np.abs(differences - offsets).mean(axis=(1, 2)) + _OFFSET_WEIGHT * np.abs(offsets).mean(axis=(1, 2))

    # A textureless photo does not show a highly textured source, at any magnification.
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    photo_roughness = _measure_roughness(cv2.resize(photo.preview, size, interpolation=cv2.INTER_AREA).mean(axis=2))
    source_roughness = _measure_roughness(index.gray_thumbnails.reshape(-1, *size)[sources])
    excess_roughness = np.maximum(np.log(source_roughness / photo_roughness) - _LOG_ROUGHNESS_TOLERANCE, 0)
    distances += _ROUGHNESS_WEIGHT * excess_roughness
    return sources[np.argsort(distances, kind="stable")].tolist()


def _compute_color_quantiles(colors: np.ndarray) -> np.ndarray:
    """Return the (..., 3, quantiles) of log brightness and two log chromaticities, from (..., n, 3) RGB values."""
    logs = np.log(colors.astype(np.float32) + _LOG_OFFSET)
    red, green, blue = np.moveaxis(logs, -1, 0)
    channels = np.stack([_BRIGHTNESS_WEIGHT * logs.mean(axis=-1), red - green, blue - green], axis=-2)
    return np.sort(channels, axis=-1)[..., (_QUANTILES * channels.shape[-1]).astype(int)]


def _measure_roughness(gray_thumbnails: np.ndarray) -> np.ndarray:
    """Return 1 plus the mean absolute second difference along a sample of each thumbnail's central rows."""
    rows = gray_thumbnails[..., 8:56:4, 8:56].astype(np.int16)
    return np.abs(np.diff(rows, 2)).mean(axis=(-1, -2)) + 1
