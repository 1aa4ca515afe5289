"""The result of `uhdm align`."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from statistics import median
from typing import Any

from uhdm_tools.align.settings import AlignSettings
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count, replace_unprintable
from uhdm_tools.dataset.manifest import STATUSES, Row

_WEAK_MOIRE_STRENGTH = 3.0  # Noise alone gives about 2.
_MAX_PROGRESS_LINES = 20
_MAX_LISTED_ITEMS = 10


@dataclass(frozen=True)
class AlignSummary(Summary):
    """The state of the photos in `settings.captures` after a run."""

    settings: AlignSettings
    rows: list[Row]
    """One per photo, whether it was processed in this run or an earlier one."""
    processed_count: int
    skipped: Counter[str]
    """The number of ignored files, by category."""
    seconds: float
    redone_count: int = 0
    """The processed photos that already had a pair."""
    not_redone: dict[str, str] = field(default_factory=dict)
    """By photo path, why a finished pair could not be redone. It is unchanged."""
    changed_sources: list[str] = field(default_factory=list)
    """The sources whose image has changed since their pairs were made. Those pairs are unchanged."""
    missing_sources: list[str] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        """The number of photos with each status."""
        statuses = Counter(row.status for row in self.rows)
        return {status: statuses[status] for status in STATUSES}

    def as_json(self) -> dict[str, Any]:
        """Return the output of `--json`."""
        return {
            "photos": len(self.rows),
            "done_now": self.processed_count,
            "redone": self.redone_count,
            **self.counts,
            "faults": dict(Counter(row.fault for row in self.rows if row.fault)),
            "median_error_px": self._compute_kept_median("error_px"),
            "median_moire_strength": self._compute_kept_median("moire_strength"),
            "passed_over": dict(self.skipped),
            "not_redone": self.not_redone,
            "changed_sources": self.changed_sources,
            "missing_sources": self.missing_sources,
            "seconds": round(self.seconds, 2),
        }

    def describe(self) -> str:
        counts, photo_count = self.counts, len(self.rows)
        work = f"{self.processed_count} processed in {self.seconds:.1f} s"
        if photo_count > self.processed_count:
            work += f", {photo_count - self.processed_count} unchanged"
        statuses = f"{counts['keep']} kept, {counts['review']} to review, {counts['failed']} failed"
        if counts["drop"]:
            statuses += f", {counts['drop']} dropped"
        lines = [f"{format_count(photo_count, 'photo')} ({work}): {statuses}."]
        error_px, strength = self._compute_kept_median("error_px"), self._compute_kept_median("moire_strength")
        if error_px is not None and strength is not None:
            lines.append(
                f"Median of kept pairs: alignment error {error_px:.2f} px (p95), moiré strength {strength:.1f}."
            )
            if strength < _WEAK_MOIRE_STRENGTH:
                lines.append("The moiré is very weak: change the camera's distance, or improve its focus.")
        if faults := Counter(row.fault for row in self.rows if row.fault and row.status in ("review", "failed")):
            lines.append(f"Not kept: {_format_counter(faults)}.")
        if self.skipped:
            lines.append(f"Skipped: {_format_counter(self.skipped)}.")
        return "\n".join(map(replace_unprintable, [*lines, *self._describe_finished_pairs()]))

    def _describe_finished_pairs(self) -> Iterator[str]:
        if self.redone_count or (self.settings.describe_pair_options() and len(self.rows) > self.processed_count):
            yield f"Redone: {format_count(self.redone_count, 'finished pair')}."
        lists = {
            "Could not be redone, and left as they were": [
                f"{path}: {reason}" for path, reason in self.not_redone.items()
            ],
            "Sources changed since they were photographed (their pairs keep the old image)": self.changed_sources,
            "Sources missing (their pairs are untouched)": self.missing_sources,
        }
        for title, items in lists.items():
            if items:
                yield f"{title}: {len(items)}" + (" (--json lists all)" if len(items) > _MAX_LISTED_ITEMS else "")
                yield from (f"  {item}" for item in items[:_MAX_LISTED_ITEMS])

    def get_next_command(self) -> str:
        counts = self.counts
        return self.settings.format_command("review" if counts["review"] else "train" if counts["keep"] else "status")

    def describe_progress(self, row_ids: Collection[str]) -> str:
        """Return a line for each of `row_ids` and the running total, for `--watch`."""
        lines = [
            f"{PurePosixPath(row.capture).name}: {row.status}. "
            + (row.reason or f"Error {row.error_px} px, moiré strength {row.moire_strength}.")
            for row in self.rows
            if row.id in row_ids
        ]
        return "\n".join([*lines[-_MAX_PROGRESS_LINES:], f"Total: {self.counts['keep']} of {len(self.rows)} kept."])

    def _compute_kept_median(self, column: str) -> float | None:
        values = [value for row in self.rows if row.is_kept and (value := getattr(row, column)) is not None]
        return round(median(values), 2) if values else None


def _format_counter(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())
