"""`xnas.learn`, and its structural step alone for other training loops."""

import math
import random
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from xnas.ecosystems import returning_home
from xnas.errors import DataError, ModelError, XnasWarning
from xnas.graph.cloning import clone, match_original
from xnas.graph.costs import Cost
from xnas.graph.layout import in_usual_layout
from xnas.graph.tape import Forward, leaves, named_tensors
from xnas.io.card import card_of, set_card
from xnas.io.distributed import Processes
from xnas.io.files import PathLike
from xnas.io.samples import fingerprint
from xnas.moves.scoring import find_moves
from xnas.progress import Progress
from xnas.report.report import Report
from xnas.search.budget import EITHER, Budget, as_cost, bounds, size_of
from xnas.search.planning import Planner
from xnas.settings import Settings
from xnas.statistics.context import Context
from xnas.statistics.objective import Loss
from xnas.statistics.screening import screen
from xnas.tasks import Task
from xnas.training.ancestry import ancestor_of
from xnas.training.criterion import Criterion, Verdict, implied_task
from xnas.training.feed import IndexedFeed, StreamFeed, feed, reseed
from xnas.training.logs import Logs
from xnas.training.muon import Muon
from xnas.training.optimizer_state import follow
from xnas.training.run import History, Run
from xnas.training.schedule import VALIDATION_SAMPLES, Course, Workload, affords_candidates, events
from xnas.training.snapshots import Checkpoint, revived
from xnas.training.strategy import Strategy
from xnas.training.text_labels import with_numbers
from xnas.training.trainer import MakeOptimizer, Trainer
from xnas.verbs.candidates import Search
from xnas.verbs.chex import Chex
from xnas.verbs.describing import describe, front
from xnas.verbs.fidelity import Comparison
from xnas.verbs.preparing import checked, isolated, prepare, task_of
from xnas.verbs.result import Result

_COMPARED_SAMPLES, _USUAL_EPOCHS = 64, 10
_HASHED_VALUES = 200_000_000
_CHEX_STEPS, _CHEX_SPAN = 10, (0.02, 0.35)


@returning_home
def learn(
    model: nn.Module,
    train: Any,
    val: Any,
    *,
    macs: Budget | None = None,
    params: Budget | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    strategy: Literal["search", "chex"] = "search",
    steps: int | None = None,
    loss: Loss | None = None,
    metric: Loss | None = None,
    task: str | Task | None = None,
    pretrained: bool | None = None,
    distill: bool = True,
    teacher: nn.Module | None = None,
    lr: float | None = None,
    optimizer: MakeOptimizer | None = None,
    batch_size: int | None = None,
    precision: Literal["float32", "bfloat16", "float16"] | None = None,
    keep: Iterable[str] = (),
    factorize: bool = True,
    forward: Forward | None = None,
    checkpoint: PathLike | None = None,
    logs: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
    distributed: bool = True,
    settings: Settings | None = None,
) -> Result:
    """Train a copy of a model while pruning, factorising and growing it, and return the best within the budget.

    Args:
        train: As the `data` of `shrink`, with targets. Without any, the model learns to imitate the original.
        val: The same, for choosing between models.
        macs: A multiple of the original, or a string like "2G". Above 1 the model grows.
        params: The same for parameters. With neither budget, the model keeps its number of parameters.
        epochs: The length of the run; 10 unless `minutes` is given.
        minutes: A limit on the whole call, to which the schedule is fitted.
        strategy: "search" chooses between candidates on `val`. "chex" prunes and regrows by the weights alone.
        steps: How many structural steps to take. 0 only trains.
        loss: `loss(output, targets)`, as for `grow`.
        metric: The same, for a batch's mean score, where higher is better. The default is accuracy, or else −loss.
        pretrained: Whether the model has been trained. The default is to find out from its loss.
        distill: Also imitate the original, if it is trained and the budget is no larger.
        teacher: Imitate this in place of the original. For a result of `shrink`, the default is the model that it
            came from, while your program still holds that.
        lr: The default optimiser's peak rate: each matrix moves by this share of its size at each step.
        optimizer: Makes another optimiser from a list of parameters. Its own rates are the peaks.
        batch_size: Over all processes. The default is a DataLoader's own, or 64.
        precision: Of the forward pass. The default is bfloat16 on GPUs that have it, and else float32.
        checkpoint: A file that is written as the run goes, and resumed from if it exists.
        logs: A folder for TensorBoard.

    The other arguments are those of `shrink`.

    Raises:
        TrainingError: The loss became NaN. Its `model` is the last good one.
    """
    started = time.perf_counter()
    _check_settings(strategy, steps, epochs=epochs, minutes=minutes, lr=lr, batch_size=batch_size)
    if val is train:
        warnings.warn("`val` is the training data, so the score is too high. Set some aside.", XnasWarning, 2)
    processes = Processes.current(distributed)
    settings = settings or Settings()
    settings = settings if optimizer else replace(settings, new_unit_spread=settings.new_unit_spread_for_muon)
    context = Context(seed, settings, processes)
    with undisturbed(seed):
        original = checked(model)
        train, val, classes = with_numbers(original, train, val, forward, processes)
        training, validation = (feed(data, batch_size, seed, processes, forward is not None) for data in (train, val))
        traced, batches = prepare(original, val, forward, keep, context, _COMPARED_SAMPLES)
        if (left := card_of(traced.model).share) != 1:
            set_card(traced.model, replace(card_of(traced.model), share=1))
        if classes:
            set_card(traced.model, replace(card_of(traced.model), classes=classes))
        if loss is None and batches[0].targets is None:
            # With labels, a model learns whatever data it gets. Without, it must be data that it knows.
            screen(traced, batches, context.settings)
        task = task_of(traced, batches, task or implied_task(traced, batches, loss), context)
        criterion, size = (
            Criterion(traced, task, batches, loss, metric, context),
            size_of(traced, traced.model, original),
        )
        if teacher is not None and not criterion.take_teacher(checked(teacher)):
            raise ModelError("The teacher must take the model's inputs, and give outputs of the same shapes.")
        if teacher is None and (dense := ancestor_of(original)) is not None:
            criterion.take_teacher(dense)
        moves = find_moves(traced, context.settings, factorize and strategy != "chex")
        planner = Planner(traced, moves, size, context.settings)
        bound = _reachable(planner, macs, params)
        shrinks, grows = (as_cost(size) > bound).any(), (1.1 * as_cost(size) <= bound).all()
        if steps == 0 and shrinks:
            raise DataError("With steps=0 the model keeps its size, which is over the budget. Allow a step.")
        pretrained = processes.lead(criterion.is_trained) if pretrained is None else pretrained
        passes = epochs or (math.inf if minutes else _USUAL_EPOCHS)
        length, seconds = passes * training.steps, 60 * (minutes or math.inf)
        per_step, on_cpu = training.samples / training.steps, traced.device.type == "cpu"
        work = Workload(
            size.macs, len(traced.graph.layers), per_step, length, seconds * processes.size, on_cpu, context.settings
        )
        scale = min(bound / np.maximum(as_cost(size), 1))
        if strategy == "chex":
            method: Strategy = Chex(traced, size, bound, context)
            timetable = events(_CHEX_STEPS if steps is None else steps, *_CHEX_SPAN)
        else:
            first = 0.0 if pretrained and (shrinks or grows) else 0.2
            usual = work.steps_down(scale) if pretrained and shrinks else 1 if shrinks or grows else work.affordable()
            count = max(1, usual) if steps is None else steps
            thorough = count <= work.affordable() or (steps is not None and affords_candidates(0, size.macs))
            method = Search(criterion, train, forward, bound, factorize, _judge(criterion, validation), thorough)
            timetable = events(count, first, first + 0.3)
        # Most of the run is spent at the final size.
        rate = lr or replace(work, macs=scale * size.macs).rate(bool(grows or not pretrained), left * min(1, scale))
        teaches = criterion.has_other_teacher or (pretrained and not grows and left >= context.settings.deep_cut)
        trainer = Trainer(criterion, clone(traced.model), optimizer or partial(Muon, lr=rate), precision)
        identity = {
            # An untrained model starts from other random weights each time, and those do not matter.
            "model": fingerprint(named_tensors(traced.model)) if pretrained else str((size.macs, size.params)),
            "validation set": fingerprint([(batch.inputs, batch.targets) for batch in batches]),
            "data size": (training.samples, validation.samples),
            "batch size": training.steps,
            "budget": bound.tolist(),
            "length": (passes, seconds),
            "strategy": (strategy, steps, factorize, sorted(traced.keep), distill, pretrained),
            "teacher": criterion.has_other_teacher and fingerprint(named_tensors(criterion.teacher)),
            "optimiser": (type(trainer.optimizer).__name__, trainer.rates),
            "seed": seed,
        }
        course, history = Course(timetable, bound, length, seconds), History(bool(distill and teaches))
        if checkpoint:
            alone = partial(feed, train, batch_size, seed, Processes(), forward is not None)
            identity["training set"] = processes.lead(lambda: _content(alone()))
        saved = Checkpoint(Path(checkpoint), identity) if checkpoint else None
        with closing(Logs(Path(logs) if logs and processes.leads else None)) as log:
            run = Run(trainer, method, original, training, validation, course, history, saved, log, started)
            with Progress(progress and processes.leads).bar("Learning") as show:
                run.finish(show)
        return _result(run, planner, by_params=macs is None)


def restructure(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    train: Any,
    val: Any,
    *,
    macs: Budget | None = None,
    params: Budget | None = None,
    loss: Loss | None = None,
    metric: Loss | None = None,
    task: str | Task | None = None,
    keep: Iterable[str] = (),
    factorize: bool = True,
    forward: Forward | None = None,
    seed: int = 0,
    distributed: bool = True,
) -> Result:
    """One structural step of `learn`, for your own training loop. Go on with `result.model`.

    `optimizer` is changed in place to hold the new model's parameters, with their state. Budgets are multiples of
    `model` as it is now. The other arguments are those of `learn`.
    """
    started, processes = time.perf_counter(), Processes.current(distributed)
    with undisturbed(seed):
        validation = feed(val, None, seed, processes, forward is not None)
        original, context = checked(model), Context(seed, processes=processes)
        traced, batches = prepare(original, val, forward, keep, context, _COMPARED_SAMPLES)
        task = task_of(traced, batches, task or implied_task(traced, batches, loss), context)
        criterion, size = (
            Criterion(traced, task, batches, loss, metric, context),
            size_of(traced, traced.model, original),
        )
        planner = Planner(traced, find_moves(traced, context.settings, factorize), size, context.settings)
        bound = _reachable(planner, macs, params)
        thorough = affords_candidates(feed(train, None, seed, processes, forward is not None).samples, size.macs)
        search = Search(criterion, train, forward, bound, factorize, _judge(criterion, validation), thorough)
        winner, choice = search.step(clone(traced.model), 1, seed)
        report = _report(planner, criterion, in_usual_layout(winner.model))
        match_original(winner.model, original)
        follow(optimizer, original, winner.model, winner.lineage)
    report.steps, report.seconds = [choice], time.perf_counter() - started
    return Result(winner.model, report, winner.lineage)


def _check_settings(strategy: str, steps: int | None, **positive: float | None) -> None:
    if strategy not in ("search", "chex"):
        raise DataError(f'strategy must be "search" or "chex", not {strategy!r}.')
    if steps is not None and (not isinstance(steps, int) or not 0 <= steps <= 1000):
        raise DataError(f"steps must be a whole number from 0 to 1,000, not {steps!r}.")
    for name, value in positive.items():
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise DataError(f"{name} must be a number above 0, not {value!r}.")


@contextmanager
def undisturbed(seed: int) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with isolated(seed):
            reseed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _reachable(planner: Planner, macs: Budget | None, params: Budget | None) -> Cost:
    bound = bounds(macs, 1 if macs is None and params is None else params, planner.before, EITHER)
    planner.check_reach(bound)
    return bound


def _judge(criterion: Criterion, validation: IndexedFeed | StreamFeed) -> Callable[[nn.Module], Verdict]:
    steps = min(validation.steps, -(-VALIDATION_SAMPLES * validation.steps // validation.samples))
    return lambda model: criterion.judge(model, islice(validation.from_step(0), steps))


def _content(data: IndexedFeed | StreamFeed) -> str:
    """A digest of one epoch, or of as much as is quick to read. It leaves out inputs that no seed fixes."""
    repeatable = len({fingerprint(next(data.from_step(0))[0].inputs) for _ in range(2)}) == 1
    digests, values = [], 0
    for batch, _ in islice(data.from_step(0), data.steps):
        digests.append(fingerprint([batch.inputs if repeatable else None, batch.targets]))
        if (values := values + sum(map(torch.numel, leaves(batch.inputs)))) > _HASHED_VALUES:
            break
    return sha256("".join(digests).encode()).hexdigest()


def _report(planner: Planner, criterion: Criterion, model: nn.Module) -> Report:
    report = describe(planner.traced, planner.before, model, planner.moves, {})
    Comparison(planner.traced, criterion.task, criterion.batches, criterion.context).fill(report, model)
    return report


def _result(run: Run, planner: Planner, by_params: bool) -> Result:
    history = run.history
    assert history.best is not None
    report = _report(planner, run.criterion, revived(history.best, run.traced.model))
    if run.resumed_at is not None:
        report.notes.append(f"The run was resumed from its checkpoint at step {run.resumed_at}.")
    if run.val_is_memorised:
        report.notes.append(
            "The original gets nearly all the validation data right. If it was trained on them, every score here is "
            "too high and understates what training gained. Validate on other data."
        )
    report.front, report.steps = front(history.points, by_params), history.choices
    report.metric, report.score, report.samples = run.criterion.metric_name, history.best_score, run.train.samples
    report.epochs = history.step / run.train.steps
    report.seconds, report.structural_seconds = time.perf_counter() - run.started, history.structural_seconds
    return Result(run.model(history.best), report)
