"""Optional effects of real screens and phones. They are not faults: `align` should keep photos that have them."""

from collections.abc import Collection

import cv2
import numpy as np
from numpy.random import Generator

from uhdm_tools.capture.simulate.optics import BAYER_SITES, NodeGrid
from uhdm_tools.capture.simulate.projection import View, is_inside
from uhdm_tools.capture.simulate.settings import EffectKind

# Intensities are linear, relative to the screen's white.
HALF_INTENSITY_ANGLE = np.radians(50)
GLOW_INTENSITY = 0.008  # At HALF_INTENSITY_ANGLE.
GLOW_COLOR = (0.7, 0.9, 1.4)
REFLECTION_INTENSITY_RANGE = (0.001, 0.003)
REFLECTION_GRID_SHAPE = (4, 6)

TONE_MAPPING_STRENGTH_RANGE = (0.1, 0.3)
TONE_MAPPING_GRID_SIZE = (256, 192)
TONE_MAPPING_WINDOW = (31, 31)
TONE_MAPPING_EDGE_VARIANCE = 30**2  # In squared 8-bit levels. A stronger edge separates two regions.
HUE_BOOST_RANGE = (0.15, 0.4)
CHROMA_LIMIT = 150  # Of the soft compression toward the gamut's boundary, in 8-bit levels.
DENOISING_SIGMA = 10  # In 8-bit levels.


def apply_screen_effects(planes: list[np.ndarray], view: View, effects: Collection[EffectKind], rng: Generator) -> None:
    """Apply an LCD's viewing-angle falloff and glow, and a faint reflection, to the Bayer `planes` in place."""
    if not effects:
        return
    nodes, screen = NodeGrid(view.sensor_size), view.screen
    screen_size = screen.width, screen.height
    points = view.sensor_to_screen(nodes.get_points())
    is_on_screen = is_inside(points, screen_size)
    if "viewing-angle" in effects:
        offsets_mm = (points - np.divide(screen_size, 2)) * screen.pitch_mm - view.position_mm[:2]
        angle = np.arctan2(np.linalg.norm(offsets_mm, axis=-1), abs(view.position_mm[2]))
        obliquity = nodes.interpolate(np.where(is_on_screen, angle / HALF_INTENSITY_ANGLE, 0) ** 2)
        gain = np.exp2(-obliquity)
        for plane, (_, _, channel) in zip(planes, BAYER_SITES, strict=True):
            plane *= gain
            plane += GLOW_INTENSITY * GLOW_COLOR[channel] * obliquity
    if "reflection" in effects:
        room = cv2.resize(rng.random(REFLECTION_GRID_SHAPE), is_on_screen.shape[::-1], interpolation=cv2.INTER_CUBIC)
        reflected = nodes.interpolate(rng.uniform(*REFLECTION_INTENSITY_RANGE) * room**2 * is_on_screen)
        for plane in planes:
            plane += reflected


def apply_isp_effects(ycbcr: np.ndarray, effects: Collection[EffectKind], rng: Generator) -> np.ndarray:
    """Return uint8 `ycbcr` after denoising, local tone mapping and gamut mapping."""
    if not effects:
        return ycbcr
    luma, blue, red = cv2.split(ycbcr)
    if "denoising" in effects:
        luma = cv2.bilateralFilter(luma, 5, DENOISING_SIGMA, 2)
    if "tone-mapping" in effects:
        luma = _map_tones_locally(luma, rng.uniform(*TONE_MAPPING_STRENGTH_RANGE))
    if "gamut-mapping" in effects:
        indices = blue.astype(np.intp) * 256 + red
        blue, red = (table.take(indices) for table in _build_chroma_tables(rng))
    return cv2.merge([luma, blue, red])


def _map_tones_locally(luma: np.ndarray, strength: float) -> np.ndarray:
    """Move the base layer of a guided filter (He et al., ECCV 2010) toward mid-gray, which retains the detail."""
    small = cv2.resize(luma, TONE_MAPPING_GRID_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32)
    mean = cv2.blur(small, TONE_MAPPING_WINDOW)
    variance = cv2.blur(small * small, TONE_MAPPING_WINDOW) - mean * mean
    slope = variance / (variance + TONE_MAPPING_EDGE_VARIANCE)
    slope, offset = (
        cv2.resize(cv2.blur(term, TONE_MAPPING_WINDOW), luma.shape[::-1]) for term in (slope, mean * (1 - slope))
    )
    base = slope * luma + offset
    return cv2.convertScaleAbs(luma * ((base + 20) / 148) ** np.float32(-strength))


def _build_chroma_tables(rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return (256, 256) tables from (Cb, Cr) to each, which boost one random hue and compress saturated colors."""
    blue, red = np.indices((256, 256)) - 128
    chroma = blue + 1j * red
    hue_weight = np.maximum(np.cos(np.angle(chroma) - rng.uniform(0, 2 * np.pi)), 0) ** 4
    magnitude = np.abs(chroma) * (1 + rng.uniform(*HUE_BOOST_RANGE) * hue_weight)
    mapped = CHROMA_LIMIT * np.tanh(magnitude / CHROMA_LIMIT) * np.exp(1j * np.angle(chroma))
    blue, red = (np.clip(part + 128.5, 0, 255).astype(np.uint8) for part in (mapped.real, mapped.imag))
    return blue, red
