"""The result of `uhdm import`."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count, quote_shell_argument, replace_unprintable
from uhdm_tools.dataset.external_layouts import LAYOUT_TITLES
from uhdm_tools.dataset.manifest import SPLITS, Row
from uhdm_tools.importing.settings import ImportSettings

_MAX_LISTED_ITEMS = 10
_LIST_TITLES = {
    "unpaired": "Unpaired images",
    "damaged": "Corrupt pairs",
    "moved": "Pairs that followed their files into another split",
    "reassigned": "Pairs that are not in their published split",
    "leaks": "Sources in more than one split",
}


@dataclass(frozen=True)
class ImportSummary(Summary):
    """The state of an external dataset's pairs after a run."""

    layout: str
    rows: list[Row]
    """One per external pair, including those that failed."""
    unpaired: list[Path]
    leaks: list[str]
    """A description of each source that is in more than one split."""
    moved: list[str]
    """The photo and new split of each pair whose files have moved to another split's directory."""
    reassigned: list[str]
    """The photo and split of each pair whose split in the manifest is not the published one."""
    other_pair_count: int
    """The dataset's kept pairs that are not from this import."""
    settings: ImportSettings

    @property
    def pairs(self) -> list[Row]:
        """The rows that did not fail."""
        return [row for row in self.rows if row.has_pair]

    @property
    def exit_code(self) -> int:
        return 0 if self.pairs else 1

    def as_json(self) -> dict[str, Any]:
        """Return the output of `--json`."""
        pairs = self.pairs
        measured = [row for row in pairs if row.error_px is not None]
        splits = Counter(row.split for row in pairs)
        return {
            "layout": self.layout,
            "pairs": len(pairs),
            "splits": {split or "unassigned": splits[split] for split in (*SPLITS, "") if splits[split]},
            "measured": len(measured),
            "realigned": sum(row.realigned == "yes" for row in pairs),
            "median_error_before_px": _compute_median([row.error_before_px or row.error_px or 0 for row in measured]),
            "median_error_px": _compute_median([row.error_px or 0 for row in measured]),
            "unpaired": list(map(str, self.unpaired)),
            "damaged": [f"{row.capture}: {row.reason}" for row in self.rows if not row.has_pair],
            "leaks": self.leaks,
            "moved": self.moved,
            "reassigned": self.reassigned,
        }

    def describe(self) -> str:
        return "\n".join(map(replace_unprintable, self._iter_lines()))

    def get_next_command(self) -> str:
        settings, result = self.settings, self.as_json()
        if settings.realign or result["realigned"] or not result["measured"]:
            arguments = "report"
        else:
            gt_option = f" --gt {quote_shell_argument(settings.gt)}" if settings.gt else ""
            arguments = f"import {quote_shell_argument(settings.folder)}{gt_option} --realign"
        return replace_unprintable(settings.format_command(arguments))

    def _iter_lines(self) -> Iterator[str]:
        result = self.as_json()
        splits = "".join(f", {count} {split}" for split, count in result["splits"].items())
        imported = format_count(result["pairs"], "pair")
        yield f"Imported {imported} in place ({LAYOUT_TITLES[self.layout]} layout{splits})."
        if result["measured"]:
            yield f"Median misalignment as published: {result['median_error_before_px']:.2f} px (p95)."
        if result["realigned"]:
            realigned = format_count(result["realigned"], "pair")
            yield f"Realigned {realigned}. The median misalignment is now {result['median_error_px']:.2f} px."
            yield "Scores on the realigned dataset are not comparable with published ones."
        if unmeasured_count := result["pairs"] - result["measured"]:
            yield f"Left unchanged: {format_count(unmeasured_count, 'pair')} that cannot be measured."
        if self.other_pair_count:
            yield (
                f"The dataset also has {format_count(self.other_pair_count, 'other kept pair')}, and `train` and "
                "`export` use all of them. To separate them, import into a new --dataset, and here run `uhdm remove "
                "--recursive` on the imported directory."
            )
        for key, title in _LIST_TITLES.items():
            if items := result[key]:
                yield f"{title}: {len(items)}" + (" (--json lists all)" if len(items) > _MAX_LISTED_ITEMS else "")
                yield from (f"  {item}" for item in items[:_MAX_LISTED_ITEMS])
        if self.leaks:
            yield f"The published split is kept. `{self.settings.format_command('split')}` would remove this leakage."
        elif len(result["splits"].keys() - {"unassigned"}) > 1:
            yield "No source is in more than one split."


def _compute_median(values: list[float]) -> float | None:
    return round(statistics.median(values), 3) if values else None
