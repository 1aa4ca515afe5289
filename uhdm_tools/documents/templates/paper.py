"""A page of a scientific paper."""

from uhdm_tools.documents import figures
from uhdm_tools.documents.canvas import PageCanvas, PageRect
from uhdm_tools.documents.font_loading import SANS, SERIF


def draw_paper(canvas: PageCanvas) -> None:
    """Draw an A4 page of one to three columns."""
    rng, text_generator = canvas.rng, canvas.text_generator
    size = canvas.sample_theme([*SERIF, *SERIF, *SANS[:2]], (6.5, 11), dark_probability=0)
    body = canvas.bounds.inset(rng.uniform(38, 62), rng.uniform(50, 66))
    small = canvas.make_style(0.8 * size, canvas.get_gray(0.75))
    canvas.draw_text(body.right, body.y - 1.6 * size, text_generator.sample_title(), small, 1)
    canvas.draw_text(body.center[0], body.bottom + 2.2 * size, str(rng.randint(1, 2400)), small, 0.5)
    layout_choice = rng.random()
    if layout_choice < 0.3:
        body = body.crop_below(_draw_title(canvas, body, size))
    elif layout_choice < 0.6:
        body = body.crop_below(_draw_captioned_figure(canvas, body.crop_top(rng.uniform(130, 210)), size))
    columns = rng.choice([1, 2, 2, 2] if size > 8 else [2, 2, 3])
    leading, justify = rng.uniform(1.17, 1.35), rng.random() < 0.85
    for column in body.split_columns([1] * columns, 2 * size):
        _draw_column(canvas, column, size, leading, justify)
    if rng.random() < 0.5:  # the small print of a license line
        notice = PageRect(body.x, body.bottom + 3 * size, body.width, 20)
        canvas.draw_paragraph(
            notice, text_generator.sample_paragraph(3, 4), canvas.make_style(min(size, canvas.min_font_size))
        )


def _draw_title(canvas: PageCanvas, body: PageRect, size: float) -> float:
    text_generator = canvas.text_generator
    title = f"{text_generator.sample_title()}: {text_generator.sample_bullet()}"
    y = canvas.draw_paragraph(body.inset(30, 8), title, canvas.make_style(2 * size, bold=True), align=0.5)
    y = canvas.draw_paragraph(
        body.crop_below(y + size),
        f"{text_generator.sample_label()}, {text_generator.sample_label()}",
        canvas.make_style(1.1 * size),
        align=0.5,
    )
    abstract = body.crop_below(y + 1.5 * size).inset(50, 0).crop_top(12 * size)
    return (
        canvas.draw_paragraph(
            abstract, text_generator.sample_paragraph(5, 8), canvas.make_style(0.92 * size), justify=True
        )
        + 2 * size
    )


def _draw_column(canvas: PageCanvas, column: PageRect, size: float, leading: float, justify: bool) -> None:
    rng, text_generator = canvas.rng, canvas.text_generator
    while column.height > 2 * size:
        y = canvas.draw_paragraph(
            column, text_generator.sample_paragraph(), canvas.make_style(size), leading, justify=justify
        )
        column, choice = column.crop_below(y + size / 2), rng.random()
        figure_height = rng.uniform(11, 16) * size
        if choice < 0.3 and column.height > figure_height + 7 * size:
            column = column.crop_below(
                _draw_captioned_figure(canvas, column.crop_below(y + size).crop_top(figure_height), size)
            )
        elif choice < 0.55 and column.height > 6 * size:
            line = column.crop_top(3 * size)
            figures.draw_formula(canvas, line, 1.1 * size)
            canvas.draw_cell(line, f"({rng.randint(1, 30)})", canvas.make_style(size), 1)
            column = column.crop_below(line.bottom + size / 2)
        elif choice < 0.8 and column.height > 6 * size:
            heading = f"{rng.randint(2, 7)}.{rng.randint(1, 5)}  {text_generator.sample_title()}"
            y = canvas.draw_paragraph(
                column.crop_below(y + 1.2 * size), heading, canvas.make_style(1.15 * size, bold=True)
            )
            column = column.crop_below(y + size / 3)


def _draw_captioned_figure(canvas: PageCanvas, box: PageRect, size: float) -> float:
    """Draw a figure or table in `box`, with a caption below. Return the y coordinate after the caption."""
    rng = canvas.rng
    figure = rng.choice(
        [
            figures.draw_chart,
            figures.draw_chart,
            figures.draw_table,
            figures.draw_table,
            figures.draw_diagram,
            figures.draw_landscape,
        ]
    )
    panels = max(1, int(box.width / box.height / 1.2)) if figure in (figures.draw_chart, figures.draw_landscape) else 1
    for panel in box.split_columns([1] * panels, size):
        figure(canvas, panel, 0.8 * size)
    label = "Table" if figure is figures.draw_table else "Figure"
    caption = f"{label} {rng.randint(1, 9)}. {canvas.text_generator.sample_paragraph(1, 2)}"
    return (
        canvas.draw_paragraph(
            box.crop_below(box.bottom + size / 2).crop_top(5 * size), caption, canvas.make_style(0.87 * size)
        )
        + size
    )
