"""The capture plan: every random choice that is made before rendering."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from uhdm_tools.capture.simulate.presets import CAMERAS, SCREENS, Camera, Screen
from uhdm_tools.capture.simulate.projection import (
    CLOCKWISE_ROTATION_COUNTS,
    Lens,
    RollingShutter,
    View,
    is_inside,
    make_grid,
)
from uhdm_tools.capture.simulate.settings import EffectKind, FaultKind, SimulateSettings
from uhdm_tools.core.errors import UserError

FULL_FRAME_DIAGONAL_MM = 43.27
BEATING_MAGNIFICATION = 2.0  # one screen pixel to one Bayer cell: the widest, most colorful moiré bands
BLUR_PX = {"strong": (0.40, 0.48), "weak": (0.65, 0.85)}  # Gaussian sigma of lens and photosite together


@dataclass(frozen=True)
class Viewpoint:
    """A camera pose and focus that consecutive captures have in common."""

    number: int
    camera: Camera
    view: View
    framing: str
    moire: str
    blur_px: float
    seed: int  # of the background and its illumination


@dataclass(frozen=True)
class CaptureSpec:
    """Everything that determines one simulated photo. `fades_to` is the second source of a cross-fade."""

    number: int
    source: Path
    viewpoint: Viewpoint
    seed: int
    fault: FaultKind | None = None
    fades_to: Path | None = None
    effects: tuple[EffectKind, ...] = ()


def plan_captures(settings: SimulateSettings, sources: Sequence[Path]) -> list[CaptureSpec]:
    """Return the captures of a session, determined by `settings.seed`."""
    rng = np.random.default_rng(settings.seed)
    count = settings.count or len(sources)
    order = rng.permutation(len(sources)) if settings.hand_held else np.arange(len(sources))
    kinds = [kind for kind in settings.faults if kind != "cross-fade" or len(sources) > 1]
    if settings.spoilt and not kinds:
        raise UserError("A cross-fade requires two sources: add one, or choose other --faults.")
    fault_count = max(1, round(settings.spoilt * count)) if settings.spoilt else 0
    faults = dict(zip(rng.permutation(count)[:fault_count].tolist(), _cycle_shuffled(kinds, rng), strict=False))
    viewpoints = _iter_viewpoints(settings, rng)
    effects = tuple(sorted(set(settings.effects)))
    captures = []
    for index in range(count):
        if settings.hand_held or index % settings.shots_per_viewpoint == 0:
            viewpoint = next(viewpoints)
        view = _add_camera_motion(viewpoint.view, settings.scale * (1.0 if settings.hand_held else 0.25), rng)
        source, next_source = (sources[int(order[position % len(sources)])] for position in (index, index + 1))
        fault = faults.get(index)
        fades_to = next_source if fault == "cross-fade" else None
        captures.append(
            CaptureSpec(index + 1, source, replace(viewpoint, view=view), _sample_seed(rng), fault, fades_to, effects)
        )
    return captures


def _sample_seed(rng: Generator) -> int:
    return int(rng.integers(2**31))


def _cycle_shuffled[T](items: Sequence[T], rng: Generator) -> Iterator[T]:
    """Yield endless random permutations of `items`, so that even a short session covers every condition."""
    while items:
        yield from (items[index] for index in rng.permutation(len(items)).tolist())


def _iter_viewpoints(settings: SimulateSettings, rng: Generator) -> Iterator[Viewpoint]:
    cameras = [CAMERAS[name].rescale(settings.scale) for name in settings.cameras]
    conditions = zip(
        _cycle_shuffled([(camera, _sample_lens(camera, settings.scale, rng)) for camera in cameras], rng),
        _cycle_shuffled([SCREENS[name].rescale(settings.scale) for name in settings.screens], rng),
        _cycle_shuffled(["fill", "whole"] if settings.framing == "mixed" else [settings.framing], rng),
        _cycle_shuffled(["strong", "strong", "weak"] if settings.moire == "mixed" else [settings.moire], rng),
        _cycle_shuffled([1, 1, 1, 1, 1, 1, 3, 6], rng),
        strict=True,
    )
    for number, ((camera, lens), screen, framing, moire, orientation) in enumerate(conditions, 1):
        view = _sample_view(camera, lens, screen, orientation, framing, moire, rng)
        yield Viewpoint(number, camera, view, framing, moire, rng.uniform(*BLUR_PX[moire]), _sample_seed(rng))


def _sample_lens(camera: Camera, scale: float, rng: Generator) -> Lens:
    """Sample the distortion that remains after a phone's own correction: an oscillation of a few pixels."""
    chebyshev_coefficients = np.zeros(8)
    chebyshev_coefficients[3::2] = rng.choice([-1, 1], 3) * rng.uniform(0.4, 1, 3) * (7, 3.2, 1) * scale
    return Lens(
        focal_px=float(camera.focal_35mm / FULL_FRAME_DIAGONAL_MM * np.hypot(camera.width, camera.height)),
        center_offset=_sample_offset(15 * scale, rng),
        radial=tuple(np.polynomial.chebyshev.cheb2poly(chebyshev_coefficients)[3::2].tolist()),
        tangential=_sample_offset(0.6 * scale, rng),
    )


def _sample_offset(sigma: float, rng: Generator) -> tuple[float, float]:
    return rng.normal(0, sigma), rng.normal(0, sigma)


def _sample_view(
    camera: Camera, lens: Lens, screen: Screen, orientation: int, framing: str, moire: str, rng: Generator
) -> View:
    """Sample a viewing direction, then adjust the distance until `framing` is satisfied."""
    fills_frame = framing == "fill"
    pitch, yaw, roll = np.radians(rng.uniform(-1, 1, 3) * ((8, 12, 3) if fills_frame else (10, 20, 4)))
    roll += CLOCKWISE_ROTATION_COUNTS[orientation] * np.pi / 2
    rotation = cv2.Rodrigues(np.array([pitch, yaw, 0]))[0] @ cv2.Rodrigues(np.array([0, 0, roll]))[0]
    target_mm = np.append(rng.uniform(-1, 1, 2) * (0.06, 0.03) * screen.width_mm, 0)
    sensor_size, screen_size = (camera.width, camera.height), (screen.width, screen.height)
    if not fills_frame:
        magnification = rng.uniform(0.7, 0.98) * camera.width / screen.width
    elif moire == "strong" and camera.height < BEATING_MAGNIFICATION * screen.height:
        magnification = BEATING_MAGNIFICATION * rng.uniform(0.9, 1.06)
    else:
        magnification = rng.uniform(1.05, 1.45) * camera.height / screen.height
    rotation_vector = tuple(cv2.Rodrigues(rotation)[0].ravel().tolist())
    while True:
        position = target_mm - rotation[:, 2] * lens.focal_px * screen.pitch_mm / magnification
        view = View(sensor_size, orientation, lens, RollingShutter(), tuple(position.tolist()), rotation_vector, screen)
        if fills_frame:
            is_framed = is_inside(
                view.sensor_to_screen(_make_boundary_grid(sensor_size)), screen_size, 0.005 * screen.width
            )
        else:
            is_framed = is_inside(
                view.screen_to_photo(_make_boundary_grid(screen_size)), view.photo_size, 0.02 * camera.width
            )
        if is_framed.all():
            return view
        magnification *= 1.03 if fills_frame else 0.97


def _make_boundary_grid(size: tuple[int, int]) -> np.ndarray:
    return make_grid(np.linspace(0, size[0] - 1, 3), np.linspace(0, size[1] - 1, 3))


def _add_camera_motion(view: View, amplitude: float, rng: Generator) -> View:
    """Add one exposure's pose jitter, and motion during the sensor's readout."""
    shutter = RollingShutter(
        sweep=_sample_offset(4 * amplitude, rng),
        tremor=_sample_offset(1.2 * amplitude, rng),
        cycles=rng.uniform(0.3, 0.8),
        phase=rng.uniform(0, 2 * np.pi),
    )
    rotation_vector = view.camera_to_world + rng.normal(0, 3 * amplitude / view.lens.focal_px, 3)
    return replace(view, shutter=shutter, camera_to_world=tuple(rotation_vector.tolist()))
