"""The datasheet as a PDF."""

import io
import re
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import matplotlib
from reportlab import platypus
from reportlab.lib.enums import TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.units import mm
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont

from uhdm_tools.core.text import replace_unprintable
from uhdm_tools.publishing.datasheet import Block, Datasheet, TableBlock
from uhdm_tools.publishing.figures import ACCENT_COLOR, NEUTRAL_COLOR, FigureBlock

# Lengths are in points.
_MARGIN = 18 * mm
_FRAME_PADDING = 6
_CONTENT_WIDTH = A4[0] - 2 * _MARGIN - 2 * _FRAME_PADDING
_MAX_FIGURE_HEIGHT = 0.8 * A4[1]
_MAX_PREFERRED_COLUMN_WIDTH = _CONTENT_WIDTH / 3
_CELL_PADDING = 14

_REGULAR_FONT = "DejaVuSans"
_BOLD_FONT = "DejaVuSans-Bold"
# DejaVu has no Chinese, Japanese or Korean glyphs. PDF viewers supply these two fonts.
_CJK_FONT_PATTERNS = {
    "STSong-Light": "[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]+",
    "HYGothic-Medium": "[\uac00-\ud7a3]+",
}

_BODY_STYLE = ParagraphStyle(
    "body", fontName=_REGULAR_FONT, fontSize=8.5, leading=12.5, spaceAfter=6, textColor="#1c2330"
)
_TITLE_STYLE = _BODY_STYLE.clone("title", fontName=_BOLD_FONT, fontSize=20, leading=25, spaceAfter=2)
_HEADING_STYLE = _BODY_STYLE.clone(
    "heading", fontName=_BOLD_FONT, fontSize=11, leading=14, spaceBefore=12, textColor=ACCENT_COLOR
)
_CELL_STYLE = _BODY_STYLE.clone("cell", fontSize=7.5, leading=10)
_NUMBER_STYLE = _CELL_STYLE.clone("number", alignment=TA_RIGHT)
_TABLE_STYLE = [
    ("BACKGROUND", (0, 0), (-1, 0), "#e8eef6"),
    ("LINEBELOW", (0, 0), (-1, -1), 0.4, NEUTRAL_COLOR),
    ("VALIGN", (0, 0), (-1, -1), "TOP"),
]


def render_pdf(datasheet: Datasheet) -> bytes:
    """Return the datasheet as an A4 PDF. The output is reproducible: it contains no timestamp."""
    for name in (_REGULAR_FONT, _BOLD_FONT):
        pdfmetrics.registerFont(TTFont(name, Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")))
    flowables = [
        _make_paragraph(datasheet.title, _TITLE_STYLE),
        _make_paragraph("Datasheet of an image-demoiréing dataset", _BODY_STYLE),
    ]
    for heading, blocks in datasheet.sections.items():
        flowables.append(
            platypus.KeepTogether([_make_paragraph(heading, _HEADING_STYLE), *map(_make_flowable, blocks)])
        )
    buffer = io.BytesIO()
    margins = dict.fromkeys(("leftMargin", "rightMargin", "topMargin", "bottomMargin"), _MARGIN)
    document = platypus.SimpleDocTemplate(
        buffer, pagesize=A4, title=datasheet.title, author="", invariant=True, **margins
    )
    document.build(flowables, onFirstPage=_draw_page_number, onLaterPages=_draw_page_number)
    return buffer.getvalue()


def _draw_page_number(canvas: Any, document: Any) -> None:
    canvas.setFont(_REGULAR_FONT, 7)
    canvas.drawCentredString(A4[0] / 2, _MARGIN / 2, str(document.page))


def _make_paragraph(text: str, style: ParagraphStyle) -> platypus.Paragraph:
    markup = escape(replace_unprintable(text))
    for font_name, pattern in _CJK_FONT_PATTERNS.items():
        markup, match_count = re.subn(pattern, rf'<font name="{font_name}">\g<0></font>', markup)
        if match_count and font_name not in pdfmetrics.getRegisteredFontNames():
            pdfmetrics.registerFont(UnicodeCIDFont(font_name))
    return platypus.Paragraph(markup, style)


def _make_flowable(block: Block) -> platypus.Flowable:
    if isinstance(block, FigureBlock):
        return platypus.Image(io.BytesIO(block.data), _CONTENT_WIDTH, _MAX_FIGURE_HEIGHT, kind="proportional")
    if isinstance(block, TableBlock):
        return _make_table(block)
    return _make_paragraph(block, _BODY_STYLE)


def _make_table(table: TableBlock) -> platypus.Table:
    styles = [_CELL_STYLE] * table.text_column_count + [_NUMBER_STYLE] * table.numeric_column_count
    header_styles = [style.clone("header", fontName=_BOLD_FONT) for style in styles]
    cells = [list(map(_make_paragraph, table.header, header_styles, strict=True))]
    cells += [list(map(_make_paragraph, row, styles, strict=True)) for row in table.rows]
    preferred_widths = []
    for column in zip(table.header, *table.rows, strict=True):
        text_width = max(pdfmetrics.stringWidth(text, _BOLD_FONT, _CELL_STYLE.fontSize) for text in column)
        preferred_widths.append(min(_MAX_PREFERRED_COLUMN_WIDTH, _CELL_PADDING + text_width))
    widths = [width * _CONTENT_WIDTH / sum(preferred_widths) for width in preferred_widths]
    return platypus.Table(cells, widths, style=_TABLE_STYLE, repeatRows=1, splitInRow=1, spaceAfter=8)
