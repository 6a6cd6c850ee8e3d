"""The default method's networks: their shapes, their costs, and the largest that a budget affords."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from xnas.hop.hops import Layout, RectifiedHop
from xnas.hop.images import Images
from xnas.hop.network import PixelHopNet, count_parameters
from xnas.hop.tree import Tree, grow_tree, require_room

KERNEL_SIZE = 3
# A side is halved if it is at least this long, and hops are added until no side is longer than the second.
_SHORTEST_POOLED, _LONGEST_LAST = 16, 20
# The most that the tree takes of the parameters and of the MACs, when it could be narrower.
_TREE_PARAMS, _TREE_MACS = 0.15, 0.4
# Kernels lie in the span of the patches' leading components: this many, and more for a wide hop.
_LEAST_RANK, _MOST_RANK, _KERNELS_A_COMPONENT = 64, 128, 12
# From here on, normalising the cells costs little beside the kernels.
_NORMALISED_FROM = 128
_MOST_FEATURES = 1 << 17


@dataclass(frozen=True)
class Limits:
    params: float
    macs: float
    kernels: int

    def allow(self, network: PixelHopNet) -> bool:
        return count_parameters(network) <= self.params and network.n_macs <= self.macs


@dataclass(frozen=True)
class Design:
    """As it starts, the smallest: one kernel in each hop of the tree, and one feature."""

    image_shape: tuple[int, ...]
    classes: int
    cells: int = 1
    """Along each side of the grid from which the features come."""
    size: int = KERNEL_SIZE
    """Of the discriminant kernels. 0 leaves them out, and features are then chosen among the tree's."""
    mirrored: bool = False
    signs: int = 1
    """With 2, each kernel of the first hop is there with both signs."""
    width: int = 1
    """Of the tree's first hop."""
    kernels: int = 0
    features: int = 1

    def tree(self) -> tuple[list[Layout], list[int]]:
        """Each Saab hop's layout and its most kernels."""
        sides: Sequence[int] = self.image_shape[1:]
        require_room(sides, KERNEL_SIZE)
        layouts: list[Layout] = []
        while not layouts or max(sides) > _LONGEST_LAST:
            sides = tuple(side // 2 if side >= _SHORTEST_POOLED else side for side in sides)
            layouts.append(Layout(KERNEL_SIZE, KERNEL_SIZE // 2, grid=sides))
        if not self.size:
            layouts[-1] = replace(layouts[-1], grid=self._grid(sides))
        return layouts, [self.signs * self.width] + [self.signs * (self.width + self.width // 8 * 4)] * (
            len(layouts) - 1
        )

    def grown_tree(self, images: Images, rows: np.ndarray) -> Tree:
        return grow_tree(images, rows, *self.tree(), signs=self.signs)

    def discriminant_hop(self, input_shape: Sequence[int]) -> RectifiedHop:
        """Unfitted. Its kernels are stored as mixes of the components where that is cheaper."""
        layout = Layout(self.size, 0, grid=self._grid([side - self.size + 1 for side in input_shape[1:]]))
        taps, rank = input_shape[0] * self.size**2, self.rank
        factorised = rank * (taps + self.kernels) < 0.85 * taps * self.kernels
        normalised = self.kernels >= _NORMALISED_FROM
        return RectifiedHop(input_shape, self.kernels, layout, None, True, rank if factorised else None, normalised)

    @property
    def rank(self) -> int:
        return min(_MOST_RANK, max(_LEAST_RANK, self.kernels // _KERNELS_A_COMPONENT // 16 * 16))

    def sketch(self) -> PixelHopNet:
        """An unfitted network of this size and speed."""
        network = PixelHopNet(self.image_shape, (), self.features, self.classes, self.mirrored)
        stack = network.stack
        for layout, width in zip(*self.tree(), strict=True):
            parents = [child * stack.output_shape[0] // width for child in range(width)] if stack.hops else None
            stack.hops.append(RectifiedHop(stack.output_shape, width, layout, parents))
        if self.kernels:
            stack.hops.append(self.discriminant_hop(stack.output_shape))
        # Other values would let an exporter leave work out.
        for weight in network.parameters():
            weight.fill_(0.5)
        return network.eval()

    def widest(self, limits: Limits) -> Design | None:
        """The design with the most kernels and features within the limits, if there is any."""
        found = replace(self, width=1, kernels=0, features=1)._with_tree(limits)
        if self.size:
            # Convolutions work on blocks of kernels, but a narrow hop needs finer steps to use its budget.
            counts = [
                *range(1, 8),
                *range(8, 32, 4),
                *range(32, 64, 8),
                *range(64, _MOST_FEATURES // self.cells**2 + 1, 16),
            ]
            cells = replace(found, kernels=1).sketch().stack.n_features
            options = [replace(found, kernels=n, features=n * cells) for n in counts if n <= limits.kernels]
        else:
            options = [replace(found, features=n + 1) for n in range(found.sketch().stack.n_features)]
        fitting = bisect_left(options, True, key=lambda option: not limits.allow(option.sketch()))
        return options[fitting - 1] if fitting else None

    def _with_tree(self, limits: Limits) -> Design:
        share = Limits(_TREE_PARAMS * limits.params, _TREE_MACS * limits.macs, 0)
        for width in (*range(min(32, 4 + 4 * self.image_shape[0]), 4, -4), 4, 3, 2):
            if share.allow(replace(self, width=width, classes=1).sketch()):
                return replace(self, width=width)
        return self

    def _grid(self, sides: Sequence[int]) -> tuple[int, ...]:
        return tuple(min(self.cells, side) for side in sides)
