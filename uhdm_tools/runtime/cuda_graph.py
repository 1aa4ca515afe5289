"""CUDA graphs: a function's kernels are recorded once, and then launched without running its Python code."""

from collections.abc import Callable

import torch
from torch import Tensor


class GraphedFunction[Result]:
    """Calls `function` for the first `warmup_calls` inputs of a shape in a row, and then replays a graph of it.

    `function` must launch the same kernels for every input of one shape, and must not synchronize with the host.
    Each replay overwrites the tensors of the previous result. Only the graph of the latest shape is kept.
    """

    def __init__(self, function: Callable[[Tensor], Result], device: torch.device, warmup_calls: int) -> None:
        self._function, self._warmup_calls = function, warmup_calls
        self._stream = torch.cuda.Stream(device)  # The default stream cannot be captured.
        self._shape: torch.Size | None = None
        self._call_count = 0
        self._capture: tuple[torch.cuda.CUDAGraph, Tensor, Result] | None = None

    def __call__(self, argument: Tensor) -> Result:
        """`argument` is on the device."""
        if argument.shape != self._shape:
            self.release()
            self._shape = argument.shape
        self._call_count += 1
        if self._call_count <= self._warmup_calls:
            return self._function(argument)
        if self._capture is None:
            graph, static_argument = torch.cuda.CUDAGraph(), argument.clone()
            # Other threads may allocate pinned memory meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._capture = graph, static_argument, self._function(static_argument)
        graph, static_argument, result = self._capture
        static_argument.copy_(argument)
        graph.replay()
        return result

    def is_captured(self, shape: tuple[int, ...]) -> bool:
        """Return whether an argument of `shape` would replay an existing graph, and so allocate no memory."""
        return self._capture is not None and shape == self._shape

    def release(self) -> None:
        """Drop the graph, whose memory pool no other allocation can use."""
        self._shape, self._call_count, self._capture = None, 0, None
