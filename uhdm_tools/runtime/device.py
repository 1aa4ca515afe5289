"""Selection of the compute device and precision."""

import os
from contextlib import AbstractContextManager

import torch

from uhdm_tools.core.errors import UserError
from uhdm_tools.runtime.options import DeviceName, Precision

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_CODEC_THREADS = 8


def select_device(name: DeviceName = "auto") -> torch.device:
    """Return the named device. `auto` is the first available of CUDA, Apple's MPS and the CPU."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(device_type for device_type in is_available if is_available[device_type]))
    if not is_available[name]:
        raise UserError(f"PyTorch finds no {name} device: omit --device, or install a PyTorch build that supports it.")
    return torch.device(name)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the device computes bf16 in hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Every CPU with AMX also has AVX-512 BF16.
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def select_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the named dtype. `auto` is bf16 on hardware that supports it, else fp32; never fp16, which overflows."""
    if precision == "auto":
        return torch.bfloat16 if has_native_bf16(device) else torch.float32
    return _DTYPES[precision]


def get_precision_name(dtype: torch.dtype) -> str:
    """Return the `--precision` value for `dtype`, or torch's name for any other dtype."""
    return next((name for name in _DTYPES if _DTYPES[name] == dtype), str(dtype))


def uses_cuda_fast_paths(device: torch.device) -> bool:
    """Return whether to use fused kernels, CUDA graphs, pinned transfers and GPU metrics on `device`.

    They have not been tested on a GPU, so they require `UHDM_CUDA_FAST_PATHS=1` in the environment.
    """
    return device.type == "cuda" and os.environ.get("UHDM_CUDA_FAST_PATHS") == "1"


def get_codec_thread_count(device: torch.device) -> int:
    """Return the number of threads for decoding or encoding images while a network runs on `device`.

    A GPU needs several to stay busy. With a CPU the network is the bottleneck, and more than one only uses memory.
    """
    return 1 if device.type == "cpu" else min(os.cpu_count() or 1, _MAX_CODEC_THREADS)


def disable_tf32() -> AbstractContextManager[None]:
    """Run fp32 convolutions in full precision. By default cuDNN uses TF32, which has a 10-bit mantissa."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
