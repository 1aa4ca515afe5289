"""Fault models, and the criterion by which an injected fault counts as visible at 100%.

Visibility: the original and the faulty crop are smoothed by a Gaussian of 1 px, which removes noise. The best per-
channel gain and offset are removed too, since exposure and color cast are not faults. The CIE76 difference must then
reach the kind's `min_delta_e` (one just-noticeable difference is about 2.3) over the kind's minimum area.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from .scene import Image, Scene, blur_image, compute_luma, decode_gamma, encode_gamma, read_image

SCREEN_ASPECT = 16 / 9
MIN_VISIBLE_AREA_PX = 50
SENSOR_NOISE = 1.2 / 255
# BGR multipliers: sepia, cyanotype, green, rose.
TINTS = np.array([[0.7, 0.95, 1.2], [1.3, 1.0, 0.75], [0.8, 1.15, 0.8], [1.05, 0.85, 1.25]], np.float32)
SKIN_COLORS = np.array([[0.55, 0.65, 0.85], [0.35, 0.48, 0.68], [0.2, 0.28, 0.42]], np.float32)
# The arrow pointer's polygon, in units of its height.
POINTER_POLYGON = np.array([[0, 0], [0, 0.85], [0.2, 0.66], [0.35, 1], [0.48, 0.94], [0.34, 0.62], [0.6, 0.62]])
NOTIFICATION_LINES = ("Updates are ready", "Battery is at 20%", "Meeting in 5 minutes", "Download complete")


@dataclass(frozen=True)
class Context:
    """The inputs of a fault model. `known_images` are the set's other sources; `unknown_images` are not in the set."""

    scene: Scene
    rng: Generator
    known_images: Sequence[Path]
    unknown_images: Sequence[Path]


@dataclass(frozen=True)
class Injection:
    """A faulty photo and the sampled parameters.

    `source` replaces the photo's source among the sources. `displayed_source` is what the screen showed instead of it.
    """

    photo: Image
    parameters: dict[str, float]
    source: Image | None = None
    displayed_source: Image | None = None


@dataclass(frozen=True)
class FaultKind:
    inject: Callable[[Context], Injection]
    min_delta_e: float
    min_area_fraction: float = 0


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_image(rng: Generator, paths: Sequence[Path]) -> Image:
    return read_image(paths[int(rng.integers(len(paths)))])


def sample_crop_point(context: Context, margin: float = 0.1) -> Image:
    """Return an (x, y) in the photo, at least `margin` of the crop's size inside the crop."""
    crop = np.array(context.scene.crop)
    return np.asarray(crop[:2] + crop[2:] * context.rng.uniform(margin, 1 - margin, 2), np.float64)


def blend_linear(background: Image, foreground: Image, alpha: Image) -> Image:
    return encode_gamma(decode_gamma(background) * (1 - alpha) + decode_gamma(foreground) * alpha)


def add_noise(image: Image, rng: Generator) -> Image:
    return image + SENSOR_NOISE * rng.standard_normal((*image.shape[:2], 1), np.float32)


def fit_to_source_frame(image: Image, source: Image) -> Image:
    """Return `image` in the frame of `source`, with both letterboxed on one 16:9 screen."""
    source_size, image_size = np.array(source.shape[1::-1]), np.array(image.shape[1::-1])
    screen_size = np.array([SCREEN_ASPECT, 1])
    scale = float((screen_size / image_size).min() / (screen_size / source_size).min())
    resized = cv2.resize(
        image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    )
    x, y = (source_size - resized.shape[1::-1]) / 2
    return np.asarray(cv2.warpAffine(resized, np.array([[1, 0, x], [0, 1, y]]), source.shape[1::-1]), np.float32)


def inject_cross_fade(context: Context, *, is_known: bool) -> Injection:
    """Blend in a second image: in linear light (a cut during the exposure) or gamma-encoded (a software transition)."""
    scene, rng = context.scene, context.rng
    second = sample_image(rng, context.known_images if is_known else context.unknown_images)
    rendered = scene.render_content(scene.warp_to_photo(fit_to_source_frame(second, scene.source)))
    alpha, is_linear = sample_log_uniform(rng, 0.08, 0.45), rng.random() < 0.5
    weights = alpha * scene.screen_mask
    photo = (
        blend_linear(scene.photo, rendered, weights) if is_linear else scene.photo + weights * (rendered - scene.photo)
    )
    return Injection(photo, {"alpha": alpha, "is_linear": float(is_linear)})


def inject_recolored_copy(context: Context, *, is_tinted: bool, is_displayed: bool) -> Injection:
    """Make a gray or toned copy of the source, which is either on the screen (`is_displayed`) or among the sources."""
    scene, rng = context.scene, context.rng
    tint = TINTS[rng.integers(len(TINTS))] if is_tinted else np.ones(3, np.float32)
    strength = rng.uniform(0.6, 1) if is_tinted else 1.0

    def recolor_image(image: Image) -> Image:
        return image + strength * (np.clip(compute_luma(image) * tint, 0, 1) - image)

    if not is_displayed:
        return Injection(scene.photo, {"strength": strength}, recolor_image(scene.source))
    content = recolor_image(scene.content / scene.white_balance) * scene.white_balance
    photo = scene.photo + scene.screen_mask * (content - scene.content)
    return Injection(photo, {"strength": strength}, displayed_source=recolor_image(scene.source))


def composite_overlay(scene: Scene, sprite: Image, x: float, y: float) -> Image:
    """Display the premultiplied BGRA `sprite` on the screen, with its top left corner at (`x`, `y`) in the photo."""
    layer = np.asarray(cv2.warpAffine(sprite, np.array([[1.0, 0, x], [0, 1, y]]), scene.photo.shape[1::-1]), np.float32)
    color = layer[..., :3] + (1 - layer[..., 3:]) * scene.reference
    alpha = blur_image(np.ascontiguousarray(layer[..., 3:]), scene.blur_sigma) * scene.screen_mask
    return blend_linear(scene.photo, scene.render_content(color), np.minimum(2 * alpha, 1))


def draw_notification(rng: Generator, width: int, height: int) -> Image:
    """Return a premultiplied BGRA panel with rounded corners, an icon and two lines of text."""
    background, foreground = ((243,) * 3, (30,) * 3) if rng.random() < 0.5 else ((45,) * 3, (235,) * 3)
    panel = np.zeros((160, 560, 4), np.uint8)
    cv2.rectangle(panel, (12, 12), (547, 147), (*background, 255), cv2.FILLED)
    cv2.rectangle(panel, (12, 12), (547, 147), (*background, 255), 24)
    cv2.circle(panel, (72, 80), 40, (*rng.integers(40, 256, 3).tolist(), 255), cv2.FILLED)
    for baseline, text in zip((68, 120), rng.permutation(NOTIFICATION_LINES), strict=False):
        cv2.putText(panel, str(text), (136, baseline), cv2.FONT_HERSHEY_SIMPLEX, 1.1, (*foreground, 255), 2)
    return np.asarray(cv2.resize(panel, (width, height), interpolation=cv2.INTER_AREA) / 255, np.float32)


def inject_notification(context: Context, *, is_sliver: bool) -> Injection:
    """Display a notification inside the crop, or one that reaches only a few px into it (`is_sliver`)."""
    scene, rng = context.scene, context.rng
    width = round(scene.size_px * rng.uniform(0.2, 0.5))
    size = np.array([width, round(width / 3.5)])
    crop_origin, crop_size = np.array(scene.crop[:2]), np.array(scene.crop[2:])
    position = crop_origin + (crop_size - size) * rng.random(2)
    parameters = {"width_px": float(width)}
    if is_sliver:
        axis, depth = rng.integers(2), sample_log_uniform(rng, 4, 16)
        position[axis] = crop_origin[axis] + (depth - size[axis] if rng.random() < 0.5 else crop_size[axis] - depth)
        parameters["depth_px"] = depth
    photo = composite_overlay(scene, draw_notification(rng, *size.tolist()), *position)
    return Injection(photo, parameters | {"x": position[0], "y": position[1]})


def inject_pointer(context: Context) -> Injection:
    height = round(sample_log_uniform(context.rng, 14, 36))
    fill, border = (255, 0) if context.rng.random() < 0.5 else (0, 255)
    canvas = np.zeros((144, 144, 4), np.uint8)
    polygon = (POINTER_POLYGON * 128 + 8).astype(np.int32)
    cv2.fillPoly(canvas, [polygon], (fill, fill, fill, 255))
    cv2.polylines(canvas, [polygon], True, (border, border, border, 255), 8)
    sprite = np.asarray(cv2.resize(canvas, (height, height), interpolation=cv2.INTER_AREA), np.float32) / 255
    x, y = sample_crop_point(context, 0.06)
    return Injection(composite_overlay(context.scene, sprite, x, y), {"height_px": height, "x": x, "y": y})


def draw_capsule_mask(context: Context, depth: float, width: float, sigma: float) -> Image:
    """Return the mask of a rounded bar that reaches `depth` px into the crop from outside, blurred by `sigma` px."""
    scene, rng = context.scene, context.rng
    axis, edge_index = rng.integers(2), rng.integers(2)
    entry = sample_crop_point(context)
    entry[axis] = scene.crop[axis] + edge_index * scene.crop[2 + axis]
    direction = np.full(2, rng.uniform(-0.6, 0.6))
    direction[axis] = 1 - 2 * edge_index
    tip, base = entry + direction * (depth - width / 2), entry - direction * max(scene.photo.shape)
    mask = np.zeros(scene.photo.shape[:2], np.uint8)
    cv2.line(mask, tip.astype(int).tolist(), base.astype(int).tolist(), (1,), round(width))
    return blur_image(mask[..., None].astype(np.float32), sigma)


def inject_finger(context: Context) -> Injection:
    """Occlude the screen with a defocused finger, from a silhouette to one that the room lights."""
    scene, rng = context.scene, context.rng
    depth, width = scene.size_px * sample_log_uniform(rng, 0.04, 0.4), scene.size_px * rng.uniform(0.1, 0.25)
    mask = draw_capsule_mask(context, depth, width, scene.size_px * sample_log_uniform(rng, 0.004, 0.03))
    shading = (0.6 + 0.4 * blur_image(mask, width / 4)) * rng.uniform(0.2, 1)
    finger = add_noise(SKIN_COLORS[rng.integers(len(SKIN_COLORS))] * shading, rng)
    return Injection(blend_linear(scene.photo, finger, mask), {"depth_px": depth, "width_px": width})


def inject_shadow(context: Context) -> Injection:
    """Attenuate a soft-edged region, as an object close to the lens does by covering part of the aperture."""
    scene, rng = context.scene, context.rng
    depth, width = scene.size_px * rng.uniform(0.2, 0.7), scene.size_px * rng.uniform(0.15, 0.5)
    mask = draw_capsule_mask(context, depth, width, scene.size_px * sample_log_uniform(rng, 0.01, 0.05))
    attenuation = rng.uniform(0.35, 0.85)
    photo = encode_gamma(decode_gamma(scene.photo) * (1 - attenuation * mask))
    return Injection(photo, {"attenuation": attenuation, "depth_px": depth})


def inject_glare(context: Context) -> Injection:
    """Add an elliptical Gaussian of warm or cool light, as a lamp makes on a matte panel."""
    scene, rng = context.scene, context.rng
    x, y = sample_crop_point(context).tolist()
    sigma, peak = scene.size_px * sample_log_uniform(rng, 0.025, 0.14), sample_log_uniform(rng, 0.1, 1.5)
    rows, columns = np.indices(scene.photo.shape[:2], np.float32)
    offsets = ((columns - x) + 1j * (rows - y)) * complex(np.exp(1j * rng.uniform(0, np.pi))) / sigma
    profile = np.exp(-0.5 * ((offsets.real / rng.uniform(1, 3)) ** 2 + offsets.imag**2))[..., None]
    color = 1 + rng.uniform(-0.2, 0.2) * np.array([-1, 0, 1], np.float32)
    photo = encode_gamma(decode_gamma(scene.photo) + peak * profile * color)
    return Injection(photo, {"peak": peak, "sigma_px": sigma, "x": x, "y": y})


def inject_reflection(context: Context) -> Injection:
    """Add a defocused, unrelated image in linear light, as a glossy panel reflects the room."""
    scene, rng = context.scene, context.rng
    room = cv2.resize(sample_image(rng, context.unknown_images), scene.photo.shape[1::-1])
    sigma, gain = scene.size_px * sample_log_uniform(rng, 0.003, 0.02), sample_log_uniform(rng, 0.04, 0.4)
    reflected = gain * blur_image(decode_gamma(np.asarray(room, np.float32)), sigma)
    return Injection(encode_gamma(decode_gamma(scene.photo) + reflected), {"gain": gain, "sigma_px": sigma})


def inject_blur(context: Context, *, is_motion: bool) -> Injection:
    """Convolve in linear light with a line (`is_motion`) or a disk, then restore the sensor noise."""
    rng = context.rng
    extent = sample_log_uniform(rng, 7, 24) if is_motion else sample_log_uniform(rng, 6, 18)
    radius = int(extent / 2) + 2
    rows, columns = np.indices((2 * radius + 1,) * 2) - radius
    offsets = (columns + 1j * rows) * np.exp(1j * rng.uniform(0, np.pi))
    kernel = np.clip(extent / 2 + 0.5 - np.abs(offsets), 0, 1)
    if is_motion:
        kernel *= np.clip(1 - np.abs(offsets.imag), 0, 1)
    linear = np.asarray(cv2.filter2D(decode_gamma(context.scene.photo), -1, kernel / kernel.sum()), np.float32)
    return Injection(add_noise(encode_gamma(linear), rng), {"extent_px": extent})


FAULT_KINDS = {
    "cross-fade-unknown": FaultKind(partial(inject_cross_fade, is_known=False), 5, 0.1),
    "cross-fade-known": FaultKind(partial(inject_cross_fade, is_known=True), 5, 0.1),
    "gray-displayed": FaultKind(partial(inject_recolored_copy, is_tinted=False, is_displayed=True), 10, 0.1),
    "gray-source": FaultKind(partial(inject_recolored_copy, is_tinted=False, is_displayed=False), 10, 0.1),
    "tinted-displayed": FaultKind(partial(inject_recolored_copy, is_tinted=True, is_displayed=True), 10, 0.1),
    "tinted-source": FaultKind(partial(inject_recolored_copy, is_tinted=True, is_displayed=False), 10, 0.1),
    "notification": FaultKind(partial(inject_notification, is_sliver=False), 15, 0.002),
    "notification-sliver": FaultKind(partial(inject_notification, is_sliver=True), 15, 0.0004),
    "pointer": FaultKind(inject_pointer, 15),
    "finger": FaultKind(inject_finger, 15, 0.002),
    "shadow": FaultKind(inject_shadow, 10, 0.01),
    "glare": FaultKind(inject_glare, 10, 0.005),
    "reflection": FaultKind(inject_reflection, 6, 0.03),
    "defocus": FaultKind(partial(inject_blur, is_motion=False), 5, 0.03),
    "motion-blur": FaultKind(partial(inject_blur, is_motion=True), 5, 0.03),
}


def measure_visibility(scene: Scene, injection: Injection, kind: FaultKind) -> float:
    """Return the CIE76 difference over the minimum area of `kind`. A displayed copy must differ in source and photo."""
    comparisons = [(scene.photo, injection.photo)] if injection.source is None else []
    for copy in (injection.source, injection.displayed_source):
        if copy is not None:
            comparisons.append((scene.warp_to_photo(scene.source), scene.warp_to_photo(copy)))
    return min(measure_difference(scene, images, kind) for images in comparisons)


def measure_difference(scene: Scene, images: tuple[Image, Image], kind: FaultKind) -> float:
    """Apply the visibility criterion to `images`, the original and the faulty image in the photo's frame."""
    original, faulty = (blur_image(np.clip(image[scene.crop_slices], 0, 1), 1) for image in images)
    x, y = (image[::4, ::4].reshape(-1, 3).astype(np.float64) for image in (original, faulty))
    gain = ((x * y).mean(axis=0) - x.mean(axis=0) * y.mean(axis=0) + 1e-6) / (x.var(axis=0) + 1e-6)
    offset = y.mean(axis=0) - gain * x.mean(axis=0)
    expected = np.clip(original * gain.astype(np.float32) + offset.astype(np.float32), 0, 1)
    difference = cv2.cvtColor(faulty, cv2.COLOR_BGR2Lab) - cv2.cvtColor(expected, cv2.COLOR_BGR2Lab)
    delta_e = np.linalg.norm(difference, axis=-1)
    area_fraction = max(kind.min_area_fraction, MIN_VISIBLE_AREA_PX / delta_e.size)
    return float(np.quantile(delta_e, 1 - area_fraction))
