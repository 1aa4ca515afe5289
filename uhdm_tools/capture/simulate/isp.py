"""The sensor and the image signal processor (ISP): from incident light to the phone's JPEG."""

import io
from datetime import datetime

import cv2
import numpy as np
from numpy.random import Generator
from PIL import ExifTags, Image

from uhdm_tools.capture.simulate.optics import BAYER_SITES, NodeGrid
from uhdm_tools.capture.simulate.presets import Camera

FULL_WELL = 4095  # a 12-bit sensor
READ_NOISE = 0.004  # Expressed as the intensity whose shot noise equals it.
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def expose_sensor(planes: list[np.ndarray], camera: Camera, rng: Generator) -> np.ndarray:
    """Return the uint16 RGGB mosaic, after metering, vignetting, backlight flicker, white balance and noise."""
    size = camera.width, camera.height
    nodes = NodeGrid(size)
    points = nodes.get_points()
    radius_squared = ((points - np.divide(size, 2)) ** 2).sum(-1) / (np.hypot(*size) / 2) ** 2
    # Rows are read one after another, so a pulsed backlight leaves bands.
    flicker = np.sin(2 * np.pi * (rng.uniform(2, 9) * points[..., 1] / camera.height + rng.random()))
    flicker_depth = rng.uniform(0.02, 0.1) if rng.random() < 0.4 else 0
    exposure = np.clip(0.3 / (planes[1].mean() + 1e-6), 0.6, 1.0) * rng.uniform(0.85, 1.1)
    gain = nodes.interpolate(exposure * (1 - rng.uniform(0.1, 0.4) * radius_squared) * (1 + flicker_depth * flicker))
    temperature_error, tint = rng.normal(0, (0.1, 0.04))
    channel_gains = np.exp([temperature_error, tint, -temperature_error]).tolist()
    raw = np.empty(size[::-1], np.uint16)
    for plane, (x, y, channel) in zip(planes, BAYER_SITES, strict=True):
        intensity = plane * gain * channel_gains[channel]
        intensity += rng.standard_normal(intensity.shape, np.float32) * np.sqrt(intensity + READ_NOISE) * camera.noise
        raw[y::2, x::2] = np.clip(intensity, 0, 1) * FULL_WELL + 0.5
    return raw


def process_raw(raw: np.ndarray, camera: Camera) -> np.ndarray:
    """Apply demosaicing, saturation, the tone curve, sharpening and chroma smoothing. Return uint8 YCbCr."""
    linear = cv2.demosaicing(raw, cv2.COLOR_BayerRGGB2RGB_EA)
    linear = cv2.transform(linear, camera.saturation * np.eye(3) + (1 - camera.saturation) * LUMA_WEIGHTS)
    tone_curve = np.minimum(np.arange(2**16) / FULL_WELL, 1)
    tone_curve = np.where(tone_curve < 0.0031308, 12.92 * tone_curve, 1.055 * tone_curve ** (1 / 2.4) - 0.055)
    tone_curve += camera.contrast * (tone_curve * tone_curve * (3 - 2 * tone_curve) - tone_curve)
    rgb = np.round(255 * tone_curve).astype(np.uint8)[np.asarray(linear, np.uint16)]
    luma, red, blue = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb))
    luma = cv2.addWeighted(luma, 1 + camera.sharpening, cv2.GaussianBlur(luma, (0, 0), 1.2), -camera.sharpening, 0)
    return cv2.merge([luma, *(cv2.GaussianBlur(chroma, (0, 0), 1.2) for chroma in (blue, red))])


def encode_photo(ycbcr: np.ndarray, camera: Camera, orientation: int, capture_time: datetime) -> bytes:
    """Encode a 4:2:0 JPEG with the camera's EXIF tags."""
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = camera.make
    exif[ExifTags.Base.Model] = camera.model
    exif[ExifTags.Base.Software] = "uhdm simulate"
    exif[ExifTags.Base.Orientation] = orientation
    exif_ifd = exif.get_ifd(ExifTags.IFD.Exif)
    exif_ifd[ExifTags.Base.DateTimeOriginal] = capture_time.strftime("%Y:%m:%d %H:%M:%S")
    exif_ifd[ExifTags.Base.FocalLengthIn35mmFilm] = camera.focal_35mm
    jpeg = io.BytesIO()
    image = Image.frombytes("YCbCr", (camera.width, camera.height), ycbcr.data)
    image.save(jpeg, "JPEG", quality=camera.jpeg_quality, subsampling="4:2:0", exif=exif)
    return jpeg.getvalue()
