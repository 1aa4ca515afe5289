"""Text formatting for terminals and shells."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

_HTML_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
_MARKDOWN_PATTERN = re.compile(r"[\\`*\[\]|~$<>&]|(?<!\w)_|_(?!\w)")  # An underscore inside a word is not markup.


def replace_unprintable(text: str) -> str:
    """Replace each unprintable character with a space. File names and cells can contain terminal escape sequences."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_count(count: int, noun: str) -> str:
    """Return the count with its noun, such as "1 pair" or "4,500 pairs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quote_shell_argument(path: Path | str) -> str:
    """Return `path` quoted for this platform's shell."""
    return subprocess.list2cmdline([str(path)]) if os.name == "nt" else shlex.quote(str(path))


def format_text_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row, with the first column aligned left and the others right. Rows may be short."""
    first_width, *widths = (max(map(len, column)) for column in zip_longest(*rows, fillvalue=""))
    return ["   ".join([name.ljust(first_width), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]


def escape_markdown(text: str) -> str:
    """Return Markdown that displays `text` literally inside a line."""
    return _MARKDOWN_PATTERN.sub(lambda match: _HTML_ENTITIES.get(match[0], "\\" + match[0]), replace_unprintable(text))
