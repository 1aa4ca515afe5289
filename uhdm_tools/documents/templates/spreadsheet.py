"""A spreadsheet window."""

from collections.abc import Callable
from string import ascii_uppercase

from uhdm_tools.documents.canvas import PageCanvas, PageRect, blend_colors
from uhdm_tools.documents.font_loading import SANS


def draw_spreadsheet(canvas: PageCanvas) -> None:
    """Draw a spreadsheet window with columns of random types."""
    rng, text_generator = canvas.rng, canvas.text_generator
    size = canvas.sample_theme(SANS, (2.8, 8), dark_probability=0.12)
    page, accent, row_height = canvas.bounds, canvas.accents[0], rng.uniform(1.5, 1.9) * size
    title, formula, letters = (
        page.crop_top(1.5 * row_height),
        page.crop_below(1.5 * row_height).crop_top(1.3 * row_height),
        page.crop_below(2.8 * row_height).crop_top(row_height),
    )
    canvas.draw_rectangle(title, accent)
    canvas.draw_cell(
        title,
        f"{text_generator.sample_title()}.xlsx",
        canvas.make_style(1.1 * size, canvas.background_color, bold=True),
        0.5,
    )
    cell_range = (
        f"{rng.choice(ascii_uppercase)}{rng.randint(2, 40)}:{rng.choice(ascii_uppercase)}{rng.randint(41, 900)}"
    )
    canvas.draw_cell(
        formula.inset(4 * size, 0), f"={rng.choice(['SUM', 'AVERAGE', 'MAX'])}({cell_range})", canvas.make_style(size)
    )
    grid = page.crop_below(letters.bottom)
    rows = [grid.y + index * row_height for index in range(int(grid.height / row_height) + 1)]
    canvas.draw_rectangle(letters, canvas.get_gray(0.08))
    canvas.draw_rectangle(grid._replace(width=3 * size), canvas.get_gray(0.08))
    if rng.random() < 0.5:
        for top in rows[2::2]:
            canvas.draw_rectangle(
                PageRect(3 * size, top, page.width, row_height), blend_colors(canvas.background_color, accent, 0.08)
            )
    canvas.draw_rectangle(
        PageRect(3 * size, grid.y, page.width, row_height), blend_colors(canvas.background_color, accent, 0.3)
    )
    muted, x = canvas.make_style(size, canvas.get_gray(0.65)), 3 * size
    edges: list[float] = []
    while x < page.right:
        width, align, sample_value = _sample_column_format(canvas)
        heat = rng.choice(canvas.accents) if align and rng.random() < 0.25 else None
        column = PageRect(x, letters.y, width * size, row_height)
        name = ["", *ascii_uppercase][len(edges) // 26] + ascii_uppercase[len(edges) % 26]
        canvas.draw_cell(column, name, muted, 0.5)
        canvas.draw_cell(
            column.inset(size / 3, 0)._replace(y=rows[0]),
            text_generator.sample_label(),
            canvas.make_style(size, bold=True),
            align,
        )
        for top in rows[1:]:
            cell = column._replace(y=top)
            if heat:
                canvas.draw_rectangle(cell, blend_colors(canvas.background_color, heat, 0.55 * rng.random() ** 2))
            if rng.random() > 0.04:
                canvas.draw_cell(cell.inset(size / 3, 0), sample_value(), canvas.make_style(size), align)
        edges.append(x)
        x = column.right
    hairline = max(size / 16, canvas.min_font_size / 7)
    for x in edges:
        canvas.draw_polyline([(x, letters.y), (x, page.bottom)], canvas.get_gray(0.22), hairline)
    first_row_number = rng.randint(1, 700)
    for index, top in enumerate(rows):
        canvas.draw_rule(page, top, canvas.get_gray(0.22), hairline)
        canvas.draw_cell(
            PageRect(0, top, 3 * size, row_height), str(first_row_number + index if index else 1), muted, 0.5
        )


def _sample_column_format(canvas: PageCanvas) -> tuple[float, float, Callable[[], str]]:
    """Return a column's width in ems, its alignment, and a function that samples its values."""
    rng, text_generator = canvas.rng, canvas.text_generator
    scale, year = 10 ** rng.uniform(1, 5), rng.randint(2005, 2024)
    kinds: list[tuple[float, float, Callable[[], str]]] = [
        (rng.uniform(12, 16), 0, text_generator.sample_label),
        (rng.uniform(7, 9), 0, text_generator.sample_word),
        (rng.uniform(22, 28), 0, text_generator.sample_bullet),
        (7.5, 1, lambda: f"{year}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"),
        (7.5, 0, lambda: f"{''.join(rng.choices(ascii_uppercase, k=2))}-{rng.randint(1000, 99999)}"),
        (rng.uniform(7.5, 9), 1, lambda: f"{scale * rng.random():,.2f}"),
        (rng.uniform(7, 8), 1, lambda: f"${scale * rng.random():,.0f}"),
        (rng.uniform(5.5, 7), 1, lambda: f"{rng.gauss(0.05, 0.2):.1%}"),
        (rng.uniform(5.5, 7), 1, lambda: str(int(scale * rng.random()))),
    ]
    return rng.choice(kinds)
