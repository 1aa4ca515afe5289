"""`uhdm benchmark`: score any number of methods, measure their cost, and write a paper's tables and figures."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import hash_file, write_bytes
from uhdm_tools.core.progress import create_progress_bar
from uhdm_tools.dataset.directory import Dataset, is_managed_path
from uhdm_tools.dataset.journal import Journal, JournalEntry
from uhdm_tools.evaluation.benchmark_summary import BenchmarkSummary
from uhdm_tools.evaluation.cost import Cost, count_parameters, describe_device, measure_cost
from uhdm_tools.evaluation.csv_export import format_pair_scores
from uhdm_tools.evaluation.figures import (
    FIGURE_FORMATS,
    CropSample,
    encode_figure,
    plot_crops,
    plot_quality_against_cost,
)
from uhdm_tools.evaluation.markup import format_latex, format_markdown
from uhdm_tools.evaluation.published import list_published_results
from uhdm_tools.evaluation.scoring import Scorer
from uhdm_tools.evaluation.settings import BenchmarkSettings
from uhdm_tools.evaluation.summary import EvalSummary
from uhdm_tools.loading.pairs import PairFiles, read_test_pair
from uhdm_tools.models.bundled import resolve_checkpoint_path
from uhdm_tools.models.catalog import get_model_name
from uhdm_tools.runtime.device import get_precision_name, select_dtype

_DEFAULT_SAMPLE_COUNT = 4
_FILE_NAMES = (
    *("table.md", "table.tex", "table.csv", "per_pair.csv"),
    *(f"{stem}.{suffix}" for stem in ("crops", "quality_cost") for suffix in FIGURE_FORMATS),
)


def run_benchmark(settings: BenchmarkSettings) -> BenchmarkSummary:
    """Compare the methods on one split. Only the unmodified files of an earlier benchmark are replaced."""
    sources = settings.parse_methods()
    for name, source in sources.items():
        if isinstance(source, Path) and not resolve_checkpoint_path(source).exists():
            raise UserError(f"The method {name} is {source}, which does not exist: check the path.")
    if is_managed_path(Dataset(settings.dataset), settings.out):
        raise UserError(f"--out {settings.out} is reserved for the dataset's own files: choose another directory.")
    _check_output_directory(settings.out)
    scorer = Scorer(settings, sources)
    samples = {}
    for pair in _select_sample_pairs(scorer.pairs, settings.sample):
        with suppress(UserError):  # Scoring reports an unreadable pair.
            samples[pair.name] = CropSample.from_pair(pair)
    settings.out.mkdir(parents=True, exist_ok=True)

    def store_crop(pair: PairFiles, role: str, output: np.ndarray) -> None:
        if sample := samples.get(pair.name):
            sample.crops[role] = sample.region.crop(output).copy()

    scores = scorer.score_pairs(store_crop)
    summary = _measure_costs(scorer, scores, settings.out)
    model_names = [get_model_name(method.restorer.model) for method in scorer.methods.values() if method.restorer]
    summary.published = list_published_results(scores, model_names)
    scored_samples = [sample for name, sample in samples.items() if name not in scores.failed]
    summary.files = _write_files(settings.out, _render_files(summary, scored_samples))
    return summary


def _select_sample_pairs(pairs: Sequence[PairFiles], names: Sequence[str]) -> list[PairFiles]:
    """Return the pairs with `names`, or else evenly spaced pairs."""
    if not names:
        count = min(_DEFAULT_SAMPLE_COUNT, len(pairs))
        return [pairs[(2 * index + 1) * len(pairs) // (2 * count)] for index in range(count)]
    selected = []
    for name in names:
        matches = [pair for pair in pairs if name in (pair.name, pair.moire.name, pair.moire.stem)]
        if len(matches) != 1:
            example = (matches or pairs)[0].name
            raise UserError(f"--sample {name} matches {len(matches)} scored pairs: name one, such as {example}.")
        selected += matches
    return selected


def _measure_costs(scorer: Scorer, scores: EvalSummary, output_directory: Path) -> BenchmarkSummary:
    """Return a summary with each network's cost on the scored pair of median area."""
    pairs = sorted((row.pair for row in scores.rows), key=lambda pair: np.prod(scores.scored_sizes[pair.name]))
    pair = pairs[len(pairs) // 2]
    precision = get_precision_name(select_dtype(scorer.settings.precision, scorer.device))
    hardware = describe_device(scorer.device)
    summary = BenchmarkSummary(output_directory, scores, scores.scored_sizes[pair.name], hardware, precision)
    photo, _ = read_test_pair(pair)
    restorers = {name: method.restorer for name, method in scorer.methods.items() if method.restorer}
    for name, restorer in create_progress_bar("Measuring cost", restorers.items(), unit="network"):
        try:
            summary.costs[name] = measure_cost(restorer, photo)
        except UserError as error:  # Insufficient memory must not discard hours of scoring.
            summary.costs[name] = Cost(count_parameters(restorer))
            summary.cost_failures[name] = str(error)
    return summary


def _render_files(summary: BenchmarkSummary, samples: Sequence[CropSample]) -> dict[str, bytes]:
    tables, notes = summary.make_tables(), summary.list_notes()
    texts = {
        "table.md": format_markdown(tables, notes),
        "table.tex": format_latex(tables, notes),
        "table.csv": summary.format_csv(),
        "per_pair.csv": format_pair_scores(summary.scores),
    }
    contents = {name: text.encode(errors="replace") for name, text in texts.items()}
    figures = {"crops": plot_crops(samples, summary.scores)} if samples else {}
    figures["quality_cost"] = plot_quality_against_cost(summary)
    for stem, figure in figures.items():
        contents |= {f"{stem}.{suffix}": encode_figure(figure, suffix) for suffix in FIGURE_FORMATS}
    return contents


def _check_output_directory(directory: Path) -> None:
    """Raise `UserError` if writing would replace a file that a benchmark did not write, or that was edited since."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"--out {directory} is a file: choose a directory.")
    entries = Journal(directory, "benchmark").read_entries()
    for name in _FILE_NAMES:
        path = directory / name
        if path.exists() and hash_file(path) not in {entry.digest for entry in entries.get(name, ())}:
            cause = "was modified after it was written" if name in entries else "is not from an earlier benchmark"
            raise UserError(f"{path} {cause}: move it, or choose another --out.")


def _write_files(directory: Path, contents: Mapping[str, bytes]) -> list[Path]:
    """Write `contents`, by file name, and delete the other files of an earlier benchmark."""
    _check_output_directory(directory)  # Again, because scoring can take hours.
    journal = Journal(directory, "benchmark")
    entries = {name: JournalEntry(hashlib.sha256(data).hexdigest(), "") for name, data in contents.items()}
    for name in _FILE_NAMES:
        if name in contents:
            journal.append_entry(name, entries[name])
            write_bytes(directory / name, contents[name])
        else:
            (directory / name).unlink(missing_ok=True)
    journal.rewrite_entries(entries)
    return [directory / name for name in contents]
