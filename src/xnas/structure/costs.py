"""What the model costs as its widths and its layers' forms change."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xnas.graph.channels import ChannelGraph, Group, Layer
from xnas.graph.factorized import Kind

Array = NDArray[np.float64]
Cost = Array
"""MACs and parameters, along the last axis."""


def width_step(channels: int) -> int:
    """Hardware likes multiples of 8, but in a narrow layer that would be too coarse."""
    return 8 if channels >= 32 else 4 if channels >= 16 else 1


def terms(layer: Layer, factor: tuple[Kind, int] | None = None) -> Array:
    """The a, b and c for which the layer costs `a·inputs·outputs + b·inputs + c·outputs` in this form."""
    inputs, outputs, geometry = len(layer.inputs), len(layer.outputs), layer.geometry
    whole, nothing = np.array([layer.macs / (inputs * outputs), geometry.taps / geometry.groups]), np.zeros(2)
    if factor is None:
        return np.array([nothing, nothing, whole * inputs] if layer.whole_groups else [whole, nothing, nothing])
    kind, rank = factor
    first, second = whole, np.array([layer.rows, 1])
    if kind == "spatial":
        first, second = np.array([layer.half_rows, 1]) * geometry.kernel[0], second * geometry.kernel[1]
    return rank * np.array([nothing, first, second])


class Costs:
    """Groups and layers are known by their positions. `parameters` gives the size of each parameter."""

    def __init__(self, graph: ChannelGraph, groups: Sequence[Group], parameters: dict[str, int]) -> None:
        layers = list(graph.layers.values())
        self.terms = np.array([terms(layer) for layer in layers]).reshape(-1, 3, 2)
        self._widths = np.array([(len(layer.inputs), len(layer.outputs)) for layer in layers], float).reshape(-1, 2)
        marker = torch.full((graph.unit_count,), len(groups))
        for index, group in enumerate(groups):
            marker[group.units[0]] = index

        def appearances(units: Tensor) -> Array:
            """How many of these channels one unit of each group is."""
            return np.bincount(marker[units].numpy(), minlength=len(groups) + 1)[:-1].astype(float)

        shares = np.array([(appearances(layer.inputs), appearances(layer.outputs)) for layer in layers])
        self._shares = shares.reshape(len(layers), 2, len(groups)).transpose(2, 0, 1)
        self.touched = [np.flatnonzero(shares.any(1)) for shares in self._shares]
        """For each group, the layers that it enters or leaves."""
        self._elsewhere = np.zeros((len(groups), 2))
        for macs, units in graph.products:
            self._elsewhere[:, 0] += macs / len(units) * appearances(units)
        for axis in graph.axes:
            if axis.tensor not in graph.layers:
                self._elsewhere[:, 1] += parameters.get(axis.tensor, 0) / len(axis.units) * appearances(axis.units)

    def of_forms(self, layer: int, forms: Array) -> Cost:
        """What a layer would cost with each of these terms, at its present widths."""
        inputs, outputs = self._widths[layer]
        return np.array([inputs * outputs, inputs, outputs]) @ forms

    def of_adding(self, group: int, units: NDArray[np.int_]) -> Cost:
        """The change in cost for each of these changes in a group's number of units."""
        layers = self.touched[group]
        (inputs, outputs), (per_input, per_output) = self._widths[layers].T, self._shares[group, layers].T
        a, b, c = self.terms[layers].transpose(1, 0, 2)
        slope = (per_input * outputs + per_output * inputs) @ a + per_input @ b + per_output @ c
        return units[:, None] * (slope + self._elsewhere[group]) + units[:, None] ** 2 * ((per_input * per_output) @ a)

    def add(self, group: int, units: int) -> None:
        self._widths += self._shares[group] * units
