"""Spend a budget on the new units that gain most for their cost."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from xnas.errors import BudgetError, ModelError
from xnas.graph.channels import Sources
from xnas.graph.cloning import clone
from xnas.graph.costs import Cost, Costs, EstimatedTimes, width_step
from xnas.graph.failures import raise_if_out_of_memory
from xnas.graph.internals import full_precision
from xnas.graph.labels import Cause
from xnas.graph.proof import close
from xnas.graph.traced import Traced
from xnas.io.batches import Batch, count, split
from xnas.moves.growth.connecting import connect
from xnas.moves.growth.sites import Site, find_sites, measure
from xnas.moves.growth.widening import Addition, copies_for, widened, with_idle_copies
from xnas.refit.norms import match_batch_norms
from xnas.report.layers import frozen_channels
from xnas.search.budget import as_cost, size_of
from xnas.settings import Settings
from xnas.statistics.context import Context
from xnas.statistics.objective import Loss, Objective

type Relay = Literal["next", "top"] | None


class Grower:
    """Measures once what new units would gain, and then grows to any budget."""

    def __init__(self, traced: Traced, batches: Sequence[Batch], loss: Loss | None, context: Context) -> None:
        self.traced, self.objective, self.context = traced, Objective(traced, loss, batches), context
        self.batches, self.sites = batches, _proven(traced, find_sites(traced, context.settings))
        self.rounds, self.check = _shared(batches, traced, self.objective.supervised, context.settings)
        measure(self.sites, self.objective, self.rounds[-1], context)

    def grown(self, bound: Cost, relay: Relay) -> tuple[nn.Module, list[Sources]]:
        traced, generator = self.traced, self.context.generator(self.traced.device, "growth")
        additions = _share(traced, self.sites, bound, relay)
        model, copies = widened(traced, additions, relay is not None, generator)
        if self.objective.supervised:
            readers = list(dict.fromkeys(layer for addition in additions for layer in addition.site.group.consumers))
            connected = clone(model)
            moved = connect(connected, readers, self.objective, self.rounds, self.check, generator, self.context)
            if moved and self._loss(connected) < self._first_loss:
                model = connected
        match_batch_norms(traced, model, self.batches, self.context.settings)
        return model, [traced.graph.sources(copies)]

    @cached_property
    def _first_loss(self) -> float:
        return self._loss(self.traced.model)

    def _loss(self, model: nn.Module) -> float:
        return float(self.objective.losses(self.traced.player(model), self.batches).sum())


def _shared(
    batches: Sequence[Batch], traced: Traced, supervised: bool, settings: Settings
) -> tuple[list[list[Batch]], list[Batch]]:
    """The samples of each round, and those that check its step. A costly model gets fewer of all three."""
    samples, least = count(batches), settings.least_growth_samples
    if samples * size_of(traced, traced.model).macs <= settings.light_growth_macs:
        fit, check = split(batches, samples - samples // 4 * supervised)
        return [fit] * settings.connecting_rounds, check
    rest, check = split(batches, samples - min(samples // 4, max(samples // 12, least // 2)) * supervised)
    return [split(rest, max(samples // 8, least))[0]], check


@full_precision()
def _proven(traced: Traced, sites: list[Site]) -> list[Site]:
    """The sites at which an idle unit leaves the output as it was. A norm across channels would notice it."""
    inputs = traced.examples[0].batch

    def outputs(model: nn.Module) -> list[Tensor]:
        return traced.player(model).start(inputs).finish()

    def passing(part: list[Site]) -> list[Site]:
        wider = with_idle_copies(
            traced, copies_for(traced, {int(site.group.units[0]): len(site.group.units) for site in part})
        )
        try:
            if all(map(close, expected, outputs(wider), strict=True)):
                return part
        except RuntimeError as error:
            raise_if_out_of_memory(error)
        if len(part) > 1:
            return passing(part[: len(part) // 2]) + passing(part[len(part) // 2 :])
        part[0].group.frozen = Cause("one more of them would change the output, as a norm across channels makes it")
        return []

    expected = outputs(traced.model)
    return passing(sites)


def _share(traced: Traced, sites: list[Site], bound: Cost, relay: Relay) -> list[Addition]:
    """Spend the budget, always on the units that gain the most for their cost."""
    additions = [Addition(site) for site in sites]
    chains = [chain for addition in additions if (chain := _chain(addition, additions, relay))]
    if not chains:
        causes = (f"{frozen.layers[0]}: {frozen.reason}" for frozen in frozen_channels(traced.graph)[:5])
        raise ModelError("\n".join(["No layer of this model can be widened in this way.", *causes]))
    parameters = {name: parameter.numel() for name, parameter in traced.model.named_parameters()}
    costs, cost = Costs(traced.graph, parameters, EstimatedTimes()), as_cost(size_of(traced, traced.model))
    worth = np.isfinite(bound) / np.maximum(cost, 1)

    def add(chain: list[Addition], units: int) -> Cost:
        change = np.zeros_like(cost)
        for addition in chain:
            change += costs.of_adding(addition.site.group, np.array([units]))[0]
            costs.add(addition.site.group, units)
        return change

    while True:
        offers = []
        for chain in chains:
            site, own = chain[0].site, chain[0].own
            width = len(site.group.units) + chain[0].units
            units = width_step(width) - width % width_step(width)
            price = add(chain, units)
            add(chain, -units)
            if (cost + price <= bound).all():
                offers.append((site.gain(own, own + units, 1 if relay else 2) / (price @ worth), units, chain))
        if not offers:
            break
        _, units, chain = max(offers, key=lambda offer: offer[0])
        cost = cost + add(chain, units)
        chain[0].own += units
        for source, carrier in pairwise(chain):
            carrier.carried, carrier.source = source.units, source
    if not any(addition.units for addition in additions):
        raise BudgetError("The budget leaves no room for any layer to grow. Give a larger one.")
    return [addition for addition in additions if addition.units]


def _chain(start: Addition, additions: list[Addition], relay: Relay) -> list[Addition]:
    """The sites that each get one unit when this one gets a component. Empty if it cannot."""
    epilogue = start.site.epilogue
    if relay and (epilogue.shortcut or epilogue.intercept is None):
        return []
    above = [addition for addition in additions if addition.site.layer in start.site.group.consumers]
    if relay != "top" or not above:
        return [start]
    # A unit can carry only one source's value, so the way up must not fork or join.
    if len(above) > 1 or not torch.isin(above[0].site.layer.inputs, start.site.group.units).all():
        return []
    rest = _chain(above[0], additions, relay)
    return rest and [start, *rest]
