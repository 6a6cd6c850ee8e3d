"""Turn a limit on the latency into one on the MACs, by timing unfitted networks."""

from collections.abc import Callable
from dataclasses import replace

import torch

from xnas.errors import BudgetError
from xnas.hop.choosing import FEW_FEATURES, rivals
from xnas.hop.design import Design, Limits
from xnas.search.latency import RUNTIMES, Runtime

# Timings vary, so a design must be this far under the limit. One above the second share is not worth another try.
_AIM, _CLOSE_ENOUGH = 0.95, 0.85
_TRIES, _SECONDS = 5, 0.3


class Deadline:
    """The most milliseconds that one image may take in a runtime."""

    def __init__(self, ms: float, runtime: str, device: torch.device) -> None:
        self.ms, self.runtime = ms, Runtime.now(runtime, device)
        self._times: dict[Design, float] = {}

    def fit(self, smallest: Design, limits: Limits, choose: Callable[[Limits], Design]) -> Design:
        """What `choose` picks for about the right MACs, then made as wide as there is time for."""
        if (least := self.time(smallest)) > _AIM * self.ms:
            raise BudgetError(
                f"max_latency is {self.ms:.3g} ms, but the smallest model of these images needs {least / _AIM:.3g} ms "
                f"in {RUNTIMES[self.runtime.name]} on this machine. Raise it, or make the images smaller."
            )
        typical = max(rivals(smallest, limits), key=lambda design: (design.cells, design.size))
        found = self._widest(typical, smallest, limits)
        if found.features < FEW_FEATURES:
            # A further hop's fixed cost may leave next to no time for its kernels.
            tree_alone = self._widest(replace(smallest, cells=typical.cells), smallest, limits)
            if tree_alone.features > found.features:
                return tree_alone
        chosen = choose(limits if found == typical else replace(limits, macs=found.sketch().n_macs))
        widened = self._widest(chosen, smallest, limits)
        return found if widened == smallest else widened

    def time(self, design: Design) -> float:
        if design not in self._times:
            device = self.runtime.device
            job = self.runtime.job(design.sketch().to(device), torch.ones(1, *design.image_shape, device=device))
            [self._times[design]] = self.runtime.time([job], _SECONDS)
        return self._times[design]

    def _widest(self, like: Design, smallest: Design, limits: Limits) -> Design:
        """Of the same kind as `like`, by false position between a design that is in time and one that is late."""
        early, late, macs = smallest, None, limits.macs
        for _ in range(_TRIES):
            design = like.widest(replace(limits, macs=macs))
            if design is None or design in (early, late):
                break
            early, late = (design, late) if self.time(design) <= _AIM * self.ms else (early, design)
            if late is None or self.time(early) > _CLOSE_ENOUGH * self.ms:
                break
            low, high = early.sketch().n_macs, late.sketch().n_macs
            macs = low + (high - low) * (_AIM * self.ms - self.time(early)) / (self.time(late) - self.time(early))
        return early
