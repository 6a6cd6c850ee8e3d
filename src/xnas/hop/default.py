"""The default pipeline: a rectified Saab tree, a discriminant hop and a logistic head."""

import math
from collections.abc import Sequence

from torch import Tensor

from xnas.hop.budget import MAX_FEATURES, Budget
from xnas.hop.discriminant import add_discriminant_hop
from xnas.hop.head import fit_head
from xnas.hop.network import HopStack, Layout, PixelHopNet, count_parameters
from xnas.hop.training_set import TrainingSet
from xnas.hop.tree import grow_tree, require_room

_KERNEL_SIZE = 3
_GRID = 4
# A side is halved if it is at least this long, and hops are added until no side is longer than the second.
_SHORTEST_POOLED, _LONGEST_LAST = 16, 20
_TREE_SHARE = 0.15
# The least share for discriminant kernels: with many classes they are cheap beside the features' weights.
_DISCRIMINANT_SHARE = 0.12
# Wide discriminant kernels pay once the budget has room for this many.
_WIDE_SIZE, _WIDE_FROM = 5, 192
_MOST_KERNELS = 256


def fit_default(data: TrainingSet, max_params: int | None) -> tuple[PixelHopNet, list[Tensor]]:
    """The network and its tree's energies."""
    channels, *sides = data.images.shape
    layouts = _tree_layouts(sides)
    budget = Budget(max_params, data, layouts)
    first = min(32, 4 + 4 * channels)
    widths = budget.widths(_TREE_SHARE, [first] + [first + 8] * (len(layouts) - 1))
    stack, energies = grow_tree(data.images, data.fitted, layouts, widths)

    layout, kernels = _discriminant_plan(stack, budget, _WIDE_SIZE)
    if kernels < _WIDE_FROM or min(stack.output_shape[1:]) < 2 * _WIDE_SIZE:
        layout, kernels = _discriminant_plan(stack, budget, _KERNEL_SIZE)
    # Far more features than images add time and no accuracy.
    kernels = min(kernels, 32 * (1 + len(data.rows) // 1000))
    if kernels:
        add_discriminant_hop(stack, data, layout, kernels)
    return fit_head(stack, data, budget.features(count_parameters(stack))), energies


def _tree_layouts(sides: Sequence[int]) -> list[Layout]:
    require_room(sides, _KERNEL_SIZE)
    layouts: list[Layout] = []
    while not layouts or max(sides) > _LONGEST_LAST:
        pool = [2 if side >= _SHORTEST_POOLED else 1 for side in sides]
        layouts.append(Layout(_KERNEL_SIZE, _KERNEL_SIZE // 2, pool, _grid(sides)))
        sides = layouts[-1].output_shape(sides)
    return layouts


def _grid(sides: Sequence[int]) -> list[int]:
    return [min(_GRID, side) for side in sides]


def _discriminant_plan(stack: HopStack, budget: Budget, size: int) -> tuple[Layout, int]:
    """The layout for kernels of this size, and how many the budget affords along with their features."""
    channels, *sides = stack.output_shape
    padding = (size - _KERNEL_SIZE) // 2
    grid = _grid(Layout(size, padding, (1, 1)).response_shape(sides))
    cost, features = channels * size**2 + 1, 2 * math.prod(grid)
    room = budget.total - count_parameters(stack) - 2 * budget.feature_cost
    count = max(room // (cost + features * budget.feature_cost), int(_DISCRIMINANT_SHARE * room / cost))
    count = min(count, _MOST_KERNELS, (MAX_FEATURES - stack.n_features) // features)
    # Convolutions work on blocks of 8 kernels, four blocks at a time.
    step = 32 if count >= 64 else 8 if count >= 16 else 1
    return Layout(size, padding, (1, 1), grid), max(0, count // step * step)
