"""A web page in a browser window: news, a shop or a dashboard."""

from uhdm_tools.documents import figures
from uhdm_tools.documents.canvas import PageCanvas, PageRect, blend_colors
from uhdm_tools.documents.font_loading import SANS, SERIF


def draw_web_page(canvas: PageCanvas) -> None:
    """Draw a browser window with a menu, a sidebar and content sections."""
    rng, text_generator = canvas.rng, canvas.text_generator
    size = canvas.sample_theme([*SANS, *SANS, SERIF[2]], (3.2, 8), dark_probability=0.25)
    page, accent = canvas.bounds, canvas.accents[0]
    toolbar, menu = page.crop_top(2.8 * size), page.crop_below(2.8 * size).crop_top(4 * size)
    canvas.draw_rectangle(toolbar, canvas.get_gray(0.12))
    address = toolbar.inset(8 * size, size / 2)
    canvas.draw_rectangle(address, canvas.background_color, 0.9 * size)
    for index in range(3):
        canvas.draw_circle(((1.6 + 1.5 * index) * size, toolbar.center[1]), 0.45 * size, canvas.accents[index])
    host, action, resource = text_generator.sample_noun(), text_generator.sample_verb(), text_generator.sample_noun()
    url = f"https://{host}.example/{action}/{resource}?id={rng.randint(100, 99999)}"
    canvas.draw_cell(address.inset(size, 0), url, canvas.make_style(size, canvas.get_gray(0.75)))
    is_menu_filled, margin = rng.random() < 0.6, rng.uniform(2, 8) * size
    canvas.draw_rectangle(menu, accent if is_menu_filled else canvas.get_gray(0.04))
    logo, *links = menu.inset(margin, 0).split_columns([3, *[1] * rng.randint(5, 9)], size)
    canvas.draw_cell(
        logo,
        text_generator.sample_label(),
        canvas.make_style(1.9 * size, canvas.background_color if is_menu_filled else accent, bold=True),
    )
    for link in links:
        canvas.draw_cell(
            link,
            text_generator.sample_word(),
            canvas.make_style(1.05 * size, canvas.background_color if is_menu_filled else None),
            1,
        )
    # The content runs off the bottom of the window, as on any page that scrolls.
    body = PageRect(margin, menu.bottom + 2 * size, page.width - 2 * margin, page.height)
    main, sidebar = body.split_columns([rng.uniform(2.8, 4.5), 1], 2.5 * size)
    if rng.random() < 0.4:
        main, sidebar = main._replace(x=body.right - main.width), sidebar._replace(x=body.x)
    _draw_sidebar(canvas, sidebar, size)
    sections = rng.sample([_draw_article, _draw_cards, _draw_dashboard], 3)
    while main.y < page.bottom:
        main = main.crop_below(sections[0](canvas, main, size) + 2 * size)
        sections.append(sections.pop(0))


def _draw_sidebar(canvas: PageCanvas, box: PageRect, size: float) -> None:
    text_generator = canvas.text_generator
    while box.y < canvas.bounds.bottom:
        y = canvas.draw_paragraph(
            box, text_generator.sample_bullet(), canvas.make_style(1.05 * size, canvas.accents[0], bold=True)
        )
        y = canvas.draw_paragraph(
            box.crop_below(y), text_generator.sample_sentence(), canvas.make_style(0.85 * size, canvas.get_gray(0.7))
        )
        canvas.draw_rule(box, y + 0.7 * size, canvas.get_gray(0.15), size / 14)
        box = box.crop_below(y + 1.3 * size)


def _draw_article(canvas: PageCanvas, box: PageRect, size: float) -> float:
    rng, text_generator = canvas.rng, canvas.text_generator
    y = canvas.draw_paragraph(
        box, text_generator.sample_bullet(), canvas.make_style(rng.uniform(2, 3.2) * size, bold=True), 1.2
    )
    article = box.crop_below(y + size).crop_top(rng.uniform(16, 26) * size)
    image_box, *columns = rng.sample(panes := article.split_columns([1] * rng.randint(2, 3), 1.5 * size), len(panes))
    figures.draw_landscape(canvas, image_box, size)
    for column in columns:
        while column.height > 3 * size:
            column = column.crop_below(
                canvas.draw_paragraph(column, text_generator.sample_paragraph(2, 5), canvas.make_style(size), 1.5)
                + 0.8 * size
            )
    return article.bottom


def _draw_cards(canvas: PageCanvas, box: PageRect, size: float) -> float:
    rng, text_generator = canvas.rng, canvas.text_generator
    row = box.crop_top(23 * size)
    for card in row.split_columns([1] * max(2, int(box.width / size / rng.uniform(16, 26))), 1.2 * size):
        canvas.draw_rectangle(card, canvas.get_gray(0.05), size / 2)
        figures.draw_landscape(canvas, card.crop_top(10 * size), size)
        text = card.crop_below(card.y + 10 * size).crop_top(10 * size).inset(size, 0.7 * size)
        y = canvas.draw_paragraph(text, text_generator.sample_title(), canvas.make_style(1.15 * size, bold=True))
        canvas.draw_paragraph(
            text.crop_below(y + size / 3),
            text_generator.sample_paragraph(1, 2),
            canvas.make_style(0.9 * size, canvas.get_gray(0.75)),
        )
        button = PageRect(text.x, card.bottom - 2.8 * size, 8 * size, 2 * size)
        canvas.draw_rectangle(button, canvas.accents[1], size / 2)
        canvas.draw_cell(
            button, text_generator.sample_word(), canvas.make_style(0.9 * size, canvas.background_color, bold=True), 0.5
        )
    return row.bottom


def _draw_dashboard(canvas: PageCanvas, box: PageRect, size: float) -> float:
    rng = canvas.rng
    row = box.crop_top(rng.uniform(18, 24) * size)
    for panel in row.split_columns([1] * max(1, int(box.width / size / 32)), 1.2 * size):
        canvas.draw_rectangle(panel, blend_colors(canvas.background_color, canvas.accents[0], 0.06), size / 2)
        inside = panel.inset(size, size)
        canvas.draw_cell(
            inside.crop_top(size), canvas.text_generator.sample_title(), canvas.make_style(1.15 * size, bold=True)
        )
        rng.choice([figures.draw_chart, figures.draw_chart, figures.draw_table])(
            canvas, inside.crop_below(inside.y + 2.2 * size), 0.85 * size
        )
    return row.bottom
