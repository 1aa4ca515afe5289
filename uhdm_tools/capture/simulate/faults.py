"""Fault injection: on the panel (pointer, notification, cross-fade) or between the panel and the sensor."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from uhdm_tools.capture.simulate.optics import BAYER_SITES, NodeGrid
from uhdm_tools.capture.simulate.projection import Placement, Points, View, is_inside, make_grid
from uhdm_tools.capture.simulate.settings import FaultKind
from uhdm_tools.capture.simulate.truth import InjectedFault

POINTER_HEIGHT = 30  # screen pixels
POINTER_POLYGON = np.array([(0, 0), (0, 16), (3.8, 12.4), (6.6, 19), (9, 18), (6.3, 11.6), (11.4, 11.6)]) / 19
CROSS_FADE_ALPHA = 0.2
MIN_BLUR_PX = 8
SKIN_COLOR = np.array([1.0, 0.5, 0.36])
MESSAGES = (
    ("Updates are ready", "Restart to finish installing."),
    ("Battery low", "Plug in soon: 9% remaining."),
    ("Calendar", "Group meeting in 10 minutes"),
    ("New message", "Is the monitor free after lunch?"),
)


@dataclass(frozen=True)
class FaultContext:
    """What is needed to place a fault on the visible part of the source. `panel` is modified in place."""

    panel: np.ndarray
    view: View
    placement: Placement
    rng: Generator

    def get_visible_points(self) -> Points:
        """Return (n, 2) screen points that show the source, well inside the photo."""
        width, height = self.view.photo_size
        points = self.view.photo_to_screen(
            make_grid(*(np.linspace(0.15, 0.85, 61) * length for length in (width, height)))
        )
        on_source = points[
            is_inside(points - self.placement.origin, self.placement.size, 0.12 * min(self.placement.size))
        ]
        return on_source if len(on_source) else np.add([self.placement.origin], np.divide(self.placement.size, 2))

    def sample_detailed_point(self, candidate_count: int) -> Points:
        """Return the screen point with the most local contrast among `candidate_count` random visible points."""

        def measure_contrast(point: Points) -> float:
            return float(cv2.getRectSubPix(self.panel, (48, 48), point.tolist()).std((0, 1)).sum())

        return max(self.rng.choice(self.get_visible_points(), candidate_count), key=measure_contrast)

    def annotate_region(self, kind: FaultKind, photo_points: Points, amount: float | None = None) -> InjectedFault:
        """Return a fault whose box bounds the (..., 2) `photo_points`, clipped to the photo."""
        points = photo_points.reshape(-1, 2)
        low = np.clip(np.floor(np.nanmin(points, 0)), 0, self.view.photo_size)
        high = np.clip(np.ceil(np.nanmax(points, 0)) + 1, 0, self.view.photo_size)
        return InjectedFault(kind, (int(low[0]), int(low[1]), int(high[0] - low[0]), int(high[1] - low[1])), amount)

    def annotate_full_frame(self, kind: FaultKind, amount: float) -> InjectedFault:
        """Return a fault that covers the entire photo."""
        return InjectedFault(kind, (0, 0, *self.view.photo_size), amount)


def draw_pointer(context: FaultContext) -> InjectedFault:
    """Draw a black or white mouse pointer on the panel."""
    arrow = POINTER_POLYGON * (POINTER_HEIGHT - 1) + np.round(
        context.sample_detailed_point(candidate_count=int(context.rng.choice([1, 12])))
    )
    fill, edge = context.rng.permutation([255, 0]).tolist()
    polygons = [np.round(arrow * 16).astype(np.int32)]
    cv2.fillPoly(context.panel, polygons, (fill,) * 3, cv2.LINE_AA, shift=4)
    cv2.polylines(context.panel, polygons, True, (edge,) * 3, 1, cv2.LINE_AA, shift=4)
    return context.annotate_region("pointer", context.view.screen_to_photo(arrow))


def draw_notification(context: FaultContext) -> InjectedFault:
    """Draw a notification card on the panel, near a corner of the visible region."""
    rng = context.rng
    background_color, text_color = (
        ((242, 242, 244), (30, 30, 30)) if rng.random() < 0.5 else ((44, 44, 48), (235, 235, 235))
    )
    card = np.full((180, 720, 3), background_color, np.uint8)
    cv2.rectangle(card, (0, 0), (719, 179), (128, 128, 128), 2)
    cv2.circle(card, (80, 90), 44, rng.integers(40, 230, 3).tolist(), cv2.FILLED, cv2.LINE_AA)
    title, body = MESSAGES[rng.integers(len(MESSAGES))]
    cv2.putText(card, title, (150, 75), cv2.FONT_HERSHEY_DUPLEX, 1.1, text_color, 2, cv2.LINE_AA)
    cv2.putText(card, body, (150, 130), cv2.FONT_HERSHEY_SIMPLEX, 0.95, text_color, 1, cv2.LINE_AA)
    screen = context.view.screen
    width = round(screen.width * rng.uniform(0.12, 0.19))
    height = width // 4
    visible = context.get_visible_points()
    corner = visible[np.argmax(visible @ (1, rng.choice([-1, 1])))]
    x, y = np.clip(corner - (width * 0.8, height / 2), 0, (screen.width - width, screen.height - height)).astype(int)
    context.panel[y : y + height, x : x + width] = cv2.resize(card, (width, height), interpolation=cv2.INTER_AREA)
    return context.annotate_region(
        "notification", context.view.screen_to_photo(make_grid((x, x + width), (y, y + height)))
    )


def apply_cross_fade(context: FaultContext, next_panel: np.ndarray) -> InjectedFault:
    """Blend `next_panel` into the panel with weight `CROSS_FADE_ALPHA`."""
    context.panel[:] = cv2.addWeighted(context.panel, 1 - CROSS_FADE_ALPHA, next_panel, CROSS_FADE_ALPHA, 0)
    return context.annotate_full_frame("cross-fade", CROSS_FADE_ALPHA)


def add_glare(context: FaultContext, planes: list[np.ndarray]) -> InjectedFault:
    """Add a lamp's reflection, which saturates the sensor at its center, to the Bayer `planes` in place."""
    rng, view = context.rng, context.view
    nodes = NodeGrid(view.sensor_size)
    points = view.sensor_to_photo(nodes.get_points())
    offset = (points - view.screen_to_photo(context.sample_detailed_point(candidate_count=12))) / (
        rng.uniform(0.03, 0.08, 2) * view.sensor_size[0]
    )
    intensity = rng.uniform(2, 4) * np.exp(-(offset**2).sum(-1))
    per_cell = nodes.interpolate(intensity)
    for plane in planes:
        plane += per_cell
    return context.annotate_region("glare", points[intensity > 0.3])


def add_finger(context: FaultContext, planes: list[np.ndarray]) -> InjectedFault:
    """Composite a defocused fingertip, entering from the edge of the frame, onto the Bayer `planes` in place."""
    rng, view = context.rng, context.view
    nodes = NodeGrid(view.sensor_size)
    points = view.sensor_to_photo(nodes.get_points())
    angle = rng.uniform(0, 2 * np.pi)
    direction = np.array([np.cos(angle), np.sin(angle)])
    visible = context.get_visible_points()
    offset = points - view.screen_to_photo(visible[np.argmax(visible @ direction)])
    distance = np.linalg.norm(offset - np.maximum(offset @ direction, 0)[..., None] * direction, axis=-1)
    radius = rng.uniform(0.05, 0.1) * view.sensor_size[0]
    opacity = 0.5 - 0.5 * np.tanh((distance / radius - 1) / rng.uniform(0.1, 0.3))
    per_cell, skin = nodes.interpolate(opacity), (SKIN_COLOR * rng.uniform(0.04, 0.3)).tolist()
    for plane, (_, _, channel) in zip(planes, BAYER_SITES, strict=True):
        plane += per_cell * (skin[channel] - plane)
    return context.annotate_region("finger", points[opacity > 0.3])


@dataclass(frozen=True)
class BlurKernel:
    """The point spread function of motion blur or defocus, as (n, 2) equally weighted offsets in sensor pixels."""

    offsets: Points
    fault: InjectedFault

    @classmethod
    def sample(cls, context: FaultContext, kind: FaultKind) -> "BlurKernel":
        """Return a random line kernel if `kind` is shake, and otherwise a disk kernel."""
        size = MIN_BLUR_PX * max(1.0, context.rng.uniform(0.5, 2))  # A third of the samples have the minimum size.
        steps = np.linspace(-0.5, 0.5, 41)
        if kind == "shake":
            angle = context.rng.uniform(0, np.pi)
            offsets = np.outer(steps, (np.cos(angle), np.sin(angle)))
        else:
            grid = make_grid(steps, steps)
            offsets = grid[np.linalg.norm(grid, axis=-1) <= 0.5]
        return cls(offsets * size, context.annotate_full_frame(kind, size))

    def compute_stripe_contrast(self, view: View) -> tuple[float, float]:
        """Return the kernel's (x, y) response at the panel's pixel frequency.

        Blur acts before sampling, so it attenuates the stripes and with them even low-frequency moiré.
        """
        center = np.divide(view.sensor_size, 2)
        on_screen = view.sensor_to_screen(center + self.offsets) - view.sensor_to_screen(center)
        along_x, along_y = np.cos(2 * np.pi * on_screen).mean(0).tolist()
        return along_x, along_y

    def apply(self, planes: list[np.ndarray]) -> None:
        """Convolve the half-resolution Bayer `planes` with the kernel, in place."""
        in_cells = self.offsets / 2
        radius = int(np.abs(in_cells).max()) + 1
        tap_offsets = np.arange(-radius, radius + 1)
        along_x, along_y = (np.maximum(1 - np.abs(in_cells[:, axis, None] - tap_offsets), 0) for axis in (0, 1))
        for plane in planes:
            plane[:] = np.maximum(cv2.filter2D(plane, -1, along_y.T @ along_x / len(in_cells)), 0)
