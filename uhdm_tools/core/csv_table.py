"""CSV files that people open in spreadsheets and save again."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

from uhdm_tools.core.errors import UserError

_BATCH_ROW_COUNT = 128  # Rows are transposed in batches that fit the CPU cache.
_DELIMITERS = ",;\t"
_MAX_HEADER_LINE = 10
# Spreadsheets run a cell that starts like this as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@dataclass(frozen=True)
class CsvTable:
    """A parsed CSV file, stored by column."""

    path: Path
    header: list[str]
    """Column names: requested ones in their canonical spelling, others as the user wrote them."""
    columns: list[list[str]]
    """The cells under each name in the header, as stored, with blank rows left out."""
    numbers: list[int]
    """Each row's number, as a spreadsheet shows it."""

    def make_error(self, index: int, cause: str) -> UserError:
        """Return an error that names the file and the spreadsheet row of the record at `index`."""
        return UserError(f"{self.path}, row {self.numbers[index]}: {cause}.")

    def get_text_column(self, name: str) -> list[str]:
        """Return a column's cells without the `escape_formula` prefix; empty strings if the column is absent."""
        cells = self._get_cells(name)
        return list(map(_unescape_formula if "'" in "".join(cells) else str.strip, cells))

    def convert_column[Value](self, name: str, convert: Callable[[str], Value]) -> list[Value]:
        """Return a column with each distinct cell converted once. `convert` raises ValueError(expected form)."""
        cells, values = self._get_cells(name), {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = convert(_unescape_formula(cell))
            except ValueError as error:
                raise self.make_error(
                    cells.index(cell), f"{name} is {_unescape_formula(cell)!r}, but must be {error}"
                ) from error
        return list(map(values.__getitem__, cells))

    def _get_cells(self, name: str) -> list[str]:
        return self.columns[self.header.index(name)] if name in self.header else [""] * len(self.numbers)


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would otherwise evaluate `cell` as a formula."""
    return "'" + cell if _FORMULA.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def format_lines(rows: Iterable[Sequence[object]]) -> list[str]:
    """Return one CSV record per row, with its line ending. Pass users' text through `escape_formula` first."""
    lines: list[str] = []

    class LineCollector:
        write = lines.append

    csv.writer(LineCollector()).writerows(rows)
    return lines


def read_table(path: Path, required: Collection[str], optional: Collection[str] = ()) -> CsvTable:
    """Read the CSV file at `path`. See `parse_table`."""
    return parse_table(path, path.read_bytes(), required, optional)


def parse_table(path: Path, data: bytes, required: Collection[str], optional: Collection[str] = ()) -> CsvTable:
    """Parse `data`, the content of `path`. The first row with the `required` columns sets the header and delimiter."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, row {row}: this is not UTF-8 text; save the file as 'CSV UTF-8'.") from error
    delimiter, header_index = _find_header(path, text, required)
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")  # StringIO would take four bytes a character.
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    records, known_columns = islice(enumerate(reader, 1), header_index, None), {*required, *optional}
    try:
        header = [
            _normalize_column_name(cell) if _normalize_column_name(cell) in known_columns else cell
            for cell in next(records)[1]
        ]
        if duplicates := sorted(name for name in known_columns if header.count(name) > 1):
            raise UserError(f"{path} has two columns named {duplicates[0]}: rename or remove one.")
        table = CsvTable(path, header, [[] for _ in header], [])
        rows = _iter_padded_rows(table, records, max(map(header.index, required)) + 1)
        while batch := list(islice(rows, _BATCH_ROW_COUNT)):
            for column, cells in zip(table.columns, zip(*batch, strict=True), strict=True):
                # Most cells repeat, and interning them reduces the memory that every later pass reads.
                interned: dict[str, str] = {}
                column += map(interned.setdefault, cells, cells)
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}; check the quotation marks.") from error
    return table


def _iter_padded_rows(
    table: CsvTable, records: Iterable[tuple[int, list[str]]], min_cell_count: int
) -> Iterator[list[str]]:
    """Yield the non-blank records, padded to the header's length, and append their row numbers to `table`."""
    width = len(table.header)
    for number, record in records:
        if not (record and record[0].strip()) and not "".join(record).strip():
            continue
        table.numbers.append(number)
        if len(record) != width:
            if len(record) < min_cell_count or "".join(record[width:]).strip():
                raise table.make_error(-1, f"it has {len(record)} cells where the header has {width}; correct that row")
            record = (record + [""] * width)[:width]
        yield record


def _normalize_column_name(cell: str) -> str:
    return "_".join(cell.lower().split())


def _find_header(path: Path, text: str, required: Collection[str]) -> tuple[str, int]:
    missing = set(required)
    for delimiter in _DELIMITERS:
        records = csv.reader(io.StringIO(text[:65536], newline=""), delimiter=delimiter)
        for index, record in enumerate(islice(records, _MAX_HEADER_LINE)):
            absent = set(required) - set(map(_normalize_column_name, record))
            if not absent:
                return delimiter, index
            missing = min(missing, absent, key=len)
    raise UserError(f"{path} has no column named {', '.join(sorted(missing))}: its first row must name the columns.")


def split_path_cell(cell: str) -> tuple[str, ...]:
    """Return a path's components for suffix matching: NFC, case-folded, with either separator and without `..`."""
    path = PurePosixPath(unicodedata.normalize("NFC", cell).replace("\\", "/").casefold())
    return tuple(part for part in path.parts if part != "..")
