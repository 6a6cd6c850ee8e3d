"""`xnas.grow`: widen a model where that gains the most for its cost."""

import time
from collections.abc import Iterable
from typing import Any

from torch import nn

from xnas.ecosystems import returning_home
from xnas.errors import BudgetError, DataError
from xnas.graph.cloning import match_original
from xnas.graph.tape import Forward
from xnas.io.batches import count
from xnas.progress import Progress
from xnas.search.budget import GROWING, Budget, bounds, size_of
from xnas.settings import Settings
from xnas.statistics.context import Context
from xnas.statistics.objective import Loss
from xnas.statistics.screening import screen
from xnas.verbs.describing import describe
from xnas.verbs.growing import Grower, Relay
from xnas.verbs.preparing import checked, isolated, prepare
from xnas.verbs.result import Result


@returning_home
def grow(
    model: nn.Module,
    data: Any,
    *,
    params: Budget | None = None,
    macs: Budget | None = None,
    loss: Loss | None = None,
    relay: Relay = None,
    keep: Iterable[str] = (),
    forward: Forward | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    progress: bool = True,
    settings: Settings | None = None,
) -> Result:
    """Make a wider copy of a model, whose loss on the data is no higher.

    Args:
        data: As for `shrink`. With `(input, target)` pairs, new units are chosen to lower the loss. Without
            targets they hold what each layer now throws away, and the model computes what it did before.
        params: The most parameters: a multiple of the original, such as 1.5, or a string like "2M".
        macs: The most multiply-accumulates for one sample, in the same forms.
        loss: `loss(output, targets)`, where `output` is a tensor, or a list if the model returns several.
            The default is cross-entropy for whole-number targets and the mean squared error for others.
        relay: Pass components of a layer's input unchanged to the "next" layer, or through every layer to the
            "top" one, in place of making new non-linear units of them.

    The other arguments are those of `shrink`.
    """
    started = time.perf_counter()
    if relay not in (None, "next", "top"):
        raise DataError(f'relay must be "next", "top" or None, not {relay!r}.')
    if macs is None and params is None:
        raise BudgetError("Give a budget, such as macs=1.5 or params=1.5.")
    context = Context(seed, settings or Settings(), progress=Progress(progress))
    with isolated(seed):
        original = checked(model)
        traced, batches = prepare(original, data, forward, keep, context, max_samples, plenty=8)
        batches = screen(traced, batches, context.settings)
        before = size_of(traced, traced.model, original)
        bound = bounds(macs, params, before, GROWING)
        wider, lineage = Grower(traced, batches, loss, context).grown(bound, relay)
        report = describe(traced, before, wider, [], {})
        match_original(wider, original)
    report.samples, report.seconds = count(batches), time.perf_counter() - started
    return Result(wider, report, lineage)
