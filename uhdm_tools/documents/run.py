"""`uhdm documents`: write each page as a screen-sized PNG and a master TIFF."""

import logging
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Literal

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import hash_file
from uhdm_tools.core.process_pool import WorkerCrash, run_jobs
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.documents import rasterization
from uhdm_tools.documents.font_loading import load_user_typeface
from uhdm_tools.documents.pages import DocumentPage, GeneratedPage, PdfFilePage, open_pdf
from uhdm_tools.documents.settings import DocumentSettings
from uhdm_tools.geometry.box import Size
from uhdm_tools.imaging.discovery import MASTER_SUFFIX
from uhdm_tools.imaging.errors import ImageReadError
from uhdm_tools.imaging.read import read_metadata
from uhdm_tools.imaging.tiled_tiff import MAX_TILED_PIXELS
from uhdm_tools.imaging.write import write_image

log = logging.getLogger(__name__)

MEMORY_PER_WORKER = 500 * 2**20

PageStatus = Literal["new", "already present", "blank", "failed"]


@dataclass(frozen=True)
class DocumentSummary(Summary):
    """`pages` lists the PNG of every requested page that exists."""

    out: Path
    pages: tuple[Path, ...]
    status_counts: Counter[PageStatus]
    next_command: str

    @property
    def exit_code(self) -> int:
        return 1 if self.status_counts["failed"] or not self.pages else 0

    def describe(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.status_counts.most_common())
        return f"Document pages in {self.out}: {counts}."

    def get_next_command(self) -> str:
        return self.next_command


def make_documents(settings: DocumentSettings) -> DocumentSummary:
    """Generate pages, or rasterize those of PDFs. Existing pages are left unchanged."""
    out = settings.out or Dataset(settings.dataset).sources_dir
    pages = _list_pdf_pages(settings) if settings.pdf else _list_generated_pages(settings)
    statuses: dict[DocumentPage, PageStatus] = {
        page: "already present" for page in pages if _is_complete(page, out, settings)
    }
    missing = [page for page in pages if page not in statuses]
    write = partial(write_page, out=out, screen=settings.screen_pixels, dpi=settings.dpi if settings.masters else None)
    for page, status in run_jobs(
        write, missing, label="documents", workers=settings.workers, memory_per_worker=MEMORY_PER_WORKER
    ):
        if isinstance(status, WorkerCrash):
            log.warning("Could not render %s: %s.", page.name, status.reason)
        statuses[page] = "failed" if isinstance(status, WorkerCrash) else status
    written = tuple(out / f"{page.name}.png" for page in pages if statuses[page] in ("new", "already present"))
    show_arguments = f"show --sources {quote_shell_argument(out)}" if settings.out else "show"
    return DocumentSummary(out, written, Counter(statuses.values()), settings.format_command(show_arguments))


def write_page(page: DocumentPage, out: Path, screen: Size, dpi: int | None = None) -> PageStatus:
    """Write the page's PNG, fitted to `screen` pixels, into the directory `out`, and its master if `dpi` is given."""
    png_path = out / f"{page.name}.png"
    with page.open() as pdf_page:
        # The PNG comes first, because a master without one would be read as a source.
        if not png_path.exists():
            pixels = rasterization.render_for_screen(pdf_page, screen)
            if (pixels == pixels[0, 0]).all():
                return "blank"  # A photo of it could not be matched.
            write_image(png_path, pixels, text=_make_png_text(screen))
        master_path = out / f"{page.name}{MASTER_SUFFIX}"
        if dpi and not master_path.exists():
            rasterization.write_master(master_path, pdf_page, dpi)
    return "new"


def _make_png_text(screen: Size) -> dict[str, str]:
    return {"Content": "document", "Software": rasterization.SOFTWARE, "Screen": "{}x{}".format(*screen)}


def _list_generated_pages(settings: DocumentSettings) -> list[DocumentPage]:
    for font in settings.font:
        load_user_typeface(font)
    combinations = zip(range(settings.count or 0), cycle(settings.kinds), cycle(settings.font or [None]))
    return [
        GeneratedPage(kind, settings.seed, index + 1, settings.screen_pixels, font)
        for index, kind, font in combinations
    ]


def _list_pdf_pages(settings: DocumentSettings) -> list[DocumentPage]:
    pages: list[DocumentPage] = []
    digests = set()
    for path in settings.pdf:
        with open_pdf(path) as document:
            digest = hash_file(path)
            max_page_count = (
                0 if digest in digests else (settings.count - len(pages) if settings.count else len(document))
            )
            digests.add(digest)
            for index in range(min(max_page_count, len(document))):
                width, height = rasterization.compute_master_size(document[index], settings.dpi)
                if settings.masters and width * height > MAX_TILED_PIXELS:
                    max_dpi = int(settings.dpi * (MAX_TILED_PIXELS / (width * height)) ** 0.5) - 1
                    raise UserError(
                        f"Page {index + 1} of {path} would be {width} x {height} pixels, over the limit of "
                        f"{MAX_TILED_PIXELS // 10**6} MP: use --dpi {max_dpi} or less, or --no-masters."
                    )
                pages.append(PdfFilePage(path, digest, index + 1))
    return pages


def _is_complete(page: DocumentPage, out: Path, settings: DocumentSettings) -> bool:
    """Return whether the page's files exist. They may have been photographed, so a mismatch is an error."""
    png_path, master_path = out / f"{page.name}.png", out / f"{page.name}{MASTER_SUFFIX}"
    if png_path.exists() and not _read_png_text(png_path).items() >= _make_png_text(settings.screen_pixels).items():
        raise UserError(
            f"{png_path} exists, but was written with another --screen-size: move it, or use another --out."
        )
    if settings.masters and master_path.exists() and rasterization.read_master_dpi(master_path) != settings.dpi:
        raise UserError(f"{master_path} exists, but was written with another --dpi: move it, or use another --out.")
    return png_path.exists() and (master_path.exists() or not settings.masters)


def _read_png_text(png_path: Path) -> dict[str, str]:
    try:
        return read_metadata(png_path).text
    except ImageReadError:
        return {}
