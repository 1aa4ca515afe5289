"""A stand-in for a camera's shutter command."""

import sys

from uhdm_tools.core.text import quote_shell_argument

_SCRIPT = """
import os, pathlib, sys, time
os.chdir(os.path.dirname(__file__))
pathlib.Path("pid.tmp").write_text(str(os.getpid()))
os.replace("pid.tmp", "pid")
while os.path.exists("blocked"):
    time.sleep(0.01)
if os.path.exists("unplugged"):
    sys.exit("no device")
pathlib.Path(os.environ["UHDM_NUMBER"] + ".photo").write_text(os.environ["UHDM_SOURCE"], encoding="utf-8")
"""


class StandInCamera:
    """Its `command` writes the source's path to UHDM_NUMBER.photo, as the manual's gphoto2 example names photos.

    The command writes `pid_file` when it starts, waits while `blocked_file` exists, and fails if `unplugged_file` does.
    """

    def __init__(self, directory):
        self.directory = directory
        self.pid_file = directory / "pid"
        self.blocked_file = directory / "blocked"
        self.unplugged_file = directory / "unplugged"
        script = directory / "shutter.py"
        directory.mkdir()
        script.write_text(_SCRIPT, encoding="utf-8")
        self.command = f"{quote_shell_argument(sys.executable)} -S {quote_shell_argument(script)}"

    def read_photos(self):
        """Return the photographed source paths by UHDM_NUMBER, in ascending order."""
        paths = sorted(self.directory.glob("*.photo"), key=lambda path: int(path.stem))
        return {int(path.stem): path.read_text(encoding="utf-8") for path in paths}
