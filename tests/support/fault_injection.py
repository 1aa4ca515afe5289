"""Inject faults into every command that writes: python -m tests.support.fault_injection [--kills 100] [--seed 0]

The data is tiny and simulated. After each fault, no decision may be lost and no partial file may be visible. The
command is then run again, and must produce the same state as an uninterrupted run.
"""

import argparse
import hashlib
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from click.testing import CliRunner

from tests.support.synthetic_datasets import add_moire, add_pairs, make_scene
from uhdm_tools.cli.main import INTERRUPTED_EXIT_CODE
from uhdm_tools.cli.main import main as cli
from uhdm_tools.core.files import hash_file
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.history.database import FILE_NAME as HISTORY_NAME
from uhdm_tools.dataset.integrity import check_file_integrity
from uhdm_tools.imaging.write import write_image

COMMANDS = ("align", "review", "split", "import", "export", "train")
REVIEW_ANSWERS = "kdkkdd"
SOURCE_SIZE = (480, 270)
MAX_KILL_ATTEMPTS = 10


class ProcessResult(NamedTuple):
    exit_code: int
    output: str


def run_uhdm(*arguments, answers=""):
    """Run a command in this process, assert that it succeeds, and return its output."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), input="\n".join(answers), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


class FaultInjectionRun:
    """One command, with its initial state and the state that an uninterrupted run produces."""

    def __init__(self, command, root):
        self.command = command
        self.root = root.resolve()
        self.work_directory = self.root / "work"
        self.work_directory.mkdir(parents=True)
        self.dataset = Dataset(self.work_directory / "set")
        self.arguments = [*map(str, getattr(self, f"_prepare_{command}")()), "--dataset", str(self.dataset.root)]
        self._initial_decisions = self._read_decisions()
        self._snapshot_directory = shutil.copytree(self.work_directory, self.root / "start", symlinks=True)
        uninterrupted = self._wait_for_result(self._start_process("none", 0))
        assert uninterrupted.exit_code == 0, uninterrupted.output
        change_count, duration_seconds = uninterrupted.output.split()[-2:]
        self.change_count = int(change_count)
        self.duration_seconds = float(duration_seconds)
        self._expected_state = self._read_state()

    def inject_fault(self, fault, trigger):
        """Run with the fault and check the recovery. Return whether the fault occurred before the command finished."""
        self._restore_initial_state()
        result = self._wait_for_result(self._start_process(fault, trigger))
        self._check_invariants(result.output)
        if fault == "full-disk":
            assert result.exit_code == 1, result.output
            assert "disk space" in result.output
        elif fault == "ctrl-c" and self.command != "review":
            assert result.exit_code == INTERRUPTED_EXIT_CODE, result.output
        elif fault == "kill-a-worker":
            assert result.exit_code == 0, result.output
            assert "A worker was killed" in result.output
            self.check_final_state()
        self._check_rerun()
        return result.exit_code != 0

    def inject_random_kill(self, rng):
        """Kill the command at a random file change or time, and retry if it finishes first."""
        for _ in range(MAX_KILL_ATTEMPTS):
            at_change = "kill-at-change", rng.randint(1, self.change_count)
            after_delay = "kill-after-seconds", rng.uniform(0, self.duration_seconds)
            if self.inject_fault(*rng.choice([at_change, after_delay])):
                return
        raise AssertionError(f"The command finished before the kill in all {MAX_KILL_ATTEMPTS} attempts.")

    def check_concurrent_runs(self):
        """Run the command twice concurrently. The second process may wait, or report that another is running."""
        self._restore_initial_state()
        processes = [self._start_process("none", 0) for _ in range(2)]
        results = [self._wait_for_result(process) for process in processes]
        for result in results:
            assert "Traceback" not in result.output
            assert result.exit_code == 0 or "another" in result.output.lower(), result.output
        assert any(result.exit_code == 0 for result in results)
        self.check_final_state()

    def check_relocation(self):
        """Kill the command halfway, finish it in another directory, and move the result back."""
        self._restore_initial_state()
        self._wait_for_result(self._start_process("kill-at-change", self.change_count // 2))
        answers = self._get_remaining_answers()
        moved_directory = self.work_directory.rename(self.root / "moved (2) é")
        arguments = [argument.replace(str(self.work_directory), str(moved_directory)) for argument in self.arguments]
        try:
            run_uhdm(*arguments, answers=answers)
        finally:
            moved_directory.rename(self.work_directory)
        self.check_final_state(ignored_name="run/settings.json")  # It records the run's paths.

    def check_source_change(self, change):
        """A pair whose source is "deleted" or "changed" is unchanged, and `verify` and `align` report the source."""
        self._restore_initial_state()
        run_uhdm(*self.arguments)
        row = next(
            row for row in self.dataset.manifest.read_rows().values() if row.has_pair and row.decided_by == "auto"
        )
        source_path = self.dataset.path(row.source)
        original_content = source_path.read_bytes()
        source_path.unlink()
        if change == "changed":
            write_image(source_path, make_scene(99, *SOURCE_SIZE))
        result = CliRunner().invoke(cli, ["verify", "--dataset", str(self.dataset.root)])
        assert result.exit_code == 1, result.output
        assert row.source in result.output
        assert row.source in run_uhdm(*self.arguments)
        assert self.dataset.manifest.read_rows()[row.id] == row
        source_path.write_bytes(original_content)
        self._check_rerun()

    def check_final_state(self, ignored_name=None):
        state = self._read_state()
        names = (state | self._expected_state).keys() - {ignored_name}
        different_names = sorted(name for name in names if state.get(name) != self._expected_state.get(name))
        assert not different_names, f"These files differ from an uninterrupted run: {different_names}"

    def _prepare_align(self):
        sources_directory = self.dataset.sources_dir
        for seed in range(3):
            write_image(sources_directory / f"{seed}.png", make_scene(seed, *SOURCE_SIZE))
        photo_directory = self.root / "photos"
        options = "--count", 4, "--scale", 0.125, "--workers", 1
        run_uhdm("simulate", "--sources", sources_directory, "--out", photo_directory, *options)
        first_directory = self.root / "first"
        first_directory.mkdir()
        shutil.copy(min(photo_directory.rglob("*.jpg")), first_directory)
        run_uhdm("align", "--captures", first_directory, "--dataset", self.dataset.root, "--workers", 1)
        self.dataset.manifest.decide(list(self.dataset.manifest.read_rows()), "drop")
        return "align", "--captures", photo_directory, "--workers", 1

    def _prepare_import(self):
        for seed, split in enumerate(("train", "train", "test")):
            image = make_scene(seed, 256, 192)
            stem = f"{self.root}/download/{split}/{seed:04d}"
            write_image(Path(f"{stem}_moire.jpg"), add_moire(image))
            write_image(Path(f"{stem}_gt.jpg"), np.roll(image, 1, axis=1))
        return "import", self.root / "download", "--realign", "--workers", 1

    def _prepare_review(self):
        self._add_initial_pairs()
        with self.dataset.manifest.edit() as rows:
            for row in list(rows.values())[: len(REVIEW_ANSWERS)]:
                rows[row.id] = row._replace(status="review", verdict="review", reason="Flagged by the test.")
        return ("review",)

    def _prepare_split(self):
        self._add_initial_pairs()
        run_uhdm("split", "--dataset", self.dataset.root, "--seed", 1)
        self._add_and_drop_pairs()
        return "split", "--test", 4, "--val", 2

    def _prepare_export(self):
        self._add_initial_pairs()
        arguments = "export", "huggingface", "--out", self.work_directory / "out"
        run_uhdm(*arguments, "--dataset", self.dataset.root)
        self._add_and_drop_pairs()
        run_uhdm("split", "--dataset", self.dataset.root)
        return arguments

    def _prepare_train(self):
        self._add_initial_pairs()
        options = "--model", "esdnet-tiny", "--loss", "l1", "--crop", 32, "--precision", "fp32", "--device", "cpu"
        return "train", *options, "--steps", 8, "--checkpoint-seconds", 0, "--out", self.work_directory / "run"

    def _add_initial_pairs(self):
        add_pairs(self.dataset.root, [make_scene(seed, 96, 64) for seed in range(4)], 2)
        self.dataset.manifest.decide([self.dataset.kept()[-1].id], "drop")

    def _add_and_drop_pairs(self):
        add_pairs(self.dataset.root, [make_scene(seed, 96, 64) for seed in range(4, 8)], 2)
        self.dataset.manifest.decide([self.dataset.kept("train")[0].id], "drop")

    def _read_decisions(self):
        return {row.id: row.status for row in self.dataset.manifest.read_rows().values() if row.decided_by == "person"}

    def _get_remaining_answers(self):
        saved_count = len(self._read_decisions()) - len(self._initial_decisions)
        return REVIEW_ANSWERS[saved_count:] if self.command == "review" else ""

    def _start_process(self, fault, trigger):
        self.last_fault = fault, trigger
        arguments = [fault, str(trigger), str(self.work_directory), *self.arguments]
        command = [sys.executable, "-m", "tests.support.fault_injection_child", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], encoding="utf-8", **pipes)

    def _wait_for_result(self, process):
        output, _ = process.communicate("\n".join(REVIEW_ANSWERS))
        return ProcessResult(process.returncode, output)

    def _restore_initial_state(self):
        shutil.rmtree(self.work_directory)
        shutil.copytree(self._snapshot_directory, self.work_directory, symlinks=True)

    def _read_state(self):
        """Return the digest of each visible file but the history, each link's target, and the manifest's rows."""
        state = {}
        for path in self.work_directory.rglob("*"):
            name = path.relative_to(self.work_directory).as_posix()
            if path.is_symlink():
                state[name] = os.readlink(path)
            elif path.is_file() and "/." not in name and not path.name.startswith(HISTORY_NAME):
                state[name] = _hash_weights(path) if path.suffix == ".pt" else hash_file(path)
        return state | {"set/data_manifest.csv": dict(self.dataset.manifest.read_rows())}

    def _check_invariants(self, output):
        """Check the conditions that must hold wherever the command stopped."""
        assert "Traceback" not in output, output
        decisions = self._read_decisions()
        assert self._initial_decisions.items() <= decisions.items(), "A decision was lost."
        answered_count = len(re.findall(r"^\[\d+/\d+\]", output, re.MULTILINE)) - 1
        saved_count = len(decisions) - len(self._initial_decisions)
        assert saved_count >= answered_count, "An answer was not saved before the next prompt."
        for row in self.dataset.manifest.read_rows().values():
            for manifest_path, digest in zip((row.moire, row.gt), row.pair_digests, strict=True):
                if manifest_path:
                    assert check_file_integrity(self.dataset.path(manifest_path), digest) is None, manifest_path
        for path in self.work_directory.rglob("[!.]*"):
            if path.suffix in (".png", ".jpg") and "/." not in path.relative_to(self.work_directory).as_posix():
                assert check_file_integrity(path, "") is None, f"{path} is incomplete."
        if (checksums_path := self.work_directory / "out/SHA256SUMS").exists():
            for digest, name in (line.split("  ") for line in checksums_path.read_text(encoding="utf-8").splitlines()):
                assert hash_file(checksums_path.parent / name) == digest, f"{name} does not match SHA256SUMS."
        self._read_state()  # Fails if a checkpoint does not load.

    def _check_rerun(self):
        run_uhdm(*self.arguments, answers=self._get_remaining_answers())
        self.check_final_state()


def _hash_weights(checkpoint_path):
    from uhdm_tools.models.checkpoint import load_model

    tensors = load_model(checkpoint_path).state_dict().values()
    return hashlib.sha256(b"".join(tensor.contiguous().numpy().tobytes() for tensor in tensors)).hexdigest()


def _iter_scenarios(commands, kill_count, rng):
    """Yield (command, scenario name, function of a `FaultInjectionRun`)."""
    for index in range(kill_count):
        yield commands[index % len(commands)], "kill", lambda run: run.inject_random_kill(rng)
    for command in commands:
        yield command, "Ctrl-C", lambda run: run.inject_fault("ctrl-c", rng.randint(1, int(run.change_count * 0.7)))
        if os.name == "posix":
            yield command, "full disk", lambda run: run.inject_fault("full-disk", rng.choice([600, 1500]))
        yield command, "relocation", FaultInjectionRun.check_relocation
        if command != "review":  # Concurrent answers have no single correct result.
            yield command, "concurrent runs", FaultInjectionRun.check_concurrent_runs
        if command in ("align", "import"):
            yield command, "crashed worker", lambda run: run.inject_fault("kill-a-worker", 0.1)
        if command == "align":
            yield command, "deleted source", lambda run: run.check_source_change("deleted")
            yield command, "changed source", lambda run: run.check_source_change("changed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    options = parser.parse_args()
    pass_counts, failure_counts = Counter(), Counter()
    with tempfile.TemporaryDirectory() as directory:
        get_run = cache(lambda command: FaultInjectionRun(command, Path(directory, command)))
        for command, name, check_scenario in _iter_scenarios(
            options.commands, options.kills, random.Random(options.seed)
        ):
            run = get_run(command)
            try:
                check_scenario(run)
                pass_counts[name] += 1
            except Exception as error:
                failure_counts[name] += 1
                print(f"FAILED {command}, {name} {run.last_fault}: {error!r}", flush=True)
    for name in pass_counts | failure_counts:
        print(f"{name}: {pass_counts[name]} of {pass_counts[name] + failure_counts[name]} passed")
    return 1 if failure_counts else 0


if __name__ == "__main__":
    sys.exit(main())
