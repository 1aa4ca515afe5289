"""The per-pair table of `uhdm eval --csv` and `uhdm benchmark`."""

from pathlib import Path

from uhdm_tools.core.csv_table import escape_formula, format_lines
from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_text
from uhdm_tools.evaluation.summary import PAIR_COLUMNS, EvalSummary, get_pair_cells

BYTE_ORDER_MARK = "\ufeff"  # Excel needs it to detect UTF-8.


def check_csv_path(path: Path) -> None:
    """Raise `UserError` if `path` exists and is not an earlier table from `write_csv`. Call it before scoring."""
    header_start = f"{BYTE_ORDER_MARK}{','.join(PAIR_COLUMNS)},input_".encode()
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(header_start)):
        raise UserError(f"{path} already exists and is not a table from `uhdm eval`: choose another --csv.")


def write_csv(path: Path, summary: EvalSummary) -> None:
    """Write `format_pair_scores` to `path`."""
    write_text(path, format_pair_scores(summary))


def format_pair_scores(summary: EvalSummary) -> str:
    """Return CSV text with one row per scored pair, and a `ROLE_METRIC` column for each score."""
    score_columns = [(role, metric) for role in summary.roles for metric in summary.metrics]
    score_names = (escape_formula(f"{role}_{metric}") for role, metric in score_columns)
    table = [[*PAIR_COLUMNS, *score_names, "protocol", "not_comparable"]]
    reasons = escape_formula("; ".join(summary.not_comparable))
    for pair, scores in summary.rows:
        pair_cells = map(escape_formula, get_pair_cells(pair))
        score_cells = (f"{scores[role][metric]:.6f}" for role, metric in score_columns)
        table.append([*pair_cells, *score_cells, summary.protocol, reasons])
    return BYTE_ORDER_MARK + "".join(format_lines(table))
