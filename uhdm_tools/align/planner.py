"""Select the photos that need processing.

A finished pair is redone only for an option that the user gives explicitly, or to rebuild its missing or corrupt files.
A photo without a confirmed source is searched again when the inputs of the search change.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from uhdm_tools.align.inventory import Inventory
from uhdm_tools.align.job import METHOD_VERSION, Capture, Task, has_uncertain_source, hash_repr
from uhdm_tools.align.settings import AlignSettings
from uhdm_tools.align.source_priors import SlideshowLog
from uhdm_tools.dataset.align_state import PairOptions, get_row_options
from uhdm_tools.dataset.digest_cache import DigestCache
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import read_record
from uhdm_tools.dataset.manifest import ROLES, Row

_SOURCE_MISSING_FAULT = "source-missing"  # Only release 0.1.0 wrote it.
# A lack of memory or an unmounted memory card is no evidence about a photo, so each run retries it.
TRANSIENT_FAULTS = ("crashed", "unreadable")
_NEIGHBOR_RADIUS = 9  # In the UHDM paper's protocol, the phone is moved every 10 photos.
# After a search from priors, the `inputs` column is the search key, this separator, and a digest of those priors.
_PRIORS_SEPARATOR = "n"
_PRIORS_DIGEST_LENGTH = 6


@dataclass
class Planner:
    """Compares the inventory with the manifest's rows."""

    settings: AlignSettings
    dataset: Dataset
    inventory: Inventory
    digests: DigestCache
    slideshow: SlideshowLog
    _camera_times: dict[str, float | None] = field(default_factory=dict)
    _sources_key: str = ""

    def __post_init__(self) -> None:
        self.set_searched_sources(self.inventory.source_path_by_hash)

    def set_searched_sources(self, source_hashes: Collection[str]) -> None:
        """Set the sources that a search covers. One that is unreadable now causes another search once it is read."""
        self._sources_key = hash_repr(sorted(source_hashes))

    def list_captures(self, rows: Mapping[str, Row]) -> list[Capture]:
        """Return the inventory's captures, with times on the slideshow's clock if there is a log.

        Each camera's clock offset is estimated from its photos that already have a source in `rows`.
        """
        if not self.slideshow.intervals:
            return self.inventory.captures
        matches_by_camera = defaultdict(list)
        for capture in self.inventory.captures:
            row = rows.get(capture.id)
            if row and row.source and (camera_time := self._read_camera_time(capture)) is not None:
                matches_by_camera[row.camera].append((row.source, camera_time))
        offsets = {camera: self.slideshow.estimate_clock_offset(items) for camera, items in matches_by_camera.items()}

        def add_capture_time(capture: Capture) -> Capture:
            if (camera_time := self._read_camera_time(capture)) is None:
                return capture
            row = rows.get(capture.id)
            return capture._replace(capture_time=camera_time - (offsets.get(row.camera, 0) if row else 0))

        return [add_capture_time(capture) for capture in self.inventory.captures]

    def _read_camera_time(self, capture: Capture) -> float | None:
        from uhdm_tools.imaging.errors import ImageReadError
        from uhdm_tools.imaging.read import read_metadata

        if capture.id not in self._camera_times:
            try:
                exif_time = read_metadata(self.dataset.path(capture.manifest_path)).capture_time
                self._camera_times[capture.id] = exif_time.timestamp() if exif_time else None
            except ImageReadError, OverflowError, OSError, ValueError:
                self._camera_times[capture.id] = None
        return self._camera_times[capture.id]

    def update_paths(self, capture: Capture, row: Row) -> Row:
        """Return `row` with the current paths of its photo and its source."""
        source_path = row.source
        if self.inventory.source_hash_by_path.get(source_path) != row.source_hash:
            source_path = self.inventory.source_path_by_hash.get(row.source_hash, source_path)
        if (capture.manifest_path, source_path) == (row.capture, row.source):
            return row
        return row._replace(capture=capture.manifest_path, source=source_path)

    def migrate_row(self, capture: Capture | None, row: Row, remembered: PairOptions) -> Row:
        """Return a version 1 pair's row with its options, and with the digests of its files if it has none."""
        if row.align_options or row.origin or not row.has_pair:
            return row
        if row.capture in self.inventory.output_paths and (row.status, row.decided_by) == ("keep", "auto"):
            reason = "The photo is an image that uhdm wrote, not a capture: drop the pair."
            row = row._replace(status="review", verdict="review", fault="copy", reason=reason)
        row = row._replace(align_options=get_row_options(row, remembered).format_cell())
        if not row.source_hash:
            row = row._replace(source_hash=self.inventory.source_hash_by_path.get(row.source, ""))
        if not row.pair_hash and len(file_digests := self.digests.get_digests([row.moire, row.gt])) == len(ROLES):
            row = row.with_pair_digests(*file_digests.values())
        if capture is None:
            return row
        return row._replace(
            inputs=self._compute_search_key(capture, row) + "".join(row.inputs.partition(_PRIORS_SEPARATOR)[1:])
        )

    def compute_inputs(self, task: Task, row: Row) -> str:
        """Return the `inputs` column for the `row` that `task` produced."""
        search_key = self._compute_search_key(task.capture, row)
        return search_key if task.neighbor_ids is None else search_key + self._compute_priors_key(task)

    def _compute_search_key(self, capture: Capture, row: Row) -> str:
        # A corrected orientation tag changes only the file's digest, and can let a failed photo succeed.
        photo_inputs = None if row.has_pair else (capture.paired_source_hash, capture.file_digest)
        return hash_repr((METHOD_VERSION, self._sources_key, photo_inputs))

    def _compute_priors_key(self, task: Task) -> str:
        capture_time = task.capture.capture_time
        priors = task.neighbor_ids, capture_time and self.slideshow.list_sources_near(capture_time)
        return _PRIORS_SEPARATOR + hash_repr(priors)[:_PRIORS_DIGEST_LENGTH]

    def plan_outdated(self, rows: Mapping[str, Row]) -> list[Task]:
        """Return tasks for the new photos, the failed ones that may now succeed, and the pairs to redo."""
        captures = self.list_captures(rows)
        corrupt_ids = self.find_corrupt_pairs(rows)
        tasks: list[Task | None] = []
        for capture in captures:
            if (row := rows.get(capture.id)) and row.has_pair:
                tasks.append(self._plan_finished_pair(capture, row, capture.id in corrupt_ids))
            elif row is None or row.fault in TRANSIENT_FAULTS or not self._has_current_key(capture, row):
                tasks.append(Task(capture))
        return [task for task in tasks if task is not None]

    def find_corrupt_pairs(self, rows: Mapping[str, Row]) -> set[str]:
        """Return the IDs of the inventory's pairs that have a missing or modified file."""
        paired_rows = list(self._iter_paired_rows(rows))
        file_digests = self.digests.get_digests(path for row in paired_rows for path in (row.moire, row.gt))
        return {
            row.id
            for row in paired_rows
            if row.pair_digests != (file_digests.get(row.moire), file_digests.get(row.gt))
            or not self.digests.get_stat_key(f"pairs/{row.id}.json")
        }

    def find_unavailable_sources(self, rows: Mapping[str, Row]) -> tuple[list[str], list[str]]:
        """Return the paths of the finished pairs' sources whose image has changed, and of those that are missing."""
        known_hashes = self.inventory.source_path_by_hash
        sources = {
            (row.source, row.source_hash) for row in self._iter_paired_rows(rows) if row.source_hash not in known_hashes
        }
        file_digests = self.digests.get_digests(path for path, _ in sources)
        changed_paths = {path for path, source_hash in sources if file_digests.get(path, source_hash) != source_hash}
        return sorted(changed_paths), sorted({path for path, _ in sources} - file_digests.keys())

    def _iter_paired_rows(self, rows: Mapping[str, Row]) -> Iterator[Row]:
        return (row for capture in self.inventory.captures if (row := rows.get(capture.id)) and row.has_pair)

    def _plan_finished_pair(self, capture: Capture, row: Row, is_corrupt: bool) -> Task | None:
        options = self.get_requested_options(capture, row)
        paired_hash = capture.paired_source_hash
        is_other_source = paired_hash not in (None, row.source_hash, self.inventory.source_hash_by_path.get(row.source))
        if self.settings.pairings and is_other_source:
            return Task(capture._replace(options=options))
        if row.source_hash not in self.inventory.source_path_by_hash:
            return None  # The photo shows an image that is no longer available.
        if is_corrupt or row.fault == _SOURCE_MISSING_FAULT or self.has_other_options(capture, row):
            return Task(capture._replace(options=options, paired_source_hash=None), known_source_hash=row.source_hash)
        is_undecided = row.decided_by == "auto" and paired_hash != row.source_hash
        if is_undecided and has_uncertain_source(row) and not self._has_current_key(capture, row):
            record = read_record(self.dataset, row.id)
            if not (record and record.is_manual):
                return Task(capture._replace(options=options, paired_source_hash=None))
        return None

    def get_requested_options(self, capture: Capture, row: Row) -> PairOptions:
        """Return the options of the row's pair, overridden by the explicit ones."""
        own_options = get_row_options(row, self.inventory.state.options)
        options = self.settings.override_options(own_options)
        if self.settings.screen and row.screen != self.settings.screen:  # The resolution is that of another screen.
            return options._replace(screen_resolution=own_options.screen_resolution)
        if self.settings.screen_resolution and not options.screen_resolution:
            screen = capture._replace(options=options).resolve_screen(row.source, self.slideshow)
            return options._replace(screen_resolution=screen.resolution)
        return options

    def has_other_options(self, capture: Capture, row: Row) -> bool:
        """Return whether an explicit option differs from that of the row's pair."""
        return self.get_requested_options(capture, row) != get_row_options(row, self.inventory.state.options)

    def _has_current_key(self, capture: Capture, row: Row) -> bool:
        return row.inputs.startswith(self._compute_search_key(capture, row))

    def plan_screen_resolutions(self, rows: Mapping[str, Row], new_ids: Collection[str]) -> list[Task]:
        """Return tasks for the pairs in `new_ids` whose resolution in the slideshow log was ambiguous at first."""
        return [
            Task(capture, known_source_hash=row.source_hash)
            for capture in self.list_captures(rows)
            if capture.id in new_ids and (row := rows.get(capture.id)) and row.has_pair
            if capture.resolve_screen(row.source, self.slideshow).resolution
            != get_row_options(row, capture.options).screen_resolution
        ]

    def plan_unmatched(self, rows: Mapping[str, Row]) -> list[Task]:
        """Return tasks for the photos without a source that have untried priors: neighbors' poses or logged sources."""
        captures = self.list_captures(rows)
        tasks = []
        for index, capture in enumerate(captures):
            row = rows.get(capture.id)
            if row is None or row.fault != "no-source":
                continue
            preceding = captures[max(0, index - _NEIGHBOR_RADIUS) : index][::-1]
            following = captures[index + 1 : index + 1 + _NEIGHBOR_RADIUS]
            neighbor_ids: list[str] = []
            for neighbors in (preceding, following):
                neighbor_ids += [other.id for other in neighbors if _is_pose_prior(rows.get(other.id), row.camera)][:1]
            task = Task(capture, neighbor_ids=tuple(neighbor_ids))
            capture_time = capture.capture_time
            has_priors = neighbor_ids or (capture_time is not None and self.slideshow.list_sources_near(capture_time))
            if has_priors and not row.inputs.endswith(self._compute_priors_key(task)):
                tasks.append(task)
        return tasks


def _is_pose_prior(row: Row | None, camera: str) -> bool:
    """Only a photo matched by content is a prior, so that results do not depend on the order of completion."""
    return row is not None and row.verdict == "keep" and row.camera == camera and _PRIORS_SEPARATOR not in row.inputs
