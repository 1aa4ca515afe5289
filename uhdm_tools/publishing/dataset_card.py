"""The datasheet as a Markdown dataset card, with the YAML front matter that the Hugging Face Hub reads."""

import json
from typing import Any

from uhdm_tools.core.text import escape_markdown
from uhdm_tools.dataset.publications import FIGURE_DIRECTORY
from uhdm_tools.publishing.credits import CREDITS_COLUMNS, CREDITS_NAME
from uhdm_tools.publishing.datasheet import Block, Datasheet, TableBlock
from uhdm_tools.publishing.figures import FigureBlock
from uhdm_tools.publishing.output_directory import encode_csv

CARD_NAME = "README.md"


def render_card_files(datasheet: Datasheet, extra_metadata: dict[str, Any]) -> dict[str, bytes]:
    """Return the card and the files that it references, by relative path. `extra_metadata` joins the front matter."""
    metadata = {"pretty_name": datasheet.title, "task_categories": ["image-to-image"], "tags": ["demoireing"]}
    if datasheet.license:
        metadata["license"] = datasheet.license
    if datasheet.test_digest:
        metadata["test_digest"] = datasheet.test_digest
    # JSON is a subset of YAML, and its quoting keeps any title a string.
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in (metadata | extra_metadata).items()]
    paragraphs = ["\n".join(["---", *lines, "---"]), f"# {escape_markdown(datasheet.title)}"]
    files: dict[str, bytes] = {}
    for heading, blocks in datasheet.sections.items():
        paragraphs += [f"## {heading}", *map(_render_block, blocks)]
        files |= {f"{FIGURE_DIRECTORY}/{block.name}": block.data for block in blocks if isinstance(block, FigureBlock)}
    if datasheet.credits:
        rows = [(source, credit.author, credit.license, credit.url) for source, credit in datasheet.credits.items()]
        files[CREDITS_NAME] = encode_csv([CREDITS_COLUMNS, *rows])
    return files | {CARD_NAME: ("\n\n".join(paragraphs) + "\n").encode()}


def _render_block(block: Block) -> str:
    if isinstance(block, FigureBlock):
        return f"![{block.description}]({FIGURE_DIRECTORY}/{block.name})"
    if isinstance(block, TableBlock):
        alignments = ["---"] * block.text_column_count + ["---:"] * block.numeric_column_count
        header, *rows = ([escape_markdown(cell) for cell in row] for row in (block.header, *block.rows))
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows))
    return escape_markdown(block)
