"""Workarounds that avoid page faults in CPU tensors. None of them changes a result.

torch allocates CPU tensors with the C library's `malloc`. glibc serves a large block with `mmap` and unmaps it when it
is freed, so the next tensor faults every page in again. The cost of a fault varies widely, and is highest in virtual
machines. `core.process_pool` sets the equivalent environment variables for workers, which do not import torch.
"""

import ctypes
import math
import platform
from collections.abc import Generator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

# Parameters of mallopt(3), from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_DEFAULT_MMAP_MAX = 65536
_MAX_MMAP_THRESHOLD_BYTES = 32 * 2**20  # the limit of glibc's dynamic threshold on 64-bit systems


@contextmanager
def retain_freed_memory() -> Generator[None]:
    """Make glibc keep all freed memory for reuse inside the block, and release it afterward.

    This suits training, where every step allocates the same sizes.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD_BYTES)
        libc.malloc_trim(0)


def raise_mmap_threshold() -> None:
    """Make glibc reuse freed tile-sized blocks, while it still returns image-sized ones to the system.

    glibc raises its mmap threshold to the size of any mapped block that is freed, up to a limit.
    """
    np.empty(_MAX_MMAP_THRESHOLD_BYTES - 2**20, np.uint8)


def allocate_large_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor. On a CPU it is backed by NumPy, which unlike torch requests huge pages."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(buffer).view(dtype).view(shape)
