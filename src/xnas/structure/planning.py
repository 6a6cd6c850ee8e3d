"""Find an allocation that runs and that, counted for real, is within the budget."""

from __future__ import annotations

import numpy as np
import torch

from xnas.errors import BudgetError
from xnas.graph.cloning import clone
from xnas.graph.labels import Cause
from xnas.graph.plan import Plan
from xnas.report.data import Size
from xnas.report.text import amount
from xnas.structure.allocation import Allocation, allocate
from xnas.structure.budget import NOUNS, Budget, as_cost, bounds
from xnas.structure.costs import Cost
from xnas.structure.curves import Curves, factor_kinds
from xnas.structure.describing import frozen_channels, original_size, size_of
from xnas.structure.removal import Removal
from xnas.structure.subject import Subject


class Planner:
    def __init__(self, subject: Subject, macs: Budget | None, params: Budget | None, factorize: bool) -> None:
        self.subject, self.factorize = subject, factorize
        self.before = original_size(subject)
        self.bound = bounds(macs, params, self.before)
        # Folding a parametrisation has already taken some parameters away.
        self._parameters = {name: parameter.numel() for name, parameter in subject.dense.named_parameters()}
        self._start = as_cost(Size(self.before.macs, sum(self._parameters.values())))

    def check_reach(self) -> None:
        """Refuse a hopeless budget before any time is spent on the data. Flat curves lead straight to the floor."""
        graph, curves = self.subject.graph, Curves()
        for group in graph.groups:
            curves.removals[group] = Removal(
                torch.arange(len(group.units)), torch.arange(len(group.units) + 1).sign().double()
            )
        for weight, layer in graph.layers.items():
            curves.ranks[weight] = dict.fromkeys(factor_kinds(layer, self.factorize), torch.ones(3).double())
        if (self._allocate(curves, np.where(np.isfinite(self.bound), 0, np.inf)).cost > self.bound).any():
            self.plan(curves)

    def plan(self, curves: Curves) -> Allocation:
        subject, aim = self.subject, self.bound
        while True:
            allocation = self._allocate(curves, aim)
            if not subject.prover.prove(allocation.gone):
                continue
            sketch = subject.graph.resize(clone(subject.dense, share=True), subject.graph.stays(allocation.gone))
            cost = as_cost(size_of(subject, factor_plan(subject, allocation).apply(sketch)))
            if (cost <= self.bound).all():
                return allocation
            if (allocation.cost > aim).any():
                raise self._out_of_reach(cost)
            aim = np.where(cost > self.bound, allocation.cost - (cost - self.bound), aim)

    def _allocate(self, curves: Curves, aim: Cost) -> Allocation:
        return allocate(self.subject.graph, curves, self._parameters, self._start, aim)

    def _out_of_reach(self, smallest: Cost) -> BudgetError:
        index = int((smallest > self.bound).argmax())
        name, noun = list(NOUNS.items())[index]
        least = int(smallest[index])
        fraction = min(1, np.ceil(least / getattr(self.before, name) * 1000) / 1000)
        lines = [
            f"A budget of {amount(self.bound[index])} {noun} is out of reach. The smallest that can be reached is "
            f"{name}={fraction:g} ({least:,} {noun})."
        ]
        if not self.factorize:
            lines.append("Allowing factorisation may reach further.")
        for frozen in frozen_channels(self.subject.graph)[:5]:
            cause = Cause(frozen.reason, frozen.operation, frozen.module, frozen.line)
            lines.append(f"The channels of {', '.join(frozen.layers[:3])} are frozen: {cause}.")
        return BudgetError("\n".join(lines), least)


def factor_plan(subject: Subject, allocation: Allocation) -> Plan:
    return Plan(factors={subject.graph.layers[weight].name: factor for weight, factor in allocation.factors.items()})
