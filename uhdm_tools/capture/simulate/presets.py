"""The phones and screens of the UHDM paper's Table 5, and one curved monitor."""

from dataclasses import dataclass, replace
from typing import Literal, Self

CameraName = Literal["iphone-xr", "iphone-13", "redmi-k30-pro"]
ScreenName = Literal["lg-27ul650", "aoc-u2790pqu", "philips-243s7", "curved-1800r"]


@dataclass(frozen=True)
class Camera:
    """Names and resolutions are the paper's. The rest is typical of such a phone, not measured from it."""

    make: str
    model: str
    width: int
    height: int
    focal_35mm: int
    noise: float  # standard deviation at full well, as a fraction of it
    contrast: float  # weight of an S-curve in the tone curve
    saturation: float
    sharpening: float
    jpeg_quality: int

    def rescale(self, scale: float) -> Self:
        """Return a copy with its pixel dimensions multiplied by `scale`."""
        # Bayer cells are two pixels wide.
        return replace(self, width=2 * round(self.width * scale / 2), height=2 * round(self.height * scale / 2))


@dataclass(frozen=True)
class Screen:
    """A monitor. `width` and `height` are in pixels, and `white` is the relative gain of each channel."""

    name: str
    width: int
    height: int
    width_mm: float
    radius_mm: float | None = None  # of a curved panel
    gamma: float = 2.2
    white: tuple[float, float, float] = (1.0, 1.0, 1.0)
    black_level: float = 0.001

    @property
    def pitch_mm(self) -> float:
        return self.width_mm / self.width

    def rescale(self, scale: float) -> Self:
        """Return a copy with its pixel dimensions multiplied by `scale`."""
        return replace(self, width=round(self.width * scale), height=round(self.height * scale))


CAMERAS: dict[CameraName, Camera] = {
    "iphone-xr": Camera("Apple", "iPhone XR", 4032, 3024, 26, 0.016, 0.25, 1.0, 0.5, 92),
    "iphone-13": Camera("Apple", "iPhone 13", 4032, 3024, 26, 0.012, 0.35, 1.05, 0.7, 92),
    "redmi-k30-pro": Camera("Xiaomi", "Redmi K30 Pro", 4624, 3472, 25, 0.018, 0.45, 1.15, 0.9, 95),
}
SCREENS: dict[ScreenName, Screen] = {
    "lg-27ul650": Screen("LG 27UL650-W", 3840, 2160, 597),
    "aoc-u2790pqu": Screen("AOC U2790PQU", 3840, 2160, 597, gamma=2.1, white=(0.94, 0.98, 1.0)),
    "philips-243s7": Screen("Philips 243S7EHMB", 1920, 1080, 527, gamma=2.3, white=(1.0, 0.98, 0.92)),
    "curved-1800r": Screen("Curved 1800R", 3840, 2160, 697, radius_mm=1800, black_level=0.0004),
}
