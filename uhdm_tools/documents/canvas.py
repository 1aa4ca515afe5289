"""Drawing primitives for a page, in points from its top left corner."""

import colorsys
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from reportlab.lib.colors import Color
from reportlab.pdfbase.pdfmetrics import stringWidth
from reportlab.pdfgen.canvas import Canvas

from uhdm_tools.documents.font_loading import Typeface, load_bundled_typeface
from uhdm_tools.documents.text_generator import TextGenerator

RgbColor = tuple[float, float, float]
Point = tuple[float, float]

WHITE: RgbColor = (1, 1, 1)
MIN_FONT_SIZE_PX = 7  # font size on the screen


class PageRect(NamedTuple):
    """A rectangle on the page, in points."""

    x: float
    y: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.x + self.width

    @property
    def bottom(self) -> float:
        return self.y + self.height

    @property
    def center(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2

    def inset(self, margin_x: float, margin_y: float) -> PageRect:
        """Return this rectangle with a margin removed from each edge."""
        return PageRect(self.x + margin_x, self.y + margin_y, self.width - 2 * margin_x, self.height - 2 * margin_y)

    def crop_below(self, y: float) -> PageRect:
        """Return the part of this rectangle below the page coordinate `y`."""
        return PageRect(self.x, y, self.width, self.bottom - y)

    def crop_top(self, height: float) -> PageRect:
        """Return a rectangle of `height` with the same top edge."""
        return self._replace(height=height)

    def split_columns(self, weights: Sequence[float], gap: float) -> list[PageRect]:
        """Return columns with widths proportional to `weights`, separated by `gap`."""
        unit = (self.width - gap * (len(weights) - 1)) / sum(weights)
        return [
            PageRect(self.x + sum(weights[:index]) * unit + index * gap, self.y, weight * unit, self.height)
            for index, weight in enumerate(weights)
        ]


@dataclass(frozen=True)
class TextStyle:
    """A registered font name, a size in points and a color."""

    font: str
    size: float
    color: RgbColor

    def measure_width(self, text: str) -> float:
        return float(stringWidth(text, self.font, self.size))

    def wrap(self, text: str, width: float) -> list[str]:
        """Return `text` broken into lines of at most `width` points."""
        lines, line_width = [""], 0.0
        # Chinese and Japanese may break after any character.
        for word in re.findall(r"[\u3040-\u9fff]。?|[^\s\u3040-\u9fff]+\s*", text):
            if lines[-1] and line_width + self.measure_width(word.rstrip()) > width:
                lines.append("")
                line_width = 0
            lines[-1] += word
            line_width += self.measure_width(word)
        return [line.rstrip() for line in lines]

    def clip(self, text: str, width: float) -> str:
        """Return the start of `text` that fits in `width` points."""
        line = self.wrap(text, width)[0]
        while line and self.measure_width(line) > width:
            line = line[:-1]
        return line


class _TextLine(NamedTuple):
    x: float
    y: float
    text: str
    style: TextStyle
    word_space: float


def blend_colors(first: RgbColor, second: RgbColor, weight: float) -> RgbColor:
    """Interpolate linearly from `first` at `weight` 0 to `second` at 1."""
    red, green, blue = (a + (b - a) * weight for a, b in zip(first, second, strict=True))
    return red, green, blue


class PageCanvas:
    """One page of `size` points, with its random generator and theme. `screen` sets the minimum font size."""

    def __init__(self, size: Point, screen: tuple[int, int], rng: Random, user_typeface: Typeface | None) -> None:
        self.bounds = PageRect(0, 0, *size)
        self.rng = rng
        self.text_generator = TextGenerator(rng, user_typeface.letters if user_typeface else "")
        self.min_font_size = MIN_FONT_SIZE_PX / min(screen[0] / size[0], screen[1] / size[1])
        self._user_typeface = user_typeface
        self._lines: list[_TextLine] = []
        self._pdf = io.BytesIO()
        self.pdf_canvas = Canvas(self._pdf, size, invariant=True, pageCompression=0)
        self.pdf_canvas.transform(1, 0, 0, -1, 0, size[1])

    def sample_theme(self, typefaces: Sequence[tuple[str, str]], size_range: Point, dark_probability: float) -> float:
        """Choose a typeface and colors, and fill the background. Return a body font size within `size_range`."""
        rng = self.rng
        self.typeface = self._user_typeface or load_bundled_typeface(rng.choice(typefaces))
        self.is_dark = rng.random() < dark_probability
        hue, step = rng.random(), rng.uniform(0.11, 0.2)
        lightness = 0.66 if self.is_dark else 0.4
        self.accents = [colorsys.hls_to_rgb(hue + n * step, lightness, rng.uniform(0.45, 0.8)) for n in range(6)]
        self.background_color = (
            colorsys.hls_to_rgb(hue, rng.uniform(0.08, 0.17), rng.uniform(0, 0.45)) if self.is_dark else WHITE
        )
        self.text_color = blend_colors(
            self.background_color, WHITE if self.is_dark else (0, 0, 0), rng.uniform(0.85, 1)
        )
        self.draw_rectangle(self.bounds, self.background_color)
        min_size, max_size = (min(max(size, self.min_font_size), 1.5 * size_range[1]) for size in size_range)
        return math.exp(rng.uniform(math.log(min_size), math.log(max_size)))

    def make_style(self, size: float, color: RgbColor | None = None, bold: bool = False) -> TextStyle:
        return TextStyle(self.typeface.bold if bold else self.typeface.regular, size, color or self.text_color)

    def get_gray(self, weight: float) -> RgbColor:
        """Return the color at `weight` between the background (0) and the text color (1)."""
        return blend_colors(self.background_color, self.text_color, weight)

    def draw_text(
        self, x: float, baseline: float, text: str, style: TextStyle, align: float = 0, justify_to: float = 0
    ) -> None:
        """Draw one line. `align` is 0 for left, 0.5 for center and 1 for right."""
        width, spaces = style.measure_width(text), text.count(" ")
        word_space = (justify_to - width) / spaces if justify_to and spaces else 0
        self._lines.append(_TextLine(x - align * width, baseline, text, style, word_space))

    def draw_cell(self, box: PageRect, text: str, style: TextStyle, align: float = 0) -> None:
        """Draw one line, centered vertically in `box`, and reduced in size, then truncated, to fit its width."""
        style = replace(style, size=style.size * min(1, max(0.8, 0.99 * box.width / style.measure_width(text))))
        self.draw_text(
            box.x + align * box.width, box.center[1] + 0.35 * style.size, style.clip(text, box.width), style, align
        )

    def draw_paragraph(
        self, box: PageRect, text: str, style: TextStyle, leading: float = 1.3, align: float = 0, justify: bool = False
    ) -> float:
        """Draw as many lines as fit in `box`. Return the y coordinate below them."""
        lines, y = style.wrap(text, box.width), box.y
        for number, line in enumerate(lines, 1):
            if y + leading * style.size > box.bottom:
                break
            justified_width = box.width if justify and number < len(lines) else 0
            self.draw_text(box.x + align * box.width, y + style.size, line, style, align, justified_width)
            y += leading * style.size
        return y

    def draw_rectangle(self, box: PageRect, fill: RgbColor, radius: float = 0) -> None:
        self.pdf_canvas.setFillColorRGB(*fill)
        self.pdf_canvas.roundRect(*box, radius, stroke=0, fill=1) if radius else self.pdf_canvas.rect(
            *box, stroke=0, fill=1
        )

    def draw_gradient(self, box: PageRect, top: RgbColor, bottom: RgbColor) -> None:
        # Drawn as bands, because a PDF shading takes several seconds at 3000 dpi.
        bands = round(255 * max(abs(a - b) for a, b in zip(top, bottom, strict=True))) + 1
        for band in range(bands):
            height = box.height / bands
            self.draw_rectangle(
                PageRect(box.x, box.y + band * height, box.width, height), blend_colors(top, bottom, band / bands)
            )

    def draw_circle(self, center: Point, radius: float, fill: RgbColor) -> None:
        self.pdf_canvas.setFillColorRGB(*fill)
        self.pdf_canvas.circle(*center, radius, stroke=0, fill=1)

    def draw_polyline(self, points: Sequence[Point], color: RgbColor, width: float, fill: bool = False) -> None:
        path = self.pdf_canvas.beginPath()
        path.moveTo(*points[0])
        for point in points[1:]:
            path.lineTo(*point)
        self.pdf_canvas.setLineWidth(width)
        self.pdf_canvas.setLineJoin(1)
        self.pdf_canvas.setStrokeColorRGB(*color)
        self.pdf_canvas.setFillColorRGB(*color)
        self.pdf_canvas.drawPath(path, stroke=not fill, fill=fill)

    def draw_rule(self, box: PageRect, y: float, color: RgbColor, width: float) -> None:
        self.draw_polyline([(box.x, y), (box.right, y)], color, width)

    def replace_central_line(self, revision: int) -> None:
        """Replace the text of the long line nearest the page's center, seeded by `revision`."""
        min_length_ems = min(10.0, max(line.style.measure_width(line.text) / line.style.size for line in self._lines))
        index, line = min(
            (
                item
                for item in enumerate(self._lines)
                if item[1].style.measure_width(item[1].text) / item[1].style.size >= min_length_ems
            ),
            key=lambda item: math.dist(
                (item[1].x + item[1].style.measure_width(item[1].text) / 2, item[1].y), self.bounds.center
            ),
        )
        text_generator = TextGenerator(
            Random(f"{line.text} {revision}"), self._user_typeface.letters if self._user_typeface else ""
        )
        self._lines[index] = line._replace(
            text=line.style.clip(text_generator.sample_paragraph(), line.style.measure_width(line.text))
        )

    def render_pdf(self) -> bytes:
        """Return the page as a PDF. Text is drawn last, over everything else."""
        text = self.pdf_canvas.beginText()
        for line in self._lines:
            text.setTextTransform(1, 0, 0, -1, line.x, line.y)
            text.setFont(line.style.font, line.style.size)
            text.setFillColor(Color(*line.style.color))
            text.setWordSpace(line.word_space)
            text.textOut(line.text)
        self.pdf_canvas.drawText(text)
        self.pdf_canvas.save()
        return self._pdf.getvalue()
