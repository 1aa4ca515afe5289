"""Conversion of decoded images to 8-bit RGB: bit depth, color profile and transparency."""

import numpy as np
from PIL import Image

from uhdm_tools.imaging.color_profile import build_srgb_transform, get_profile_mode


def convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Rescale 16-bit values, or floats in [0, 1], to uint8."""
    if pixels.dtype == np.uint8:
        return pixels
    white_level = 1.0 if pixels.dtype.kind == "f" else 65535
    return np.clip(np.rint(pixels.astype(np.float32) * (255 / white_level)), 0, 255).astype(np.uint8)


def convert_to_rgb(image: Image.Image, profile: bytes = b"") -> np.ndarray:
    """Return uint8 (height, width, 3) composited over black, and converted from the ICC `profile`, if any, to sRGB."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these modes to white.
        pixels, transparent_value = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(convert_to_uint8(pixels))
        if transparent_value is not None:
            image.putalpha(Image.fromarray(pixels != transparent_value))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile:
        mode = get_profile_mode(image)
        image = build_srgb_transform(profile, mode).apply(image.convert(mode))
    image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size), alpha)
    return np.array(image)
