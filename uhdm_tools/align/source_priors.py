"""Evidence of a photo's source other than its pixels: the `--pairings` file and the slideshow log."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from uhdm_tools.core.csv_table import read_table, split_path_cell
from uhdm_tools.dataset.slideshow_log import DisplayInterval

_CLOCK_TOLERANCE_SECONDS = 10
_MAX_GAP_SECONDS = 120  # Between a photo and a display interval that it may show.
_EXIF_RESOLUTION_SECONDS = 1
_PRECEDING_INTERVAL_COUNT = 6
_FOLLOWING_INTERVAL_COUNT = 3
_MAX_PRIOR_SOURCES = 3

type _PathsBySuffix = dict[tuple[str, ...], list[Path]]


def read_pairings(csv_path: Path, photo_paths: Sequence[Path], source_paths: Sequence[Path]) -> dict[Path, Path]:
    """Return the source of each listed photo. A cell is a path, or a path suffix that matches exactly one file."""
    table = read_table(csv_path, ("photo", "source"))
    photos_by_suffix, sources_by_suffix = _index_by_suffix(photo_paths), _index_by_suffix(source_paths)

    def resolve_cell(row_index: int, cell: str, paths_by_suffix: _PathsBySuffix, option_name: str) -> Path:
        absolute_parts = split_path_cell((csv_path.parent / cell).absolute().as_posix())
        matches = paths_by_suffix.get(absolute_parts) or paths_by_suffix.get(split_path_cell(cell), [])
        if not matches:
            raise table.make_error(row_index, f"{cell!r} is not in {option_name}; correct it")
        if len(matches) > 1:
            raise table.make_error(row_index, f"{cell!r} matches {matches[0]} and {matches[1]}; add its directory")
        return matches[0]

    pairings: dict[Path, Path] = {}
    cells = zip(table.get_text_column("photo"), table.get_text_column("source"), strict=True)
    for row_index, (photo_cell, source_cell) in enumerate(cells):
        if not source_cell:
            continue
        source_path = resolve_cell(row_index, source_cell, sources_by_suffix, "--sources")
        photo_path = resolve_cell(row_index, photo_cell, photos_by_suffix, "--captures")
        if pairings.setdefault(photo_path, source_path) != source_path:
            cause = f"{photo_cell!r} is already paired with another source; delete one of the rows"
            raise table.make_error(row_index, cause)
    return pairings


def _index_by_suffix(paths: Iterable[Path]) -> _PathsBySuffix:
    paths_by_suffix = defaultdict(list)
    for path in paths:
        parts = split_path_cell(path.absolute().as_posix())
        for start in range(len(parts)):
            paths_by_suffix[parts[start:]].append(path)
    return paths_by_suffix


class SlideshowLog:
    """Display intervals, sorted by start time, with lookup by source and by time.

    Times are seconds since the epoch on the computer's clock. Subtract `estimate_clock_offset` from a camera's time.
    """

    def __init__(self, intervals: Sequence[DisplayInterval]) -> None:
        self.intervals = intervals
        self._start_times = [interval.start for interval in intervals]
        self._intervals_by_source = defaultdict(list)
        for interval in intervals:
            self._intervals_by_source[interval.source].append(interval)

    def estimate_clock_offset(self, matches: Iterable[tuple[str, float]]) -> float:
        """Return the seconds by which a camera's clock is ahead, from (source path, camera time) of matched photos.

        A source can be displayed several times, so this is the median of the densest cluster of candidate offsets.
        """
        offsets = sorted(
            camera_time - min((interval.start + interval.end) / 2, interval.start + _CLOCK_TOLERANCE_SECONDS)
            for source_path, camera_time in matches
            for interval in self._intervals_by_source.get(source_path, ())
        )
        if not offsets:
            return 0.0
        cluster_ends = [bisect_left(offsets, offset + _CLOCK_TOLERANCE_SECONDS) for offset in offsets]
        start = max(range(len(offsets)), key=lambda index: (cluster_ends[index] - index, -abs(offsets[index])))
        return round(offsets[(start + cluster_ends[start]) // 2])

    def list_sources_near(self, time: float) -> list[str]:
        """Return the manifest paths of the sources that were displayed near `time`, nearest first."""
        index = bisect_left(self._start_times, time)
        intervals = self.intervals[max(0, index - _PRECEDING_INTERVAL_COUNT) : index + _FOLLOWING_INTERVAL_COUNT]
        intervals = sorted(intervals, key=lambda interval: _measure_gap(interval, time))
        sources = (interval.source for interval in intervals if _measure_gap(interval, time) < _MAX_GAP_SECONDS)
        return list(dict.fromkeys(sources))[:_MAX_PRIOR_SOURCES]

    def find_interval(self, source_path: str, time: float | None, screen: str) -> DisplayInterval | None:
        """Return the interval in which a photo of `source_path` was taken, or None if its screen is ambiguous."""
        intervals = self._intervals_by_source.get(source_path, [])
        intervals = [interval for interval in intervals if interval.screen == screen] or intervals
        if time is not None:
            min_gap = min((_measure_gap(interval, time) for interval in intervals), default=0)
            if min_gap < _MAX_GAP_SECONDS:
                max_gap = min_gap + _EXIF_RESOLUTION_SECONDS
                intervals = [interval for interval in intervals if _measure_gap(interval, time) <= max_gap]
        screens = {(interval.screen_label, interval.resolution) for interval in intervals}
        return intervals[0] if len(screens) == 1 else None


def _measure_gap(interval: DisplayInterval, time: float) -> float:
    """Return the seconds between `time` and `interval`, or 0 if it is inside."""
    return max(interval.start - time, time - interval.end, 0)
