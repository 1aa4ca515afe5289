"""Copies between host and device that do not wait for the GPU's queued kernels.

On CUDA they go through pinned memory on a stream of their own. Otherwise they are plain copies.
"""

from functools import cache

import torch
from torch import Tensor

from uhdm_tools.runtime.device import uses_cuda_fast_paths


@cache
def _get_transfer_stream(device: torch.device) -> torch.cuda.Stream:
    # High-priority streams come from another pool than the streams that CUDA graphs are captured on.
    return torch.cuda.Stream(device, priority=-1)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, ready for use on the current stream."""
    if not uses_cuda_fast_paths(device) or tensor.device.type != "cpu":
        return tensor.to(device)
    with torch.cuda.stream(_get_transfer_stream(device)):
        result = tensor.pin_memory().to(device)
    result.record_stream(torch.cuda.current_stream(device))
    return result


def copy_to_host(tensor: Tensor, out: Tensor) -> None:
    """Copy the CUDA `tensor` into the CPU tensor `out`. The kernels that write `tensor` must have finished."""
    with torch.cuda.stream(_get_transfer_stream(tensor.device)):
        out.copy_(torch.empty_like(out, pin_memory=True).copy_(tensor))


class PendingScalar:
    """A scalar on its way to the host. Unlike `Tensor.item`, `float()` does not wait for kernels queued after it."""

    def __init__(self, scalar: Tensor) -> None:
        self._value = scalar.to("cpu", non_blocking=scalar.is_cuda)
        self._event = torch.cuda.current_stream(scalar.device).record_event() if scalar.is_cuda else None

    def __float__(self) -> float:
        if self._event is not None:
            self._event.synchronize()
        return self._value.item()
