"""Rendering of one capture, from the source on the screen to the JPEG."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import cv2
import numpy as np

from uhdm_tools.capture.simulate import faults, isp
from uhdm_tools.capture.simulate.background import render_background, screen_to_background
from uhdm_tools.capture.simulate.effects import apply_isp_effects, apply_screen_effects
from uhdm_tools.capture.simulate.optics import BAYER_SITES, NodeGrid, sample_panel
from uhdm_tools.capture.simulate.plan import CaptureSpec, Viewpoint
from uhdm_tools.capture.simulate.presets import Screen
from uhdm_tools.capture.simulate.projection import Placement
from uhdm_tools.capture.simulate.truth import InjectedFault
from uhdm_tools.imaging.read import read_source

SESSION_START_TIME = datetime(2022, 3, 1, 9)
SECONDS_PER_CAPTURE = 4


@dataclass(frozen=True)
class SimulatedPhoto:
    """An encoded photo, the source's position on the screen, and the injected fault, if any."""

    jpeg: bytes
    placement: Placement
    fault: InjectedFault | None


def render_photo(capture: CaptureSpec) -> SimulatedPhoto:
    """Render `capture`. The result depends only on `capture` and its source files."""
    viewpoint, view = capture.viewpoint, capture.viewpoint.view
    panel, placement = render_panel(capture.source, view.screen)
    context = faults.FaultContext(panel, view, placement, np.random.default_rng([capture.seed, 1]))
    fault = blur_kernel = None
    if capture.fault == "pointer":
        fault = faults.draw_pointer(context)
    elif capture.fault == "notification":
        fault = faults.draw_notification(context)
    elif capture.fault == "cross-fade" and capture.fades_to:
        fault = faults.apply_cross_fade(context, render_panel(capture.fades_to, view.screen)[0])
    elif capture.fault in ("shake", "defocus"):
        blur_kernel = faults.BlurKernel.sample(context, capture.fault)

    planes = sample_panel(
        panel, view, _compute_blur_map(viewpoint), blur_kernel.compute_stripe_contrast(view) if blur_kernel else (1, 1)
    )
    effects_rng = np.random.default_rng([capture.seed, 2])
    apply_screen_effects(planes, view, capture.effects, effects_rng)
    _add_background(planes, viewpoint)
    if blur_kernel:
        blur_kernel.apply(planes)
        fault = blur_kernel.fault
    elif capture.fault == "glare":
        fault = faults.add_glare(context, planes)
    elif capture.fault == "finger":
        fault = faults.add_finger(context, planes)

    raw = isp.expose_sensor(planes, viewpoint.camera, np.random.default_rng(capture.seed))
    capture_time = SESSION_START_TIME + timedelta(seconds=SECONDS_PER_CAPTURE * capture.number)
    ycbcr = apply_isp_effects(isp.process_raw(raw, viewpoint.camera), capture.effects, effects_rng)
    jpeg = isp.encode_photo(ycbcr, viewpoint.camera, view.orientation, capture_time)
    return SimulatedPhoto(jpeg, placement, fault)


def render_panel(source: Path, screen: Screen) -> tuple[np.ndarray, Placement]:
    """Return the screen's uint8 (height, width, 3) pixels, with the source fitted on black, and its placement."""
    image = read_source(source)
    placement = Placement.fit((image.shape[1], image.shape[0]), screen)
    (x, y), (width, height) = placement.origin, placement.size
    panel = np.zeros((screen.height, screen.width, 3), np.uint8)
    interpolation = cv2.INTER_AREA if width <= image.shape[1] else cv2.INTER_LANCZOS4
    panel[y : y + height, x : x + width] = cv2.resize(image, (width, height), interpolation=interpolation)
    return panel, placement


def _compute_blur_map(viewpoint: Viewpoint) -> np.ndarray:
    """Return the blur sigma at each node, which grows with the distance from one focus point."""
    size = viewpoint.view.sensor_size
    focus_point = np.random.default_rng(viewpoint.seed).uniform(0.3, 0.7, 2) * size
    relative_distance = np.linalg.norm(NodeGrid(size).get_points() - focus_point, axis=-1) / (np.hypot(*size) / 2)
    return np.hypot(viewpoint.blur_px, 0.35 * relative_distance)


def _add_background(planes: list[np.ndarray], viewpoint: Viewpoint) -> None:
    view = viewpoint.view
    nodes = NodeGrid(view.sensor_size)
    x, y = cv2.split(nodes.interpolate(screen_to_background(view.sensor_to_screen(nodes.get_points()), view.screen)))
    texture = render_background(view.screen, viewpoint.seed)
    channels = cv2.split(cv2.remap(texture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE))
    for plane, (_, _, channel) in zip(planes, BAYER_SITES, strict=True):
        plane += channels[channel]
