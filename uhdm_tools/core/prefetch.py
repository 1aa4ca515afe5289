"""Ordered, bounded prefetching on a thread pool.

`Executor.map(buffersize=)` would serve, but needs Python 3.14, and training and inference also run on 3.12.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from uhdm_tools.core.process_pool import GIGABYTE, resolve_worker_count
from uhdm_tools.core.progress import create_progress_bar

_MEMORY_PER_THREAD = GIGABYTE // 2
_PROGRESS_DELAY_SECONDS = 0.5


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, buffer_size: int | None = None
) -> Generator[tuple[Item, Future[Result]], None, None]:
    """Yield each item in order with the future of `function(item)`, whose `result()` raises that item's error.

    Use it in `contextlib.closing`, so that an error in the caller's loop also stops the threads.

    Args:
        buffer_size: Number of items submitted ahead of the one yielded. Default: `thread_count`.
    """
    pending: deque[tuple[Item, Future[Result]]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            pending.append((item, executor.submit(function, item)))
            if len(pending) > (buffer_size or thread_count):
                yield pending.popleft()
        while pending:
            yield pending.popleft()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], label: str
) -> Iterator[Result]:
    """Yield the results in order, under a progress bar. A small buffer bounds memory and keeps Ctrl-C prompt."""
    thread_count = resolve_worker_count(None, _MEMORY_PER_THREAD)
    # After an error, no thread may still be writing once the caller has released its lock.
    with closing(prefetch(function, items, thread_count, 2 * thread_count)) as futures:
        for _, future in create_progress_bar(label, futures, total=len(items), delay=_PROGRESS_DELAY_SECONDS):
            yield future.result()
