"""The manifest: exact round trips, spreadsheet dialects, and concurrent edits."""

import csv
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uhdm_tools import Dataset, Row, UserError
from uhdm_tools.dataset.manifest import COLUMNS, STATUSES, make_photo_id

TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")).map(str.strip)
ROWS = [
    Row("p1", "keep", verdict="keep", capture="é, (1).jpg", error_px=0.25, width=4032, camera="=1+1", split="train"),
    Row("p2", "review", 'Glare; at "top".', verdict="review", camera="-x"),
]


def write_rows(root, rows):
    """Add `rows` to the manifest in `root`, and return the manifest's path."""
    manifest = Dataset(root).manifest
    with manifest.edit() as stored_rows:
        stored_rows.update({row.id: row for row in rows})
    return manifest.path


def read_sorted_rows(root):
    return sorted(Dataset(root).manifest.read_rows().values())


def rewrite_csv(path, transform, **dialect):
    records = transform(list(csv.reader(io.StringIO(path.read_text(encoding="utf-8"), newline=""))))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **dialect).writerows(records)


def test_row_fields_match_the_stored_schema():
    assert Row._fields == (*COLUMNS, "extra")


@given(TEXTS, TEXTS, st.sampled_from(STATUSES), st.none() | st.floats(0, 1e6), st.none() | st.integers(0, 10**6))
def test_row_round_trips_and_no_cell_is_a_formula(camera, reason, status, error_px, width):
    row = Row("p1", status, reason, verdict=status, camera=camera, error_px=error_px, width=width)
    with tempfile.TemporaryDirectory() as root:
        path = write_rows(root, [row])
        assert read_sorted_rows(root) == [row]
        with path.open(encoding="utf-8", newline="") as file:
            assert not any(cell.startswith(tuple("=+-@")) for record in csv.reader(file) for cell in record)


@given(st.text("0123456789e", min_size=64, max_size=64))
def test_photo_id_never_parses_as_a_number(digest):
    with pytest.raises(ValueError):
        float(make_photo_id(digest))


@pytest.mark.parametrize(("error_px", "expected_error_px"), [(0.256, 0.26), (0.001, 0.01), (None, None)])
def test_measurements_are_rounded(error_px, expected_error_px):
    row = Row("p1").with_measurements(
        error_px=error_px, measurable_fraction=0.876, moire_strength=8.26, color_shift=3.14
    )
    assert (row.error_px, row.measured, row.moire_strength, row.colour_shift) == (expected_error_px, 0.88, 8.3, 3.1)


def test_failure_clears_the_pair_and_its_digests():
    row = ROWS[0]._replace(moire="a.png", gt="b.png").with_pair_digests("h1", "h2")
    assert (row.pair_hash, row.pair_digests) == ("h1-h2", ("h1", "h2"))
    row = row.with_failure("unreadable", "Truncated.")
    assert (row.status, row.verdict, row.fault, row.reason) == ("failed", "failed", "unreadable", "Truncated.")
    assert (row.moire, row.gt, row.pair_digests) == ("", "", ("", ""))


def test_european_spreadsheet_dialect_gives_the_same_rows(tmp_path):
    def localize_records(records):
        header, *body = ([cell.replace("0.25", "0,25").replace("keep", "Keep ") for cell in cells] for cells in records)
        return [header, [""] * len(header), *body[::-1], []]

    rewrite_csv(write_rows(tmp_path, ROWS), localize_records, delimiter=";")
    assert read_sorted_rows(tmp_path) == ROWS
    assert Dataset(tmp_path).dataframe().loc["p1", ["error_px", "camera"]].tolist() == [0.25, "=1+1"]


def test_pandas_round_trip_gives_the_same_rows(tmp_path):
    path = write_rows(tmp_path, ROWS)
    pd.read_csv(path).to_csv(path, index=False)
    assert read_sorted_rows(tmp_path) == ROWS


def test_edited_status_is_a_manual_decision_and_added_columns_are_preserved(tmp_path):
    notes = ["My note", "=A1", "naïve"]

    def edit_records(records):
        return [
            [note, row_id, status.replace("keep", "drop"), *cells]
            for note, (row_id, status, *cells) in zip(notes, records, strict=True)
        ]

    path = write_rows(tmp_path, ROWS)
    rewrite_csv(path, edit_records)
    Dataset(tmp_path).manifest.decide(["p2"], "keep")
    decisions = [(row.status, row.decided_by) for row in read_sorted_rows(tmp_path)]
    assert decisions == [("drop", "person"), ("keep", "person")]
    assert pd.read_csv(path)["My note"].tolist() == notes[1:]


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "message"),
    [
        (b"p2,review", b"p2,kepe", "row 3: status is 'kepe'"),
        (b"p2,", b"p1,", "row 3: id 'p1' is also in row 2"),
        (b"p2,", b"../p2,", "row 3: '../p2' is not a valid id"),
        (b"4032", b"4.032", "row 2: width is '4.032'"),
        (b"0.25", b"nan", "row 2: error_px is 'nan'"),
        ("é".encode(), b"\xe9", "row 2: .*UTF-8"),
        (b"status", b"state", "column .*status"),
        (b",2\r\n", b",3\r\n", "format_version 3"),
    ],
)
def test_invalid_manifest_is_reported_and_not_overwritten(tmp_path, old_bytes, new_bytes, message):
    path = write_rows(tmp_path, ROWS)
    invalid_content = path.read_bytes().replace(old_bytes, new_bytes)
    path.write_bytes(invalid_content)
    with pytest.raises(UserError, match=message):
        Dataset(tmp_path).manifest.decide(["p1"], "drop")
    assert path.read_bytes() == invalid_content


def test_long_manifest_preserves_row_order_and_reports_spreadsheet_row_numbers(tmp_path):
    rows = [Row(f"p{index}", camera=f"c{index % 7}", width=index) for index in range(300)]
    path = write_rows(tmp_path, rows)
    rewrite_csv(path, lambda records: [["A title"], *records[:200], [], *records[200:]])
    saved_content = path.read_bytes()
    assert list(Dataset(tmp_path).manifest.read_rows().values()) == rows
    path.write_bytes(saved_content.replace(b"p299,failed", b"p299,lost"))
    with pytest.raises(UserError, match="row 303: status is 'lost'"):
        read_sorted_rows(tmp_path)


def test_concurrent_edits_lose_no_row(tmp_path):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda index: write_rows(tmp_path, [Row(f"p{index}")]), range(16)))
    assert len(read_sorted_rows(tmp_path)) == 16


def test_example_manifest_in_the_repository_opens():
    rows = read_sorted_rows(Path(__file__).parents[2])
    assert {row.status for row in rows} == {"keep", "review"}
    assert not any(Path(row.capture).is_absolute() for row in rows)
