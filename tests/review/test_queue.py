"""The queue's order, its groups, and the preconditions of answers and undo."""

import re
from pathlib import Path

import pytest

from tests.support.review import make_dataset, make_row, read_column, update_row
from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.geometry_record import GeometryRecord, write_record
from uhdm_tools.dataset.manifest_store import RowChangedError
from uhdm_tools.review.ordering import FAULTS_BY_SEVERITY
from uhdm_tools.review.queue import ReviewQueue

FLAGGED = ("h1", "review", "auto")


@pytest.fixture
def dataset(tmp_path):
    return make_dataset(tmp_path, [*map(make_row, "abc"), make_row("lost", "failed")], (16, 16))


def test_order_is_ambiguous_match_then_severity_then_error(tmp_path):
    rows = [
        make_row("blur", fault="blur", error_px=9.0),
        make_row("small_error", fault="misaligned", error_px=0.8),
        make_row("large_error", fault="misaligned", error_px=7.0),
        make_row("textureless", fault="unmeasurable"),
        make_row("mismatch", fault="mismatch", error_px=0.2),
        make_row("ambiguous", fault="unmeasurable", error_px=0.1),
    ]
    dataset = make_dataset(tmp_path, rows, with_images=False)
    write_record(dataset, "ambiguous", GeometryRecord(scores={"likeness": 0.2, "lead": 1.1}))
    row_ids = [row.id for row in ReviewQueue(dataset).list_rows("review")]
    assert row_ids == ["ambiguous", "mismatch", "textureless", "large_error", "small_error", "blur"]


def test_severity_order_has_only_documented_fault_codes():
    manual = (Path(__file__).parents[2] / "docs/alignment.md").read_text(encoding="utf-8")
    assert set(FAULTS_BY_SEVERITY) <= set(re.findall(r"^\| `([a-z-]+)` \| review", manual, re.MULTILINE))


def test_cause_needs_the_same_code_and_camera_and_an_overlapping_box_in_the_photo(tmp_path):
    columns_by_id = {
        "speck": {},
        "other_camera": {"camera": "B"},
        "other_code": {"fault": "glare"},
        "other_position": {"crop_x": 200},
        "enclosing_box": {"fault_box": "300 100 500 500"},
        "second_fault": {"reason": "Dust; it may be misaligned."},
        "full_frame": {"fault_box": "0 0 2000 1500"},
        "full_frame_again": {"fault_box": "0 0 2000 1500"},
        "speck_in_crop": {"fault_box": "305 200 16 16", "crop_x": 200, "crop_y": 50},
    }
    defaults = {"fault": "mismatch", "camera": "A", "fault_box": "500 240 40 40", "width": 2000, "height": 1500}
    rows = [make_row(row_id, **defaults | columns) for row_id, columns in columns_by_id.items()]
    queue = ReviewQueue(make_dataset(tmp_path, rows, with_images=False))
    ordered_rows = queue.list_rows("review")
    cause_ids = list(map(queue.order.get_cause_id, ordered_rows))
    assert [row.id for row in ordered_rows[:2]] == ["speck", "speck_in_crop"]
    assert cause_ids[0] == cause_ids[1]
    assert len(set(cause_ids)) == len(rows) - 1


@pytest.mark.parametrize("columns", [{"pair_hash": "h2"}, {"status": "drop", "decided_by": "person"}])
def test_bulk_answer_is_rejected_entirely_if_one_row_changed(dataset, columns):
    update_row(dataset, "b", **columns)
    statuses = read_column(dataset)
    with pytest.raises(RowChangedError):
        ReviewQueue(dataset).save_decision({"a": FLAGGED, "b": FLAGGED}, "keep")
    assert read_column(dataset) == statuses


def test_keep_needs_a_pair_and_both_its_files(dataset):
    with pytest.raises(UserError, match="no pair to keep"):
        ReviewQueue(dataset).save_decision({"lost": ("h1", "failed", "auto")}, "keep")
    dataset.path("pairs/b_gt.png").unlink()
    with pytest.raises(UserError, match=r"b_gt\.png is missing"):
        ReviewQueue(dataset).save_decision({"a": FLAGGED, "b": FLAGGED}, "keep")
    assert read_column(dataset)["a"] == "review"


def test_undo_skips_rows_that_changed_since_and_preserves_other_cells(dataset):
    answer = ReviewQueue(dataset).save_decision(dict.fromkeys("abc", FLAGGED), "keep")
    update_row(dataset, "a", status="drop")
    update_row(dataset, "b", split="test")
    assert [row.id for row in ReviewQueue(dataset).undo_answer(answer.id).rows] == ["b", "c"]
    assert [read_column(dataset)[row_id] for row_id in "abc"] == ["drop", "review", "review"]
    assert read_column(dataset, "split")["b"] == "test"


def test_undo_of_an_answer_that_changed_nothing_or_is_unknown_restores_no_other(dataset):
    queue = ReviewQueue(dataset)
    first_answer = queue.save_decision({"a": FLAGGED}, "drop")
    repeated_answer = queue.save_decision({"a": first_answer.rows[0].decision_state}, "drop")
    assert queue.undo_answer(repeated_answer.id).rows == []
    with pytest.raises(UserError, match="history"):
        queue.undo_answer(f"{first_answer.id.split()[0]} 2020-01-01T00:00:00+00:00")
    assert read_column(dataset)["a"] == "drop"
