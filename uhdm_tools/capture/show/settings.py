"""Settings of `uhdm show`."""

from dataclasses import dataclass
from pathlib import Path

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import option
from uhdm_tools.web.settings import PageSettings


@dataclass(frozen=True, kw_only=True)
class ShowSettings(PageSettings):
    """Settings of `show_sources`."""

    sources: Path | None = option(None, "Directory of source images. Default: the dataset's sources directory.")
    screen: str = option("", "Name of this monitor, for the log and the screen column. Progress is kept per name.")
    reshoot: bool = option(False, "Display only the sources on the reshoot list of `uhdm status`.")
    start: int | None = option(None, "Begin at this image number, counted from 1, instead of resuming.", minimum=1)
    interval: float | None = option(
        None, "Advance automatically after this many seconds, counted from the end of any shutter command.", minimum=0
    )
    shots_per_viewpoint: int = option(10, "Prompt for a new viewpoint after this many images; 0 disables.", minimum=0)
    shutter: str | None = option(
        None,
        "Shell command to run once each image is displayed. Its environment has UHDM_SOURCE, the image's path, and "
        "UHDM_NUMBER, a serial number that never repeats in a dataset.",
    )
    settle: float = option(0.5, "Delay in seconds between displaying an image and the shutter command.", minimum=0)
    shutter_timeout: float = option(60.0, "Timeout of the shutter command, in seconds.", minimum=0.1)

    def check(self) -> None:
        super().check()
        if self.reshoot and self.sources:
            raise UserError("--reshoot takes its sources from the dataset: omit --sources.")
        if self.interval == 0 and not self.shutter:
            raise UserError("--interval 0 leaves no time for a photo: increase it, or add a --shutter command.")
