"""The authors and licenses of the sources, from the user's `credits.csv`."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from uhdm_tools.core.csv_table import read_table, split_path_cell
from uhdm_tools.dataset.directory import Dataset

log = logging.getLogger(__name__)

CREDITS_NAME = "credits.csv"
CREDITS_COLUMNS = ("source", "author", "licence", "url")
"""The columns that are written. "license" is also read."""


class Credit(NamedTuple):
    author: str
    license: str
    url: str


def get_public_name(dataset: Dataset, source: str) -> str:
    """Return the name to publish for a manifest path: relative to `sources/`, or else only the file name."""
    relative_path = source.removeprefix(f"{dataset.sources_dir.name}/")
    return relative_path if relative_path != source else source.rpartition("/")[2]


def read_credits(dataset: Dataset, path: Path | None, sources: Iterable[str]) -> dict[str, Credit]:
    """Return the credit of each of `sources` that has one, by manifest path.

    A row's `source` cell matches a suffix of the path of a file, or of a directory that contains it. The innermost
    and then the longest match applies.

    Args:
        path: The CSV file. None selects `credits.csv` in the dataset or its sources directory, if there is one.
    """
    default_paths = (directory / CREDITS_NAME for directory in (dataset.root, dataset.sources_dir))
    path = path or next(filter(Path.is_file, default_paths), None)
    if path is None:
        return {}
    credits_by_suffix = _read_credits_table(path)
    credits = {}
    matched_suffixes = set()
    for source in sources:
        parts = split_path_cell(source)
        suffixes = (parts[start:end] for end in range(len(parts), 0, -1) for start in range(end))
        if suffix := next(filter(credits_by_suffix.__contains__, suffixes), None):
            credits[source] = credits_by_suffix[suffix]
            matched_suffixes.add(suffix)
    if unmatched := ["/".join(suffix) for suffix in credits_by_suffix if suffix not in matched_suffixes]:
        log.info("%d rows of %s, such as %r, match no source of a kept pair.", len(unmatched), path, unmatched[0])
    return credits


def _read_credits_table(path: Path) -> dict[tuple[str, ...], Credit]:
    table = read_table(path, ["source", "author"], ["licence", "license", "url"])
    license_column = "licence" if "licence" in table.header else "license"
    columns = [table.get_text_column(name) for name in ("source", "author", license_column, "url")]
    credits: dict[tuple[str, ...], Credit] = {}
    for index, (source, *cells) in enumerate(zip(*columns, strict=True)):
        credit = Credit(*cells)
        if credits.setdefault(split_path_cell(source), credit) != credit:
            raise table.make_error(index, f"{source} already has a different credit; delete one of the two rows")
    return credits
