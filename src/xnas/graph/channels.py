"""The channel graph: the layers of a model, the groups of channels that can go, and what must follow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from xnas.graph.factorized import Kind
from xnas.graph.geometry import Geometry
from xnas.graph.labels import Cause
from xnas.graph.plan import Plan, whole_numbers
from xnas.graph.tape import named_tensors


@dataclass(eq=False)
class Group:
    """Units that appear in the same places, so that any of them can go.

    A *unit* is a set of tied channels: one neuron, one channel of a residual stream, one head.
    """

    units: Tensor
    producers: list[Layer]
    consumers: list[Layer]
    frozen: Cause | None = None

    @property
    def width(self) -> int:
        """The fewest channels that one unit has in any layer's output."""
        return min(int((layer.outputs == self.units[0]).sum()) for layer in self.producers)


@dataclass(eq=False)
class Layer:
    """A weight that a linear layer or convolution uses. Costs are for one sample, over all calls."""

    weight: str
    geometry: Geometry
    inputs: Tensor
    """The unit of each input channel."""
    outputs: Tensor
    whole_groups: bool
    """It is grouped and loses whole groups, so channels pass through it as through an activation."""
    macs: float = 0.0
    rows: float = 0.0
    """Output positions."""
    half_rows: float = 0.0
    """Positions between the two factors of a spatial factorisation."""
    calls: int = 0
    """In evaluation mode. An auxiliary head has none."""
    kinds: tuple[Kind, ...] = ()
    """The ways in which it can be factorised."""
    locked: bool = False
    """Its values must not change."""

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")


@dataclass
class Axis:
    """One dimension of a parameter or buffer, with the unit of each index."""

    tensor: str
    dim: int
    units: Tensor


@dataclass
class Counter:
    """An entry of a module's attribute that counts these units."""

    module: str
    attribute: str
    entry: int
    units: Tensor
    guess: str | None
    """`Class.attribute`, if the attribute was matched by its value alone."""


@dataclass
class ChannelGraph:
    """Everything needed to change a model's widths. A cut is a Boolean `stays`, indexed by unit."""

    unit_count: int
    layers: dict[str, Layer]
    """By the name of the weight."""
    groups: list[Group]
    axes: list[Axis]
    counters: list[Counter]
    products: list[tuple[float, Tensor]]
    """The MACs of every other operation, such as attention, and the units to which they are proportional."""
    units_by_op: list[list[Tensor]]
    """For each tape, the units that each operation reads."""
    wrong_guesses: set[str] = field(default_factory=set)

    def stays(self, gone: Mapping[Group, Tensor]) -> Tensor:
        """The cut that removes the units at these positions in their groups."""
        stays = torch.ones(self.unit_count, dtype=torch.bool)
        for group, positions in gone.items():
            stays[group.units[positions]] = False
        return stays

    def resize(self, model: nn.Module, copies: Tensor) -> nn.Module:
        """Change a copy of the traced model in place, so that it has each unit this many times."""
        tensors = named_tensors(model)
        values: dict[str, Tensor] = {}
        for axis in self.axes:
            if (copies[axis.units] != 1).any():
                value = values.get(axis.tensor, tensors[axis.tensor].detach())
                values[axis.tensor] = value.index_select(axis.dim, layout(axis.units, copies)[0].to(value.device))
        shapes = {name: list(value.shape) for name, value in values.items()}
        return Plan(shapes=shapes, attributes=self._attributes(model, copies)).apply(model, values)

    def _attributes(self, model: nn.Module, copies: Tensor) -> dict[str, int | list[int]]:
        counts: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
        for counter in self.counters:
            if counter.guess not in self.wrong_guesses and ((times := copies[counter.units]) != 1).any():
                counts[counter.module, counter.attribute].setdefault(counter.entry, int(times.sum()))
        attributes: dict[str, int | list[int]] = {}
        for (module, attribute), changed in counts.items():
            old = vars(model.get_submodule(module))[attribute]
            new = [changed.get(entry, value) for entry, value in enumerate(whole_numbers(old))]
            attributes[f"{module}.{attribute}".lstrip(".")] = new[0] if isinstance(old, int) else new
        return attributes


def layout(units: Tensor, copies: Tensor) -> tuple[Tensor, Tensor]:
    """For each index of a resized axis: the index that it comes from, and which copy it is, from 0.

    Neighbours of one unit, such as the channels of a head or a flattened map, are copied as a block.
    """
    blocks, lengths = units.unique_consecutive(return_counts=True)
    sizes = lengths * copies[blocks]
    block = torch.repeat_interleave(sizes)
    offset = torch.arange(len(block)) - (sizes.cumsum(0) - sizes)[block]
    return (lengths.cumsum(0) - lengths)[block] + offset % lengths[block], offset // lengths[block]
