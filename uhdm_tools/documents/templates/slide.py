"""A presentation slide, light or dark."""

from uhdm_tools.documents import figures
from uhdm_tools.documents.canvas import PageCanvas, PageRect, blend_colors
from uhdm_tools.documents.font_loading import SANS, SERIF


def draw_slide(canvas: PageCanvas) -> None:
    """Draw a slide with a heading and one of four layouts."""
    rng, text_generator = canvas.rng, canvas.text_generator
    size = canvas.sample_theme([*SANS, *SANS, SERIF[2]], (10, 18), dark_probability=0.45)
    page, accent = canvas.bounds, canvas.accents[0]
    if rng.random() < 0.5:
        canvas.draw_gradient(
            page, canvas.background_color, blend_colors(canvas.background_color, accent, rng.uniform(0.06, 0.2))
        )
    body = page.inset(rng.uniform(28, 56), rng.uniform(18, 28))
    heading, decoration = body.crop_top(2.8 * size), rng.randrange(3)
    if decoration == 0:
        canvas.draw_rectangle(page.crop_top(heading.bottom + size / 2), accent)
    elif decoration == 1:
        canvas.draw_rule(heading, heading.bottom, accent, size / 7)
    else:
        canvas.draw_rectangle(page._replace(width=rng.uniform(6, 16)), accent)
    color = canvas.background_color if decoration == 0 else rng.choice([accent, canvas.text_color])
    canvas.draw_cell(
        heading, text_generator.sample_title(), canvas.make_style(rng.uniform(1.6, 2.2) * size, color, bold=True)
    )
    footer = canvas.make_style(max(canvas.min_font_size, 0.45 * size), canvas.get_gray(0.6))
    canvas.draw_text(body.x, page.bottom - 9, text_generator.sample_sentence(), footer)
    canvas.draw_text(body.right, page.bottom - 9, str(rng.randint(2, 60)), footer, 1)
    rng.choice(
        [_draw_bullets_and_figure, _draw_bullets_and_figure, _draw_cards, _draw_text_above_figures, _draw_statement]
    )(canvas, body.crop_below(heading.bottom + 1.5 * size), size)


def _draw_bullets(canvas: PageCanvas, box: PageRect, size: float) -> None:
    rng = canvas.rng
    while box.height > 2.7 * size:
        canvas.draw_circle((box.x + size / 4, box.y + 0.65 * size), size / 5, canvas.accents[0])
        y = canvas.draw_paragraph(
            box.inset(1.1 * size, 0), canvas.text_generator.sample_bullet(), canvas.make_style(size)
        )
        if rng.random() < 0.55:
            detail = canvas.make_style(0.72 * size, canvas.get_gray(0.72))
            y = canvas.draw_paragraph(
                box.crop_below(y + size / 5).inset(1.8 * size, 0), canvas.text_generator.sample_sentence(), detail
            )
        box = box.crop_below(y + 0.7 * size)


def _draw_bullets_and_figure(canvas: PageCanvas, body: PageRect, size: float) -> None:
    rng = canvas.rng
    text, figure_box = rng.sample(body.split_columns([1, rng.uniform(0.8, 1.25)], 1.5 * size), 2)
    _draw_bullets(canvas, text, size)
    figure = rng.choice(
        [figures.draw_chart, figures.draw_chart, figures.draw_table, figures.draw_diagram, figures.draw_landscape]
    )
    figure(canvas, figure_box.inset(0, size / 2), 0.7 * size)


def _draw_text_above_figures(canvas: PageCanvas, body: PageRect, size: float) -> None:
    rng = canvas.rng
    y = canvas.draw_paragraph(
        body.crop_top(3 * size), canvas.text_generator.sample_paragraph(1, 2), canvas.make_style(size)
    )
    if rng.random() < 0.5:
        figures.draw_formula(canvas, body.crop_below(y).crop_top(4 * size), 1.4 * size)
        y += 3.2 * size
    for panel in body.crop_below(y + size).split_columns([1] * rng.randint(1, 2), 2 * size):
        rng.choice([figures.draw_chart, figures.draw_table, figures.draw_diagram])(canvas, panel, 0.7 * size)


def _draw_statement(canvas: PageCanvas, body: PageRect, size: float) -> None:
    large = canvas.make_style(canvas.rng.uniform(34, 52), bold=True)
    y = canvas.draw_paragraph(body.crop_top(0.7 * body.height), canvas.text_generator.sample_bullet(), large, 1.2)
    for column in body.crop_below(y + size).split_columns([1] * canvas.rng.randint(1, 3), size):
        _draw_bullets(canvas, column, 0.9 * size)


def _draw_cards(canvas: PageCanvas, body: PageRect, size: float) -> None:
    rng, text_generator = canvas.rng, canvas.text_generator
    for card, accent in zip(body.split_columns([1] * rng.randint(2, 4), size), canvas.accents, strict=False):
        canvas.draw_rectangle(card, blend_colors(canvas.background_color, accent, 0.14), size / 2)
        inside = card.inset(size, size)
        figure = f"{rng.randint(2, 980)}{rng.choice(['%', 'k', ' ms', 'x'])}"
        canvas.draw_cell(
            inside.crop_top(3.5 * size),
            figure,
            canvas.make_style(min(3.4 * size, inside.width / 4.2), accent, bold=True),
        )
        y = canvas.draw_paragraph(
            inside.crop_below(inside.y + 4 * size), text_generator.sample_label(), canvas.make_style(size, bold=True)
        )
        y = canvas.draw_paragraph(
            inside.crop_below(y + size / 2), text_generator.sample_paragraph(2, 3), canvas.make_style(0.75 * size)
        )
        if inside.bottom - y > 7 * size:
            figures.draw_chart(canvas, inside.crop_below(y + size), 0.55 * size)
