"""Settings of `uhdm import`."""

from dataclasses import dataclass
from pathlib import Path

from uhdm_tools.core.settings import REQUIRED, DatasetSettings, option


@dataclass(frozen=True, kw_only=True)
class ImportSettings(DatasetSettings):
    """The external dataset that `import_dataset` reads, and whether to realign it."""

    folder: Path = option(
        REQUIRED, "Directory of the dataset as downloaded or, with --gt, of its moiré images.", positional=True
    )
    gt: Path | None = option(None, "Directory of ground truth images whose names match those in FOLDER.")
    realign: bool = option(False, "Write realigned ground truth into the dataset. The imported files are not modified.")
    workers: int | None = option(None, "Worker processes. Default: one per core, limited by free memory.", minimum=1)
