"""The base class of what a stage returns."""

from abc import ABC, abstractmethod
from typing import Any


class Summary(ABC):
    """The result of a stage. `str(summary)` is what the command prints."""

    @abstractmethod
    def describe(self) -> str:
        """Return the result as text, without the next command."""

    def get_next_command(self) -> str | None:
        """Return the command that the user would usually run next, if there is one."""
        return None

    @property
    def exit_code(self) -> int:
        """The command's exit status: 1 if part of the work failed."""
        return 0

    def as_json(self) -> dict[str, Any]:
        """Return what `--json` prints. Only stages that have that option implement it."""
        raise NotImplementedError

    def __str__(self) -> str:
        next_command = self.get_next_command()
        return f"{self.describe()}\nNext: {next_command}" if next_command else self.describe()
