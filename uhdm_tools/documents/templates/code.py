"""A code editor with a file tree and one or more panes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from uhdm_tools.documents.canvas import PageCanvas, PageRect, TextStyle, blend_colors
from uhdm_tools.documents.font_loading import MONO, SANS, load_bundled_typeface


class Language(NamedTuple):
    """Patterns of lines, in which @ is a name, $ a function, # a number and ~ a message."""

    suffix: str
    comment_prefix: str
    block_end: str
    functions: list[str]
    blocks: list[str]
    statements: list[str]
    returns: list[str]


_PYTHON = Language(
    suffix="py",
    comment_prefix="#",
    block_end="",
    functions=[
        "def $(@, @, @=#):",
        "def $(self, @: list[float], @: int = #) -> dict:",
        "async def $(@, *, @=None):",
    ],
    blocks=["for @ in self.@:", "if @ is None or len(@) > #:", "while @.@ < #:", "with $(@) as @:"],
    statements=[
        "@ = $(@, @=#)",
        "@ = [$(@) for @ in @ if @.@ > #]",
        "self.@[@] += @ * # - @.$()",
        'logger.info("~", @)',
        '@ = {"@": @, "@": #}',
        "@, @ = @.$(@[#:], strict=True)",
    ],
    returns=["return @", "return $(@) / max(@, #)", 'raise ValueError("~")'],
)
_TYPESCRIPT = Language(
    suffix="ts",
    comment_prefix="//",
    block_end="}",
    functions=["export function $(@: number, @: string[]) {", "async function $({ @, @ }, @ = #) {"],
    blocks=["for (const @ of this.@) {", "if (@ !== null && @.length > #) {", "while (@.@ <= #) {"],
    statements=[
        "const @ = await $(@, { @: # });",
        "let @ = @.map((@) => @.@ * #);",
        "this.@[@] += $(@) - #;",
        'console.warn("~", @);',
        "const { @, @ } = @.$();",
    ],
    returns=["return @;", "return $(@) ?? #;", 'throw new Error("~");'],
)
_KEYWORDS = "def|async|await|for|in|of|if|is|or|while|with|as|return|raise|throw|new|const|let|export|function"
_TOKEN = re.compile(
    rf'((?:#|//).*)|("[^"]*"?)|\b({_KEYWORDS})\b|\b(\d[\d.]*|None|True|null|self|this)\b|(\w+(?=\())|\w+|[^\w"#/]+|.'
)


def draw_code(canvas: PageCanvas) -> None:
    """Draw an editor window with highlighted Python or TypeScript."""
    rng, text_generator = canvas.rng, canvas.text_generator
    size = canvas.sample_theme(SANS, (2.6, 9), dark_probability=0.65)
    language = rng.choice([_PYTHON, _TYPESCRIPT])
    mono = load_bundled_typeface(rng.choice(MONO)).regular
    row_height = rng.uniform(1.35, 1.6) * size
    window = canvas.bounds.crop_top(canvas.bounds.height - row_height)
    tree, editor = window.split_columns([17 * size, window.width - 17 * size], 0)
    canvas.draw_rectangle(tree, canvas.get_gray(0.06))
    depth = 0
    for index in range(int(tree.height / row_height)):
        is_directory = depth == 0 or (depth < 3 and rng.random() < 0.2)
        entry = (
            tree.crop_below(index * row_height)
            .crop_top(row_height)
            .inset((1.8 + depth) * size, 0)
            ._replace(width=(14.5 - depth) * size)
        )
        icon = PageRect(entry.x - size, entry.center[1] - size / 3, 0.7 * size, 0.7 * size)
        canvas.draw_rectangle(icon, canvas.accents[is_directory], size / 8)
        name = (
            text_generator.sample_noun()
            if is_directory
            else f"{text_generator.sample_verb()}_{text_generator.sample_noun()}.{language.suffix}"
        )
        canvas.draw_cell(entry, name, canvas.make_style(size, canvas.get_gray(0.8)))
        depth += 1 if is_directory else -(rng.random() < 0.25)
    for pane in editor.split_columns([1] * max(1, int(editor.width / size / 50)), size / 4):
        tabs = pane.crop_top(1.6 * row_height)
        canvas.draw_rectangle(tabs, canvas.get_gray(0.1))
        for index, tab in enumerate(
            tabs.split_columns([1] * max(1, int(tabs.width / size / 12)), 0)[: rng.randint(2, 5)]
        ):
            canvas.draw_rectangle(tab.inset(size / 12, 0), canvas.get_gray(0.05) if index else canvas.background_color)
            canvas.draw_cell(tab, f"{text_generator.sample_noun()}.{language.suffix}", canvas.make_style(size), 0.5)
        _draw_listing(
            canvas,
            pane.crop_below(tabs.bottom),
            _iter_source_lines(canvas, language),
            TextStyle(mono, size, canvas.text_color),
            row_height,
        )
    status = canvas.bounds.crop_below(window.bottom)
    canvas.draw_rectangle(status, canvas.accents[0])
    position = f"Ln {rng.randint(1, 900)}, Col {rng.randint(1, 80)}    UTF-8"
    canvas.draw_cell(
        status.inset(size, 0), text_generator.sample_bullet(), canvas.make_style(0.9 * size, canvas.background_color)
    )
    canvas.draw_cell(status.inset(size, 0), position, canvas.make_style(0.9 * size, canvas.background_color), 1)


def _draw_listing(
    canvas: PageCanvas, pane: PageRect, lines: Iterator[str], style: TextStyle, row_height: float
) -> None:
    first_line_number, advance = canvas.rng.randint(1, 800), style.measure_width("m")
    colors = [blend_colors(canvas.get_gray(0.55), canvas.accents[5], 0.25), *canvas.accents[:4]]
    for index, line in zip(range(int(pane.height / row_height)), lines, strict=False):
        baseline = pane.y + (index + 0.85) * row_height
        canvas.draw_text(
            pane.x + 5 * advance,
            baseline,
            str(first_line_number + index),
            TextStyle(style.font, style.size, canvas.get_gray(0.4)),
            1,
        )
        for token in _TOKEN.finditer(line[: int(pane.width / advance) - 8]):
            color = colors[token.lastindex - 1] if token.lastindex else style.color
            canvas.draw_text(
                pane.x + (7 + token.start()) * advance, baseline, token[0], TextStyle(style.font, style.size, color)
            )


def _iter_source_lines(canvas: PageCanvas, language: Language) -> Iterator[str]:
    rng, text_generator = canvas.rng, canvas.text_generator

    def make_line(depth: int, patterns: list[str]) -> str:
        fillers = {
            "@": lambda: rng.choice(names),
            "$": lambda: f"{text_generator.sample_verb()}_{text_generator.sample_noun()}",
            "#": lambda: str(rng.choice([rng.randint(0, 512), rng.randint(1, 99) / 100])),
            "~": lambda: f"cannot {text_generator.sample_verb()} the {text_generator.sample_noun()}",
        }
        return "    " * depth + re.sub("[@$#~]", lambda slot: fillers[slot[0]](), rng.choice(patterns))

    def iter_block(depth: int, openers: list[str]) -> Iterator[str]:
        yield make_line(depth, openers)
        for _ in range(rng.randint(1, 3) if depth else rng.randint(3, 7)):
            if rng.random() < 0.15:
                yield (
                    "    " * (depth + 1) + f"{language.comment_prefix} " + make_line(0, ["$ must not change the @: ~"])
                )
            if depth < 2 and rng.random() < 0.3:
                yield from iter_block(depth + 1, language.blocks)
            else:
                yield make_line(depth + 1, language.statements)
        if depth == 0:
            yield make_line(1, language.returns)
        if language.block_end:
            yield "    " * depth + language.block_end

    while True:
        names = [text_generator.sample_noun() for _ in range(7)]
        yield from iter_block(0, language.functions)
        yield ""
