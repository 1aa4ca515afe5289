"""`uhdm status`: the progress of a dataset. It reads no image, so it is fast enough to run during a capture session."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from uhdm_tools.auditing.settings import StatusSettings
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_text_table, replace_unprintable
from uhdm_tools.dataset.coverage import Coverage, measure_coverage
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import SPLITS, STATUSES, Row

_PROGRESS_BAR_WIDTH = 30
_MAX_LISTED_GROUPS = 12
_MAX_LISTED_SOURCES = 3
_MANUAL_REASON = "a person's decision"  # A key of "reasons" in the JSON output.


@dataclass(frozen=True)
class RowStatistics:
    """The status counts of a group of rows, and medians over its kept rows."""

    status_counts: dict[str, int]
    median_error_px: float | None
    median_moire_strength: float | None

    @property
    def row_count(self) -> int:
        return sum(self.status_counts.values())

    def as_json(self) -> dict[str, Any]:
        return {
            "statuses": self.status_counts,
            "error_px": self.median_error_px,
            "moire_strength": self.median_moire_strength,
        }


@dataclass(frozen=True)
class StatusSummary(Summary):
    overall: RowStatistics
    cameras: dict[str, RowStatistics]
    screens: dict[str, RowStatistics]
    reasons: dict[str, RowStatistics]
    """The rows that are not kept, by their `fault` column."""
    split_counts: dict[str, int]
    """The number of kept pairs in each split, and "unassigned"."""
    coverage: Coverage
    settings: StatusSettings

    def describe(self) -> str:
        kept_count, target_count = self.overall.status_counts["keep"], self.settings.target
        bar = "#" * min(_PROGRESS_BAR_WIDTH, _PROGRESS_BAR_WIDTH * kept_count // target_count)
        percent = 100 * kept_count // target_count
        progress = f"[{bar:.<{_PROGRESS_BAR_WIDTH}}] {kept_count:,} of {target_count:,} pairs kept ({percent}%)"
        return "\n".join([progress, "", *self._format_table(), "", *self._iter_notes()])

    def get_next_command(self) -> str:
        status_counts = self.overall.status_counts
        if status_counts["review"]:
            return self.settings.format_command("review")
        if status_counts["keep"]:
            return self.settings.format_command("train")
        return self.settings.format_command("review --web" if status_counts["failed"] else "show")

    def as_json(self) -> dict[str, Any]:
        return {
            "photos": self.overall.row_count,
            **self.overall.as_json(),
            "target": self.settings.target,
            "cameras": {name: group.as_json() for name, group in self.cameras.items()},
            "screens": {name: group.as_json() for name, group in self.screens.items()},
            "reasons": {name: group.as_json() for name, group in self.reasons.items()},
            "splits": self.split_counts,
            "sources": self.coverage.source_count,
            "never_photographed": self.coverage.never_photographed,
            "reshoot": self.coverage.reshoot_sources,
            "duplicates": self.coverage.duplicate_counts,
            "next": self.get_next_command(),
        }

    def _format_table(self) -> list[str]:
        rows = [["", "photos", *STATUSES, "error px", "moiré"], ["All photos", *_format_cells(self.overall)]]
        for title, groups in (("Camera", self.cameras), ("Screen", self.screens), ("Reason", self.reasons)):
            if groups:
                rows.append([title])
            for name, group in list(groups.items())[:_MAX_LISTED_GROUPS]:
                rows.append([f"  {replace_unprintable(name)}", *_format_cells(group)])
            if len(groups) > _MAX_LISTED_GROUPS:
                rows.append([f"  and {len(groups) - _MAX_LISTED_GROUPS:,} more"])
        return format_text_table(rows)

    def _iter_notes(self) -> Iterator[str]:
        coverage = self.coverage
        if any(self.split_counts[split] for split in SPLITS):
            yield "Split: " + ", ".join(f"{count:,} {split}" for split, count in self.split_counts.items() if count)
        if coverage.source_count:
            sources = coverage.never_photographed
            examples = _format_examples(sources)
            yield f"Sources never photographed: {len(sources):,} of {coverage.source_count:,}{examples}"
        if counts := coverage.duplicate_counts:
            yield f"Duplicate captures: {sum(counts.values()):,}{_format_examples(list(counts))}"
        if coverage.reshoot_sources:
            yield f"To reshoot: {len(coverage.reshoot_sources):,}{_format_examples(coverage.reshoot_sources)}"
            yield f"  Display them again with: {self.settings.format_command('show --reshoot')}"


def dataset_status(settings: StatusSettings) -> StatusSummary:
    """Count the dataset's photos by status, and list the sources that still need a photo. No file is modified."""
    dataset = Dataset.open(settings.dataset)
    rows = dataset.manifest.read_rows().values()
    split_counts = Counter(row.split for row in rows if row.is_kept)
    return StatusSummary(
        overall=_compute_statistics(rows),
        cameras=_compute_group_statistics(rows, "camera", "unknown"),
        screens=_compute_group_statistics(rows, "screen", "unknown"),
        reasons=_compute_group_statistics([row for row in rows if row.status != "keep"], "fault", _MANUAL_REASON),
        split_counts={split or "unassigned": split_counts[split] for split in (*SPLITS, "")},
        coverage=measure_coverage(dataset, rows),
        settings=settings,
    )


def _compute_group_statistics(rows: Iterable[Row], column: str, default_name: str) -> dict[str, RowStatistics]:
    """Return the statistics for each value of `column`, largest group first. Empty cells count as `default_name`."""
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, column) or default_name].append(row)
    names = sorted(groups, key=lambda name: (-len(groups[name]), name))
    return {name: _compute_statistics(groups[name]) for name in names}


def _compute_statistics(rows: Collection[Row]) -> RowStatistics:
    counts = Counter(map(attrgetter("status"), rows))
    kept_rows = [row for row in rows if row.status == "keep"]
    return RowStatistics(
        status_counts={status: counts[status] for status in STATUSES},
        median_error_px=_compute_median(kept_rows, "error_px"),
        median_moire_strength=_compute_median(kept_rows, "moire_strength"),
    )


def _compute_median(rows: list[Row], column: str) -> float | None:
    values = [value for value in map(attrgetter(column), rows) if value is not None]
    return round(statistics.median(values), 3) if values else None


def _format_cells(group: RowStatistics) -> list[str]:
    counts = [f"{count:,}" for count in (group.row_count, *group.status_counts.values())]
    medians = [
        "-" if value is None else f"{value:.2f}" for value in (group.median_error_px, group.median_moire_strength)
    ]
    return counts + medians


def _format_examples(sources: list[str]) -> str:
    """Return the first few file names in parentheses after a space, or an empty string."""
    names = [replace_unprintable(source.rpartition("/")[2]) for source in sources[:_MAX_LISTED_SOURCES]]
    if len(sources) > _MAX_LISTED_SOURCES:
        names.append("--json lists all")
    return f" ({', '.join(names)})" if names else ""
