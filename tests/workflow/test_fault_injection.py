"""A subset of the scenarios of `python -m tests.support.fault_injection`."""

import random

import pytest

from tests.support.fault_injection import FaultInjectionRun


@pytest.mark.parametrize("command", ["align", "review", "split", "export"])
def test_rerun_after_a_kill_matches_an_uninterrupted_run(command, tmp_path):
    run = FaultInjectionRun(command, tmp_path)
    trigger = random.Random(command).randint(run.change_count // 3, run.change_count * 2 // 3)
    assert run.inject_fault("kill-at-change", trigger)
    if command == "split":  # Verify that the state comparison detects a difference.
        next((run.dataset.root / "train").iterdir()).unlink()
        with pytest.raises(AssertionError, match="differ from an uninterrupted run"):
            run.check_final_state()
