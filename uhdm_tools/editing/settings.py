"""Settings of `uhdm history` and `uhdm remove`."""

from dataclasses import dataclass

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import REQUIRED, DatasetSettings, option

LAST_ENTRY = "last"


@dataclass(frozen=True, kw_only=True)
class HistorySettings(DatasetSettings):
    """What `show_history` lists or undoes. By default it lists the latest entries."""

    entry: int | None = option(None, "Show each change of this entry.", minimum=1)
    pair: str | None = option(None, "Show each change to the row with this id, photo or source.")
    undo: str | None = option(
        None, "Undo this entry, or with `last` the latest decision, split or edit. Later changes are preserved."
    )
    limit: int = option(20, "The number of entries to list.", minimum=1)

    def __post_init__(self) -> None:
        if type(self.undo) is int:
            object.__setattr__(self, "undo", str(self.undo))
        super().__post_init__()

    def check(self) -> None:
        if sum(value is not None for value in (self.entry, self.pair, self.undo)) > 1:
            raise UserError("--entry, --pair and --undo exclude each other: give one of them.")
        if self.undo not in (None, LAST_ENTRY) and not str(self.undo).isdecimal():
            raise UserError(f"--undo cannot be {self.undo!r}: give an entry's number from `uhdm history`, or `last`.")


@dataclass(frozen=True, kw_only=True)
class RemoveSettings(DatasetSettings):
    """The pairs that `remove_pairs` erases."""

    pairs: tuple[str, ...] = option(
        REQUIRED,
        "Row ids, or paths of photos, pair files or sources. A source selects all of its pairs.",
        positional=True,
    )
    recursive: bool = option(False, "Accept directories, and select every pair that has a file in them.")
