"""Triton kernels for 16-bit feature maps, which accumulate in float32.

A feature map is an (H, W, C) view whose channels are adjacent, and whose pixel stride and offset are multiples of 16
elements. It may therefore be a channel slice of a wider buffer, which cuDNN under PyTorch would first copy. Sizes are
run-time arguments, so a new image size compiles nothing.
"""

# mypy: ignore-errors
# Kernel parameters have Triton's compile-time types, which Python annotations cannot express.

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

VECTOR_LENGTH = 8  # 16 bytes, the widest load
_VECTORS_PER_PROGRAM = 256
_TILE_WIDTH = 128


@triton.jit(do_not_specialize=["input_channels", "output_channels", "kernel_size", "stride", "dilation", "relu"])
def _conv2d_kernel(
    source, weight, bias, residual, output,
    input_channels, output_channels, kernel_size, stride, dilation, relu,
    TILE_WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Implicit GEMM: each program computes `BLOCK_N` channels of `TILE_WIDTH` pixels in one row.

    A descriptor reads zeros outside its tensor and drops writes there, which implements the padding.
    """
    channel_blocks = tl.cdiv(output_channels, BLOCK_N)
    first_channel = tl.program_id(0) % channel_blocks * BLOCK_N
    left = tl.program_id(0) // channel_blocks * TILE_WIDTH
    row = tl.program_id(1)
    padding = kernel_size // 2 * dilation
    shift = stride - 1  # For strides 1 and 2, `>> shift` is floor division and `& shift` the remainder.
    accumulator = tl.zeros((TILE_WIDTH, BLOCK_N), tl.float32)
    kx = 0
    ky = 0
    channel = 0
    # One flat loop, because Triton pipelines the loads of the innermost loop only.
    for _ in range(kernel_size * kernel_size * tl.cdiv(input_channels, BLOCK_K)):
        dx = kx * dilation - padding
        y = row * stride + ky * dilation - padding
        pixels = source.load([y, dx & shift, left + (dx >> shift), channel]).reshape(TILE_WIDTH, BLOCK_K)
        weights = weight.load([ky, kx, first_channel, channel]).reshape(BLOCK_N, BLOCK_K)
        accumulator = tl.dot(pixels, weights.T, accumulator)
        channel += BLOCK_K
        kx = tl.where(channel >= input_channels, kx + 1, kx)
        channel = tl.where(channel >= input_channels, 0, channel)
        ky = tl.where(kx == kernel_size, ky + 1, ky)
        kx = tl.where(kx == kernel_size, 0, kx)
    channels = first_channel + tl.arange(0, BLOCK_N)
    accumulator += tl.load(bias + channels, channels < output_channels).to(tl.float32)[None, :]
    accumulator = tl.where((accumulator < 0) & (relu != 0), 0.0, accumulator)
    if residual is not None:
        accumulator += residual.load([row, left, first_channel]).reshape(TILE_WIDTH, BLOCK_N).to(tl.float32)
    output.store([row, left, first_channel], accumulator.to(output.dtype).reshape(1, TILE_WIDTH, BLOCK_N))


def _describe(tensor: Tensor, *block_shape: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(block_shape))


def conv2d(
    source: Tensor,
    weight: Tensor,
    bias: Tensor,
    output: Tensor,
    stride: int,
    dilation: int,
    relu: bool,
    residual: Tensor | None,
) -> None:
    """Write the zero-padded convolution of `source`, plus `bias`, after an optional ReLU, plus `residual`.

    Args:
        weight: (C_out, C_in, K, K) with odd K, channels-last and aligned like a feature map.
        stride: 1, or 2 if the height and width of `source` are even.
    """
    output_channels, input_channels, kernel_size, _ = weight.shape
    block_n = 32 if output_channels <= 32 else 64 if output_channels <= 64 else 128
    block_k = 16 if input_channels <= 16 else 32
    tile_width = _TILE_WIDTH
    height, width = output.shape[:2]
    row_stride, pixel_stride, _ = source.stride()
    # (H, stride, W / stride, C): the pixels that one tap reads are adjacent along the third axis.
    phases = source.as_strided(
        (len(source), stride, width, input_channels), (row_stride, pixel_stride, stride * pixel_stride, 1)
    )
    grid = (triton.cdiv(width, tile_width) * triton.cdiv(output_channels, block_n), height)
    _conv2d_kernel[grid](
        _describe(phases, 1, 1, tile_width, block_k),
        _describe(weight.permute(2, 3, 0, 1), 1, 1, block_n, block_k),
        bias,
        None if residual is None else _describe(residual, 1, tile_width, block_n),
        _describe(output, 1, tile_width, block_n),
        input_channels, output_channels, kernel_size, stride, dilation, int(relu),
        tile_width, block_n, block_k, num_warps=4, num_stages=4, enable_fp_fusion=True,
    )  # fmt: skip


@triton.jit
def _get_bilinear_taps(index, step, length):
    position = tl.maximum((index + 0.5) * step - 0.5, 0.0)
    low = position.to(tl.int32)
    return low, tl.minimum(low + 1, length - 1), position - low


@triton.jit(do_not_specialize=["height", "width", "vector_count"])
def _sum_resized_kernel(
    sources, pixel_strides, steps, gains, output, output_pixel_stride, height, width, vector_count,
    IS_RESIZED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`steps` are source pixels per output pixel, and bit i of `IS_RESIZED` is set if `steps[i]` is not 1."""
    row = tl.program_id(1)
    vectors = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = vectors // vector_count
    channels = vectors % vector_count * 8 + tl.arange(0, 8)[None, :]
    mask = columns < width
    total = tl.zeros((BLOCK, 8), tl.float32)
    for index in tl.static_range(len(sources)):
        source = sources[index] + channels
        pixel_stride = pixel_strides[index]
        if (IS_RESIZED >> index) & 1:
            step = steps[index]
            source_width = (width * step).to(tl.int32)
            top, bottom, y_fraction = _get_bilinear_taps(row, step, (height * step).to(tl.int32))
            left, right, x_fraction = _get_bilinear_taps(columns, step, source_width)
            upper = source + top.to(tl.int64) * source_width * pixel_stride
            lower = source + bottom.to(tl.int64) * source_width * pixel_stride
            term = tl.load(upper + left * pixel_stride, mask).to(tl.float32) * ((1 - x_fraction) * (1 - y_fraction))
            term += tl.load(upper + right * pixel_stride, mask).to(tl.float32) * (x_fraction * (1 - y_fraction))
            term += tl.load(lower + left * pixel_stride, mask).to(tl.float32) * ((1 - x_fraction) * y_fraction)
            term += tl.load(lower + right * pixel_stride, mask).to(tl.float32) * (x_fraction * y_fraction)
        else:
            term = tl.load(source + (row.to(tl.int64) * width + columns) * pixel_stride, mask).to(tl.float32)
        if gains[index] is not None:
            term *= tl.load(gains[index] + channels).to(tl.float32)
        total += term
    output += (row.to(tl.int64) * width + columns) * output_pixel_stride + channels
    tl.store(output, total.to(output.dtype.element_ty), mask)


def sum_resized(sources: Sequence[Tensor], gains: Sequence[Tensor | None], output: Tensor) -> None:
    """Write the sum of `sources`, each resized bilinearly to the size of `output` and multiplied by its (C,) gain.

    The ratios of the sizes must be powers of two, and C a multiple of `VECTOR_LENGTH`.
    """
    height, width, channels = output.shape
    vector_count = channels // VECTOR_LENGTH
    steps = tuple(source.shape[0] / height for source in sources)
    _sum_resized_kernel[triton.cdiv(width * vector_count, _VECTORS_PER_PROGRAM), height](
        tuple(sources), tuple(source.stride(1) for source in sources), steps, tuple(gains),
        output, output.stride(1), height, width, vector_count,
        sum(1 << index for index, step in enumerate(steps) if step != 1), _VECTORS_PER_PROGRAM,
        enable_fp_fusion=True,
    )  # fmt: skip
