"""`xnas.shrink`: calibrate, score, allocate and refit."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, Literal

from torch import Tensor, nn

from xnas.errors import DataError, ModelError
from xnas.graph.cloning import clone, match_original
from xnas.graph.tape import Forward, leaves, named_tensors, substitute
from xnas.report.data import Report
from xnas.report.progress import Progress
from xnas.structure.allocation import Allocation
from xnas.structure.budget import Budget
from xnas.structure.calibration import calibrate
from xnas.structure.curves import score_moves
from xnas.structure.describing import changed_layers, frozen_channels, size_of
from xnas.structure.factoring import factoring
from xnas.structure.fidelity import fidelity
from xnas.structure.norms import match_batch_norms
from xnas.structure.planning import Planner, factor_plan
from xnas.structure.portions import Portions, apportion
from xnas.structure.quadratic import Quadratic
from xnas.structure.refit import Refit
from xnas.structure.result import Result
from xnas.structure.subject import Subject, isolated


def shrink(
    model: nn.Module,
    data: Any,
    *,
    macs: Budget | None = None,
    params: Budget | None = None,
    keep: Iterable[str] = (),
    factorize: bool = True,
    score: Literal["data", "weights"] = "data",
    forward: Forward | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Make a smaller copy of a trained model, without labels or training.

    Args:
        model: Any module. It is not changed, and the work runs on its device.
        data: A tensor of samples, a dataset, or an iterable of batches. A batch is a tensor, an
            `(input, target)` pair or a dict of keyword arguments. Targets are ignored.
        macs: The most multiply-accumulates for one sample: a fraction of the original, or a string like "2G".
        params: The most parameters, in the same forms.
        keep: Names or shell patterns of modules that stay exactly as they are.
        factorize: If false, only remove channels, so that every module keeps its class.
        score: "weights" ranks channels by the paper's data-independent score and fits nothing, for when
            `data` is only an example of the input's shape. It loses far more accuracy.
        forward: `forward(model, batch)`, for batches of any other form.
        max_samples: The most samples to draw from `data`. The default is 1,024, fewer for large inputs.
        seed: Fixes every random choice.
        progress: Show progress on standard error.

    Returns:
        The new model, of the same class and in the same mode and precision, and a report.

    Raises:
        BudgetError: The budget is out of reach. The message gives the smallest that is not.
    """
    started = time.perf_counter()
    if score not in ("data", "weights"):
        raise DataError(f'score must be "data" or "weights", not {score!r}.')
    bars = Progress(progress)
    with isolated(seed):
        subject = Subject(model, data, forward, keep, max_samples, seed)
        planner = Planner(subject, macs, params, factorize)
        planner.check_reach()
        if score == "data":
            portions = apportion(subject)
            allocation, student = _from_data(subject, planner, portions, seed, bars)
        else:
            portions = Portions()
            allocation, student = _from_weights(subject, planner, bars)
        _check_runs(subject, student)
        report = Report(
            before=planner.before,
            layers=changed_layers(subject.graph, subject.graph.stays(allocation.gone), allocation.factors),
            frozen=frozen_channels(subject.graph),
            samples=portions.samples,
            after=size_of(subject, student),
            fidelity=fidelity(subject, student, bars.track(portions.held_out, "Comparing")),
        )
        match_original(student, subject.original)
    report.seconds = time.perf_counter() - started
    return Result(student, report)


def _from_data(
    subject: Subject, planner: Planner, data: Portions, seed: int, bars: Progress
) -> tuple[Allocation, nn.Module]:
    statistics = calibrate(subject, data.calibration, seed, bars)
    curves = score_moves(subject, statistics, planner.factorize, bars)
    curves.trials.correct_curves(subject, data.trials, seed, bars)
    allocation = planner.plan(curves)
    stays = subject.graph.stays(allocation.gone)
    student = subject.graph.resize(clone(subject.dense), stays)
    if allocation.factors or not stays.all():
        pairs = Refit(subject, student, stays, statistics, data.fit, seed).run(allocation.factors, bars)
        _put_in_factors(subject, student, allocation, pairs)
        match_batch_norms(subject, student, data.fit)
    return allocation, student


def _from_weights(subject: Subject, planner: Planner, bars: Progress) -> tuple[Allocation, nn.Module]:
    allocation = planner.plan(score_moves(subject, None, planner.factorize, bars))
    student = subject.graph.resize(clone(subject.dense), subject.graph.stays(allocation.gone))
    _put_in_factors(subject, student, allocation, {})
    return allocation, student


def _put_in_factors(
    subject: Subject, student: nn.Module, allocation: Allocation, pairs: dict[str, tuple[Tensor, Tensor]]
) -> None:
    """Layers that no data reached are factorised from their weights alone."""
    weights = named_tensors(student)
    for weight in allocation.factors.keys() - pairs.keys():
        kind, rank = allocation.factors[weight]
        loss = Quadratic.blind(subject.graph.layers[weight].geometry, weights[weight])
        pairs[weight] = factoring(loss, kind).factors(rank)
    factor_plan(subject, allocation).apply(student)
    for weight, pair in pairs.items():
        module: Any = student.get_submodule(subject.graph.layers[weight].name)
        module.first.weight.copy_(pair[0])
        module.second.weight.copy_(pair[1])


def _check_runs(subject: Subject, model: nn.Module) -> None:
    """Run the finished model as its user will, with nothing recording."""
    batch = subject.inputs(subject.batches[0])
    outputs = leaves(subject.forward(clone(model, share=True), substitute(batch, Tensor, Tensor.clone)))
    if any(output.isnan().any() for output in outputs):
        raise ModelError("The shrunk model gives NaN. Try a larger budget or more data.")
