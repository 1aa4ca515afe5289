"""`uhdm review` in a terminal."""

import io
import os
import re
import subprocess
import sys

import pytest

from tests.support.review import make_dataset, make_row, read_column, update_row, wait_until
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.review.run import review_pairs
from uhdm_tools.review.settings import ReviewSettings
from uhdm_tools.review.terminal import PREVIEW_NAME


@pytest.fixture
def dataset(tmp_path):
    rows = [make_row("c", error_px=1.0), make_row("a", error_px=9.0), make_row("b", error_px=2.0)]
    return make_dataset(tmp_path / "set", [*rows, make_row("kept", "keep"), make_row("lost", "failed")], (64, 48))


def list_prompted_ids(output):
    return re.findall(r"Reason (\w+)\.", output)


@pytest.mark.parametrize(
    ("piped_input", "expected_prompts", "expected_statuses"),
    [
        ("k\nd\ns\n", "abc", "keep drop review"),
        ("\ufeffKeep\r\n\r\n D \r\n", "abc", "keep drop review"),
        ("d\nq\nd\n", "ab", "drop review review"),
        ("k\nu\nd\n", "abab", "drop review review"),
        ("s\nk\nu\nu\nu\nd\n", "abcbaab", "drop review review"),
        ("k\nk\nk\nu\nd\n", "abcc", "keep keep drop"),
        ("x\nkd\nd", "ab", "drop review review"),
        ("", "a", "review review review"),
    ],
)
def test_piped_answers(uhdm, dataset, piped_input, expected_prompts, expected_statuses):
    result = uhdm("review", "--dataset", dataset.root, input=piped_input)
    assert "".join(list_prompted_ids(result.stdout)) == expected_prompts
    for row_id, status in zip("abc", expected_statuses.split(), strict=True):
        assert read_column(dataset)[row_id] == status
        assert read_column(dataset, "decided_by")[row_id] == ("auto" if status == "review" else "person")
    assert f"{expected_statuses.count('keep') + 1} kept" in result.stdout


def test_answer_is_saved_before_the_next_prompt_and_newly_flagged_rows_are_included(dataset, monkeypatch, capsys):
    drop_counts = []

    class DroppingInput(io.StringIO):
        def readline(self):
            drop_counts.append(list(read_column(dataset).values()).count("drop"))
            if len(drop_counts) == 1:
                update_row(dataset, "kept", status="review", verdict="review", error_px=5.0)
            return "d\n"

    monkeypatch.setattr(sys, "stdin", DroppingInput())
    summary = review_pairs(ReviewSettings(dataset=dataset.root))
    assert drop_counts == [0, 1, 2, 3, 4]
    assert list_prompted_ids(capsys.readouterr().out) == ["a", "kept", "b", "c"]
    assert summary.decision_counts == {"drop": 4}


def test_pseudo_terminal_takes_single_keys_and_displays_the_preview_inline(dataset):
    termios = pytest.importorskip("termios")
    controller, terminal = os.openpty()
    command = [sys.executable, "-m", "uhdm_tools", "review", "--dataset", dataset.root]
    environment = {name: value for name, value in os.environ.items() if name != "TMUX"} | {"TERM": "xterm-kitty"}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=environment) as process:
        output = b""
        for prompt_count, key in enumerate("kdq", 1):
            while output.count(b"[q]uit") < prompt_count:
                output += os.read(controller, 1 << 16)
            wait_until(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON, "the terminal's raw mode")
            os.write(controller, key.encode())
    os.close(controller)
    os.close(terminal)
    assert process.returncode == 0
    assert output.count(b"\x1b_Ga=T") == 3
    assert [read_column(dataset)[row_id] for row_id in "abc"] == ["keep", "drop", "review"]


def test_spot_check_is_seeded_and_keeps_its_sample_and_tally_across_runs(uhdm, tmp_path):
    rows = [make_row(f"k{index}", "keep") for index in range(30)]
    dataset = make_dataset(tmp_path, [*rows, make_row("flagged")], (32, 24))

    def run_spot_check(piped_input, *options):
        return uhdm("review", "--dataset", dataset.root, "--sample", 3, *options, input=piped_input).stdout

    sample_ids = list_prompted_ids(run_spot_check("s\ns\ns\n"))
    assert len(set(sample_ids) - {"flagged"}) == 3
    assert list_prompted_ids(run_spot_check("s\ns\ns\n", "--seed", 1)) != sample_ids
    run_spot_check("d\nq\n")
    make_dataset(tmp_path, [make_row(f"new{index}", "keep") for index in range(200)], with_images=False)
    output = run_spot_check("k\nk\n")
    assert list_prompted_ids(output) == sample_ids[1:]
    tallies = re.findall(r"(\d) of 3 checked, (\d) had been wrongly kept", output)
    assert tallies == [("1", "1"), ("2", "1"), ("3", "1")]
    assert "3 of 3 checked, 1 had been wrongly kept" in run_spot_check("")


def test_corrupt_pair_is_named_leaves_no_stale_preview_and_cannot_be_kept(uhdm, dataset):
    uhdm("review", "--dataset", dataset.root, input="q\n")
    assert read_photo(dataset.cache_dir / PREVIEW_NAME).shape[1] == 1200
    dataset.path("pairs/b_gt.png").write_bytes(b"")
    assert "b_gt.png: the file is empty" in uhdm("review", "--dataset", dataset.root, input="s\nq\n").stdout
    assert not (dataset.cache_dir / PREVIEW_NAME).exists()
    assert "cannot be kept" in uhdm("review", "--dataset", dataset.root, input="s\nk\n", ok=False).output
    assert read_column(dataset)["b"] == "review"


def test_escape_sequences_in_names_do_not_reach_the_terminal(uhdm, dataset):
    update_row(dataset, "a", capture="photos/\x1b]0;title\x07.png")
    assert "photos/ ]0;title .png" in uhdm("review", "--dataset", dataset.root, input="q\n").stdout
