"""The spot check: a random sample of the automatically kept pairs, stored so that its tally survives a restart."""

import hashlib
import heapq
import json
from typing import NamedTuple

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_text
from uhdm_tools.core.format_version import check_format_version
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row

FORMAT_VERSION = 1
DEFAULT_SAMPLE_SIZE = 50


class SpotCheckTally(NamedTuple):
    sample_size: int
    checked_count: int
    dropped_count: int

    def describe(self) -> str:
        text = (
            f"Spot check: {self.checked_count:,} of {self.sample_size:,} checked, "
            f"{self.dropped_count:,} had been wrongly kept."
        )
        if 0 < self.checked_count == self.sample_size:
            text += " For more pairs, use another --seed or a larger --sample."
        return text


class SpotCheck:
    """The sample of one seed. `spot_check.json` stores `format_version`, and `samples`: the row IDs by seed.

    Args:
        sample_size: A stored sample is extended to this size, and never reduced. None accepts the stored size.
    """

    def __init__(self, dataset: Dataset, sample_size: int | None, seed: int) -> None:
        self._dataset = dataset
        self._path = dataset.root / "spot_check.json"
        self._sample_size = sample_size
        self._seed = seed
        self._row_ids: list[str] = []

    def list_rows(self) -> list[Row]:
        """Return the sample, including its decided rows. The first call selects or loads it."""
        self._row_ids = self._row_ids or self._select_row_ids()
        rows = self._dataset.manifest.read_rows()
        return [rows[row_id] for row_id in self._row_ids if row_id in rows]

    def count_decisions(self) -> SpotCheckTally | None:
        """Return the tally from the manifest, or None if this review has not used the sample."""
        if not self._row_ids:
            return None
        rows = self.list_rows()
        statuses = [row.status for row in rows if row.decided_by == "person"]
        return SpotCheckTally(len(rows), len(statuses), statuses.count("drop"))

    def _select_row_ids(self) -> list[str]:
        rows = self._dataset.manifest.read_rows()
        samples = self._read_samples()
        row_ids = [row_id for row_id in samples.get(str(self._seed), []) if row_id in rows]
        missing_count = (self._sample_size or len(row_ids) or DEFAULT_SAMPLE_SIZE) - len(row_ids)
        candidate_ids = {row.id for row in rows.values() if row.is_kept and row.decided_by == "auto"}
        if new_ids := heapq.nsmallest(missing_count, candidate_ids.difference(row_ids), key=self._compute_shuffle_key):
            row_ids += new_ids
            content = {"format_version": FORMAT_VERSION, "samples": samples | {str(self._seed): row_ids}}
            write_text(self._path, json.dumps(content) + "\n", durable=True)
        return row_ids

    def _read_samples(self) -> dict[str, list[str]]:
        try:
            content = json.loads(self._path.read_bytes())
            check_format_version(self._path, content["format_version"], FORMAT_VERSION)
            return dict(content["samples"])
        except FileNotFoundError:
            return {}
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{self._path} is corrupt: delete it to select a new spot-check sample.") from error

    def _compute_shuffle_key(self, row_id: str) -> bytes:
        return hashlib.sha256(f"{self._seed}:{row_id}".encode()).digest()
