"""Settings of `uhdm review`."""

from dataclasses import dataclass
from typing import Literal

from uhdm_tools.core.settings import option
from uhdm_tools.web.settings import PageSettings

GraphicsProtocol = Literal["auto", "kitty", "iterm", "sixel", "file"]


@dataclass(frozen=True, kw_only=True)
class ReviewSettings(PageSettings):
    """Settings of `review_pairs`."""

    web: bool = option(
        False, "Review in a browser, which adds a grid, bulk decisions and manual registration of failed photos."
    )
    sample: int | None = option(
        None, "Spot-check a random sample of this many automatically kept pairs instead of the flagged ones.", minimum=1
    )
    seed: int = option(0, "Random seed of the spot-check sample.", minimum=0)
    graphics: GraphicsProtocol = option(
        "auto", "How the terminal displays a pair: inline by one of these protocols, or as a file."
    )
