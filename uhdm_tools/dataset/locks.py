"""Inter-process locks on `pairs/` and on the split."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from uhdm_tools.core.files import remove_partial_files
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.pair_files import get_staging_area

log = logging.getLogger(__name__)


@contextmanager
def lock_pair_files(dataset: Dataset) -> Iterator[None]:
    """Block until this process is the only writer to `pairs/`, then delete the partial files of killed runs."""
    dataset.pairs_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(dataset.root / ".align.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another `uhdm align` or `uhdm import` on this dataset to finish.")
        lock.acquire()
    try:
        remove_partial_files(dataset.pairs_dir)
        shutil.rmtree(get_staging_area(dataset).root, ignore_errors=True)
        yield
    finally:
        shutil.rmtree(get_staging_area(dataset).root, ignore_errors=True)
        lock.release()


def get_split_lock(dataset: Dataset) -> FileLock:
    """Return the lock to hold while changing the split or its links."""
    return FileLock(dataset.root / ".split.lock")
