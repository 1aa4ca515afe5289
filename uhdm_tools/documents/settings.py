"""Settings of `uhdm documents`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import DatasetSettings, option, parse_screen_size

PageKind = Literal["paper", "slide", "code", "spreadsheet", "web"]


@dataclass(frozen=True, kw_only=True)
class DocumentSettings(DatasetSettings):
    """Settings of `make_documents`."""

    count: int | None = option(None, "Number of pages. With --pdf, the maximum; by default all.", minimum=1)
    out: Path | None = option(None, "Output directory. Default: the dataset's sources directory.")
    pdf: tuple[Path, ...] = option((), "Rasterize this PDF instead of generating pages. Repeatable.")
    dpi: int = option(3000, "Resolution of each page's master TIFF.", minimum=36, maximum=4000)
    masters: bool = option(True, "Write the master TIFF beside each screen-sized PNG.")
    screen_size: str = option("3840x2160", "The screen resolution that each page's PNG is fitted to.")
    seed: int = option(0, "Random seed. The same seed gives the same pages.", minimum=0)
    kinds: tuple[PageKind, ...] = option(get_args(PageKind), "Page templates, used in rotation.")
    font: tuple[Path, ...] = option(
        (), "A TTF, OTF or TTC font for the body text; a CJK font gets CJK text. Repeatable."
    )
    workers: int | None = option(
        None, "Number of worker processes. Default: as many as cores and memory allow.", minimum=1
    )

    @property
    def screen_pixels(self) -> tuple[int, int]:
        return parse_screen_size(self.screen_size, "--screen-size")

    def check(self) -> None:
        parse_screen_size(self.screen_size, "--screen-size")
        if self.count is None and not self.pdf:
            raise UserError("Specify the number of pages with --count, or a PDF with --pdf.")
        if self.pdf and self.font:
            raise UserError("--font applies only to generated pages: remove --font or --pdf.")
        if not self.kinds:
            raise UserError("--kinds is empty: specify at least one.")
