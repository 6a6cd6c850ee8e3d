"""When the structural steps come, and the size that each aims at."""

from dataclasses import dataclass

import numpy as np

from xnas.graph.costs import Cost
from xnas.settings import Settings

VALIDATION_SAMPLES = 1024
"""The most on which candidates are scored."""
_VALIDATIONS, _MOST_STEPS = 8, 4
# A rough model of a small CPU.
_MACS_A_SECOND, _SECONDS_TO_TRACE_A_LAYER, _SECONDS_TO_STEP_A_LAYER = 3e10, 0.04, 4e-4
_PASSES_FOR_A_CANDIDATE, _PASSES_FOR_A_STEP, _GPU_SPEED_UP = 7000, 4, 100


@dataclass(frozen=True)
class Event:
    at: float
    """The share of the run that is over."""
    way: float | None = None
    """For a structural step: how far along the way to the budget it goes. Otherwise it is a validation."""


@dataclass(frozen=True)
class Course:
    events: list[Event]
    bound: Cost
    steps: float
    seconds: float
    """The run ends after `steps` or `seconds`. One of them may be infinite."""


def events(steps: int, first: float, last: float) -> list[Event]:
    """Structural steps from `first` to `last`, and validations after them."""
    places = np.linspace(first, last, steps) if steps > 1 else [first] * steps
    structural = [Event(float(at), (index + 1) / steps) for index, at in enumerate(places)]
    checks = [Event(index / _VALIDATIONS) for index in range(1, _VALIDATIONS + 1)]
    return sorted([*structural, *checks], key=lambda event: (event.at, event.way is None))


def on_the_way(start: Cost, bound: Cost, way: float) -> Cost:
    """Each step changes the size by the same factor. A cost that need not fall keeps its bound."""
    if way == 1:
        return bound
    between = np.maximum(start, 1) ** (1 - way) * bound**way
    return np.maximum(between, bound) if (start > bound).any() else between


def affords_candidates(samples: int, macs: float) -> bool:
    """Whether a step with all its candidates takes at most a few passes over so many samples, or a moment."""
    return max(_PASSES_FOR_A_STEP * samples, _MACS_A_SECOND / macs) >= 4 * _PASSES_FOR_A_CANDIDATE


@dataclass(frozen=True)
class Workload:
    """Worked out and not timed, so that a run is repeatable."""

    macs: float
    layers: int
    batch_size: float
    steps: float
    seconds: float
    """Of all processes together."""
    on_cpu: bool
    """It only says how many steps fit into `seconds`. A run of so many epochs is the same on every device."""
    settings: Settings

    def _step_seconds(self, speed_up: float = 1) -> float:
        return 3 * self.batch_size * self.macs / _MACS_A_SECOND / speed_up + self.layers * _SECONDS_TO_STEP_A_LAYER

    @property
    def expected_steps(self) -> float:
        return max(1, min(self.steps, self.seconds / self._step_seconds(1 if self.on_cpu else _GPU_SPEED_UP)))

    def _candidates_in(self, share: float) -> float:
        """How many can be made in this share of the run."""
        one = _PASSES_FOR_A_CANDIDATE * self.macs / _MACS_A_SECOND + 3 * self.layers * _SECONDS_TO_TRACE_A_LAYER
        return share * self.expected_steps * self._step_seconds() / one

    def affordable(self) -> int:
        """How many structural steps with all their candidates fit in their share of the run."""
        return min(_MOST_STEPS, int(self._candidates_in(self.settings.structural_share) / 4))

    def steps_down(self, share: float) -> int:
        """To this share of a trained model. The losses of a deep cut's parts do not add up, so it is measured again on
        the way, after some training."""
        most = self.settings.deep_cut_steps if share < self.settings.deep_cut else 1
        return max(1, min(most, int(self._candidates_in(self.settings.deep_cut_share))))

    def rate(self, fresh: bool, share: float) -> float:
        """The default optimiser's. From scratch, a longer run takes smaller steps. A trained model, though, can only
        be shaken as hard as it has time to settle, unless so small a `share` of it is left that it must learn anew."""
        from_scratch = min(self.settings.highest_rate, self.expected_steps**-0.4)
        fine_tuning = self.settings.fine_tuning_rate * self.expected_steps ** (1 / 3)
        fine_tuning *= max(1, self.settings.deep_cut / max(share, 1e-3)) ** 1.5
        return from_scratch if fresh else min(from_scratch / 2, fine_tuning)
