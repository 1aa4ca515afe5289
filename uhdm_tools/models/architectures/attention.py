"""Channel and spatial attention blocks that MDDM, MopNet and FHDe²Net share."""

from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.models.blocks import DenseBlock, make_conv


class SqueezeExcitation(nn.Module):
    """Channel attention from the global mean (Hu et al., CVPR 2018). `hidden_width` is a width, not a ratio."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            make_conv(width, hidden_width, 1), nn.ReLU(), make_conv(hidden_width, width, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        return x * self.gate(x.mean((2, 3), keepdim=True))


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Unscaled softmax attention: `query` (B, C, H, W), `key` and `value` (B, C, h, w) -> (B, C, H, W)."""
    # The fused kernels never store the (HW, hw) matrix, but need a head axis and contiguous channels.
    queries, keys, values = (x.flatten(2).transpose(1, 2).contiguous().unsqueeze(1) for x in (query, key, value))
    attended = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
    return attended.squeeze(1).transpose(1, 2).reshape(query.shape)


def make_zero_projection(input_width: int, output_width: int) -> nn.Conv2d:
    """A 1x1 convolution initialized to zero, so that its residual block starts as the identity."""
    projection = make_conv(input_width, output_width, 1)
    for parameter in projection.parameters():
        nn.init.zeros_(parameter)
    return projection


class NonLocalBlock(nn.Module):
    """Embedded Gaussian self-attention with max-pooled keys and values (Wang et al., CVPR 2018)."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.query = make_conv(width, inner_width, 1)
        self.key = nn.Sequential(make_conv(width, inner_width, 1), nn.MaxPool2d(2))
        self.value = nn.Sequential(make_conv(width, inner_width, 1), nn.MaxPool2d(2))
        self.projection = make_zero_projection(inner_width, width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W); H and W are at least 2."""
        return x + self.projection(compute_attention(self.query(x), self.key(x), self.value(x)))


class GridAttention(nn.Module):
    """One non-local block, applied separately to each of `grid_size` x `grid_size` equal cells."""

    def __init__(self, width: int, inner_width: int, grid_size: int) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.block = NonLocalBlock(width, inner_width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W); H and W are multiples of `grid_size`."""
        _, channels, height, width = x.shape
        count = self.grid_size
        cell_shape = (height // count, width // count, channels)
        # Cells move to the batch axis, in channels-last order.
        cells = x.permute(0, 2, 3, 1).reshape(-1, count, cell_shape[0], count, *cell_shape[1:]).transpose(2, 3)
        attended = self.block(cells.reshape(-1, *cell_shape).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        rows = attended.reshape(-1, count, count, *cell_shape).transpose(2, 3)
        return rows.reshape(-1, height, width, channels).permute(0, 3, 1, 2)


class DenseAttention(nn.Module):
    """`attention` followed by four densely connected layers, with a residual connection around both."""

    def __init__(self, attention: nn.Module, width: int) -> None:
        super().__init__()
        self.attention = attention
        self.dense = DenseBlock(width, width // 2, (1, 1, 1, 1), width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        return x + self.dense(self.attention(x))
