"""Settings of `uhdm models`."""

from dataclasses import dataclass

from uhdm_tools.core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ModelsSettings(Settings):
    """Settings of `uhdm models`, which has no options."""
