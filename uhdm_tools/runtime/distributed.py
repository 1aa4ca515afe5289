"""The process group that torchrun starts. A process started without torchrun is rank 0 of 1."""

import logging
import os
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from tqdm import tqdm

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.progress import create_progress_bar

# The other ranks wait while rank 0 splits a large dataset or downloads VGG16.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. With `world_size=1`, the collectives need no process group."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that prints and writes files."""
        return self.rank == 0

    def make_progress_bar(self, label: str, unit: str, **options: Any) -> tqdm:
        """Return a progress bar that only the main rank displays."""
        return create_progress_bar(label, enabled=self.is_main, unit=unit, **options)

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        if self.world_size > 1:
            distributed.barrier()

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over the ranks. `values` is overwritten with the sum."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values / self.world_size

    def broadcast(self, values: Tensor) -> None:
        """Overwrite `values` with those of rank 0."""
        if self.world_size > 1:
            distributed.broadcast(values, src=0)

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. It must be picklable."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values


@contextmanager
def init_distributed(device: torch.device) -> Generator[DistributedContext]:
    """Join torchrun's process group, if there is one, for the duration of the block. Each rank gets its own GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device)
        return
    if device.type == "mps":
        raise UserError("Processes cannot share an MPS device: run `uhdm train` without torchrun.")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        gpu_count = torch.cuda.device_count()
        if device.index >= gpu_count:
            raise UserError(f"torchrun started more processes than there are GPUs: use --nproc-per-node {gpu_count}.")
        torch.cuda.set_device(device)
        distributed.init_process_group("nccl", timeout=COLLECTIVE_TIMEOUT, device_id=device)
    else:
        distributed.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
    context = DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    if not context.is_main:
        logging.getLogger("uhdm_tools").setLevel(logging.ERROR)
    yield context
    # Skipped after an error, when it would wait for the ranks that are still running. torchrun stops those.
    distributed.destroy_process_group()
