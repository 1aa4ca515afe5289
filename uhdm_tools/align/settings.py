"""Settings of `uhdm align`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from uhdm_tools.core.settings import REQUIRED, DatasetSettings, option, parse_screen_size
from uhdm_tools.dataset.align_state import PairOptions

_DEFAULT_MAX_ERROR_PX = {"refined": PairOptions().max_error, "homography": 10.0}
_AUTOMATIC_RESOLUTION = "auto"


@dataclass(frozen=True, kw_only=True)
class AlignSettings(DatasetSettings):
    """The inputs of `align_photos`, and the options that determine each pair.

    An option that is None takes the value that the dataset remembers, and leaves finished pairs as they are.
    """

    captures: Path = option(REQUIRED, "Directory of photos. It is never modified.")
    sources: Path | None = option(
        None, "Directory of source images. Default: as last given, or sources/ in the dataset."
    )
    screen: str | None = option(
        None,
        "Screen name for new photos. Default: from the slideshow log, the last --screen, or the photo's subdirectory.",
    )
    screen_resolution: str | None = option(
        None,
        "Screen resolution, such as 3840x2160. Sources are downsampled to fit it, so that the ground truth has no "
        "detail that the screen could not display. Default: as last given, or `auto`, which uses the slideshow log.",
    )
    pairings: Path | None = option(
        None, "CSV file of known pairings, with the columns photo and source. The pairs are still checked."
    )
    method: Literal["refined", "homography"] | None = option(
        None,
        "Registration model: a homography with a smooth displacement field, or the UHDM paper's single homography, "
        "which leaves errors of several pixels. Default: as last given, or refined.",
    )
    gt_colours: Literal["source", "camera"] | None = option(
        None,
        "Ground truth colors. `camera` applies the photo's color response and shading, so that a model learns to "
        "remove only moiré. Default: as last given, or source.",
    )
    gt_format: Literal["png", "jpeg"] | None = option(
        None,
        "Ground truth file format. JPEG (quality 98, no chroma subsampling) is a third of the size. "
        "Default: as last given, or png.",
    )
    max_error: float | None = option(
        None,
        "Flag pairs whose error_px exceeds this. Default: as last given, or 0.7, or 10 with --method homography.",
        minimum=0,
    )
    watch: bool = option(False, "Process new photos as they arrive, until Ctrl-C.")
    workers: int | None = option(None, "Worker processes. Default: one per core, limited by free memory.", minimum=1)
    scheduler: str | None = option(None, "Address of a Dask scheduler whose workers share this file system.")

    def check(self) -> None:
        self.override_options(PairOptions())

    def override_options(self, options: PairOptions) -> PairOptions:
        """Return `options` with the values that these settings give explicitly."""
        method, max_error, resolution = self.method or options.method, options.max_error, options.screen_resolution
        if self.max_error is not None:
            max_error = self.max_error
        elif max_error == _DEFAULT_MAX_ERROR_PX.get(options.method):
            max_error = _DEFAULT_MAX_ERROR_PX[method]
        if self.screen_resolution == _AUTOMATIC_RESOLUTION:
            resolution = None
        elif self.screen_resolution is not None:
            resolution = parse_screen_size(self.screen_resolution, "--screen-resolution")
        gt_colours, gt_format = self.gt_colours or options.gt_colours, self.gt_format or options.gt_format
        return PairOptions(method, gt_colours, gt_format, max_error, resolution)

    def describe_pair_options(self) -> str:
        """Return the explicit options that can redo a finished pair, as they are typed."""
        names = (*PairOptions._fields, "pairings")
        values = {name.replace("_", "-"): getattr(self, name) for name in names}
        return " ".join(f"--{name} {value}" for name, value in values.items() if value is not None)
