"""`uhdm eval`: score the unprocessed input, a model or a directory of outputs, and compare it with others."""

from torch import nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.evaluation.csv_export import check_csv_path, write_csv
from uhdm_tools.evaluation.methods import MethodSource
from uhdm_tools.evaluation.scoring import Scorer
from uhdm_tools.evaluation.settings import EvalSettings
from uhdm_tools.evaluation.summary import OUTPUT_ROLE, EvalSummary


def evaluate(settings: EvalSettings) -> EvalSummary:
    """Score one split. A pair that any method cannot score is skipped for all methods, and listed."""
    if settings.csv:
        check_csv_path(settings.csv)
    if settings.outputs and not settings.outputs.is_dir():
        raise UserError(f"--outputs {settings.outputs} is not a directory: check the path, or use --checkpoint.")
    if settings.checkpoint and settings.checkpoint.is_dir() and not (settings.checkpoint / "last.pt").is_file():
        raise UserError(f"--checkpoint {settings.checkpoint} is a directory: name a file in it, or use --outputs.")
    sources: dict[str, MethodSource] = {}
    if path := settings.checkpoint or settings.outputs:
        sources[OUTPUT_ROLE] = path
    elif isinstance(settings.model, nn.Module):
        sources[OUTPUT_ROLE] = settings.model
    for number, path in enumerate(settings.against, 1):
        sources["against" if number == 1 else f"against{number}"] = path
    summary = Scorer(settings, sources).score_pairs()
    if settings.csv:
        summary.csv = settings.csv
        write_csv(settings.csv, summary)
    return summary
