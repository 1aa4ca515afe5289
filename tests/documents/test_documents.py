from dataclasses import replace
from itertools import combinations
from typing import get_args

import cv2
import numpy as np
import pytest
import tifffile
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.t2CharStringPen import T2CharStringPen
from hypothesis import given, settings
from hypothesis import strategies as st
from reportlab.lib import colors
from reportlab.pdfgen.canvas import Canvas

from uhdm_tools.documents import rasterization
from uhdm_tools.documents.pages import GeneratedPage, PdfFilePage
from uhdm_tools.documents.settings import PageKind
from uhdm_tools.documents.text_generator import SCRIPTS
from uhdm_tools.imaging.discovery import find_sources
from uhdm_tools.imaging.read import read_metadata, read_source

KINDS = get_args(PageKind)
SMALL = ("--screen-size", "640x360", "--workers", 1)


def render_pixels(page):
    with page.open() as pdf_page:
        return rasterization.render_for_screen(pdf_page, page.screen)


def extract_text(page):
    with page.open() as pdf_page:
        return pdf_page.get_textpage().get_text_bounded()


def write_pdf(path, words, size=(400, 300), **options):
    canvas = Canvas(str(path), size, **options)
    for word in words:
        canvas.drawString(40, 100, word)
        canvas.showPage()
    canvas.save()
    return path


def test_each_page_becomes_one_source(uhdm, tmp_path):
    command = ("documents", "--dataset", tmp_path, "--dpi", 150, *SMALL, "--count")
    uhdm(*command, 2)
    modification_times = {path: path.stat().st_mtime_ns for path in (tmp_path / "sources").iterdir()}
    assert "3 new, 2 already present" in uhdm(*command, 5).output
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    sources = find_sources(tmp_path / "sources")
    assert [path.name.split("-")[0] for path in sources] == sorted(KINDS)
    for path in sources:
        image = read_source(path)
        assert read_metadata(path).text["Content"] == "document"
        assert image.shape[0] == 360
        master = cv2.resize(tifffile.imread(path.with_suffix(".master.tif")), image.shape[1::-1], None, 0, 0, 3)
        assert cv2.PSNR(master, image) > 25


def test_a4_master_is_rasterized_at_3000_dpi(uhdm, tmp_path):
    uhdm("documents", "--count", 1, "--kinds", "paper", "--out", tmp_path)
    (png_path,) = find_sources(tmp_path)
    assert read_source(png_path).shape == (2160, 1527, 3)
    with tifffile.TiffFile(png_path.with_suffix(".master.tif")) as tiff:
        page = tiff.pages.first
        assert (page.shape, page.resolution, page.resolutionunit) == ((35079, 24803, 3), (3000, 3000), 2)
        largest_tile_index = int(np.argmax(page.databytecounts))
        tiff.filehandle.seek(page.dataoffsets[largest_tile_index])
        tile = page.decode(tiff.filehandle.read(page.databytecounts[largest_tile_index]), largest_tile_index)[0]
    # An upscaled image would have soft edges.
    assert np.abs(np.diff(tile[0, ..., 1].astype(int))).max() > 150


def test_master_wider_than_pdfium_coordinate_limit_is_complete(tmp_path):
    canvas = Canvas(str(tmp_path / "wide.pdf"), (960, 12))
    for x in range(5, 960, 50):
        canvas.circle(x, 6, 4, stroke=0, fill=1)
    canvas.save()
    with PdfFilePage(tmp_path / "wide.pdf", "", 1).open() as page:
        rasterization.write_master(tmp_path / "wide.tif", page, 3000)
    is_dark = np.uint8(tifffile.imread(tmp_path / "wide.tif")[..., 0] < 128)
    centroids = cv2.connectedComponentsWithStats(is_dark)[3][1:]
    assert sorted(centroids[:, 0] + 0.5) == pytest.approx(np.arange(5, 960, 50) * 3000 / 72, abs=0.5)


@settings(max_examples=25)
@given(st.sampled_from(KINDS), st.integers(0, 10**6), st.sampled_from([(64, 64), (640, 360), (1080, 1920)]))
def test_page_is_determined_by_its_seed(kind, seed, screen):
    page = GeneratedPage(kind, seed, 1, screen)
    assert page.render_pdf() == page.render_pdf() != replace(page, seed=seed + 1).render_pdf()


@pytest.mark.parametrize("kind", KINDS)
def test_center_crops_of_different_pages_are_uncorrelated(kind):
    center_crops = []
    for number in range(4):
        gray = render_pixels(GeneratedPage(kind, 0, number, (960, 540))).mean(-1)
        height, width = gray.shape
        center_crops.append(
            (gray - cv2.blur(gray, (9, 9)))[height // 4 : -height // 4, width // 4 : -width // 4].ravel()
        )
    assert max(abs(np.corrcoef(*pair)[0, 1]) for pair in combinations(center_crops, 2)) < 0.4


@pytest.mark.parametrize("kind", KINDS)
def test_revision_changes_one_line(kind):
    page = GeneratedPage(kind, 3, 1, (960, 540))
    rows, columns = np.nonzero((render_pixels(page) != render_pixels(replace(page, revision=1))).any(-1))
    assert 3 < np.ptp(rows) < 40
    assert np.ptp(columns) > 30


def test_cjk_font_with_cff_outlines_renders_cjk_text(tmp_path):
    pen = T2CharStringPen(1000, None)
    pen.moveTo((100, 0))
    pen.curveTo((100, 900), (900, 900), (900, 0))
    pen.closePath()
    builder = FontBuilder(1000, isTTF=False)
    builder.setupGlyphOrder([".notdef", "arch"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, SCRIPTS["zh"]), "arch"))
    builder.setupCFF("Arch", {}, dict.fromkeys([".notdef", "arch"], pen.getCharString()), {})
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "arch"], (1000, 100)))
    builder.setupHorizontalHeader()
    builder.setupNameTable({"familyName": "Arch"})
    builder.save(tmp_path / "arch.otf")
    page = GeneratedPage("paper", 0, 1, (960, 540), tmp_path / "arch.otf")
    written = extract_text(page)
    assert sum(letter in SCRIPTS["zh"] for letter in written) > 500
    assert any(letter.isdigit() for letter in written)
    gray = render_pixels(page)[..., 1]
    assert (gray < 128).mean() > 0.05
    assert gray[:, -10:].min() == 255  # lines break although there are no spaces


def test_duplicate_pdfs_and_blank_pages_are_skipped(uhdm, tmp_path):
    (tmp_path / "other").mkdir()
    talk = write_pdf(tmp_path / "Präsentation (1).pdf", ["one", "", "three"])
    same_name_pdf = write_pdf(tmp_path / "other" / talk.name, ["four"])
    pdfs = ("--pdf", talk, "--pdf", same_name_pdf, "--pdf", talk)
    assert "3 new, 1 blank" in uhdm("documents", *pdfs, "--dpi", 72, *SMALL, "--out", tmp_path / "all").output
    assert [read_source(path).shape for path in find_sources(tmp_path / "all")] == [(360, 480, 3)] * 3
    uhdm("documents", *pdfs, "--count", 1, "--no-masters", *SMALL, "--out", tmp_path / "one")
    assert len(list((tmp_path / "one").iterdir())) == 1


def test_form_field_values_are_rendered(tmp_path):
    canvas = Canvas(str(tmp_path / "form.pdf"), (200, 100))
    canvas.acroForm.textfield("filled in", fillColor=colors.yellow, borderWidth=0, x=0, y=0, width=200, height=100)
    canvas.showPage()
    canvas.save()
    with PdfFilePage(tmp_path / "form.pdf", "", 1).open() as page:
        drawn = rasterization.render_for_screen(page, (400, 200))
    assert drawn[150, 300].tolist() == [255, 255, 0]
    assert drawn[5:-5, 5:-5, 0].min() < 50


def test_invalid_options_are_rejected_before_writing(uhdm, tmp_path):
    (tmp_path / "junk").write_bytes(b"not a document")
    for arguments, message in [
        ((), "--count"),
        (("--pdf", tmp_path / "junk"), "not a PDF"),
        (("--pdf", tmp_path / "absent.pdf"), "not a file"),
        (("--pdf", write_pdf(tmp_path / "locked.pdf", ["x"], encrypt="secret")), "password"),
        (("--pdf", write_pdf(tmp_path / "poster.pdf", ["x"], (2384, 3370))), "use --dpi 1135"),
        (("--count", 1, "--font", tmp_path / "junk"), "TTF, OTF or TTC"),
        (("--count", 1, "--font", tmp_path / "absent.ttf"), "does not exist"),
        (("--count", 1, "--screen-size", "4K"), "like 3840x2160"),
    ]:
        assert message in uhdm("documents", "--out", tmp_path / "out", *arguments, ok=False).output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["paper-0-0001.png", "paper-0-0001.master.tif"])
def test_existing_file_is_not_overwritten(uhdm, tmp_path, name):
    (tmp_path / name).write_bytes(b"user data")
    assert name in uhdm("documents", "--count", 1, "--out", tmp_path, ok=False).output
    assert (tmp_path / name).read_bytes() == b"user data"
