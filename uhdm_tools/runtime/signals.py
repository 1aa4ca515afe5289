"""Deferring Ctrl-C and a scheduler's SIGTERM until training has saved a complete step."""

import os
import signal
import threading
from collections.abc import Generator
from contextlib import contextmanager

_DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STDERR_DESCRIPTOR = 2


@contextmanager
def defer_interrupts() -> Generator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets. A later SIGINT raises `KeyboardInterrupt`.

    Only the main thread can install signal handlers, so in any other thread the event is never set.
    """
    stop_requested = threading.Event()

    def request_stop(signal_number: int, _frame: object) -> None:
        if stop_requested.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_requested.set()
        # Bypass sys.stderr, because the interrupted code may hold its buffer's lock.
        os.write(_STDERR_DESCRIPTOR, b"\nSaving after this step. Press Ctrl-C again to stop immediately.\n")

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.signal(number, request_stop) for number in _DEFERRED_SIGNALS if is_main_thread}
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
