"""The format of `data_manifest.csv`: one row per photo, editable in a spreadsheet."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from uhdm_tools.core.csv_table import CsvTable, escape_formula, format_lines, parse_table
from uhdm_tools.core.format_version import check_format_version

Role = Literal["moire", "gt"]

FORMAT_VERSION = 2  # Version 1 has no `align_options` or `row_revision`, and no history.
STATUSES = ("keep", "review", "drop", "failed")
SPLITS = ("train", "val", "test")
ROLES: tuple[Role, Role] = ("moire", "gt")

# The stored schema: each column in file order, with its type or allowed values. `Row` has the same order.
_SCHEMA: dict[str, type | tuple[str, ...]] = {
    "id": str,
    "status": STATUSES,
    "reason": str,
    "capture": str,
    "source": str,
    "moire": str,
    "gt": str,
    "verdict": STATUSES,
    "decided_by": ("auto", "person"),
    "split": ("", *SPLITS),
    "number": int,
    "crop_x": int,
    "crop_y": int,
    "width": int,
    "height": int,
    "error_px": float,
    "error_before_px": float,
    "measured": float,
    "fault": str,
    "fault_box": str,
    "camera": str,
    "screen": str,
    "content": str,
    "moire_strength": float,
    "colour_shift": float,
    "gt_detail": str,
    "gt_colours": str,
    "origin": str,
    "realigned": str,
    "source_hash": str,
    "pair_hash": str,
    "inputs": str,
    "align_options": str,
}
COLUMNS = tuple(_SCHEMA)
REVISION_COLUMN = "row_revision"
_VERSION_COLUMN = "format_version"
_STORED_COLUMNS = (*COLUMNS, REVISION_COLUMN, _VERSION_COLUMN)
_REQUIRED_COLUMNS = ("id", "status", "capture", "source", "moire", "gt", "verdict", "decided_by", "split")
_ID_PATTERN = re.compile(r"[-_]*[A-Za-z0-9][-_A-Za-z0-9]*")
_DIGEST_HEX_LENGTH = 15
_MAX_INTEGER_DIGITS = 15
_MIN_ERROR_PX = 0.01  # A measured error is never stored as 0.


class Row(NamedTuple):
    """One photo. docs/dataset-format.md defines each column. Rows are immutable: use `with_*` or `_replace`."""

    id: str
    status: str = "failed"
    reason: str = ""
    capture: str = ""
    source: str = ""
    moire: str = ""
    gt: str = ""
    verdict: str = "failed"
    decided_by: str = "auto"
    split: str = ""
    number: int | None = None
    crop_x: int | None = None
    crop_y: int | None = None
    width: int | None = None
    height: int | None = None
    error_px: float | None = None
    error_before_px: float | None = None
    measured: float | None = None
    fault: str = ""
    fault_box: str = ""
    camera: str = ""
    screen: str = ""
    content: str = ""
    moire_strength: float | None = None
    colour_shift: float | None = None
    gt_detail: str = ""
    gt_colours: str = ""
    origin: str = ""
    realigned: str = ""
    source_hash: str = ""
    pair_hash: str = ""
    inputs: str = ""
    align_options: str = ""
    extra: tuple[tuple[str, str], ...] = ()
    """The non-empty cells of user-defined columns, as sorted (column name, text) pairs."""

    @property
    def has_pair(self) -> bool:
        return bool(self.moire and self.gt)

    @property
    def is_kept(self) -> bool:
        return self.status == "keep" and self.has_pair

    @property
    def decision_state(self) -> tuple[str, str, str]:
        """The pair and the decision that a reviewer sees, for the compare-and-set in `Manifest.decide`."""
        return self.pair_hash, self.status, self.decided_by

    @property
    def pair_digests(self) -> tuple[str, str]:
        """The short digests of the `moire` and `gt` files, or empty strings if none are recorded."""
        moire_digest, _, gt_digest = self.pair_hash.partition("-")
        return moire_digest, gt_digest

    def with_pair_digests(self, moire_digest: str, gt_digest: str) -> "Row":
        """Return the row with `pair_hash` set from two digests in `shorten_digest` form."""
        return self._replace(pair_hash=f"{moire_digest}-{gt_digest}")

    def with_measurements(
        self, *, error_px: float | None, measurable_fraction: float, moire_strength: float, color_shift: float
    ) -> "Row":
        """Return the row with the pair's measurements, rounded to their stored precision.

        Args:
            error_px: Alignment error in photo pixels, or None if it is not measurable.
            measurable_fraction: Fraction of the frame with enough texture to measure the error, from 0 to 1.
            moire_strength: RMS residual in 8-bit levels.
            color_shift: Mean CIE76 color difference.
        """
        return self._replace(
            error_px=None if error_px is None else max(_MIN_ERROR_PX, round(error_px, 2)),
            measured=round(measurable_fraction, 2),
            moire_strength=round(moire_strength, 1),
            colour_shift=round(color_shift, 1),
        )

    def with_failure(self, fault: str, reason: str) -> "Row":
        """Return the row marked as failed and without a pair. `fault` is a code, and `reason` a sentence."""
        return self._replace(
            status="failed", verdict="failed", fault=fault, reason=reason, moire="", gt="", pair_hash=""
        )

    def with_decision(self, status: str) -> "Row":
        """Return the row with a manually set `status`. Setting a flagged row back to review undoes the decision."""
        return self._replace(status=status, decided_by="auto" if status == self.verdict == "review" else "person")


def make_photo_id(digest: str) -> str:
    """Return the row ID for a photo's hex SHA-256. The prefix stops a spreadsheet from parsing it as a number."""
    return "p" + digest[:_DIGEST_HEX_LENGTH]


def shorten_digest(digest: str) -> str:
    """Return the form in which a hex SHA-256 is stored in `source_hash` and `pair_hash`."""
    return "h" + digest[:_DIGEST_HEX_LENGTH]


class ManifestFormatter:
    """Formats the file. `review` saves after each decision, so the lines of unchanged rows are cached."""

    def __init__(self) -> None:
        self._lines: dict[str, tuple[Row, int, bytes]] = {}
        self._added_columns: list[str] = []

    def cache_lines(
        self, content: bytes, rows: Mapping[str, Row], revisions: Mapping[str, int], added_columns: Sequence[str]
    ) -> None:
        """Fill the cache from `content`, which `format_rows` returned for these arguments in an earlier process."""
        lines = content.splitlines(keepends=True)[1:]
        if len(lines) == len(rows):  # Otherwise a cell contains a line break.
            self._lines = {
                row.id: (row, revisions[row.id], line) for row, line in zip(rows.values(), lines, strict=True)
            }
            self._added_columns = list(added_columns)

    def format_rows(self, rows: Mapping[str, Row], revisions: Mapping[str, int], added_columns: Sequence[str]) -> bytes:
        """Return the file's content. User-defined columns that are not in `added_columns` come last."""
        used_names = {name for row in rows.values() for name, _ in row.extra}
        added_columns = [*added_columns, *sorted(used_names.difference(added_columns))]
        if added_columns != self._added_columns:
            self._lines, self._added_columns = {}, added_columns
        cache = self._lines
        changed_rows = [
            row
            for row_id, row in rows.items()
            if (cached := cache.get(row_id)) is None or cached[0] is not row or cached[1] != revisions[row_id]
        ]
        records = self._make_records(changed_rows, revisions)
        header, *lines = format_lines([(*_STORED_COLUMNS, *added_columns), *records])
        for row, line in zip(changed_rows, lines, strict=True):
            cache[row.id] = row, revisions[row.id], line.encode()
        return b"".join([header.encode(), *(cache[row_id][2] for row_id in rows)])

    def _make_records(self, rows: list[Row], revisions: Mapping[str, int]) -> Iterator[tuple[Any, ...]]:
        """Return each row's CSV cells. The work is done by column, so each distinct text is escaped only once."""
        columns: list[Any] = list(zip(*rows, strict=True))[: len(COLUMNS)]
        for index, column in enumerate(columns):
            if _SCHEMA[COLUMNS[index]] not in (int, float):
                escapes = {cell: escaped for cell in set(column) if (escaped := escape_formula(cell)) is not cell}
                columns[index] = [escapes.get(cell, cell) for cell in column] if escapes else column
        added_columns = [[dict(row.extra).get(name, "") for row in rows] for name in self._added_columns]
        row_revisions = [revisions[row.id] for row in rows]
        return zip(*columns, row_revisions, [FORMAT_VERSION] * len(rows), *added_columns, strict=True)


class ParsedManifest(NamedTuple):
    rows: dict[str, Row]
    revisions: dict[str, int | None]
    """By ID, the number of the row's version: 0 in format version 1, and None if the cell is empty."""
    added_columns: list[str]
    """The names of the user-defined columns."""
    table: CsvTable


def parse_manifest(path: Path, content: bytes | None) -> ParsedManifest:
    """Parse `content`, which was read from `path`. None stands for a missing file."""
    if content is None:
        return ParsedManifest({}, {}, [], CsvTable(path, [], [], []))
    table = parse_table(path, content, (*_REQUIRED_COLUMNS, _VERSION_COLUMN), _STORED_COLUMNS)
    revisions = _parse_revisions(table)
    columns = {name: _parse_column(table, name) for name in COLUMNS}
    columns["decided_by"] = list(map(infer_decider, columns["status"], columns["verdict"], columns["decided_by"]))
    added_columns: dict[str, list[str]] = {}
    for name, cells in zip(table.header, table.columns, strict=True):
        if name not in _STORED_COLUMNS and (name or any(cells)):
            while name in added_columns:  # Cells are stored by column name, so a repeated name is made unique.
                name += " "
            added_columns[name] = cells
    row_ids, names = columns["id"], sorted(added_columns)
    extras = [
        tuple(item for item in zip(names, cells, strict=True) if item[1])
        for cells in zip(*(added_columns[name] for name in names), strict=True)
    ] or [()] * len(row_ids)
    rows = dict(zip(row_ids, map(Row._make, zip(*columns.values(), extras, strict=True)), strict=True))
    if len(rows) < len(row_ids) or not all(map(_ID_PATTERN.fullmatch, row_ids)):
        _raise_id_error(table, row_ids)
    return ParsedManifest(rows, dict(zip(row_ids, revisions, strict=True)), list(added_columns), table)


def _parse_revisions(table: CsvTable) -> list[int | None]:
    """Check each row's format version, and return its revision."""
    versions: list[Any] = table.convert_column(_VERSION_COLUMN, _parse_integer)
    if None in versions:
        cause = f"format_version is empty; set it to {FORMAT_VERSION}, or delete the row"
        raise table.make_error(versions.index(None), cause)
    check_format_version(table.path, max(versions, default=FORMAT_VERSION), FORMAT_VERSION)
    revisions = table.convert_column(REVISION_COLUMN, _parse_integer)
    return [
        0 if revision is None and version == 1 else revision
        for version, revision in zip(versions, revisions, strict=True)
    ]


def infer_decider(status: str, verdict: str, decided_by: str) -> str:
    """Return the `decided_by` value. A status that differs from the automatic verdict was edited manually."""
    if status != verdict:
        return "person"
    return "auto" if status == "review" else decided_by


def _raise_id_error(table: CsvTable, row_ids: list[str]) -> None:
    """Raise `UserError` for the first invalid or duplicate ID."""
    first_indices: dict[str, int] = {}
    for index, row_id in enumerate(row_ids):
        if not _ID_PATTERN.fullmatch(row_id):
            raise table.make_error(index, f"{row_id!r} is not a valid id; restore it, or delete the row")
        if (first_index := first_indices.setdefault(row_id, index)) != index:
            cause = f"id {row_id!r} is also in row {table.numbers[first_index]}; delete one of the two rows"
            raise table.make_error(index, cause)


def _parse_column(table: CsvTable, name: str) -> list[Any]:
    column_type = _SCHEMA[name]
    if isinstance(column_type, tuple):
        return table.convert_column(name, partial(_parse_choice, column_type))
    if column_type is str:
        return table.get_text_column(name)
    return table.convert_column(name, _parse_integer if column_type is int else _parse_float)


def _parse_choice(choices: tuple[str, ...], cell: str) -> str:
    if cell.lower() not in choices:
        raise ValueError("one of " + ", ".join(choice or "empty" for choice in choices))
    return cell.lower()


def _parse_float(cell: str, requirement: str = "a non-negative number") -> float | None:
    """Parse a number with a decimal point or comma. `requirement` is the message of the `ValueError`."""
    if not cell:
        return None
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        raise ValueError(requirement) from None
    if not math.isfinite(number) or number < 0:
        raise ValueError(requirement)
    return number


def _parse_integer(cell: str) -> int | None:
    if cell.isdecimal() and len(cell) <= _MAX_INTEGER_DIGITS:
        return int(cell)
    requirement = "a non-negative integer with no thousands separator"
    if (number := _parse_float(cell, requirement)) is None:
        return None
    is_ambiguous = len(cell) > 4 and cell[-4] in ",."  # "4,000" is 4 or 4000, depending on the locale.
    if is_ambiguous or not number.is_integer():
        raise ValueError(requirement)
    return int(number)
