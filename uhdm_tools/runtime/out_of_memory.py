"""One exception for allocation failures, which torch reports differently on each device."""

import re
from collections.abc import Generator
from contextlib import contextmanager

import torch

from uhdm_tools.core.errors import UserError

# Only CUDA's caching allocator raises `torch.OutOfMemoryError`. These are the `RuntimeError` messages of MPS and the
# CUDA runtime, of the POSIX CPU allocator, and of the Windows one.
_ALLOCATION_FAILURE_PATTERN = re.compile("out of memory|can't allocate memory|not enough memory")


class InsufficientMemoryError(UserError):
    """There is not enough memory for this image or batch. A smaller one may still succeed."""


def is_allocation_failure(error: BaseException) -> bool:
    """Return whether `error` reports that a device is out of memory."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILURE_PATTERN.search(str(error)))


@contextmanager
def translate_memory_errors(message: str) -> Generator[None]:
    """Raise `InsufficientMemoryError(message)` if an allocation in the block fails."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_allocation_failure(error):
            raise InsufficientMemoryError(message) from None
        raise
