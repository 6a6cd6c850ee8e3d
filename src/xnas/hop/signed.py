"""The default method's hop in files of formats 1 and 2, whose outputs no `RectifiedHop` can give."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xnas.hop.hops import FLOOR, Hop, Layout

_WINDOW_WIDTH = 0.4


class SignedHop(Hop):
    """Its features are the roots of each response's mean positive and negative part. Magnitudes go to the next hop."""

    row_windows: Tensor
    column_windows: Tensor

    def __init__(self, input_shape: Sequence[int], kernels: int, layout: Layout, **options: Any) -> None:
        super().__init__(input_shape, kernels, layout, **options)
        assert layout.grid is not None
        rows, columns = map(_windows, layout.grid, self.response_shape, strict=True)
        self.register_buffer("row_windows", rows, persistent=False)
        self.register_buffer("column_windows", columns, persistent=False)

    @property
    def n_features(self) -> int:
        return 2 * len(self.weight) * len(self.row_windows) * len(self.column_windows)

    def forward(self, maps: Tensor, last: bool = False) -> tuple[Tensor, Tensor]:
        responses, pool = self.respond(maps), tuple(self.layout.pool)
        mean = self._cell_means(responses)
        magnitude = self._cell_means(responses.abs_()).add_(FLOOR)
        # |r| + r and |r| − r are twice the positive and the negative part.
        features = torch.cat([magnitude + mean, magnitude - mean], 1).clamp_(min=FLOOR).sqrt_()
        return features, responses if last else _mean_pool(responses, pool).add_(FLOOR).sqrt_()

    def _cell_means(self, responses: Tensor) -> Tensor:
        _, kernels, height, width = responses.shape
        if torch.compiler.is_exporting():
            # ONNX keeps channels first, where one product does the job without moving the responses.
            windows = self.row_windows[:, None, :, None] * self.column_windows[:, None, :]
            return (responses.flatten(2) @ windows.reshape(-1, height * width).T).mT.flatten(1)
        rows = self.row_windows @ responses.permute(0, 2, 3, 1).reshape(-1, height, width * kernels)
        return (self.column_windows @ rows.view(-1, width, kernels)).view(-1, self.n_features // 2)


def _windows(cells: int, length: int) -> Tensor:
    """`(cells, length)`: overlapping bell-shaped weights that average a side down to `cells` values."""
    positions = (torch.arange(length, dtype=torch.float32) + 0.5) * cells / length
    distances = positions - (torch.arange(cells) + 0.5).unsqueeze(1)
    return (-0.5 * (distances / _WINDOW_WIDTH).square()).softmax(1)


def _mean_pool(responses: Tensor, pool: tuple[int, ...]) -> Tensor:
    # On few channels, a depthwise convolution is twice as fast as avg_pool2d.
    kernels = responses.new_full((responses.shape[1], 1, *pool), 1 / math.prod(pool))
    return functional.conv2d(responses, kernels, stride=pool, groups=len(kernels))
