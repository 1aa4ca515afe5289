"""Translation of allocation failures."""

import numpy as np
import pytest
import torch

from uhdm_tools.runtime.out_of_memory import InsufficientMemoryError, translate_memory_errors


@pytest.mark.parametrize("library", [torch, np])
def test_failed_cpu_allocation_is_translated(library):
    with pytest.raises(InsufficientMemoryError, match="reduce the batch"), translate_memory_errors("reduce the batch"):
        library.empty(2**60, dtype=library.uint8)


def test_torch_out_of_memory_error_is_translated():
    with pytest.raises(InsufficientMemoryError), translate_memory_errors("reduce the batch"):
        raise torch.OutOfMemoryError


def test_other_runtime_error_propagates():
    with pytest.raises(RuntimeError, match="size"), translate_memory_errors("reduce the batch"):
        torch.zeros(2) + torch.zeros(3)
