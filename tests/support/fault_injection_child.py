"""Run `uhdm` with an injected fault: python -m tests.support.fault_injection_child FAULT TRIGGER DIRECTORY ARGUMENTS...

TRIGGER is a number of file-system changes, a delay in seconds, or a file size limit in bytes, depending on FAULT.
Changes and delays count from the command's first change in DIRECTORY, because a fault during startup tests nothing.
On exit, the last line of stderr gives the number of changes and the seconds between the first and the last.
"""

import atexit
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

CHANGE_EVENTS = ("os.rename", "os.remove", "os.symlink", "os.link", "os.rmdir", "sqlite3.connect")


def kill_process_tree():
    for process in (*psutil.Process().children(recursive=True), psutil.Process()):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_worker():
    while not (workers := [child for child in psutil.Process().children() if "LokyProcess" in str(child.cmdline())]):
        time.sleep(0.02)
    workers[0].kill()
    print("A worker was killed.", file=sys.stderr)


def main():
    fault, trigger, directory = sys.argv[1], float(sys.argv[2]), sys.argv[3]
    change_times = []

    def handle_audit_event(event, arguments):
        is_change = event in CHANGE_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if not (is_change and any(str(argument).startswith(directory) for argument in arguments[:2])):
            return
        change_times.append(time.monotonic())
        if fault in ("kill-after-seconds", "kill-a-worker") and len(change_times) == 1:
            timer = threading.Timer(trigger, kill_process_tree if fault == "kill-after-seconds" else kill_worker)
            timer.daemon = True
            timer.start()
        elif fault == "kill-at-change" and len(change_times) == trigger:
            psutil.Process().kill()  # The workers must detect their parent's exit themselves.
        elif fault == "ctrl-c" and len(change_times) == trigger:
            signal.raise_signal(signal.SIGINT)

    def print_statistics():
        if change_times:
            print(f"\n{len(change_times)} {change_times[-1] - change_times[0]}", file=sys.stderr)

    if fault == "full-disk":
        import resource

        # The limit makes writes fail partway, in workers too. It would also truncate Python's bytecode files.
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(trigger), int(trigger)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with SIGINT ignored.
    sys.addaudithook(handle_audit_event)
    atexit.register(print_statistics)
    from uhdm_tools.cli.main import main as run_cli

    run_cli(sys.argv[4:])


if __name__ == "__main__":
    main()
