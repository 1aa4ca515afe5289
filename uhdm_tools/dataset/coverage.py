"""Which sources have a kept pair, have none, or have duplicate captures. Sources are identified by manifest path."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from uhdm_tools.dataset.align_state import list_known_sources
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.identical_sources import read_identical_sources
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.slideshow_log import read_displayed_sources


@dataclass(frozen=True)
class Coverage:
    source_count: int
    never_photographed: list[str]
    reshoot_sources: list[str]
    """Sources with no kept pair, except those that the slideshow has not reached yet."""
    duplicate_counts: dict[str, int]
    """By source, the number of kept pairs that repeat a combination of camera and screen."""


def measure_coverage(dataset: Dataset, rows: Collection[Row]) -> Coverage:
    """Compare `rows` with the sources on disk. Byte-identical sources count as one, under the first one's path."""
    sources = list_known_sources(dataset)
    displayed = read_displayed_sources(dataset)
    photographed = {row.source for row in rows}
    captures = [(row.source, row.camera, row.screen) for row in rows if row.is_kept and row.source]
    if originals := read_identical_sources(dataset):
        existing = set(sources)
        originals = {copy: original for copy, original in originals.items() if original in existing}
        sources = [source for source in sources if source not in originals]
        displayed = {originals.get(source, source) for source in displayed}
        photographed = {originals.get(source, source) for source in photographed}
        captures = [(originals.get(source, source), camera, screen) for source, camera, screen in captures]
    duplicate_counts: Counter[str] = Counter()
    for (source, _, _), count in Counter(captures).items():
        if count > 1:
            duplicate_counts[source] += count - 1
    covered = {source for source, _, _ in captures}
    uncovered = [source for source in sources if source not in covered]
    return Coverage(
        source_count=len(sources),
        never_photographed=[source for source in uncovered if source not in photographed],
        reshoot_sources=[
            source for source in uncovered if not displayed or source in displayed or source in photographed
        ],
        duplicate_counts=dict(duplicate_counts),
    )
