"""The user's shell command that takes a photo, and the serial number that it receives."""

import json
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import read_json_cache, write_text
from uhdm_tools.dataset.align_state import list_known_sources
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.slideshow_log import LOG_DIRECTORY, read_displayed_sources

_MAX_QUOTED_CHARACTERS = 300


class CaptureCounter:
    """The source of UHDM_NUMBER. Commands name photos by it, so it is unique across the dataset's runs and screens."""

    def __init__(self, dataset: Dataset, source_count: int) -> None:
        self._path = dataset.root / LOG_DIRECTORY / "counter.json"
        self._lock = FileLock(self._path.with_name(".counter.lock"))
        self._initial_number = 0
        # A log without a counter may be from a release that numbered each photo by its source's index.
        if "last_number" not in read_json_cache(self._path) and (displayed := read_displayed_sources(dataset)):
            self._initial_number = max(source_count, len(displayed.union(list_known_sources(dataset))))

    def allocate_number(self) -> int:
        """Return the next number. It is stored before it is used, so a crash cannot repeat it."""
        with self._lock:
            number = read_json_cache(self._path).get("last_number", self._initial_number) + 1
            write_text(self._path, json.dumps({"last_number": number}) + "\n", durable=True)
        return number


def run_shutter_command(command: str, source: Path, number: int, timeout_seconds: float) -> None:
    """Run `command` in the shell, unmodified. Raise `UserError` if it fails or times out.

    `source` and `number` are passed in the environment, where the shell cannot interpret a file name as code.
    """
    environment = {**os.environ, "UHDM_SOURCE": str(source), "UHDM_NUMBER": str(number)}
    # Not a pipe: adb starts a daemon, which would hold it open.
    with tempfile.TemporaryFile() as output_file:
        process = subprocess.Popen(
            command, shell=True, env=environment, stdin=subprocess.DEVNULL, stdout=output_file, stderr=output_file
        )
        try:
            exit_status = process.wait(timeout_seconds)
        except subprocess.TimeoutExpired as error:
            _kill_process_tree(process)  # A late photo would show the wrong source.
            raise UserError(
                f"The shutter command timed out after {timeout_seconds:g} s: check the camera, or increase "
                "--shutter-timeout."
            ) from error
        if exit_status:
            output_file.seek(0)
            output = " ".join(output_file.read().decode(errors="replace").split())[-_MAX_QUOTED_CHARACTERS:]
            detail = f": {output.rstrip('.')}" if output else ""
            raise UserError(f"The shutter command failed with status {exit_status}{detail}.")


def _kill_process_tree(process: subprocess.Popen) -> None:
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
