"""PSNR, and SSIM (Wang et al., IEEE TIP 2004) as each benchmark protocol defines it.

Images are RGB (H, W, 3): uint8, or floating-point, which is clamped to [0, 1] here. They are processed in tiles that
fit in the CPU cache or, if `device` is a CUDA device, by PyTorch in float64.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.runtime.device import uses_cuda_fast_paths
from uhdm_tools.runtime.transfer import copy_to_device

ImageArray = NDArray[Any]

PSNR_CEILING = 100.0  # dB. Identical images would score infinity, which dominates a mean and is not valid JSON.
_PSNR_STRIP_HEIGHT = 16
_TONE_TERM_COUNT = 11
_TONE_RCOND = 1e-12  # Smaller singular values of the normal equations, relative to the largest, are rounding errors.
_SSIM_TILE_HEIGHT = 128
_SSIM_TILE_WIDTH = 256
_CUDA_TILE_HEIGHT = 512
_CUDA_TILE_WIDTH = 8192
_SSIM_K1 = 0.01
_SSIM_K2 = 0.03
_GAUSSIAN_WINDOW = cv2.getGaussianKernel(11, 1.5).ravel()
_UNIFORM_WINDOW = np.full(7, 1 / 7)


@dataclass(frozen=True)
class _ProtocolDefinition:
    """How one benchmark computes its scores.

    Attributes:
        window: One axis of SSIM's separable window.
        is_quantized: Images are rounded to 8 bits before any score.
        uses_sample_variance: Variances are divided by N - 1 instead of N.
        data_range: SSIM's dynamic range, as a multiple of the images' range.
        is_volumetric: The window also spans R, G and B, and all edges are replicated.
    """

    description: str
    window: NDArray[Any]
    is_quantized: bool = True
    uses_sample_variance: bool = False
    data_range: float = 1.0
    is_volumetric: bool = False


_DEFINITIONS: dict[BenchmarkProtocol, _ProtocolDefinition] = {
    "uhdm": _ProtocolDefinition("unrounded, 11 x 11 Gaussian SSIM", _GAUSSIAN_WINDOW, is_quantized=False),
    "fhdmi": _ProtocolDefinition("8-bit, 7 x 7 uniform SSIM", _UNIFORM_WINDOW, uses_sample_variance=True),
    "tip2018": _ProtocolDefinition("8-bit, 11 x 11 x 11 Gaussian SSIM", _GAUSSIAN_WINDOW, is_volumetric=True),
    "lcdmoire": _ProtocolDefinition(
        "8-bit, 7 x 7 uniform SSIM, range 2", _UNIFORM_WINDOW, uses_sample_variance=True, data_range=2.0
    ),
}


def describe_protocol(protocol: BenchmarkProtocol) -> str:
    """Return a short description of the protocol's quantization and SSIM window."""
    return _DEFINITIONS[protocol].description


def compute_psnr(
    output: ImageArray,
    ground_truth: ImageArray,
    protocol: BenchmarkProtocol = "uhdm",
    device: torch.device | None = None,
) -> float:
    """Return the PSNR in dB, from the mean squared error over all three channels, at most `PSNR_CEILING`."""
    _check_shapes(output, ground_truth, min_size=1)
    definition = _DEFINITIONS[protocol]
    if output.dtype == ground_truth.dtype == np.uint8:
        squared_error = cv2.norm(output, ground_truth, cv2.NORM_L2SQR)
    elif _is_cuda(device):
        difference = _upload_levels(output, definition, device) - _upload_levels(ground_truth, definition, device)
        squared_error = difference.square_().sum(dtype=torch.float64).item()
    else:
        strips = (slice(top, top + _PSNR_STRIP_HEIGHT) for top in range(0, len(ground_truth), _PSNR_STRIP_HEIGHT))
        squared_error = sum(
            cv2.norm(_to_levels(output[strip], definition), _to_levels(ground_truth[strip], definition), cv2.NORM_L2SQR)
            for strip in strips
        )
    return _convert_to_psnr(squared_error / ground_truth.size)


def compute_tone_fitted_psnr(
    output: ImageArray, ground_truth: ImageArray, protocol: BenchmarkProtocol = "uhdm"
) -> float:
    """Return the PSNR in dB after a least-squares fit that removes differences in color, exposure and vignetting.

    Each channel of `ground_truth` is regressed on the output's R, G, B, their squares, and 1, x, y, x², y². The fitted
    image is neither clamped nor rounded.
    """
    _check_shapes(output, ground_truth, min_size=1)
    definition = _DEFINITIONS[protocol]
    height, width = ground_truth.shape[:2]
    xs, ys = np.linspace(-1, 1, width), np.linspace(-1, 1, height)[:, None]
    gram = np.zeros((_TONE_TERM_COUNT + 3, _TONE_TERM_COUNT + 3))
    for top in range(0, height, _PSNR_STRIP_HEIGHT):
        strip = slice(top, top + _PSNR_STRIP_HEIGHT)
        colors = np.moveaxis(_to_levels(output[strip], definition), -1, 0).astype(np.float64) / 127.5 - 1
        targets = np.moveaxis(_to_levels(ground_truth[strip], definition), -1, 0)
        planes = np.broadcast_arrays(*colors, *colors**2, 1.0, xs, ys[strip], xs**2, ys[strip] ** 2, *targets)
        columns = np.reshape(planes, (len(gram), -1))
        gram += columns @ columns.T
    terms, channels = slice(_TONE_TERM_COUNT), slice(_TONE_TERM_COUNT, None)
    # The normal equations are singular for a gray or constant output, which lstsq allows.
    coefficients = np.linalg.lstsq(gram[terms, terms], gram[terms, channels], rcond=_TONE_RCOND)[0]
    squared_error = np.trace(gram[channels, channels] - gram[channels, terms] @ coefficients)
    return _convert_to_psnr(float(squared_error) / ground_truth.size)


def compute_ssim(
    output: ImageArray,
    ground_truth: ImageArray,
    protocol: BenchmarkProtocol = "uhdm",
    device: torch.device | None = None,
) -> float:
    """Return the mean SSIM over all channels and window positions."""
    definition = _DEFINITIONS[protocol]
    overlap = len(definition.window) - 1
    _check_shapes(output, ground_truth, min_size=1 if definition.is_volumetric else len(definition.window))
    if definition.is_volumetric:
        radius = overlap // 2
        padding = [(radius, radius), (radius, radius), (0, 0)]
        output = np.pad(output, padding, mode="edge")
        ground_truth = np.pad(ground_truth, padding, mode="edge")
    height, width = ground_truth.shape[0] - overlap, ground_truth.shape[1] - overlap

    def list_tiles(tile_height: int, tile_width: int) -> list[tuple[slice, slice]]:
        return [
            np.s_[top : top + tile_height + overlap, left : left + tile_width + overlap]
            for top in range(0, height, tile_height)
            for left in range(0, width, tile_width)
        ]

    if _is_cuda(device):
        x, y = _upload_levels(output, definition, device), _upload_levels(ground_truth, definition, device)
        tiles = list_tiles(_CUDA_TILE_HEIGHT, _CUDA_TILE_WIDTH)
        total = sum(_sum_ssim_in_torch(x[tile], y[tile], definition) for tile in tiles)
    else:
        total = sum(
            _sum_ssim_in_opencv(
                _to_levels(output[tile], definition), _to_levels(ground_truth[tile], definition), definition
            )
            for tile in list_tiles(_SSIM_TILE_HEIGHT, _SSIM_TILE_WIDTH)
        )
    return total / (height * width * 3)


def require_min_size(image: ImageArray, min_size: int) -> None:
    """Raise `UserError` if the height or width of `image` is below `min_size` pixels."""
    height, width = image.shape[:2]
    if min(height, width) < min_size:
        raise UserError(
            f"An image of {width} x {height} px is too small to score: the minimum is {min_size} x {min_size} px."
        )


def _check_shapes(output: ImageArray, ground_truth: ImageArray, min_size: int) -> None:
    if output.shape != ground_truth.shape or ground_truth.shape[2:] != (3,):
        raise ValueError(
            f"output.shape={output.shape} and ground_truth.shape={ground_truth.shape} must be the same (H, W, 3)."
        )
    require_min_size(ground_truth, min_size)


def _convert_to_psnr(mean_squared_error: float) -> float:
    """Return the PSNR in dB for an error in 8-bit levels, at most `PSNR_CEILING`."""
    if mean_squared_error <= 0:
        return PSNR_CEILING
    return min(10 * math.log10(255**2 / mean_squared_error), PSNR_CEILING)


def _to_levels(image: ImageArray, definition: _ProtocolDefinition) -> NDArray[np.float32]:
    """Return a float32 copy of `image` in [0, 255], rounded if the protocol is quantized."""
    levels = image.astype(np.float32)
    if image.dtype != np.uint8:
        np.clip(levels, 0, 1, out=levels)
        levels *= 255
        if definition.is_quantized:
            np.rint(levels, out=levels)
    return levels


def _is_cuda(device: torch.device | None) -> TypeGuard[torch.device]:
    return device is not None and uses_cuda_fast_paths(device)


def _upload_levels(image: ImageArray, definition: _ProtocolDefinition, device: torch.device) -> Tensor:
    """Return `_to_levels(image, definition)`, computed on `device`."""
    levels = copy_to_device(torch.from_numpy(np.require(image, requirements=["C", "W"])), device).float()
    if image.dtype == np.uint8:
        return levels
    levels = levels.clamp(0, 1).mul_(255)
    return levels.round_() if definition.is_quantized else levels


def _make_channel_filter(window: NDArray[Any]) -> NDArray[Any]:
    """Return the 3 x 3 matrix that filters along the channel axis: the filter applied to the identity."""
    return cv2.sepFilter2D(np.eye(3), -1, np.ones(1), window, borderType=cv2.BORDER_REPLICATE)


def _sum_ssim_in_opencv(x: NDArray[np.float32], y: NDArray[np.float32], definition: _ProtocolDefinition) -> float:
    """Return the sum of SSIM over the windows that lie entirely inside the (h, w, 3) tiles `x` and `y`."""

    def compute_local_mean(values: NDArray[Any]) -> NDArray[Any]:
        mean = cv2.sepFilter2D(values, -1, definition.window, definition.window)
        return cv2.transform(mean, _make_channel_filter(definition.window)) if definition.is_volumetric else mean

    radius = len(definition.window) // 2
    ssim_map = _compute_ssim_map(x, y, compute_local_mean, definition)
    return float(sum(cv2.sumElems(ssim_map[radius:-radius, radius:-radius])))


def _sum_ssim_in_torch(x: Tensor, y: Tensor, definition: _ProtocolDefinition) -> float:
    """Like `_sum_ssim_in_opencv`. float64 also keeps cuDNN from rounding to TF32."""
    window = torch.tensor(definition.window, device=x.device).repeat(3, 1, 1, 1)

    def compute_local_mean(values: Tensor) -> Tensor:
        mean = F.conv2d(F.conv2d(values, window, groups=3), window.mT, groups=3)
        if definition.is_volumetric:
            return torch.tensordot(torch.tensor(_make_channel_filter(definition.window), device=x.device), mean, 1)
        return mean

    x, y = (tile.permute(2, 0, 1).to(torch.float64, memory_format=torch.contiguous_format) for tile in (x, y))
    return _compute_ssim_map(x, y, compute_local_mean, definition).sum().item()


def _compute_ssim_map[Array: (NDArray[Any], Tensor)](
    x: Array, y: Array, compute_local_mean: Callable[[Array], Array], definition: _ProtocolDefinition
) -> Array:
    """Return SSIM at each position of `compute_local_mean`'s window.

    SSIM is expressed in s = x + y and d = x - y, using 4 cov(x, y) = var s - var d and
    2 (var x + var y) = var s + var d. That takes four filters instead of five, and avoids cancellation in float32.
    """
    window_size = len(definition.window)
    c1 = 2 * (_SSIM_K1 * 255 * definition.data_range) ** 2
    c2 = 2 * (_SSIM_K2 * 255 * definition.data_range) ** 2
    if definition.uses_sample_variance:
        c2 *= 1 - 1 / window_size**2
    # Subtracting this makes s zero in a constant tile, where rounding errors would matter most.
    offset = x[0, 0, 0] + y[0, 0, 0]
    s = x + y - offset
    d = x - y
    mean_s = compute_local_mean(s)
    luminance_d = compute_local_mean(d)
    luminance_d *= luminance_d
    variance_s = compute_local_mean(s * s) - mean_s * mean_s + c2
    variance_d = compute_local_mean(d * d) - luminance_d
    luminance_s = (mean_s + offset) ** 2 + c1
    ssim_map = (luminance_s - luminance_d) * (variance_s - variance_d)
    ssim_map /= (luminance_s + luminance_d) * (variance_s + variance_d)
    return ssim_map
