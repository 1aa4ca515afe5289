"""Random sequences of commands, option changes, file edits, outdated spreadsheet saves and kills.

Registration is the stand-in of `stub_alignment`; everything that stores data is real. For a long run, set
UHDM_STATE_MACHINE_RUNS to the number of sequences.
"""

import os
import shutil
import sqlite3
import tempfile
from contextlib import suppress
from copy import deepcopy
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, event, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.support.stub_alignment import StubSession, install_stubs
from tests.support.synthetic_datasets import with_current_digests
from uhdm_tools import (
    HistorySettings,
    RemoveSettings,
    SplitSettings,
    UserError,
    remove_pairs,
    show_history,
    split_dataset,
)

SEQUENCE_COUNT = int(os.environ.get("UHDM_STATE_MACHINE_RUNS", "8"))
STEP_COUNT = 30
SOURCE_COUNT = 5
SOURCES = st.integers(0, SOURCE_COUNT - 1)
INDICES = st.integers(0, 11)
STATUSES = st.sampled_from(["keep", "drop"])
KILL_POINTS = st.none() | st.integers(1, 40)
ALIGN_OPTIONS = st.sampled_from(
    [
        {},
        {"gt_colours": "camera"},
        {"gt_colours": "source", "screen_resolution": "640x360"},
        {"gt_format": "jpeg", "screen": "A"},
        {"gt_format": "png"},
        {"method": "homography"},
        {"method": "refined"},
    ]
)
SPLIT_OPTIONS = st.sampled_from([{}, {"test": 2}, {"test": 1, "seed": 1}, {"test": 3}, {"fresh": True, "seed": 2}])
WRITING_FUNCTIONS = [(os, "replace"), (os, "rename"), (os, "unlink"), (os, "symlink"), (sqlite3, "connect")]


class Killed(BaseException):
    """Raised by every write from the kill point on, so that no cleanup handler has an effect."""


def run_until_killed(command, kill_point):
    """Call `command`, stopping it at its `kill_point`-th write. Return whether it finished."""
    write_numbers = count(1)

    def wrap_function(function):
        def call_or_raise(path, *arguments, **options):
            if not str(path).endswith(".lock") and next(write_numbers) >= kill_point:
                raise Killed
            return function(path, *arguments, **options)

        return call_or_raise

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for module, name in WRITING_FUNCTIONS if kill_point else []:
            patch.setattr(module, name, wrap_function(getattr(module, name)))
        command()
        return True
    event("killed")
    return False


def get_source_index(row):
    """Return the source that the photo really shows, which its file name records."""
    return int(Path(row.capture).name.partition("-")[0])


class DatasetMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.session = StubSession(Path(tempfile.mkdtemp()).resolve())
        self.root = self.session.dataset.root
        self.shots = [(index, 0) for index in range(SOURCE_COUNT)]
        for index, _ in self.shots:
            self.session.write_source(index)
            self.session.write_photo(index)
        self.session.align()
        self.serial_numbers = count(1)
        self.decisions = {}
        """The (status, reason) that the user has set, by ID."""
        self.pairs = {}
        """The last seen row of each finished pair."""
        self.trained_sources = set()
        self.removed_ids = set()
        self.may_be_redone = False
        self.was_align_killed = False
        self.spreadsheet = self.session.read_spreadsheet()
        self.saved_statuses = set()

    def teardown(self):
        shutil.rmtree(self.session.root)

    def read_rows(self):
        return self.session.dataset.manifest.read_rows()

    def select_pair(self, index):
        return list(self.pairs.values())[index % len(self.pairs)]

    def run_command(self, command, kill_point):
        """Run `command`. If it is not killed, assert that running it again changes nothing."""
        if not run_until_killed(command, kill_point):
            return False
        snapshot = self.session.snapshot_files()
        command()
        changed_items = snapshot.items() ^ self.session.snapshot_files().items()
        assert not {path for path, _ in changed_items}
        return True

    @rule(source=SOURCES)
    def take_photo(self, source):
        self.shots.append((source, next(self.serial_numbers)))
        self.session.write_photo(*self.shots[-1])

    @rule()
    def edit_photo_metadata(self):
        for shot in self.shots:
            self.session.write_photo(*shot, artist=str(next(self.serial_numbers)))

    @rule(source=SOURCES, change=st.sampled_from([{"gain": 0.9}, {"seed": 99}, None, {}, {}]))
    def edit_source(self, source, change):
        """Darken, overwrite, delete or restore a source. Source 0 is never deleted, since `align` needs one."""
        if change is None and source:
            (self.session.sources_directory / f"{source}.png").unlink(missing_ok=True)
        else:
            self.session.write_source(source, **(change or {}))

    @rule(options=ALIGN_OPTIONS, kill_point=KILL_POINTS)
    def align(self, options, kill_point):
        self.may_be_redone = bool(options) or self.was_align_killed
        old_rows = self.read_rows()
        self.was_align_killed |= not self.run_command(lambda: self.session.align(**options), kill_point)
        for row in self.read_rows().values():
            old_row = old_rows.get(row.id, row)
            is_geometry_changed = old_row.align_options.split()[:1] != row.align_options.split()[:1]
            if (old_row.status, row.status) == ("keep", "review") and (is_geometry_changed or self.was_align_killed):
                self.decisions.pop(row.id, None)

    @precondition(lambda self: self.pairs)
    @rule(index=INDICES, source=SOURCES)
    def align_with_wrong_pairing(self, index, source):
        row, source_path = self.select_pair(index), self.session.sources_directory / f"{source}.png"
        if source != get_source_index(row) and source_path.exists():
            (csv_path := self.session.root / "pairings.csv").write_text(f"photo,source\n{row.capture},{source_path}\n")
            self.may_be_redone = self.was_align_killed
            self.session.align(pairings=csv_path)

    @precondition(lambda self: self.pairs)
    @rule(index=INDICES, status=STATUSES, kill_point=KILL_POINTS, is_undone=st.booleans())
    def decide(self, index, status, kill_point, is_undone):
        old_row = self.select_pair(index)
        is_finished = self.run_command(lambda: self.session.dataset.manifest.decide([old_row.id], status), kill_point)
        row = self.read_rows()[old_row.id]
        assert row == old_row.with_decision(status) or (row == old_row and not is_finished)
        if row != old_row and is_undone:
            show_history(HistorySettings(dataset=self.root, undo="last"))
            assert self.read_rows()[row.id] == old_row
        elif row != old_row:
            self.decisions[row.id] = status, row.reason

    @precondition(lambda self: len({get_source_index(row) for row in self.pairs.values() if row.is_kept}) >= 3)
    @rule(kill_point=KILL_POINTS, options=SPLIT_OPTIONS, is_undone=st.sampled_from([False, False, True]))
    def split(self, kill_point, options, is_undone):
        request, old_rows = SplitSettings(dataset=self.root, **options), dict(self.read_rows())
        self.run_command(lambda: split_dataset(request), None if request.fresh else kill_point)
        train_sources = {get_source_index(row) for row in self.read_rows().values() if row.split == "train"}
        if is_undone and self.read_rows() != old_rows:
            show_history(HistorySettings(dataset=self.root, undo="last"))
            assert self.read_rows() == old_rows
            self.trained_sources |= set() if request.fresh else train_sources
        elif request.fresh:
            self.trained_sources = set()

    @precondition(lambda self: len(self.pairs) > 3)
    @rule(index=INDICES, kill_point=KILL_POINTS)
    def remove(self, index, kill_point):
        row_id = self.select_pair(index).id
        request = RemoveSettings(dataset=self.root, pairs=(row_id,))
        if not self.run_command(lambda: remove_pairs(request), kill_point):
            remove_pairs(request)
        self.removed_ids.add(row_id)
        self.pairs.pop(row_id)
        self.decisions.pop(row_id, None)

    @rule()
    def open_spreadsheet(self):
        self.spreadsheet = self.session.read_spreadsheet()
        self.saved_statuses = set()

    @rule(index=INDICES, status=STATUSES, without=st.sampled_from([(), ("source_hash", "pair_hash", "inputs")]))
    def save_spreadsheet(self, index, status, without):
        """Set a status in the open copy, however old it is, and save the copy over the manifest."""
        old_rows, records = dict(self.read_rows()), deepcopy(self.spreadsheet)
        row_id = list(records)[index % len(records)]
        is_edit = row_id in self.pairs and records[row_id]["status"] != status and row_id not in self.saved_statuses
        if is_edit:
            records[row_id] |= {"status": status, "reason": f"Reason {next(self.serial_numbers)}."}
        self.session.save_spreadsheet(records, without)
        try:
            rows = dict(self.read_rows())
        except UserError as error:
            event("conflict")
            assert row_id in str(error)
            assert any(
                str(getattr(old_rows[row_id], name)) != self.spreadsheet[row_id][name]
                for name in ("status", "reason", "source_hash")
            )
            self.session.save_spreadsheet(self.spreadsheet)
            rows, is_edit = dict(self.read_rows()), False
        if is_edit:
            self.decisions[row_id] = status, records[row_id]["reason"]
            self.spreadsheet = records
            self.saved_statuses.add(row_id)
            del rows[row_id], old_rows[row_id]
        assert rows == old_rows

    @invariant()
    def check_nothing_is_lost_or_leaked(self):
        rows = self.read_rows()
        assert {row_id: (rows[row_id].status, rows[row_id].reason) for row_id in self.decisions} == self.decisions
        assert len({row.capture for row in rows.values()}) == len(rows)
        assert not self.removed_ids & rows.keys()
        for old_row in self.pairs.values():
            row = rows[old_row.id]
            assert row.source_hash == old_row.source_hash
            assert row.pair_hash == old_row.pair_hash or self.may_be_redone
            assert old_row.number in (None, row.number)
            # A kill between moving the files and saving the row leaves complete files with other digests.
            assert with_current_digests(self.session.dataset, row) == row or self.was_align_killed
        self.pairs, self.may_be_redone = {row.id: row for row in rows.values() if row.has_pair}, False
        self.trained_sources |= {get_source_index(row) for row in rows.values() if row.split == "train"}
        assert not self.trained_sources & {get_source_index(row) for row in rows.values() if row.split == "test"}


def test_no_sequence_loses_work_or_leaks_a_source(monkeypatch):
    install_stubs(monkeypatch)
    options = {
        "max_examples": SEQUENCE_COUNT,
        "stateful_step_count": STEP_COUNT,
        "suppress_health_check": list(HealthCheck),
    }
    run_state_machine_as_test(DatasetMachine, settings=settings(**options))
