"""Settings of `uhdm merge`."""

from dataclasses import dataclass
from pathlib import Path

from uhdm_tools.core.settings import REQUIRED, DatasetSettings, option


@dataclass(frozen=True, kw_only=True)
class MergeSettings(DatasetSettings):
    """The dataset that `merge_datasets` adds to `dataset`."""

    other: Path = option(REQUIRED, "Directory of the dataset to add. Its files are copied.", positional=True)
