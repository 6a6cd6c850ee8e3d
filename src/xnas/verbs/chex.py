"""CHEX, the paper's data-independent strategy: prune by leverage, regrow by novelty, and train from scratch.

Hou et al., "CHEX: CHannel EXploration for CNN Model Compression", 2022.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from xnas.graph.channels import Group, Sources
from xnas.graph.cloning import clone
from xnas.graph.costs import Cost, Costs, EstimatedTimes
from xnas.graph.tape import named_tensors
from xnas.graph.traced import Traced
from xnas.moves.channels import Channels
from xnas.moves.move import Edit
from xnas.report.data import Size
from xnas.search.planning import Planner
from xnas.statistics.context import Context
from xnas.training.snapshots import revived, snapshot
from xnas.training.strategy import Candidate, Strategy


class Chex(Strategy):
    """Trains a physically smaller model, and keeps the last weights of every channel in a full one."""

    def __init__(self, traced: Traced, before: Size, bound: Cost, context: Context) -> None:
        self.traced, self.graph, self.bound, self.context = traced, traced.graph, bound, context
        self.channels = Channels(traced, context.settings)
        self.planner = Planner(traced, [self.channels], before, context.settings)
        self.full = clone(traced.model)
        self.stays = self.graph.stays({})

    def step(self, model: nn.Module, way: float, seed: int) -> tuple[Candidate, str]:
        """At the end of the way, nothing regrows."""
        tensors, old = named_tensors(self.full), self.graph.sources(self.stays)
        for name, tensor in named_tensors(model).items():
            _write_back(tensors[name], tensor, old.get(name, []))
        regrowth = self.context.settings.first_regrowth * (1 + math.cos(math.pi * way)) / 2
        was_active, self.stays = self.stays, self.context.processes.lead(lambda: self._choose(tensors, regrowth))
        for layer in self.graph.layers.values():
            # A returning channel's weights are stale, and would jolt the layers that have moved on without it.
            if (returning := (self.stays & ~was_active)[layer.inputs]).any() and tensors[layer.weight].requires_grad:
                layer.silence(tensors[layer.weight], returning)
        lineage = [_widened(old, tensors), self.graph.sources(self.stays)]
        name = f"pruned by leverage, and {regrowth:.0%} of the channels regrown"
        return Candidate(name, self.graph.resize(clone(self.full), self.stays), lineage), name

    def state(self) -> dict[str, Any]:
        return {"full": snapshot(self.full), "stays": self.stays}

    def resume(self, state: dict[str, Any]) -> None:
        self.full, self.stays = revived(state["full"], self.traced.model), state["stays"]

    def _choose(self, tensors: dict[str, Tensor], regrowth: float) -> Tensor:
        gone = {}
        shares = self._shares(tensors)
        for group in (offer.group for offer in self.channels.offers if offer.group.frozen is None):
            # An optimiser may give all filters one length, so their effect on the next layer stands in for it.
            effects = self._scales(group, tensors) * torch.linalg.vector_norm(_readers(group, tensors), dim=1)
            filters = functional.normalize(_filters(group, tensors), dim=1) * effects.unsqueeze(1)
            active = self.stays[group.units]
            count = len(group.units) - len(shares.get(group, ()))
            # Channels that are out stay out, unless the layer's share has risen.
            order = (leverage(filters * active.unsqueeze(1), count) + active).argsort(descending=True, stable=True)
            kept, rest = order[:count], order[count:]
            if back := min(len(rest), round(regrowth * len(group.units))):
                distances = novelty(filters[rest], filters[kept])
                drawn = torch.multinomial((distances / distances.mean().clamp(min=1e-30)).softmax(0) + 1e-9, back)
                rest = rest[~torch.isin(torch.arange(len(rest)), drawn)]
            gone[group] = rest
        return self.graph.stays(gone)

    def _shares(self, tensors: dict[str, Tensor]) -> dict[Group, Tensor]:
        """A unit is worth its scale over that of all the stronger ones in its layer, times the layer's cost.

        Equal scales then narrow every layer alike. One threshold on the scales themselves would empty whole layers,
        since the next norm undoes their level.
        """
        parameters = {name: weight.numel() for name, weight in self.full.named_parameters()}
        costs = Costs(self.graph, parameters, EstimatedTimes())
        prices = np.isfinite(self.bound) / np.maximum(self.bound, 1)
        for offer in self.channels.offers:
            scales, offer.order = self._scales(offer.group, tensors).double().sort()
            cost = len(scales) * float(-costs.of_adding(offer.group, np.array([-1]))[0] @ prices)
            worth = cost * scales / scales.flip(0).cumsum(0).flip(0).clamp(min=1e-30)
            offer.losses = functional.pad(worth.cumsum(0), (1, 0))
        return Edit.of(self.planner.plan(self.bound).chosen).gone

    def _scales(self, group: Group, tensors: dict[str, Tensor]) -> Tensor:
        """Each unit's BatchNorm scale, or else the length of its filter."""
        epilogues, tape, scales = self.traced.epilogues, self.traced.examples[0].tape, []
        for layer in (layer for layer in group.producers if layer.weight in epilogues):
            norms = [op for op in epilogues[layer.weight].scalings if op.name == "batch_norm"]
            name = tape.names.get(norms[0].argument("weight")) if norms else None
            if name and len(tensors[name]) == len(layer.outputs):
                scales.append(_by_unit(group, layer.outputs, tensors[name].unsqueeze(1)).abs().mean(1))
        return torch.stack(scales).mean(0) if scales else torch.linalg.vector_norm(_filters(group, tensors), dim=1)


def leverage(filters: Tensor, rank: int) -> Tensor:
    """Each row's share of the leading left singular vectors."""
    return torch.linalg.svd(filters, full_matrices=False).U[:, :rank].square().sum(1)


def novelty(filters: Tensor, kept: Tensor) -> Tensor:
    """Each row's squared distance from the span of the kept ones."""
    return (filters - filters @ torch.linalg.pinv(kept) @ kept).square().sum(1)


def _filters(group: Group, tensors: dict[str, Tensor]) -> Tensor:
    """One row for each unit, with all the weights that make it."""
    rows = [
        _by_unit(group, layer.outputs, layer.geometry.matrix(tensors[layer.weight]).mT.flatten(0, 1))
        for layer in group.producers
    ]
    return torch.cat(rows, 1)


def _readers(group: Group, tensors: dict[str, Tensor]) -> Tensor:
    """One row for each unit, with all the weights that read it. Ones, if there are none."""
    rows = []
    for layer in group.consumers:
        by_tap = layer.geometry.matrix(tensors[layer.weight]).unflatten(1, (layer.geometry.taps, -1))
        rows.append(_by_unit(group, layer.inputs, by_tap.transpose(1, 2).flatten(0, 1)))
    return torch.cat(rows, 1) if rows else torch.ones(len(group.units), 1)


def _by_unit(group: Group, units: Tensor, rows: Tensor) -> Tensor:
    inside = torch.isin(units, group.units).nonzero()[:, 0]
    return rows.detach().cpu()[inside[units[inside].argsort(stable=True)]].reshape(len(group.units), -1)


def _write_back(full: Tensor, part: Tensor, axes: list[tuple[int, Tensor, Tensor]]) -> None:
    if not axes:
        full.copy_(part)
        return
    (dim, index, _), *others = axes
    _write_back(rows := full.index_select(dim, index.to(full.device)), part, others)
    full.index_copy_(dim, index.to(full.device), rows)


def _widened(sources: Sources, full: dict[str, Tensor]) -> Sources:
    """The way back from a cut model to the full one."""

    def back(size: int, index: Tensor) -> tuple[Tensor, Tensor]:
        places = torch.full((size,), -1).index_copy_(0, index, torch.arange(len(index)))
        return places.clamp(min=0), places < 0

    return {
        name: [(dim, *back(full[name].shape[dim], index)) for dim, index, _ in axes] for name, axes in sources.items()
    }
