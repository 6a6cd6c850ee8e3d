"""One hop: a bank of kernels, and the pooling of their responses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from xnas.hop.channelwise import by_depthwise, by_patches

FLOOR = 1e-3
"""Added under every square root, whose slope at zero would otherwise magnify rounding errors."""
# The deviation of a pooling window, in cells.
_WINDOW_WIDTH = 0.47
# In deviations of a whitened response: a cell with weaker responses than this is not amplified.
_FAINT = 0.1
# Children a parent from which one matrix product beats copying the parent for each of them.
_LARGE_FAMILY = 6
_FEW_RESPONSES = 20_000
_MOST_WEIGHTS = 1 << 28


@dataclass(frozen=True)
class Layout:
    """The geometry of one hop."""

    size: int
    """The side of its kernels."""
    padding: int
    pool: Sequence[int] = (1, 1)
    """The rows and columns of responses of which a plain hop takes the maximum."""
    grid: Sequence[int] | None = None
    """The rows and columns of cells over which a rectified hop averages."""

    def response_shape(self, shape: Sequence[int]) -> list[int]:
        return [side + 2 * self.padding - self.size + 1 for side in shape]

    def output_shape(self, shape: Sequence[int]) -> list[int]:
        return [side // pool for side, pool in zip(self.response_shape(shape), self.pool, strict=True)]


class Hop(nn.Module):
    """The paper's hop, whose pooled maps are both its features and the next hop's input.

    With `parents`, kernel i reads only channel `parents[i]`; without, every kernel reads all channels.
    """

    weight: Tensor
    bias: Tensor | None
    parent_index: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        kernels: int,
        layout: Layout,
        parents: list[int] | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        channels, *sides = input_shape
        self.layout, self.parents, self.response_shape = layout, parents, layout.response_shape(sides)
        self.output_shape = (kernels, *layout.output_shape(sides))
        self.weight = fixed(kernels, channels if parents is None else 1, layout.size, layout.size)
        self.bias = fixed(kernels) if bias else None
        if parents is not None:
            self.register_buffer("parent_index", torch.tensor(parents), persistent=False)

    @property
    def n_responses(self) -> int:
        return self.output_shape[0] * math.prod(self.response_shape)

    @property
    def n_features(self) -> int:
        return math.prod(self.output_shape)

    @property
    def n_macs(self) -> int:
        return self.weight.numel() * math.prod(self.response_shape)

    def kernels(self) -> Tensor:
        return self.weight

    def arguments(self) -> dict[str, Any]:
        return {
            "kernels": self.output_shape[0],
            "layout": asdict(self.layout),
            "parents": self.parents,
            "bias": self.bias is not None,
        }

    def respond(self, maps: Tensor, pool: Callable[[Tensor], Tensor] = lambda responses: responses) -> Tensor:
        """The `(N, kernels, H, W)` responses, after `pool`, which must treat each kernel's map on its own."""
        if self.parents is None:
            return pool(functional.conv2d(maps, self.weight, self.bias, padding=self.layout.padding))
        if len(self.parents) >= _LARGE_FAMILY * len(set(self.parents)):
            return by_patches(maps, self.weight, self.parents, self.layout.padding, pool)
        return pool(by_depthwise(maps, self.weight, self.parent_index, self.layout.padding))

    def forward(self, maps: Tensor, last: bool = False) -> tuple[Tensor | None, Tensor]:
        """This hop's `(N, n_features)` features, if it gives any, and the next hop's input."""
        pooled = self.respond(maps, partial(_max_pool, pool=tuple(self.layout.pool)))
        return pooled.flatten(1), pooled


class RectifiedHop(Hop):
    """The root of each response's positive part, averaged over overlapping cells. Only the last hop gives features.

    Runtimes fuse the rectifier into the convolution and pool in the same layout, so each response is written once.
    With a `rank`, the kernels are mixes of that many. If `normalised`, each cell is divided by its mean.
    """

    mixes: Tensor | None
    window: Tensor
    floor: Tensor
    row_windows: Tensor
    column_windows: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        kernels: int,
        layout: Layout,
        parents: list[int] | None = None,
        bias: bool = False,
        rank: int | None = None,
        normalised: bool = False,
    ) -> None:
        super().__init__(input_shape, rank or kernels, layout, parents, bias)
        assert layout.grid is not None
        self.output_shape, self.normalised = (kernels, *layout.grid), normalised
        self.mixes = fixed(kernels, rank, 1, 1) if rank else None
        rows, columns = map(_Window.of, self.response_shape, layout.grid, strict=True)
        self._stride, self._padding = (rows.stride, columns.stride), (rows.padding, columns.padding)
        window = fixed(kernels, 1, rows.size, columns.size).data.copy_(rows.weights().outer(columns.weights()))
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("floor", window.new_full((kernels,), FLOOR), persistent=False)
        for name, each in (("row_windows", rows), ("column_windows", columns)):
            self.register_buffer(name, each.matrix(), persistent=False)

    @property
    def n_macs(self) -> int:
        mixing = 0 if self.mixes is None else self.mixes.numel() * math.prod(self.response_shape)
        return super().n_macs + mixing + self.n_features * self.window[0].numel()

    def kernels(self) -> Tensor:
        return self.weight if self.mixes is None else torch.tensordot(self.mixes.flatten(1), self.weight, 1)

    def arguments(self) -> dict[str, Any]:
        rank = None if self.mixes is None else len(self.weight)
        return super().arguments() | {"rectified": True, "rank": rank, "normalised": self.normalised}

    def pool(self, responses: Tensor) -> Tensor:
        kernels, (_, rows, columns) = responses.shape[1], self.output_shape
        if torch.is_inference_mode_enabled() and responses.numel() <= _FEW_RESPONSES:
            # The same sums, without the set-up that a convolution costs.
            height, width = self.response_shape
            tall = self.row_windows @ responses.relu_().permute(0, 2, 3, 1).reshape(-1, height, width * kernels)
            cells = self.column_windows @ tall.view(-1, width, kernels)
            return cells.add_(self.floor).view(-1, rows, columns, kernels).permute(0, 3, 1, 2)
        return functional.conv2d(responses.relu_(), self.window, self.floor, self._stride, self._padding, 1, kernels)

    def forward(self, maps: Tensor, last: bool = False) -> tuple[Tensor | None, Tensor]:
        responses = self.respond(maps)
        pooled = self.pool(responses if self.mixes is None else functional.conv2d(responses, self.mixes))
        if not last:
            return None, pooled.sqrt_()
        cells = pooled.permute(0, 2, 3, 1)
        if self.normalised:
            cells = cells / (cells.mean(3, keepdim=True) + _FAINT)
        return cells.sqrt_().flatten(1), pooled


class _Window(NamedTuple):
    """A bell-shaped window that averages a side down to so many cells. Overlap keeps fine detail from aliasing."""

    length: int
    size: int
    stride: int
    padding: int
    deviation: float

    @classmethod
    def of(cls, length: int, cells: int) -> _Window:
        stride = math.ceil(length / cells - 0.5)
        size = length - (cells - 1) * stride
        padding = max(0, math.ceil(stride - size / 2)) if min(stride, cells) > 1 else 0
        return cls(length, size + 2 * padding, stride, padding, _WINDOW_WIDTH * length / cells)

    def weights(self) -> Tensor:
        distances = torch.arange(self.size, dtype=torch.float32) - (self.size - 1) / 2
        return (-0.5 * (distances / self.deviation).square()).softmax(0)

    def matrix(self) -> Tensor:
        """`(cells, length)`"""
        starts = torch.arange(0, self.length + 2 * self.padding - self.size + 1, self.stride) - self.padding
        places = torch.arange(self.length) - starts.unsqueeze(1)
        return functional.pad(self.weights(), (1, 1))[places.clamp(-1, self.size) + 1]


def fixed(*shape: int) -> nn.Parameter:
    # The shape may come from a damaged file.
    if math.prod(shape) > _MOST_WEIGHTS:
        raise ValueError(f"a tensor of shape {shape} passes the limit of {_MOST_WEIGHTS:,} weights")
    return nn.Parameter(torch.zeros(shape, dtype=torch.float32), requires_grad=False)


def _max_pool(responses: Tensor, pool: tuple[int, ...]) -> Tensor:
    rows, columns = pool
    height, width = responses.shape[2] // rows * rows, responses.shape[3] // columns * columns
    # Unlike max_pool2d, this keeps any memory layout and records no indices.
    tall = responses[:, :, 0:height:rows, :width]
    for row in range(1, rows):
        tall = tall.maximum(responses[:, :, row:height:rows, :width])
    pooled = tall[..., ::columns]
    for column in range(1, columns):
        pooled = pooled.maximum(tall[..., column::columns])
    return pooled
