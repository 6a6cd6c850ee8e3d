"""The channel graph: the layers of a model, the groups of channels that can go, and what must follow."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from xnas.graph.geometry import Geometry, Kind
from xnas.graph.labels import FIXED, Cause
from xnas.graph.plan import Plan, whole_numbers
from xnas.graph.tape import Place, named_tensors
from xnas.graph.trace import StandIn

type Sources = dict[str, list[tuple[int, Tensor, Tensor]]]
"""For each changed axis of each resized tensor: the axis, the old index of each new one, and if it is a copy."""


@dataclass(eq=False)
class Group:
    """Units that appear in the same places, so that any of them can go.

    A *unit* is a set of tied channels: one neuron, one channel of a residual stream, one head.
    """

    units: Tensor
    producers: list[Layer]
    consumers: list[Layer]
    frozen: Cause | None = None
    mixed: Tensor | None = None
    """Where attention mixes the units before any layer reads them: their covariance there."""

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

    def silence(self, weight: Tensor, inputs: Tensor) -> None:
        """Zero what reads the input channels that this mask marks, unless they only pass through."""
        if not self.whole_groups:
            transposed = self.geometry.transposed
            columns = inputs if transposed else inputs[: weight.shape[1]]
            weight.index_fill_(0 if transposed else 1, columns.nonzero()[:, 0].to(weight.device), 0)


@dataclass
class Port:
    """Where attention meets a layer."""

    layer: Layer
    channels: Tensor
    """`(heads, width)`"""
    bias: str | None


@dataclass(eq=False, kw_only=True)
class Narrowing(Group):
    """The dimensions within an attention's heads. Unit i is dimension i of every head, and the last go first."""

    heads: Group
    ports: list[Port]
    """The outputs that are its queries, keys and values, and the inputs that read its result."""
    attributes: dict[str, float]
    """Those that hold a power of the width, with the power."""
    scale_power: float = 0.0
    """The power of the width by which the model scales its scores."""

    @property
    def width(self) -> int:
        return 1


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
    """`Class.attribute[entry]`, if the attribute was matched by its value alone."""
    read: bool = True
    """Whether the module's `forward` seems to read it."""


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
    stand_ins: dict[Place, StandIn]
    computed: dict[Cause, int]
    """The output channels of each layer that is not in the graph, because its weight is computed as it runs."""
    inferable: dict[str, tuple[list[list[int]], Tensor]] = field(default_factory=dict)
    """By module: the axes that its reshapes could infer, and the units that it reads."""
    inferring: set[str] = field(default_factory=set)
    """Those of these modules that need to, once their units change."""
    wrong_guesses: set[str] = field(default_factory=set)
    narrowings: list[Narrowing] = field(default_factory=list)

    def stays(self, gone: Mapping[Group, Tensor]) -> Tensor:
        """The cut that removes the units at these positions in their groups."""
        stays = torch.ones(self.unit_count, dtype=torch.bool)
        for group, positions in gone.items():
            stays[group.units[positions]] = False
        return stays

    def sources(self, copies: Tensor) -> Sources:
        """What it takes to have each unit this many times."""
        sources: Sources = defaultdict(list)
        for axis in self.axes:
            if (self._counts(axis, copies) != 1).any():
                index, copy = layout(axis.units, copies)
                kept = self._counts(axis, copies)[index] > 0
                sources[axis.tensor].append((axis.dim, index[kept], copy[kept] > 0))
        return dict(sources)

    def counts(self, layer: Layer, copies: Tensor) -> tuple[Tensor, Tensor]:
        """How many times the layer has each of its input channels, and each of its output channels."""
        axes = Axis(layer.weight, 1, layer.inputs), Axis(layer.weight, 0, layer.outputs)
        return self._counts(axes[0], copies), self._counts(axes[1], copies)

    def resize(self, model: nn.Module, copies: Tensor) -> nn.Module:
        """Change a copy of the traced model in place, so that it has each unit this many times."""
        tensors, values = named_tensors(model), {}
        for name, axes in self.sources(copies).items():
            values[name] = tensors[name].detach()
            for dim, index, _ in axes:
                values[name] = values[name].index_select(dim, index.to(values[name].device))
        shapes = {name: list(value.shape) for name, value in values.items()}
        Plan(shapes=shapes, attributes=self._attributes(model, copies), inferring=self._inferring(copies)).apply(model)
        for name, value in values.items():
            tensors[name].data = value
        return model

    def _counts(self, axis: Axis, copies: Tensor) -> Tensor:
        """A channel of a head also goes when its dimension does."""
        within = torch.full(axis.units.shape, FIXED)
        for narrowing in self.narrowings:
            for port, dim in zip(narrowing.ports, (0, 0, 0, 1), strict=True):
                if axis.dim == dim and axis.tensor in (port.layer.weight, port.bias):
                    within[port.channels] = narrowing.units
        return copies[axis.units] * copies[within]

    def _inferring(self, copies: Tensor) -> dict[str, list[list[int]]]:
        changed = copies != 1
        for narrowing in self.narrowings:
            changed[narrowing.heads.units] |= changed[narrowing.units].any()
        entries = self.inferable.items()
        return {name: axes for name, (axes, units) in entries if name in self.inferring and changed[units].any()}

    def _attributes(self, model: nn.Module, copies: Tensor) -> dict[str, float | list[int]]:
        attributes: dict[str, float | list[int]] = {}
        narrowed = {each: int(copies[each.units].sum()) for each in self.narrowings if not copies[each.units].all()}
        for narrowing, width in narrowed.items():
            attributes |= {path: width**power for path, power in narrowing.attributes.items()}
        counts: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
        for counter in (each for each in self.counters if each.guess not in self.wrong_guesses):
            times = copies[counter.units].double()
            for narrowing, width in narrowed.items():
                inside = torch.isin(counter.units, narrowing.heads.units)
                if inside.sum() % narrowing.ports[0].channels.numel() == 0:
                    times[inside] *= width / len(narrowing.units)
            if (times != 1).any():
                counts[counter.module, counter.attribute].setdefault(counter.entry, round(float(times.sum())))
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
