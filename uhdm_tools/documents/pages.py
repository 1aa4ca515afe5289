"""Document pages: generated from a seed, or read from the user's PDF."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import pypdfium2 as pdfium
from reportlab.lib.pagesizes import A4

from uhdm_tools.core.errors import UserError
from uhdm_tools.documents.canvas import PageCanvas
from uhdm_tools.documents.font_loading import load_user_typeface
from uhdm_tools.documents.settings import PageKind
from uhdm_tools.documents.templates.code import draw_code
from uhdm_tools.documents.templates.paper import draw_paper
from uhdm_tools.documents.templates.slide import draw_slide
from uhdm_tools.documents.templates.spreadsheet import draw_spreadsheet
from uhdm_tools.documents.templates.web_page import draw_web_page

WIDESCREEN_SIZE = (720.0, 405.0)  # points: 10 inches across, 16:9
TEMPLATES = {
    "paper": (draw_paper, A4),
    "slide": (draw_slide, WIDESCREEN_SIZE),
    "code": (draw_code, WIDESCREEN_SIZE),
    "spreadsheet": (draw_spreadsheet, WIDESCREEN_SIZE),
    "web": (draw_web_page, WIDESCREEN_SIZE),
}


@dataclass(frozen=True)
class GeneratedPage:
    """A page generated from a seed. Pages that differ only in `revision` differ by one line near the center."""

    kind: PageKind
    seed: int
    number: int
    screen: tuple[int, int] = (3840, 2160)  # sets the minimum font size
    font: Path | None = None
    revision: int = 0

    @property
    def name(self) -> str:
        return self._base_name + (f"-rev{self.revision}" if self.revision else "")

    @property
    def _base_name(self) -> str:
        return f"{self.kind}-{self.seed}-{self.number:04}" + (f"-{self.font.stem}" if self.font else "")

    def render_pdf(self) -> bytes:
        draw_template, size = TEMPLATES[self.kind]
        canvas = PageCanvas(
            size, self.screen, Random(self._base_name), load_user_typeface(self.font) if self.font else None
        )
        draw_template(canvas)
        if self.revision:
            canvas.replace_central_line(self.revision)
        return canvas.render_pdf()

    @contextmanager
    def open(self) -> Iterator[pdfium.PdfPage]:
        with pdfium.PdfDocument(self.render_pdf()) as document:
            yield document[0]


@dataclass(frozen=True)
class PdfFilePage:
    """Page `number`, counted from 1, of the PDF at `path`."""

    path: Path
    digest: str  # distinguishes PDFs with the same name
    number: int

    @property
    def name(self) -> str:
        # A name that starts with a dot would be hidden from every later stage.
        return f"{self.path.stem.lstrip('.')[:60]}-{self.digest[:6]}-{self.number:04}"

    @contextmanager
    def open(self) -> Iterator[pdfium.PdfPage]:
        with open_pdf(self.path) as document:
            yield document[self.number - 1]


DocumentPage = GeneratedPage | PdfFilePage


@contextmanager
def open_pdf(path: Path) -> Iterator[pdfium.PdfDocument]:
    """Open a PDF with its form fields. Raise `UserError` if it is missing, encrypted or damaged."""
    try:
        with pdfium.PdfDocument(path) as document:
            document.init_forms()
            yield document
    except FileNotFoundError as error:
        raise UserError(f"--pdf {path} is not a file: check the path.") from error
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
            raise UserError(f"--pdf {path} requires a password: save a copy without one.") from error
        raise UserError(f"--pdf {path} is damaged or not a PDF: export it again.") from error
