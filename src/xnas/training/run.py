"""One run of X-learning: training between events, with everything that a checkpoint must hold."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import nn

from xnas.errors import TrainingError
from xnas.graph.cloning import match_original
from xnas.graph.tape import named_tensors
from xnas.io.samples import seed_for
from xnas.report.data import Size
from xnas.search.budget import as_cost, size_of
from xnas.text import amount
from xnas.training.criterion import Verdict
from xnas.training.feed import IndexedFeed, StreamFeed, reseed
from xnas.training.logs import Logs
from xnas.training.schedule import Course
from xnas.training.snapshots import Checkpoint, Snapshot, revived, snapshot
from xnas.training.strategy import Strategy
from xnas.training.trainer import Trainer

_STEPS_BETWEEN_CHECKS, _CHECKPOINT_SECONDS = 10, 60


@dataclass
class History:
    """Plain data, so that a checkpoint needs no pickled class."""

    distill: bool
    step: int = 0
    events: int = 0
    seconds: float = 0.0
    structural_seconds: float = 0.0
    teacher_loss: float = math.nan
    points: list[tuple[int, int, float, str]] = field(default_factory=list)
    """The MACs, parameters, score and place in the run of every model that was validated."""
    choices: list[str] = field(default_factory=list)
    best: Snapshot | None = None
    """Of those within the budget."""
    best_rank: tuple[float, float] = (-math.inf, -math.inf)
    best_score: float = math.nan
    last_good: Snapshot | None = None


@dataclass
class Run:
    trainer: Trainer
    strategy: Strategy
    original: nn.Module
    train: IndexedFeed | StreamFeed
    val: IndexedFeed | StreamFeed
    course: Course
    history: History
    checkpoint: Checkpoint | None
    logs: Logs
    started: float

    def __post_init__(self) -> None:
        self.criterion, self.processes = self.trainer.criterion, self.trainer.processes
        self.traced, self.context = self.criterion.traced, self.criterion.context
        self.resumed_at: int | None = None
        self._saved, self._reserve, self._done, self._note = time.perf_counter(), 0.0, 0.0, ""

    def finish(self, show: Callable[[float, str], None]) -> None:
        history = self._resumed()
        if self.resumed_at is not None:
            show(self._progress(), f"resumed from the checkpoint at step {self.resumed_at}")
        if not history.points:
            self._validate("original")
        for index, event in islice(enumerate(self.course.events), history.events, None):
            self._train_until(event.at, show)
            reseed(self.context.seed, "event", index)
            # When time runs short, only the latest of the events that are due is worth its cost.
            due = [each for each in self.course.events[index + 1 :] if each.at <= self._done]
            if event.way is None and all(each.way is not None for each in due):
                self._validate(f"step {history.step}")
            elif event.way is not None and all(each.way is None for each in due):
                self._restructure(event.way, index)
            history.events += 1
            show(self._done, self._note)
            self._save()

    def model(self, taken: Snapshot) -> nn.Module:
        model = revived(taken, self.traced.model)
        match_original(model, self.original)
        return model

    def _train_until(self, end: float, show: Callable[[float, str], None]) -> None:
        history, shares, losses = self.history, self.train.from_step(self.history.step), []
        settings = self.context.settings
        warm_up = min(settings.warm_up_steps, settings.warm_up_share * self.course.steps)
        while self._progress() < end:
            batch, samples = next(shares)
            total = float(self.processes.sum(torch.tensor(float(samples))))
            warmth = max((history.step + 1) / warm_up, self._done / settings.warm_up_share)
            rate = min(1, warmth) * (1 - self._done)
            reseed(self.context.seed, "dropout", history.step, self.processes.rank)
            losses.append(self.trainer.step(batch, samples * self.processes.size / total, rate, history.distill))
            history.step += 1
            # Reading a loss waits for a GPU, so it is not done at every step.
            if history.step % _STEPS_BETWEEN_CHECKS == 0:
                loss, losses = self._checked(torch.stack(losses).mean()), []
                self.logs.add(history.step, {"train/loss": loss, "train/rate": rate})
                show(self._done, self._note)
                if self.processes.lead(lambda: time.perf_counter() - self._saved > _CHECKPOINT_SECONDS):
                    self._save()
        self._checked(torch.stack(losses).mean() if losses else torch.zeros(()))
        self.trainer.agree()

    def _progress(self) -> float:
        self._done = self.history.step / self.course.steps
        if math.isfinite(self.course.seconds):
            spent = self.processes.lead(
                lambda: (time.perf_counter() - self.started + self._reserve) / self.course.seconds
            )
            self._done = max(self._done, spent)
        return self._done

    def _checked(self, loss: torch.Tensor) -> float:
        weights = [each for each in named_tensors(self.trainer.model).values() if each.is_floating_point()]
        broken = torch.stack([each.isnan().any() for each in weights]).any().item()
        mean = math.nan if broken else float(loss)
        if not math.isfinite(mean := sum(self.processes.gather(mean)) / self.processes.size):
            good = self.history.best or self.history.last_good or snapshot(self.traced.model)
            raise TrainingError(
                f"The loss became NaN or infinite by step {self.history.step}. Lower the learning rate, or check the "
                "data and the loss. The last good model is kept.",
                self.model(good),
            )
        return mean

    def _restructure(self, way: float, index: int) -> None:
        started, model = time.perf_counter(), self.trainer.model
        winner, choice = self.strategy.step(model, way, seed_for(self.context.seed, index))
        if winner.model is not model:
            self.trainer.change(winner.model, winner.lineage)
        size = size_of(self.traced, self.trainer.model)
        self.history.choices.append(f"Step {self.history.step}, to {amount(size.macs)} MACs: {choice}")
        self.history.structural_seconds += time.perf_counter() - started
        if way == 1:
            self._validate(f"step {self.history.step}, {winner.name}")

    def _validate(self, place: str) -> None:
        history, model, started = self.history, self.trainer.model, time.perf_counter()
        verdict = self._judge(model)
        self._checked(torch.tensor(verdict.loss))
        size: Size = size_of(self.traced, model)
        history.points.append((size.macs, size.params, verdict.score, place))
        history.last_good = snapshot(model)
        rank = verdict.rank[0] - self._head_start(), verdict.rank[1]
        if (as_cost(size) <= self.course.bound).all() and (history.best is None or rank > history.best_rank):
            history.best, history.best_rank, history.best_score = history.last_good, rank, verdict.score
        if math.isnan(history.teacher_loss):
            taught = self.criterion.has_other_teacher
            history.teacher_loss = (self._judge(self.criterion.teacher) if taught else verdict).loss
        history.distill &= verdict.loss >= min(
            history.teacher_loss, self.context.settings.outgrown * history.teacher_loss
        )
        measures = {
            "val/score": verdict.score,
            "val/loss": verdict.loss,
            "size/macs": size.macs,
            "size/params": size.params,
        }
        self.logs.add(history.step, measures)
        self._note = f"{self.criterion.metric_name} {verdict.score:.4g} at {amount(size.macs)} MACs"
        self._reserve = 1.5 * (time.perf_counter() - started)

    def _judge(self, model: nn.Module) -> Verdict:
        return self.criterion.judge(model, islice(self.val.from_step(0), self.val.steps))

    @property
    def val_is_memorised(self) -> bool:
        settings, (*_, first_score, _) = self.context.settings, self.history.points[0]
        many = self.criterion.metric_name == "accuracy" and self.val.samples >= settings.memorised_samples
        return many and first_score >= settings.memorised_accuracy

    def _head_start(self) -> float:
        """What a cut of the original scores, before any training, only for knowing the validation data."""
        is_fresh_cut = self.history.step == 0 and len(self.history.points) > 1
        return self.context.settings.memorised_points if is_fresh_cut and self.val_is_memorised else 0

    def _save(self) -> None:
        self.history.seconds = time.perf_counter() - self.started

        if (checkpoint := self.checkpoint) is not None:
            self.processes.lead(lambda: checkpoint.write(self._state()))
        self._saved = time.perf_counter()

    def _state(self) -> dict[str, Any]:
        state = {"history": vars(self.history), "model": snapshot(self.trainer.model), **self.trainer.state()}
        return state | self.strategy.state()

    def _resumed(self) -> History:
        if self.checkpoint is not None and (state := self.processes.lead(self.checkpoint.read)):
            self.history = History(**state["history"])
            self.started -= self.history.seconds
            self.trainer.resume(revived(state["model"], self.traced.model), state)
            self.strategy.resume(state)
            self.resumed_at = self.history.step
        self.logs.open(self.history.step)
        return self.history
