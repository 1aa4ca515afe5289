"""Run jobs on worker processes or a Dask cluster. Jobs do not depend on the executor."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import loky
import psutil

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.memory import get_available_memory
from uhdm_tools.core.progress import create_progress_bar

log = logging.getLogger(__name__)


GIGABYTE = 1 << 30

_PARENT_POLL_SECONDS = 0.2
_SCHEDULER_TIMEOUT_SECONDS = 10
_QUEUED_JOBS_PER_WORKER = 2

_WORKER_ENVIRONMENT = {
    # One thread per worker: the pool already uses every core.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
    # loky would mistake a large image after a small one for a memory leak, and restart the worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e12",
    # Reuse freed image buffers: with glibc, faulting in fresh pages costs more than decoding into them.
    "MALLOC_MMAP_THRESHOLD_": str(128 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


@dataclass(frozen=True)
class WorkerCrash:
    """The result of a job that killed its worker, including when it was retried in isolation."""

    reason: str = "the worker process crashed or ran out of memory"


def resolve_worker_count(requested_count: int | None, memory_per_worker: int) -> int:
    """Return `requested_count`, by default one per core, limited to available memory over `memory_per_worker` bytes."""
    count = requested_count or loky.cpu_count()
    max_count = max(1, get_available_memory() // memory_per_worker)
    if max_count < count:
        log.info("Using %d workers instead of %d because of the available memory.", max_count, count)
    return min(count, max_count)


def _initialize_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.

    def exit_with_parent(parent: psutil.Process) -> None:
        try:
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_POLL_SECONDS)
        finally:
            os._exit(1)

    threading.Thread(target=exit_with_parent, args=(psutil.Process(parent_pid),), daemon=True).start()


class WorkerPool:
    """A pool that starts with its first job and serves several batches. Use it as a context manager.

    Args:
        workers: Number of local processes. Default: one per core.
        memory_per_worker: Expected peak memory of one job in bytes, which limits the number of processes.
        scheduler: Address of a Dask scheduler to use instead of local processes.
    """

    def __init__(
        self, workers: int | None = None, memory_per_worker: int = GIGABYTE, scheduler: str | None = None
    ) -> None:
        self._worker_count = resolve_worker_count(workers, memory_per_worker)
        self._scheduler = scheduler
        self._pool: Any = None
        self._client: Any = None
        self._crash_exceptions: tuple[type[Exception], ...] = (BrokenExecutor,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._shut_down()

    def reserve_memory(self, memory_per_worker: int) -> None:
        """Reduce the worker count if jobs need `memory_per_worker` bytes, more than first estimated."""
        if (
            not self._scheduler
            and (count := resolve_worker_count(self._worker_count, memory_per_worker)) < self._worker_count
        ):
            self._shut_down()
            self._worker_count = count

    def run[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job], label: str
    ) -> Iterator[tuple[Job, Result | WorkerCrash]]:
        """Yield each job with its result, in order of completion. An exception in `function` propagates."""
        if jobs:
            with create_progress_bar(label, total=len(jobs)) as bar:
                for job_and_result in self._iter_results(function, jobs):
                    bar.update()
                    yield job_and_result

    def _iter_results[Job, Result](
        self, function: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Iterator[tuple[Job, Result | WorkerCrash]]:
        pending_jobs = iter(jobs)
        running: dict[Future, Job] = {}
        while True:
            for job in islice(pending_jobs, max(0, _QUEUED_JOBS_PER_WORKER * self._count_slots() - len(running))):
                running[self._submit_job(function, job)] = job
            if not running:
                return
            done = wait(running, return_when=FIRST_COMPLETED).done
            if not any(map(self._has_crashed, done)):
                yield from ((running.pop(future), future.result()) for future in done)
                continue
            # A crash fails every job in flight, so each is retried in isolation to identify the cause.
            wait(running)
            self._shut_down()
            for future, job in running.items():
                yield job, self._retry_in_isolation(function, job) if self._has_crashed(future) else future.result()
            running.clear()

    def _retry_in_isolation[Job, Result](self, function: Callable[[Job], Result], job: Job) -> Result | WorkerCrash:
        future = self._submit_job(function, job)
        if self._has_crashed(future):
            self._shut_down()
            return WorkerCrash()
        return future.result()

    def _has_crashed(self, future: Future) -> bool:
        return isinstance(future.exception(), self._crash_exceptions)

    def _submit_job[Job, Result](self, function: Callable[[Job], Result], job: Job) -> Future:
        try:
            return self._get_executor().submit(function, job)
        except BrokenExecutor as error:
            failed: Future = Future()
            failed.set_exception(error)
            return failed

    def _count_slots(self) -> int:
        self._get_executor()
        return max(1, sum(self._client.nthreads().values())) if self._client else self._worker_count

    def _get_executor(self) -> Any:
        if self._pool is None and self._scheduler:
            self._pool = self._connect_to_scheduler().get_executor(pure=False)
        elif self._pool is None:
            # loky starts clean interpreters (rawpy deadlocks after fork) without re-importing __main__.
            self._pool = loky.ProcessPoolExecutor(
                self._worker_count, initializer=_initialize_worker, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
            )
        return self._pool

    def _connect_to_scheduler(self) -> Any:
        try:
            import distributed
        except ImportError as error:
            raise UserError("--scheduler requires Dask: install this package with its [dask] extra.") from error
        try:
            self._client = distributed.Client(self._scheduler, timeout=_SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot connect to a Dask scheduler at {self._scheduler}: check --scheduler.") from error
        self._crash_exceptions = (distributed.KilledWorker,)
        return self._client

    def _shut_down(self) -> None:
        if self._client is not None:
            self._pool.shutdown(wait=False)
            self._client.close()
        elif self._pool is not None:
            self._pool.shutdown(kill_workers=True)
        self._pool = self._client = None


def run_jobs[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    *,
    label: str,
    workers: int | None = None,
    memory_per_worker: int = GIGABYTE,
) -> Iterator[tuple[Job, Result | WorkerCrash]]:
    """Run `jobs` as `WorkerPool.run` does, on a temporary pool."""
    with WorkerPool(max(1, min(len(jobs), workers or loky.cpu_count())), memory_per_worker) as pool:
        yield from pool.run(function, jobs, label)
