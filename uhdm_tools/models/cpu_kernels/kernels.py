"""Float32 CPU kernels: 1x1 convolution, and 3x3 by Winograd F(6x6, 3x3), which needs a fifth of the multiplications.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016. A convolution with dilation d is d * d
undilated ones on interleaved grids. A patch is 8 x 8 inputs and yields 6 x 6 outputs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from uhdm_tools.models.cpu_kernels.jit import LANE_COUNT, Index, Kernel, Pointer, Vector

_OUTPUT_SIZE = 6
_INPUT_SIZE = 8
_PLANE_COUNT = _INPUT_SIZE**2
_GEMM_ROW_COUNT = 6  # 12 of AVX2's 16 registers accumulate
_PATCHES_PER_CHUNK = 4 * _GEMM_ROW_COUNT  # transformed together, so that they stay in the cache

# The three transforms interpolate at 0, 1, -1, 2, -2, 1/2, -1/2 and infinity.
_WEIGHT_TRANSFORM = torch.tensor(
    [[180, 0, 0], [-40, -40, -40], [-40, 40, -40], [2, 4, 8], [2, -4, 8], [4, 2, 1], [4, -2, 1], [0, 0, 180]],
).div(180)


def _transform_input(x: Sequence[Vector]) -> list[Vector]:
    result = [x[0] - x[6] + 5.25 * (x[4] - x[2])]
    for even, odd in (
        (x[2] + x[6] - 4.25 * x[4], x[1] + x[5] - 4.25 * x[3]),
        (x[6] + 0.25 * x[2] - 1.25 * x[4], 0.5 * x[1] - 2.5 * x[3] + 2.0 * x[5]),
        (x[6] + 4.0 * x[2] - 5.0 * x[4], 2.0 * x[1] - 2.5 * x[3] + 0.5 * x[5]),
    ):
        result += [even + odd, even - odd]
    return [*result, x[7] - x[1] + 5.25 * (x[3] - x[5])]


def _transform_output(x: Sequence[Vector]) -> list[Vector]:
    sums, differences = [x[i] + x[i + 1] for i in (1, 3, 5)], [x[i] - x[i + 1] for i in (1, 3, 5)]
    result = [a + 2.0**power * b + 2.0 ** (5 - power) * c for power, (a, b, c) in enumerate([sums, differences] * 3)]
    return [x[0] + result[0], *result[1:-1], x[7] + result[-1]]


def pack_weight(weight: Tensor) -> Tensor:
    """(out, in, 1, 1) or (out, in, 3, 3) -> (1 or 64, out / LANE_COUNT, in, LANE_COUNT)"""
    planes = weight.flatten(2).unflatten(0, (-1, LANE_COUNT)).permute(3, 0, 2, 1).contiguous()
    if len(planes) == 1:
        return planes
    return torch.tensordot(torch.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM), planes, 1)


def get_workspace_size(in_channels: int, out_channels: int) -> int:
    """Return the number of float32 values that `convolve_3x3` needs as scratch memory."""
    return _PLANE_COUNT * (_get_plane_stride(in_channels) + _get_plane_stride(out_channels) + LANE_COUNT)


def _get_plane_stride[T: (int, Index)](channel_count: T) -> T:
    return channel_count * _PATCHES_PER_CHUNK + LANE_COUNT  # the padding spreads the planes over the cache's sets


def _multiply_rows(kernel: Kernel, rows: Sequence[Pointer], panel: Pointer, length: Index) -> list[Vector]:
    """The GEMM microkernel: (len(rows), length) x (length, LANE_COUNT)."""
    sums = kernel.create_zeros(len(rows))
    with kernel.loop(length, 1, sums) as index:
        factor = panel[index * LANE_COUNT]
        sums[:] = [total + factor * row.broadcast(index) for total, row in zip(sums, rows, strict=True)]
    return sums


def convolve_1x1(
    kernel: Kernel,
    x: Pointer, x_row_stride: Index, x_column_stride: Index, in_channels: Index,
    output: Pointer, row_stride: Index, column_stride: Index, out_channels: Index,
    height: Index, width: Index, weight: Pointer, bias: Pointer, minimum: Pointer,
) -> None:  # fmt: skip
    """`height` and `width` are those of `output`. Strides are in elements. Results are clamped below at `minimum`."""
    with kernel.loop(height) as top, kernel.loop(width, _GEMM_ROW_COUNT) as left:
        columns = [(left + i).clamp_above(width - 1) for i in range(_GEMM_ROW_COUNT)]
        pixels = [x + (top * x_row_stride + column * x_column_stride) for column in columns]
        with kernel.loop(out_channels, LANE_COUNT) as channel:
            sums = _multiply_rows(kernel, pixels, weight + channel * in_channels, in_channels)
            for column, total in zip(columns, sums, strict=True):
                result = (total + bias[channel]).clamp_below(minimum.broadcast(0))
                output[top * row_stride + column * column_stride + channel] = result


def convolve_3x3(
    kernel: Kernel,
    x: Pointer, x_row_stride: Index, x_column_stride: Index, in_channels: Index,
    output: Pointer, row_stride: Index, column_stride: Index, out_channels: Index,
    height: Index, width: Index, weight: Pointer, bias: Pointer, minimum: Pointer, dilation: Index, workspace: Pointer,
) -> None:  # fmt: skip
    """As `convolve_1x1`; `x` is larger than `output` by `dilation` on each side."""
    in_stride, out_stride = _get_plane_stride(in_channels), _get_plane_stride(out_channels)
    patches = workspace
    products = patches + in_stride * _PLANE_COUNT
    partial = products + out_stride * _PLANE_COUNT
    period = dilation * _OUTPUT_SIZE
    patch_row_count, patch_column_count = (
        length // period * dilation + (length % period).clamp_above(dilation) for length in (height, width)
    )
    inputs = range(_INPUT_SIZE)

    def get_origin(patch: Index) -> tuple[Index, Index]:
        position = patch // patch_column_count, patch % patch_column_count
        top, left = (index // dilation * period + index % dilation for index in position)
        return top, left

    def transform_patch(top: Index, left: Index, target: Pointer) -> None:
        # Coordinates are clamped to the input: what they replace reaches only outputs that are not stored.
        last_row, last_column = height + 2 * dilation - 1, width + 2 * dilation - 1
        rows = [(top + i * dilation).clamp_above(last_row) * x_row_stride for i in inputs]
        with kernel.loop(in_channels, LANE_COUNT) as channel:
            with kernel.loop(_INPUT_SIZE) as j:
                column = x + ((left + j * dilation).clamp_above(last_column) * x_column_stride + channel)
                for row in rows:
                    column.prefetch(row + 2 * LANE_COUNT)
                for i, vector in enumerate(_transform_input([column[row] for row in rows])):
                    partial[(j + i * _INPUT_SIZE) * LANE_COUNT] = vector
            with kernel.loop(_PLANE_COUNT, _INPUT_SIZE) as plane:
                for k, vector in enumerate(_transform_input([partial[(plane + k) * LANE_COUNT] for k in inputs])):
                    target[(plane + k) * in_stride + channel] = vector

    def multiply_plane(plane: Index, patch_count: Index) -> None:
        """GEMM: (patch_count, in_channels) x (in_channels, out_channels)."""
        with kernel.loop(patch_count, _GEMM_ROW_COUNT) as patch, kernel.loop(out_channels, LANE_COUNT) as column:
            rows = [patches + (plane * in_stride + (patch + i) * in_channels) for i in range(_GEMM_ROW_COUNT)]
            panel = weight + (plane * out_channels + column) * in_channels
            for i, total in enumerate(_multiply_rows(kernel, rows, panel, in_channels)):
                products[plane * out_stride + (patch + i) * out_channels + column] = total

    def store_patch(top: Index, left: Index, source: Pointer) -> None:
        with kernel.loop(out_channels, LANE_COUNT) as channel:
            with kernel.loop(_INPUT_SIZE) as j:
                column = [source[(j + i * _INPUT_SIZE) * out_stride + channel] for i in inputs]
                for i, vector in enumerate(_transform_output(column)):
                    partial[(j + i * _INPUT_SIZE) * LANE_COUNT] = vector
            with kernel.loop(_OUTPUT_SIZE) as y, (top + y * dilation).if_below(height):
                row = output + ((top + y * dilation) * row_stride + channel)
                vectors = _transform_output([partial[(y * _INPUT_SIZE + k) * LANE_COUNT] for k in inputs])
                for k, vector in enumerate(vectors):
                    with (left + k * dilation).if_below(width):
                        result = (vector + bias[channel]).clamp_below(minimum.broadcast(0))
                        row[(left + k * dilation) * column_stride] = result

    total_patch_count = patch_row_count * patch_column_count
    with kernel.loop(total_patch_count, _PATCHES_PER_CHUNK) as first:
        patch_count = (total_patch_count - first).clamp_above(_PATCHES_PER_CHUNK)
        with kernel.loop(patch_count) as patch:
            transform_patch(*get_origin(first + patch), patches + patch * in_channels)
        with kernel.loop(_PLANE_COUNT) as plane:
            multiply_plane(plane, patch_count)
        with kernel.loop(patch_count) as patch:
            store_patch(*get_origin(first + patch), products + patch * out_channels)
