"""`uhdm report`: a PDF datasheet and a Markdown dataset card."""

from dataclasses import dataclass
from pathlib import Path

from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.publications import DEFAULT_REPORT_DIRECTORY, PDF_NAME
from uhdm_tools.publishing.card_options import apply_stored_card_options, store_card_options
from uhdm_tools.publishing.dataset_card import CARD_NAME, render_card_files
from uhdm_tools.publishing.datasheet import build_datasheet
from uhdm_tools.publishing.datasheet_pdf import render_pdf
from uhdm_tools.publishing.output_directory import check_output_path, open_output_directory
from uhdm_tools.publishing.settings import ReportSettings


@dataclass(frozen=True)
class ReportSummary(Summary):
    pdf_path: Path
    card_path: Path
    pair_count: int
    warnings: list[str]
    next_command: str

    def describe(self) -> str:
        pairs = format_count(self.pair_count, "pair")
        return "\n".join([f"Described {pairs} in {self.pdf_path} and {self.card_path}.", *self.warnings])

    def get_next_command(self) -> str:
        return self.next_command


def write_report(settings: ReportSettings) -> ReportSummary:
    """Write the datasheet and the dataset card: size, devices, alignment, rejections, split, credits and samples."""
    dataset = Dataset.open(settings.dataset)
    settings = apply_stored_card_options(dataset, settings)
    output_path = settings.out or settings.dataset / DEFAULT_REPORT_DIRECTORY
    check_output_path(dataset, output_path)
    datasheet = build_datasheet(dataset, settings)
    files = render_card_files(datasheet, {}) | {PDF_NAME: render_pdf(datasheet)}
    with open_output_directory(output_path, "report") as directory:
        directory.remove_stale_files((), list(files))
        store_card_options(dataset, settings, "report", output_path)
        for name, data in files.items():
            directory.write_file(name, data)
    return ReportSummary(
        pdf_path=output_path / PDF_NAME,
        card_path=output_path / CARD_NAME,
        pair_count=datasheet.pair_count,
        warnings=datasheet.warnings,
        next_command=settings.format_command("export huggingface --out DIRECTORY"),
    )
