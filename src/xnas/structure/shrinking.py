"""`xnas.shrink`: calibrate, score, allocate and refit."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from xnas.errors import BudgetError, DataError, ModelError
from xnas.graph.cloning import clone
from xnas.graph.labels import Cause
from xnas.graph.plan import Plan
from xnas.graph.tape import Forward, leaves, named_tensors, substitute
from xnas.io.samples import hold_out
from xnas.report.data import Report, Size
from xnas.report.progress import Progress
from xnas.report.text import amount
from xnas.structure.allocation import Allocation, allocate
from xnas.structure.budget import Budget, upper_bound
from xnas.structure.calibration import calibrate
from xnas.structure.curves import Curves
from xnas.structure.curves import score as score_moves
from xnas.structure.describing import frozen_channels, layer_reports, original_size, size_of
from xnas.structure.factoring import factoring
from xnas.structure.fidelity import fidelity
from xnas.structure.norms import match_batch_norms
from xnas.structure.quadratic import Quadratic
from xnas.structure.refit import Refit
from xnas.structure.subject import Subject, isolated
from xnas.structure.trials import rescale


@dataclass
class Result:
    model: nn.Module
    report: Report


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
    budgets = {"macs": macs, "params": params}
    if all(budget is None for budget in budgets.values()):
        raise BudgetError("Give a budget, such as macs=0.5 or params=0.5.")
    for name, budget in budgets.items():
        upper_bound(name, 1 if budget is None else budget, 1)
    if score not in ("data", "weights"):
        raise DataError(f'score must be "data" or "weights", not {score!r}.')
    bars = Progress(progress)
    with isolated(seed):
        subject = Subject(model, data, forward, keep, max_samples, seed)
        before = original_size(subject)
        bound = [
            np.inf if b is None else upper_bound(name, b, getattr(before, name))
            for name, b in budgets.items()
        ]
        fit, held = hold_out(subject.batches) if score == "data" else ([], [])
        statistics = calibrate(subject, fit, seed, bars) if fit else None
        curves = score_moves(subject, statistics, factorize, bars)
        if fit:
            rescale(subject, curves.trials, curves.means, fit, seed, bars)
        allocation = _proven_allocation(subject, curves, before, np.array(bound), factorize)
        stays = subject.graph.stays(allocation.gone)
        student = subject.graph.cut(clone(subject.dense), stays)
        pairs = (
            {}
            if statistics is None
            else Refit(subject, student, stays, statistics, fit, seed).run(allocation.factors, bars)
        )
        _put_in_factors(subject, student, allocation, pairs)
        if fit and (allocation.factors or not stays.all()):
            match_batch_norms(subject, student, fit)
        _check_runs(subject, student)
        report = Report(before, [], frozen_channels(subject.graph), sum(batch.size for batch in fit))
        report.after, report.fidelity = (
            size_of(subject, student),
            fidelity(subject, student, bars.track(held, "Comparing")),
        )
        for weight, entry in layer_reports(subject.graph).items():
            layer = subject.graph.layers[weight]
            entry.inputs_after, entry.outputs_after = (
                int(stays[layer.inputs].sum()),
                int(stays[layer.outputs].sum()),
            )
            entry.factorization, entry.rank = allocation.factors.get(weight, (None, None))
            report.layers.append(entry)
        _match_original(student, subject.original)
    report.seconds = time.perf_counter() - started
    return Result(student, report)


def _proven_allocation(
    subject: Subject, curves: Curves, before: Size, bound: np.ndarray, factorize: bool
) -> Allocation:
    """An allocation that runs and that, counted for real, is within the bound."""
    dense = size_of(subject, subject.dense)
    start, limited = np.array([dense.macs, dense.params]), np.isfinite(bound).astype(float)
    parameters = {name: parameter.numel() for name, parameter in subject.dense.named_parameters()}
    aim = bound.copy()
    while True:
        allocation = allocate(subject.graph, curves, parameters, start, aim, limited)
        if not subject.prover.prove(allocation.gone):
            continue
        sketch = subject.graph.cut(clone(subject.dense, share=True), subject.graph.stays(allocation.gone))
        size = size_of(subject, _factor_plan(subject, allocation).apply(sketch))
        cost = np.array([size.macs, size.params])
        if (cost <= bound).all():
            return allocation
        if (allocation.cost > aim).any():
            raise _out_of_reach(subject, before, cost, bound, factorize)
        aim = np.where(cost > bound, allocation.cost - (cost - bound), aim)


def _out_of_reach(
    subject: Subject, before: Size, smallest: np.ndarray, bound: np.ndarray, factorize: bool
) -> BudgetError:
    index = int((smallest > bound).argmax())
    name, noun = (("macs", "MACs"), ("params", "parameters"))[index]
    least, fraction = int(smallest[index]), np.ceil(smallest[index] / getattr(before, name) * 1000) / 1000
    lines = [
        f"A budget of {amount(bound[index])} {noun} is out of reach. The smallest that can be reached is "
        f"{name}={min(fraction, 1):g} ({least:,} {noun})."
    ]
    if not factorize:
        lines.append("Allowing factorisation may reach further.")
    for frozen in frozen_channels(subject.graph)[:5]:
        cause = Cause(frozen.reason, frozen.operation, frozen.module, frozen.line)
        lines.append(f"The channels of {', '.join(frozen.layers[:3])} are frozen: {cause}.")
    return BudgetError("\n".join(lines), least)


def _factor_plan(subject: Subject, allocation: Allocation) -> Plan:
    return Plan(
        factors={subject.graph.layers[weight].name: factor for weight, factor in allocation.factors.items()}
    )


@torch.no_grad()
def _put_in_factors(
    subject: Subject, student: nn.Module, allocation: Allocation, pairs: dict[str, tuple[Tensor, Tensor]]
) -> None:
    """Layers that no data reached are factorised from their weights alone."""
    weights = named_tensors(student)
    for weight in allocation.factors.keys() - pairs.keys():
        kind, rank = allocation.factors[weight]
        loss = Quadratic.blind(subject.graph.layers[weight].geometry, weights[weight])
        pairs[weight] = factoring(loss, kind).factors(rank)
    _factor_plan(subject, allocation).apply(student)
    for weight, pair in pairs.items():
        module: Any = student.get_submodule(subject.graph.layers[weight].name)
        module.first.weight.copy_(pair[0])
        module.second.weight.copy_(pair[1])


@torch.no_grad()
def _check_runs(subject: Subject, model: nn.Module) -> None:
    """Run the finished model as its user will, with nothing recording."""
    batch = subject.inputs(subject.batches[0])
    outputs = leaves(subject.forward(clone(model, share=True), substitute(batch, Tensor, Tensor.clone)))
    if any(output.isnan().any() for output in outputs):
        raise ModelError("The shrunk model gives NaN. Try a larger budget or more data.")


def _match_original(model: nn.Module, original: nn.Module) -> None:
    """Give each module the mode and each tensor the precision of its nearest counterpart in the original."""
    modules, tensors = dict(original.named_modules()), named_tensors(original)

    def counterpart(name: str) -> nn.Module:
        return modules[name] if name in modules else counterpart(name.rpartition(".")[0])

    for name, module in model.named_modules():
        module.training = counterpart(name).training
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and isinstance(
                like := vars(counterpart(name)).get(attribute), Tensor
            ):
                value.data = value.to(like.dtype)
    for name, tensor in named_tensors(model).items():
        like = tensors[name] if name in tensors else next(counterpart(name).parameters())
        tensor.data = tensor.to(like.dtype)
