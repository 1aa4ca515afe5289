"""Settings of `uhdm demo`."""

from dataclasses import dataclass
from pathlib import Path

from uhdm_tools.core.settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class DemoSettings(Settings):
    """Settings of `run_demo`."""

    out: Path = option(Path("demo"), "Output directory: new, empty, or that of an earlier demo.")
    pages: int = option(32, "Number of pages to generate and photograph.", minimum=6)
    steps: int = option(1000, "Number of training steps.", minimum=1)
    seed: int = option(0, "Random seed for the pages, the photos and the training.", minimum=0)
