"""`xnas.shrink`: a smaller model for each budget, compared with the original."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal, overload

from torch import nn

from xnas.ecosystems import returning_home
from xnas.errors import BudgetError, DataError, ModelError
from xnas.graph.cloning import clone, match_original
from xnas.graph.tape import Forward, leaves
from xnas.io.distributed import Processes
from xnas.moves.move import Edit
from xnas.moves.scoring import find_moves, score_moves
from xnas.progress import Progress
from xnas.refit.refit import refitted
from xnas.search.allocation import Allocation
from xnas.search.budget import Budget, size_of
from xnas.search.planning import Planner
from xnas.search.stopwatch import Stopwatch
from xnas.settings import Settings
from xnas.statistics.context import Context
from xnas.statistics.screening import screen
from xnas.statistics.splits import Splits, split_samples
from xnas.tasks import Task
from xnas.training.ancestry import note_ancestor
from xnas.training.recovery import recovered
from xnas.verbs.aiming import bound_of, each_budget, within_budget, within_drop
from xnas.verbs.curve import draw_curve
from xnas.verbs.describing import contributions, describe
from xnas.verbs.fidelity import Comparison
from xnas.verbs.preparing import checked, isolated, prepare, task_of
from xnas.verbs.quantizing import quantized
from xnas.verbs.result import Result
from xnas.verbs.validation import Validator

type Budgets = list[Budget] | list[float] | list[str] | tuple[Budget, ...]


@overload
def shrink(
    model: nn.Module,
    data: Any,
    *,
    macs: Budget | None = None,
    params: Budget | None = None,
    latency: Budget | None = None,
    **options: Any,
) -> Result: ...


@overload
def shrink(model: nn.Module, data: Any, **options: Any) -> Any: ...


@returning_home  # type: ignore[misc]
def shrink(
    model: nn.Module,
    data: Any,
    *,
    macs: Budget | Budgets | None = None,
    params: Budget | Budgets | None = None,
    latency: Budget | Budgets | None = None,
    max_drop: float | None = None,
    minutes: float | None = None,
    int8: bool = False,
    task: str | Task | None = None,
    val: Any = None,
    runtime: Literal["pytorch", "onnxruntime"] | None = None,
    batch_size: int = 1,
    keep: Iterable[str] = (),
    factorize: bool = True,
    score: Literal["data", "weights"] = "data",
    forward: Forward | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    progress: bool = True,
    distributed: bool = True,
    settings: Settings | None = None,
) -> Result | list[Result]:
    """Make a smaller copy of a trained model, without labels.

    Args:
        model: Any module. It is not changed, and the work runs on its device.
        data: A tensor of samples, a dataset, or an iterable of batches. A batch is a tensor, an
            `(input, target)` pair or a dict of keyword arguments. Targets are ignored.
        macs: The most multiply-accumulates for one sample: a fraction of the original, or a string like "2G".
        params: The most parameters, in the same forms.
        latency: The most time for one batch on this machine: a fraction, or a string like "30ms".
        max_drop: The most points of the task's metric to lose: the real one with `val`, and else as estimated. The
            result is the fastest such model in `runtime` or, if none is named, the one with fewest MACs.
        minutes: How long the call may take. What is left after the refit goes into label-free training.
        int8: Also quantise, for ONNX Runtime or OpenVINO on a CPU. It needs no budget. Times are then those of the
            exported file in ONNX Runtime.
        task: What the outputs mean: "classify", "detect", "segment", "embed", "image", "regress", or a `Task` of
            your own. The default is to find out.
        val: Labelled data, on which the report gives the task's real metric before and after.
        runtime: Where time is measured, on the model's device. The default is PyTorch.
        batch_size: The size of that batch.
        keep: Names or shell patterns of modules that stay exactly as they are.
        factorize: If false, only remove channels and whole heads, so that every module keeps its class.
        score: "weights" ranks channels by the paper's data-independent score and fits nothing, for when
            `data` is only an example of the input's shape. It loses far more accuracy.
        forward: `forward(model, batch)`, for batches of any other form.
        max_samples: The most samples to draw from `data`. The default is 1,024, fewer for large inputs or models.
        seed: Fixes every random choice.
        progress: Show progress on standard error.
        distributed: Under `torchrun`, all processes must call this, and they share the work. Set it to false
            to call it from one alone.
        settings: The method's tuned numbers, for experiments.

    Returns:
        The new model, of the same class and in the same mode and precision, and a report. For a list of budgets,
        a list of these from one calibration, and each report's `front` is their agreement against their latency.

    Raises:
        BudgetError: The budget is out of reach. The message gives the smallest that is not.
    """
    started = time.perf_counter()
    asked = any(each is not None for each in (macs, params, latency, max_drop))
    _check(score, max_drop, minutes, int8, asked)
    runtime = "onnxruntime" if int8 else runtime
    budgets, several = each_budget(macs, params, latency)
    if several and max_drop is not None:
        raise BudgetError("`max_drop` goes with one budget, not with a list of them.")
    processes, settings = Processes.current(distributed), settings or Settings()
    settings = replace(settings, for_int8=True) if int8 else settings
    context = Context(seed, settings, processes, Progress(progress and processes.leads))
    with isolated(seed):
        original = checked(model)
        traced, batches = prepare(original, data, forward, keep, context, max_samples, mixins=factorize)
        batches = screen(traced, batches, settings) if score == "data" else batches
        found = task_of(traced, batches, task, context)
        validator = None if val is None else Validator(traced, found, val, context)
        judged = max_drop is not None and validator is None
        splits = (
            split_samples(batches, traced.graph, settings, max_samples is None, judged) if score == "data" else Splits()
        )
        if judged and not splits.held_out:
            raise DataError(
                "Too few samples to measure a drop on. Give a few hundred or more, or labelled ones as `val`."
            )
        comparison = Comparison(traced, found, splits.held_out, context)

        moves = find_moves(traced, settings, factorize, data=score == "data") if asked else []
        timed = several or latency is not None or (max_drop is not None and runtime is not None)
        stopwatch = (
            Stopwatch(traced, original, batches[0], runtime or "pytorch", batch_size, context) if timed else None
        )
        planner = Planner(traced, moves, size_of(traced, traced.model, original), settings, stopwatch)
        limits = [bound_of(planner, *budget) for budget in budgets]
        statistics = score_moves(traced, moves, found, splits, context) if moves else {}

        def make(allocation: Allocation, deadline: float = 0, int8: bool = int8) -> Result:
            edit = Edit.of(allocation.chosen)
            small = refitted(traced, edit, statistics, splits, context)
            if any(each.isnan().any() for each in leaves(traced.call(clone(small, share=True), batches[0].inputs))):
                raise ModelError("The shrunk model gives NaN. Try a larger budget or more data.")
            if deadline and allocation.chosen and splits.held_out:
                # A detector's rows only line up with those of a teacher that works at the same size.
                teacher = edit.teacher(traced) if found.name == "detect" else traced.model
                small = recovered(traced, found, teacher, small, splits.fit, deadline, comparison.fidelity, context)
            report = describe(traced, planner.before, small, moves, allocation.chosen)
            report.samples, report.path = splits.samples, allocation.path
            report.moves = contributions(moves, allocation, planner.before)
            if int8:
                small, report.int8 = quantized(traced, small, found.probe, splits.fit, context, batch_size)
                report.after = size_of(traced, small)
            comparison.fill(report, small)
            report.validation = validator.validation(small) if validator else None
            return Result(small, report, edit.lineage(traced))

        end, others = 0 if minutes is None else started + 60 * minutes, list[Result]()
        if max_drop is None:
            shares = zip(limits, range(len(limits), 0, -1), strict=True)
            results = [
                within_budget(planner, bound, partial(make, deadline=_share(end, left)), int8) for bound, left in shares
            ]
        else:
            best, others = within_drop(planner, limits[0], max_drop, make, end, int8)
            results = [best]
        reports, tried = ([result.report for result in each] for each in (results, others))
        draw_curve(reports, tried, planner, comparison, validator, splits.fit)
        for result in results:
            match_original(result.model, original)
            assert result.report.after is not None
            note_ancestor(result.model, original, result.report.after.macs / max(1, planner.before.macs))
            result.report.seconds = time.perf_counter() - started
    return results if several else results[0]


def _check(score: str, max_drop: float | None, minutes: float | None, int8: bool, asked: bool) -> None:
    if score not in ("data", "weights"):
        raise DataError(f'score must be "data" or "weights", not {score!r}.')
    if int8 and score == "weights":
        raise DataError('`int8` needs data, so it does not go with score="weights".')
    if not asked and not int8:
        raise BudgetError("Give a budget, such as max_drop=1, macs=0.5, params=0.5 or latency=0.5.")
    for name, value in (("max_drop", max_drop), ("minutes", minutes)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf):
            raise BudgetError(f"{name} must be a number above 0, not {value!r}.")
        if value is not None and score == "weights":
            raise DataError(f'`{name}` needs data, so it does not go with score="weights".')


def _share(end: float, models: int) -> float:
    """The deadline for the first of so many models."""
    return end and time.perf_counter() + (end - time.perf_counter()) / models
