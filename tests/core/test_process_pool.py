"""Worker processes."""

import os

from uhdm_tools.core.process_pool import WorkerCrash, resolve_worker_count, run_jobs


def test_crash_fails_only_the_job_that_caused_it():
    results = dict(run_jobs(lambda job: os._exit(1) if job == 2 else job * job, range(5), label="test", workers=2))
    assert results == {0: 0, 1: 1, 2: WorkerCrash(), 3: 9, 4: 16}


def test_worker_count_is_limited_by_available_memory():
    assert resolve_worker_count(8, memory_per_worker=1) == 8
    assert resolve_worker_count(8, memory_per_worker=1 << 50) == 1
