"""Figures. Each function fills `box`, with labels of `size` points."""

import math
from itertools import accumulate, pairwise
from random import Random

from matplotlib.font_manager import FontProperties
from matplotlib.path import Path as GlyphPath
from matplotlib.textpath import TextPath

from uhdm_tools.documents.canvas import WHITE, PageCanvas, PageRect, blend_colors

_LETTERS = (*"xyzwuvhfgpqAWK", r"\alpha", r"\beta", r"\theta", r"\lambda", r"\mu", r"\sigma", r"\phi", r"\omega")
_TERMS = (
    r"\sum_{i=1}^{N} @_i\,@",
    r"\frac{@ + @}{\sqrt{@}}",
    r"\int_0^{\infty} @(t)\,e^{-@ t}\,dt",
    r"\|@ - \hat{@}\|_2^2",
    r"@\,\log @(@)",
    r"\frac{\partial @}{\partial @}",
    r"\exp\left(-\frac{@^2}{2 @}\right)",
    r"\nabla @ \cdot @_{k}",
)


def draw_formula(canvas: PageCanvas, box: PageRect, size: float) -> None:
    """Draw a random formula, centered."""
    rng = canvas.rng
    source = "@(@) = " + rng.choice([" + ", " - "]).join(rng.sample(_TERMS, rng.randint(2, 3)))
    while "@" in source:
        source = source.replace("@", rng.choice(_LETTERS) + " ", 1)
    style = FontProperties(family="DejaVu Sans", math_fontfamily="cm" if canvas.typeface.regular == "cmr10" else "stix")
    glyph_path = TextPath((0, 0), f"${source}$", size=size, prop=style)
    width = glyph_path.get_extents().width
    scale = min(1, 0.76 * box.width / width)
    left, baseline = box.center[0] - scale * width / 2, box.center[1] + 0.25 * size
    path, start = canvas.pdf_canvas.beginPath(), (left, baseline)
    for vertices, code in glyph_path.iter_segments(simplify=False):
        points = [(left + scale * x, baseline - scale * y) for x, y in vertices.reshape(-1, 2)]
        if code == GlyphPath.MOVETO:
            path.moveTo(*points[0])
        elif code == GlyphPath.CURVE3:  # PDF has only cubic curves
            control, end = points
            handles = [(a + 2 * b) / 3 for point in (start, end) for a, b in zip(point, control, strict=True)]
            path.curveTo(*handles, *end)
        elif code == GlyphPath.LINETO:
            path.lineTo(*points[0])
        start = points[-1]
    canvas.pdf_canvas.setFillColorRGB(*canvas.text_color)
    canvas.pdf_canvas.drawPath(path, stroke=0, fill=1, fillMode=1)


def draw_table(canvas: PageCanvas, box: PageRect, size: float) -> None:
    """Draw a table of random labels and numbers."""
    rng, text_generator = canvas.rng, canvas.text_generator
    columns = box.split_columns([2.2, *[1] * max(1, min(rng.randint(3, 7), int(box.width / size / 5.5) - 2))], size / 2)
    rows = max(2, int(box.height / size / 1.6))
    height, is_banded = box.height / rows, rng.random() < 0.5
    scales = [(10 ** rng.uniform(0, 2.5), rng.randint(1, 2)) for _ in columns[1:]]
    for row in range(rows):
        top = box.y + row * height
        if is_banded and row % 2 == 0:
            canvas.draw_rectangle(
                box.crop_below(top).crop_top(height),
                blend_colors(canvas.background_color, canvas.accents[0], 0.1 if row else 0.35),
            )
        cells = [
            f"{scale * rng.uniform(0.3, 1):.{digits}f}" if row else text_generator.sample_word()
            for scale, digits in scales
        ]
        for column, text in zip(columns, [text_generator.sample_label(), *cells], strict=True):
            style = canvas.make_style(size, bold=row == 0 or rng.random() < 0.06)
            canvas.draw_cell(
                column.crop_below(top).crop_top(height).inset(size / 4, 0), text, style, align=column is not columns[0]
            )
    for y, weight in ((box.y, 0.09), (box.y + height, 0.05), (box.bottom, 0.09)):
        canvas.draw_rule(box, y, canvas.text_color, weight * size)


def draw_chart(canvas: PageCanvas, box: PageRect, size: float) -> None:
    """Draw a line, bar, scatter or heat map chart with axes."""
    plot = _draw_axes(canvas, box, size)
    canvas.rng.choice([_draw_curves, _draw_curves, _draw_bars, _draw_scatter, _draw_heat_map])(canvas, plot, size)


def draw_diagram(canvas: PageCanvas, box: PageRect, size: float) -> None:
    """Draw a left-to-right flow chart."""
    rng = canvas.rng
    stages = []
    for column in box.split_columns([1] * max(2, min(5, int(box.width / size / 8))), 2 * size):
        count = rng.randint(1, max(1, min(4, int(box.height / size / 3.2))))
        centers = [box.y + (index + 0.5) * box.height / count for index in range(count)]
        stages.append([column.crop_below(center_y - 1.2 * size).crop_top(2.4 * size) for center_y in centers])
    for left_nodes, right_nodes in pairwise(stages):
        links = [(rng.choice(left_nodes), node) for node in right_nodes] + [
            (node, rng.choice(right_nodes)) for node in left_nodes
        ]
        for start, end in links:
            bend, y0, y1 = start.right + 0.8 * size, start.center[1], end.center[1]
            canvas.draw_polyline(
                [(start.right, y0), (bend, y0), (bend, y1), (end.x, y1)], canvas.get_gray(0.7), size / 12
            )
            head = [(end.x, y1), (end.x - size / 2, y1 - size / 4), (end.x - size / 2, y1 + size / 4)]
            canvas.draw_polyline(head, canvas.get_gray(0.7), 0, fill=True)
    for node in (node for stage in stages for node in stage):
        accent = rng.choice(canvas.accents)
        canvas.draw_rectangle(node, accent, size / 2)
        canvas.draw_rectangle(
            node.inset(size / 10, size / 10), blend_colors(canvas.background_color, accent, 0.2), 0.4 * size
        )
        canvas.draw_cell(node.inset(size / 4, 0), canvas.text_generator.sample_word(), canvas.make_style(size), 0.5)


def draw_landscape(canvas: PageCanvas, box: PageRect, size: float) -> None:
    """Draw mountain ridges, as a substitute for a photograph."""
    rng = canvas.rng
    sky, haze, ground = (blend_colors(accent, WHITE, 0.2) for accent in rng.sample(canvas.accents, 3))
    haze = blend_colors(haze, WHITE, 0.6)
    canvas.draw_gradient(box, sky, haze)
    sun = box.x + rng.uniform(0.15, 0.85) * box.width, box.y + rng.uniform(0.2, 0.4) * box.height
    canvas.draw_circle(sun, min(box.width, box.height) * rng.uniform(0.05, 0.12), blend_colors(haze, WHITE, 0.8))
    for ridge in range(1, 6):
        heights = _sample_random_walk(rng, 120, 0.1)
        skyline = [
            (box.x + box.width * index / 119, box.y + box.height * (0.12 + 0.12 * ridge + 0.27 * height))
            for index, height in enumerate(heights)
        ]
        color = blend_colors(haze, blend_colors(ground, (0, 0, 0), 0.7), ridge / 5)
        canvas.draw_polyline([*skyline, (box.right, box.bottom), (box.x, box.bottom)], color, 0, fill=True)


def _sample_random_walk(rng: Random, count: int, drift: float) -> list[float]:
    """Return a random walk of `count` steps, normalized to [0, 1]."""
    slope = rng.gauss(0, drift)
    walk = list(accumulate(rng.gauss(slope, 1) for _ in range(count)))
    low, high = min(walk), max(walk)
    return [(value - low) / (high - low) for value in walk]


def _draw_axes(canvas: PageCanvas, box: PageRect, size: float) -> PageRect:
    rng, style = canvas.rng, canvas.make_style(size, canvas.get_gray(0.85))
    plot = PageRect(box.x + 2.6 * size, box.y + 0.6 * size, box.width - 3.6 * size, box.height - 3.4 * size)
    ticks, has_grid = rng.randint(3, 5), rng.random() < 0.6
    step_x, step_y = rng.choice([1, 2, 5, 10, 25, 50]), rng.choice([0.1, 0.2, 0.5, 2, 5, 20, 100])
    for tick in range(ticks + 1):
        x, y = plot.x + plot.width * tick / ticks, plot.bottom - plot.height * tick / ticks
        if has_grid:
            canvas.draw_rule(plot, y, canvas.get_gray(0.18), size / 18)
        canvas.draw_polyline([(x, plot.bottom), (x, plot.bottom + size / 4)], canvas.text_color, size / 14)
        canvas.draw_text(plot.x - size / 3, y + size / 3, f"{tick * step_y:g}", style, 1)
        canvas.draw_text(x, plot.bottom + 1.25 * size, f"{tick * step_x}", style, 0.5)
    canvas.draw_text(plot.center[0], plot.bottom + 2.5 * size, canvas.text_generator.sample_label(), style, 0.5)
    canvas.draw_polyline(
        [(plot.x, plot.y), (plot.x, plot.bottom), (plot.right, plot.bottom)], canvas.text_color, size / 14
    )
    return plot.inset(size / 14, size / 14)


def _draw_curves(canvas: PageCanvas, plot: PageRect, size: float) -> None:
    rng = canvas.rng
    count = rng.choice([12, 40, 150])
    for index, color in enumerate(canvas.accents[: rng.randint(2, 4)]):
        floor, span = rng.uniform(0, 0.3), rng.uniform(0.25, 0.5)
        points = [
            (plot.x + plot.width * step / (count - 1), plot.bottom - plot.height * (floor + span * value))
            for step, value in enumerate(_sample_random_walk(rng, count, 0.5))
        ]
        canvas.draw_polyline(points, color, size / 7)
        legend = PageRect(plot.x + size + index * 7.5 * size, plot.y + size / 3, 7 * size, size)
        if legend.right < plot.right:
            canvas.draw_rectangle(PageRect(legend.x, legend.y + size / 3, size, size / 3), color)
            canvas.draw_cell(
                legend.split_columns([1, 5], size / 4)[1], canvas.text_generator.sample_word(), canvas.make_style(size)
            )


def _draw_bars(canvas: PageCanvas, plot: PageRect, size: float) -> None:
    series = canvas.rng.randint(1, 3)
    for group in plot.inset(size / 2, 0).split_columns([1] * canvas.rng.randint(4, 10), plot.width / 40):
        for bar, color in zip(group.split_columns([1] * series, 0), canvas.accents, strict=False):
            canvas.draw_rectangle(bar.crop_below(bar.y + bar.height * canvas.rng.uniform(0.03, 0.85)), color)


def _draw_scatter(canvas: PageCanvas, plot: PageRect, size: float) -> None:
    rng = canvas.rng
    for color in canvas.accents[: rng.randint(2, 4)]:
        center_x, center_y, slope = rng.uniform(0.2, 0.8), rng.uniform(0.25, 0.75), rng.uniform(-1, 1)
        for _ in range(70):
            x = rng.gauss(center_x, 0.1)
            y = rng.gauss(center_y + slope * (x - center_x), 0.08)
            if 0.02 < x < 0.98 and 0.02 < y < 0.98:
                canvas.draw_circle((plot.x + x * plot.width, plot.y + y * plot.height), size / 5, color)


def _draw_heat_map(canvas: PageCanvas, plot: PageRect, size: float) -> None:
    rng = canvas.rng
    column_values, row_values = (
        _sample_random_walk(rng, rng.randint(10, 28), 0),
        _sample_random_walk(rng, rng.randint(6, 14), 0),
    )
    for column, a in zip(plot.split_columns([1] * len(column_values), 0), column_values, strict=True):
        for row, b in enumerate(row_values):
            cell = column.crop_below(plot.y + row * plot.height / len(row_values)).crop_top(
                plot.height / len(row_values)
            )
            heat = math.sin(1.4 * (a + b) / 2 + rng.gauss(0, 0.15)) ** 2
            canvas.draw_rectangle(
                cell, blend_colors(blend_colors(canvas.accents[2], WHITE, 0.8), canvas.accents[0], heat)
            )
