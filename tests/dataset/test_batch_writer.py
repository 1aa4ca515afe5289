"""`BatchWriter`, with a mock clock."""

from types import SimpleNamespace

import pytest

from uhdm_tools import Dataset, Row
from uhdm_tools.dataset import batch_writer
from uhdm_tools.dataset.batch_writer import BatchWriter


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(batch_writer, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def test_rows_are_saved_periodically_and_after_an_exception(tmp_path, clock):
    dataset = Dataset(tmp_path)
    saved_ids = []
    with pytest.raises(KeyboardInterrupt), BatchWriter(dataset, "align") as writer:
        for row_id, clock.seconds in (("p1", 1), ("p2", 3), ("p3", 4)):
            writer.add_row(Row(row_id))
            saved_ids.append(list(dataset.manifest.read_rows()))
        raise KeyboardInterrupt
    assert saved_ids == [[], ["p1", "p2"], ["p1", "p2"]]
    assert list(dataset.manifest.read_rows()) == ["p1", "p2", "p3"]


def test_interval_grows_with_the_flush_duration(tmp_path, clock):
    dataset = Dataset(tmp_path)

    def advance_clock(row):
        clock.seconds += 1

    with BatchWriter(dataset, "align", on_saved=advance_clock) as writer:
        for row_id, clock.seconds, expected_count in (("p1", 3, 1), ("p2", 23, 1), ("p3", 25, 3)):
            writer.add_row(Row(row_id))
            assert len(dataset.manifest.read_rows()) == expected_count


@pytest.mark.parametrize("fault", ["unreadable", "crashed"])
def test_transient_failure_preserves_the_pair_and_its_decision(tmp_path, fault):
    dataset = Dataset(tmp_path)
    row = Row("p1", moire="pairs/p1_moire.png", gt="pairs/p1_gt.png", verdict="review").with_decision("keep")
    dataset.pairs_dir.mkdir()
    dataset.path(row.gt).touch()
    with BatchWriter(dataset, "align") as writer:
        writer.add_row(row)
    with BatchWriter(dataset, "align") as writer:
        writer.add_row(Row("p1").with_failure(fault, "Reason."))
    assert dataset.manifest.read_rows() == {"p1": row}
    assert dataset.path(row.gt).exists()
