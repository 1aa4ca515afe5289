"""One optimizer step: mixed precision, gradient accumulation, compilation, CUDA graphs and DistributedDataParallel."""

import logging
import math
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch.nn.parallel import DistributedDataParallel

from uhdm_tools.core.errors import UserError
from uhdm_tools.loading.frame_loader import unpack_samples
from uhdm_tools.models.network import FrameContext, Network, has_static_graph
from uhdm_tools.models.user_network import as_network
from uhdm_tools.runtime.cuda_graph import GraphedFunction
from uhdm_tools.runtime.device import uses_cuda_fast_paths
from uhdm_tools.runtime.distributed import DistributedContext
from uhdm_tools.runtime.transfer import PendingScalar, copy_to_device
from uhdm_tools.training.losses import UserLoss

log = logging.getLogger(__name__)

ONEDNN_CHANNEL_BLOCK = 16
GRAPH_WARMUP_STEPS = 3
MIN_AUTO_COMPILE_STEPS = 20_000

CompileMode = Literal["off", "optional", "required"]
"""Whether to use `torch.compile`. If it fails, `optional` continues without it and `required` raises `UserError`."""


def select_compile_mode(
    requested: bool | None, model: nn.Module, distributed: DistributedContext, remaining_steps: int | None
) -> CompileMode:
    """Resolve `--compile`. By default, a run compiles if it uses a CUDA graph and is long enough to gain.

    Args:
        remaining_steps: None if a plateau schedule decides, which takes at least dozens of epochs.
    """
    if requested is not None:
        return "required" if requested else "off"
    is_long_run = remaining_steps is None or remaining_steps >= MIN_AUTO_COMPILE_STEPS
    return "optional" if is_long_run and _supports_cuda_graph(model, distributed) else "off"


def _supports_cuda_graph(model: nn.Module, distributed: DistributedContext) -> bool:
    return uses_cuda_fast_paths(distributed.device) and distributed.world_size == 1 and has_static_graph(model)


class TrainStepState(NamedTuple):
    """The state dicts of the optimizer and of the gradient scaler, whose dict is empty unless training is in fp16."""

    optimizer: dict[str, Any]
    scaler: dict[str, Any]


class TrainStep:
    """Trains `model` in place with Adam, on `distributed.device`.

    Args:
        loss: Maps the model's outputs and the ground truth to a scalar.
        dtype: The requested autocast type. The attribute `dtype` is the one in use.
        accumulation_steps: The number of micro-batches that each batch is divided into.
        compile_mode: Applies to the model and the loss together.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module,
        distributed: DistributedContext,
        dtype: torch.dtype,
        *,
        accumulation_steps: int = 1,
        compile_mode: CompileMode = "off",
    ) -> None:
        model, device = as_network(model), distributed.device
        if device.type == "cpu" and dtype != torch.float32 and _has_unaligned_dilated_conv(model):
            log.warning(
                "Using fp32: on a CPU, 16-bit gradients can be wrong for this network's dilated convolutions, whose "
                "input channel counts are not all multiples of %d.",
                ONEDNN_CHANNEL_BLOCK,
            )
            dtype = torch.float32
        self.distributed = distributed
        self.dtype = dtype
        self.accumulation_steps = accumulation_steps
        if device.type == "cuda" and distributed.world_size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(model)  # It replaces the submodules in place.
        self.objective = _Objective(model.train(), loss)
        self.objective.to(device, memory_format=model.get_memory_format(device))  # type: ignore[call-overload]
        self.optimizer = torch.optim.Adam(model.parameters(), fused=True)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self._ddp = None
        if distributed.world_size > 1:
            for buffer in self.objective.buffers():  # DDP cannot broadcast a lone one-channel kernel in channels-last.
                buffer.data = buffer.clone(memory_format=torch.contiguous_format)
            self._ddp = DistributedDataParallel(self.objective, find_unused_parameters=not has_static_graph(model))
        self._module = self.objective if self._ddp is None else self._ddp
        self._compile_mode = compile_mode
        self._compute_loss = self._module if compile_mode == "off" else torch.compile(self._module, dynamic=False)
        self._graph: GraphedFunction[Tensor] | None = None
        # A replay would skip the Python code of a user's loss, such as a weight that changes with the step.
        has_user_loss = any(isinstance(module, UserLoss) for module in loss.modules())
        if _supports_cuda_graph(model, distributed) and not has_user_loss:
            self._graph = GraphedFunction(self._compute_gradients, device, GRAPH_WARMUP_STEPS)
        self._last_micro_batch: Tensor | None = None
        norm_layers = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self._statistics = [buffer for layer in norm_layers for buffer in layer.buffers()]

    def train_batch(self, crops: Tensor, learning_rate: float) -> PendingScalar:
        """Take one optimizer step and return the mean loss over all ranks, without waiting for a CUDA device.

        If the loss or a gradient is not finite, the step is skipped and the result is NaN.

        Args:
            crops: uint8 RGB of shape (N, 2, H, W, 3). Axis 1 is the moiré photo and its ground truth. Or a batch
                of `FrameLoader`.
        """
        crops = copy_to_device(crops, self.distributed.device)
        previous_statistics = [buffer.clone() for buffer in self._statistics]
        total_loss = (self._graph or self._compute_gradients)(crops)
        self._last_micro_batch = crops.chunk(self.accumulation_steps)[-1]
        self.scaler.unscale_(self.optimizer)
        (parameter_group,) = self.optimizer.param_groups
        gradients = [parameter.grad for parameter in parameter_group["params"] if parameter.grad is not None]
        has_finite_gradients = nn.utils.get_total_norm(gradients).isfinite()
        mean_loss = self.distributed.all_reduce_mean(torch.where(has_finite_gradients, total_loss, math.nan))
        is_finite = mean_loss.isfinite()
        parameter_group["lr"] = learning_rate
        if uses_cuda_fast_paths(self.distributed.device):
            # Fused Adam reads this flag on the device and skips the update, as it does for `GradScaler`.
            self.optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif is_finite:
            self.optimizer.step()
        for buffer, previous in zip(self._statistics, previous_statistics, strict=True):
            buffer.copy_(torch.where(is_finite, buffer, previous))
        self.scaler.update()
        return PendingScalar(torch.where(is_finite, mean_loss, math.nan))

    def broadcast_statistics(self) -> None:
        """Give every rank the running statistics of rank 0, which are those that checkpoints store."""
        for buffer in self._statistics:
            self.distributed.broadcast(buffer)

    def release_memory(self) -> None:
        """Free the gradients and the CUDA graph, for example for validation. Later steps capture a new graph."""
        self.optimizer.zero_grad()
        if self._graph is not None:
            self._graph.release()

    @torch.no_grad()
    def has_finite_loss(self) -> bool:
        """Return whether the weights, and their loss on one crop of the last batch, are finite.

        A step with a finite loss can still produce weights that overflow. Only the first call after a step checks;
        later calls return True.
        """
        crops, self._last_micro_batch = self._last_micro_batch, None
        if crops is None:
            return True
        self.objective.model.eval()  # The check must not update the running statistics.
        with self._enable_autocast():
            loss = self.objective(crops[:1])
        self.objective.model.train()
        weight_norm = nn.utils.get_total_norm(self.objective.parameters())
        return bool(torch.stack([loss, weight_norm]).isfinite().all())

    def reset_optimizer(self) -> None:
        """Discard Adam's moment estimates."""
        self.optimizer.state.clear()

    def get_state(self) -> TrainStepState:
        return TrainStepState(self.optimizer.state_dict(), self.scaler.state_dict())

    def load_state(self, state: TrainStepState) -> None:
        self.optimizer.load_state_dict(state.optimizer)
        if state.scaler:
            self.scaler.load_state_dict(state.scaler)

    def _compute_gradients(self, crops: Tensor) -> Tensor:
        """Set each parameter's `grad`, and return this rank's loss."""
        self.optimizer.zero_grad()
        total_loss = torch.zeros((), device=crops.device)
        try:
            for index, micro_batch in enumerate(crops.chunk(self.accumulation_steps)):
                is_last = index + 1 == self.accumulation_steps
                with nullcontext() if self._ddp is None or is_last else self._ddp.no_sync():
                    with self._enable_autocast():
                        loss = self._compute_loss(micro_batch) / self.accumulation_steps
                    self.scaler.scale(loss).backward()
                total_loss += loss.detach()
        except TorchDynamoException as error:  # Usually the C++ compiler or Triton is missing.
            cause = " ".join(str(error).strip().partition("\n\n")[0].split())
            if self._compile_mode != "optional":
                raise UserError(f"torch.compile failed ({cause}): omit --compile.") from error
            log.warning("Training continues without torch.compile, which failed: %s", cause)
            self._compile_mode, self._compute_loss = "off", self._module
            return self._compute_gradients(crops)
        return total_loss

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(self.distributed.device.type, self.dtype, enabled=self.dtype != torch.float32)


def _has_unaligned_dilated_conv(model: nn.Module) -> bool:
    """Detect layers for which oneDNN's 16-bit weight gradient reads out of bounds. ESDNet and MBCNN have none.

    The bug is confirmed in torch 2.13. Testing a later release for it requires a CPU with bf16 instructions.
    """
    convs = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    return any(conv.dilation != (1, 1) and conv.in_channels % ONEDNN_CHANNEL_BLOCK for conv in convs)


class _Objective(nn.Module):
    """The network and its loss as one module, so that they are compiled together."""

    def __init__(self, model: Network, loss: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.loss = loss

    def forward(self, crops: Tensor) -> Tensor:
        context = None
        if self.model.context_size and crops.ndim == 2:
            crops, thumbnails, boxes = unpack_samples(crops, self.model.context_size)
            context = FrameContext(*self._convert_pairs(thumbnails), boxes)
        return self.loss(*self.model.forward_training(*self._convert_pairs(crops), context))

    def _convert_pairs(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 (N, 2, H, W, 3) -> two float32 (N, 3, H, W). The permuted views are already channels-last."""
        memory_format = self.model.get_memory_format(pairs.device)
        moire, ground_truth = (
            (images.permute(0, 3, 1, 2) / 255).contiguous(memory_format=memory_format) for images in pairs.unbind(1)
        )
        return moire, ground_truth
