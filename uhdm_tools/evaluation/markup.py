"""A table of text as Markdown and as LaTeX."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from uhdm_tools.core.text import escape_markdown, replace_unprintable


def _get_greek_name(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.capitalize() if letter.isupper() else name.lower()


_MAX_NARROW_COLUMNS = 4  # More columns need both columns of a two-column paper.
_LATEX_REPLACEMENTS = {
    **{character: rf"\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    # After a row's closing `\\`, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "−": "$-$",
    "–": "--",
    # pdfLaTeX has no Greek text font by default, and names of ablations often contain these letters.
    **{letter: rf"$\{_get_greek_name(letter)}$" for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
}


class Cell(NamedTuple):
    text: str
    is_bold: bool = False


class Table(NamedTuple):
    """Unescaped text."""

    title: str
    caption: str
    header: list[str]
    sections: list[list[list[Cell]]]
    """Groups of rows, which LaTeX separates with rules."""
    label_count: int = 1
    """The number of leading columns that are aligned left."""

    def list_rows(self) -> list[list[Cell]]:
        return [row for section in self.sections for row in section]


def format_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return a GitHub Flavored Markdown document."""
    blocks = []
    for table in tables:
        alignments = ["---"] * table.label_count + ["---:"] * (len(table.header) - table.label_count)
        rows = [[_format_markdown_cell(cell) for cell in row] for row in table.list_rows()]
        lines = (f"| {' | '.join(row)} |" for row in [list(map(escape_markdown, table.header)), alignments, *rows])
        blocks += [f"## {escape_markdown(table.title)}", escape_markdown(table.caption), "\n".join(lines)]
    if notes:
        blocks += ["## Notes", "\n".join(f"- {_escape_block_start(escape_markdown(note))}" for note in notes)]
    return "\n\n".join(blocks) + "\n"


def format_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    r"""Return floats for `\input`, which need only the package graphicx. `notes` become comments."""
    lines = [r"% Needs \usepackage{graphicx}.", *(f"% {replace_unprintable(note)}" for note in notes)]
    for table in tables:
        environment = "table" if len(table.header) <= _MAX_NARROW_COLUMNS else "table*"
        alignments = "l" * table.label_count + "r" * (len(table.header) - table.label_count)
        lines += [
            "",
            rf"\begin{{{environment}}}",
            r"\centering",
            rf"\caption{{{escape_latex(f'{table.title}. {table.caption}')}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\hline",
        ]
        for section in [[list(map(Cell, table.header))], *table.sections]:
            lines += [*(" & ".join(map(_format_latex_cell, row)) + r" \\" for row in section), r"\hline"]
        lines += [r"\end{tabular}}", rf"\end{{{environment}}}"]
    return "\n".join(lines) + "\n"


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally. Scripts other than Latin and Greek need XeLaTeX or LuaLaTeX."""
    without_ligatures = re.sub(r"-(?=-)", "-\0", replace_unprintable(text))
    return without_ligatures.translate(str.maketrans({**_LATEX_REPLACEMENTS, "\0": "{}"}))


def _escape_block_start(text: str) -> str:
    """Escape the heading or list marker that a method's name can put at the start of a list item."""
    return re.sub(r"^(\d*)([#+\-.)])", r"\1\\\2", text)


def _format_markdown_cell(cell: Cell) -> str:
    return f"**{escape_markdown(cell.text)}**" if cell.is_bold else escape_markdown(cell.text)


def _format_latex_cell(cell: Cell) -> str:
    return rf"\textbf{{{escape_latex(cell.text)}}}" if cell.is_bold else escape_latex(cell.text)
