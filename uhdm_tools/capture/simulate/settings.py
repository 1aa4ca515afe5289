"""Settings of `uhdm simulate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from uhdm_tools.capture.simulate.presets import CameraName, ScreenName
from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import REQUIRED, Settings, option

FaultKind = Literal["shake", "defocus", "glare", "pointer", "notification", "finger", "cross-fade"]
EffectKind = Literal["tone-mapping", "gamut-mapping", "denoising", "viewing-angle", "reflection"]


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(Settings):
    """Settings of `simulate_photos`."""

    sources: Path = option(REQUIRED, "Directory of clean images to display.")
    out: Path = option(REQUIRED, "Output directory for the photos (one subdirectory per screen) and their annotations.")
    count: int | None = option(None, "Number of photos. Default: one per source.", minimum=1)
    seed: int = option(0, "Random seed. The same seed, sources and settings give the same photos.", minimum=0)
    cameras: tuple[CameraName, ...] = option(get_args(CameraName), "Phones to sample from.")
    screens: tuple[ScreenName, ...] = option(("lg-27ul650", "aoc-u2790pqu", "philips-243s7"), "Screens to sample from.")
    framing: Literal["mixed", "fill", "whole"] = option(
        "mixed", "fill: the screen fills the frame. whole: the entire monitor and its background are in view."
    )
    moire: Literal["mixed", "strong", "weak"] = option(
        "mixed", "strong: sharp focus, at a distance that maximizes aliasing. weak: slight defocus."
    )
    shots_per_viewpoint: int = option(10, "Number of photos taken from each viewpoint.", minimum=1)
    hand_held: bool = option(False, "A new pose for every photo, more rolling shutter, and sources in random order.")
    spoilt: float = option(0.0, "Fraction of photos with an injected fault.", minimum=0, maximum=1)
    faults: tuple[FaultKind, ...] = option(get_args(FaultKind), "Fault kinds to inject, in equal numbers.")
    effects: tuple[EffectKind, ...] = option((), "Effects of real phones and screens to add to every photo.")
    scale: float = option(
        1.0,
        "Scale factor of both sensor and panel, for small photos that still alias: 0.25 gives 1008 x 756.",
        minimum=0.05,
        maximum=1,
    )
    workers: int | None = option(
        None, "Number of worker processes. Default: as many as cores and memory allow.", minimum=1
    )

    def check(self) -> None:
        for name in ("cameras", "screens", "faults"):
            if not getattr(self, name):
                raise UserError(f"--{name} is empty: specify at least one.")
        if self.out.resolve().is_relative_to(self.sources.resolve()):
            raise UserError(
                f"--out {self.out} is inside --sources, where photos would be read as sources: "
                "choose another directory."
            )
