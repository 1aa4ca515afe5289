"""Settings of `uhdm report` and the dataset exports."""

from dataclasses import dataclass
from pathlib import Path

from uhdm_tools.core.settings import REQUIRED, DatasetSettings, option
from uhdm_tools.publishing.licenses import normalize_license


@dataclass(frozen=True, kw_only=True)
class CardSettings(DatasetSettings):
    """The dataset card's metadata that is not in the manifest. The dataset remembers each value that is given."""

    name: str | None = option(None, "Title of the dataset. Default: the name of its directory.")
    license: str | None = option(None, "License of the dataset: a Hugging Face identifier such as cc-by-4.0.")
    credits: Path | None = option(
        None, "CSV with the columns source, author, license and url. Default: credits.csv in the dataset or sources/."
    )

    def check(self) -> None:
        if self.license:
            object.__setattr__(self, "license", normalize_license(self.license))


@dataclass(frozen=True, kw_only=True)
class ReportSettings(CardSettings):
    """The metadata and the output directory of the datasheet and the dataset card."""

    out: Path | None = option(None, "Output directory. Default: report/ in the dataset.")


@dataclass(frozen=True, kw_only=True)
class ExportSettings(CardSettings):
    """The settings that every dataset export has."""

    out: Path = option(REQUIRED, "Output directory: new, empty, or an earlier export to update.")


@dataclass(frozen=True, kw_only=True)
class UhdmExportSettings(ExportSettings):
    """The metadata and the output directory of an export in the official UHDM layout."""


@dataclass(frozen=True, kw_only=True)
class HuggingFaceExportSettings(ExportSettings):
    """The metadata and the output directory of an export for Hugging Face `datasets`."""


@dataclass(frozen=True, kw_only=True)
class PairedExportSettings(ExportSettings):
    """The metadata and the output directory of an export as lq/ and gt/ directories."""
