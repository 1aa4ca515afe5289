"""Settings of `uhdm status` and `uhdm verify`."""

from dataclasses import dataclass

from uhdm_tools.core.settings import DatasetSettings, option


@dataclass(frozen=True, kw_only=True)
class StatusSettings(DatasetSettings):
    """The dataset to summarize, and its target size."""

    target: int = option(5000, "Target number of kept pairs, for the progress bar.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class VerifySettings(DatasetSettings):
    """The dataset to verify."""
