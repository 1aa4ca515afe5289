"""The rows to review, and the answers to them. Each answer is one entry in the dataset's history."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.undo import UndoResult, undo_entry
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.review.ordering import QueueOrder
from uhdm_tools.review.spot_check import SpotCheck

Decision = Literal["keep", "drop"]
DecisionState = tuple[str, str, str]
"""A `Row.decision_state`."""


class Answer(NamedTuple):
    id: str
    """The argument of `ReviewQueue.undo_answer`, valid across restarts. Empty if the answer changed nothing."""
    rows: list[Row]
    """The rows that were answered, as saved."""


class ReviewQueue:
    """The review of one dataset. `sample_size` and `seed` are those of `SpotCheck`."""

    def __init__(self, dataset: Dataset, sample_size: int | None = None, seed: int = 0) -> None:
        self.dataset = dataset
        self.order = QueueOrder(dataset)
        self.spot_check = SpotCheck(dataset, sample_size, seed)
        self._decisions_by_answer: dict[str, dict[str, Decision]] = {}

    def list_rows(self, status: str) -> list[Row]:
        """Return the rows that have `status`, in review order."""
        return self.order.sort_rows(row for row in self.dataset.manifest.read_rows().values() if row.status == status)

    def find_rows(self, row_ids: Iterable[str]) -> list[Row]:
        """Return those of `row_ids` that are in the manifest."""
        rows = self.dataset.manifest.read_rows()
        return [rows[row_id] for row_id in row_ids if row_id in rows]

    def save_decision(self, displayed_states: Mapping[str, DecisionState], decision: Decision) -> Answer:
        """Apply `decision` to all the rows in `displayed_states`, which is keyed by row ID, or to none.

        Raises:
            RowChangedError: A row is no longer in its displayed state.
            UserError: `decision` is "keep", and a row has no pair or a missing file.
        """
        if decision == "keep":
            for row in self.find_rows(displayed_states):
                if row.decision_state == displayed_states[row.id]:
                    self._check_pair_files(row)
        entry_id = self.dataset.manifest.decide(displayed_states, decision, expected=displayed_states, command="review")
        answer = Answer(self._make_answer_id(entry_id), self.find_rows(displayed_states))
        if answer.id:
            self._decisions_by_answer[answer.id] = dict.fromkeys(displayed_states, decision)
        return answer

    def save_rescue(
        self, row_id: str, state: DecisionState, source: Path, photo_points: np.ndarray, source_points: np.ndarray
    ) -> Answer:
        """Replace the row's pair by manual registration. The arguments are as in `register_manually`."""
        from uhdm_tools.align.manual_registration import register_manually  # Deferred: it imports all quality checks.

        row, entry_id = register_manually(self.dataset, row_id, source, photo_points, source_points, state)
        return Answer(self._make_answer_id(entry_id), [row])

    def undo_answer(self, answer_id: str) -> UndoResult:
        """Restore the rows that are still as the answer left them."""
        if not answer_id:
            return UndoResult(None, [], [])
        number = answer_id.partition(" ")[0]
        if not number.isdecimal() or self._make_answer_id(int(number)) != answer_id:
            raise UserError("That answer is not in this dataset's history.")
        result = undo_entry(self.dataset, int(number), "review: undo")
        self._decisions_by_answer.pop(answer_id, None)
        return result

    def count_decisions(self) -> Counter[str]:
        """Return the number of rows that this review kept and dropped, by each row's last decision."""
        last_decisions: dict[str, Decision] = {}
        for decisions in self._decisions_by_answer.values():
            last_decisions |= decisions
        return Counter(last_decisions.values())

    def _make_answer_id(self, entry_id: int | None) -> str:
        # The time distinguishes an entry from one of the same number in another dataset, served on the same port.
        entry = None if entry_id is None else self.dataset.manifest.history.get_entry(entry_id)
        return f"{entry.id} {entry.time}" if entry else ""

    def _check_pair_files(self, row: Row) -> None:
        if not row.has_pair:
            raise UserError(f"{row.capture} has no pair to keep: rescue it in `uhdm review --web`, or drop it.")
        for manifest_path in (row.moire, row.gt):
            if not self.dataset.path(manifest_path).is_file():
                raise UserError(f"Cannot keep {row.id}, because {manifest_path} is missing: run `uhdm verify`.")
