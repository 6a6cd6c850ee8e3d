"""What happens to a layer's output before anything non-linear does."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from xnas.graph.geometry import Geometry, layer_calls
from xnas.graph.tape import Op, Slot, Tape

_LEAVE_VALUES = ("dropout", "feature_dropout", "contiguous", "clone", "alias")


@dataclass
class Sink:
    intercept: tuple[str, int] | None = None
    """The tensor that can take up a constant offset, and its sign: the bias, or the mean of a BatchNorm."""
    shortcut: Slot | None = None
    """The tensor to which the output is added, if it is ready when the layer runs."""
    channel_dim: int = 0
    """Of the shortcut."""
    scalings: list[Op] = field(default_factory=list)
    """The operations that scale each channel on the way there."""
    rectified: bool = False

    def gain(self, tape: Tape) -> Tensor | float:
        """The product of those scalings."""
        gain: Tensor | float = 1.0
        for op in self.scalings:
            if op.name == "mul":
                gain = (
                    gain
                    * next(
                        scale for slot in op.inputs if (scale := _constant(tape, slot)) is not None
                    ).flatten()
                )
            else:
                gain = gain * torch.rsqrt(tape.constants[op.argument("running_var")] + op.argument("eps"))
                gain = gain if op.argument("weight") is None else gain * tape.constants[op.argument("weight")]
        return gain


def find_sinks(tape: Tape) -> dict[str, Sink]:
    """By the name of the layer's weight."""
    return {weight: _follow(tape, calls) for weight, calls in layer_calls(tape).items()}


def _follow(tape: Tape, calls: list[int]) -> Sink:
    layer, sink = tape.ops[calls[0]], Sink()
    bias, slot = layer.argument("bias"), layer.outputs[0]
    if bias in tape.names and len(tape.users[bias]) == len(calls):
        sink.intercept = (tape.names[bias], 1)
    rank = len(tape.shapes[slot])
    dim = Geometry.of(layer, tape).channel_dim % rank
    channels, order = tape.shapes[slot][dim], list(range(rank))
    while len(calls) == 1 and len(tape.users[slot]) == 1 and tape.users[slot][0] < len(tape.ops):
        op = tape.ops[tape.users[slot][0]]
        others = [other for other in op.inputs if other != slot]
        if (
            op.name == "batch_norm"
            and not op.argument("training")
            and order[1] == dim
            and set(others) <= tape.names.keys()
        ):
            mean = op.argument("running_mean")
            if sink.intercept is None and not sink.scalings and len(tape.users[mean]) == 1:
                sink.intercept = (tape.names[mean], -1)
            sink.scalings.append(op)
        elif (
            op.name == "mul"
            and len(others) == 1
            and _scales_channels(tape, others[0], order.index(dim) - rank, channels)
        ):
            sink.scalings.append(op)
        elif op.name == "permute":
            order = [order[axis] for axis in op.argument("dims")]
        elif op.name not in _LEAVE_VALUES:
            ready = (
                len(others) == 1
                and others[0] not in tape.constants
                and tape.producers.get(others[0], -1) < calls[0]
            )
            rows_in_order = [axis for axis in order if axis != dim] == [
                axis for axis in range(rank) if axis != dim
            ]
            if (
                op.name == "add"
                and ready
                and rows_in_order
                and tape.shapes[others[0]] == tape.shapes[slot]
                and not op.kwargs
            ):
                sink.shortcut, sink.channel_dim = others[0], order.index(dim)
            break
        slot = op.outputs[0]
    return sink


def _scales_channels(tape: Tape, slot: Slot, dim: int, channels: int) -> bool:
    shape = tape.shapes[slot]
    return (
        _constant(tape, slot) is not None and len(shape) >= -dim and shape[dim] == shape.numel() == channels
    )


def _constant(tape: Tape, slot: Slot) -> Tensor | None:
    """The parameter of which this slot is a mere reshaping."""
    while slot in tape.producers and tape.ops[tape.producers[slot]].name in ("view", "reshape", "unsqueeze"):
        slot = tape.ops[tape.producers[slot]].inputs[0]
    return tape.constants[slot] if slot in tape.names else None
