"""Refit the cut model, front to back: each layer regresses the dense model's output on the input that it
really gets, and so repairs the layers before it.

Both models wait at the current layer with a number of batches, so each batch passes through each model once.
More batches join as the activations get smaller; early layers need few, having many positions in each.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from xnas.graph.channels import Layer
from xnas.graph.factorized import Kind
from xnas.graph.geometry import Geometry, layer_calls
from xnas.graph.replay import Run
from xnas.graph.tape import Op, Tape, named_tensors
from xnas.io.samples import Batch, first
from xnas.report.progress import Progress
from xnas.structure.calibration import Statistics, choose_rows
from xnas.structure.fitting import Activation, LayerFit, Observation, reciprocal
from xnas.structure.quadratic import sensitivity
from xnas.structure.sinks import Sink, find_sinks
from xnas.structure.subject import Subject

_WAITING_BYTES = 1_200_000_000
_ROWS, _TARGET_VALUES = 48_000, 32_000_000
_SAMPLES_FOR_REUSED_LAYERS = 128


class _Timeline:
    """What the refit needs to know about one tape."""

    def __init__(self, tape: Tape, element_bytes: int) -> None:
        self.calls, self.sinks = layer_calls(tape), find_sinks(tape)
        changes = [sum(tape.shapes[slot].numel() for slot in tape.inputs)]
        for op, finished in zip(tape.ops, tape.finished, strict=False):
            changes.append(sum(tape.shapes[slot].numel() for slot in op.outputs))
            changes[-1] -= sum(tape.shapes[slot].numel() for slot in finished)
        self.held = [count * element_bytes for count in accumulate(changes)]

    def most_held_from(self, position: int) -> int:
        """The most bytes that a run holds just before or after any layer from here on."""
        stops = [at for calls in self.calls.values() for at in calls if at >= position]
        return max((max(self.held[at : at + 2]) for at in stops), default=0)


class Refit:
    """Writes new weights into `student`, which is `subject.dense` cut to `stays`."""

    def __init__(
        self,
        subject: Subject,
        student: nn.Module,
        stays: Tensor,
        statistics: dict[str, Statistics],
        batches: Sequence[Batch],
        seed: int,
    ) -> None:
        self.subject, self.stays, self.statistics, self.batches = subject, stays, statistics, batches
        self.players = subject.player(subject.dense), subject.player(student)
        self.copies = [named_tensors(model) for model in (student, self.players[1].model)]
        self.queue = deque(batches)
        self.waiting: list[tuple[int, Run, Run]] = []
        self.generator = torch.Generator(subject.device).manual_seed(seed)
        self._timelines: dict[int, tuple[Tape, _Timeline]] = {}

    @torch.no_grad()
    def run(
        self, factors: dict[str, tuple[Kind, int]], progress: Progress
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns the factors' weights. Until they are put in, the student has their products."""
        fitted, changed = {}, False
        for layer in progress.track(self._in_order(), "Refitting"):
            # Until something is taken away, the old weights are exact.
            changed |= layer.weight in factors or not (layer.whole_groups or self.stays[layer.inputs].all())
            if changed and not layer.locked:
                observations = list(self._observe_reused(layer) if layer.calls > 1 else self._observe(layer))
                if observations and (pair := self._fit(layer, observations, factors.get(layer.weight))):
                    fitted[layer.weight] = pair
        return fitted

    def _in_order(self) -> list[Layer]:
        left = {}
        for example in self.subject.examples:
            for weight, calls in layer_calls(example.tape).items() if not example.training else ():
                left.setdefault(weight, calls[0] / len(example.tape.ops))
        return [
            self.subject.graph.layers[weight]
            for weight in sorted(left, key=left.__getitem__)
            if weight in self.statistics
        ]

    def _timeline(self, tape: Tape) -> _Timeline:
        if id(tape) not in self._timelines:
            self._timelines[id(tape)] = tape, _Timeline(tape, self.subject.dtype.itemsize)
        return self._timelines[id(tape)][1]

    def _start(self, batch: Batch) -> tuple[int, Run, Run]:
        inputs = self.subject.inputs(batch)
        teacher, student = (player.start(inputs) for player in self.players)
        student.tape.borrow_outside_values(teacher.tape)
        return batch.size, teacher, student

    def _bring_to(self, layer: Layer) -> Iterator[tuple[int, Run, Run]]:
        """Advance the waiting batches to a layer, then let in more for as long as memory allows."""
        held, index = 0, 0
        while index < len(self.waiting) or (self.queue and held * (index + 1) <= _WAITING_BYTES * index):
            if index == len(self.waiting):
                self.waiting.append(self._start(self.queue.popleft()))
            size, *runs = self.waiting[index]
            index += 1
            timelines = [self._timeline(run.tape) for run in runs]
            positions = [timeline.calls.get(layer.weight, [-1])[0] for timeline in timelines]
            if reachable := all(run.position <= at for run, at in zip(runs, positions, strict=True)):
                for run, position in zip(runs, positions, strict=True):
                    run.advance(position)
            held += sum(
                timeline.most_held_from(run.position) for run, timeline in zip(runs, timelines, strict=True)
            )
            if reachable:
                yield size, runs[0], runs[1]

    def _observe(self, layer: Layer) -> Iterator[Observation]:
        arrived = list(self._bring_to(layer))
        samples = sum(size for size, _, _ in arrived)
        outputs = self._kept(layer.outputs)
        for size, teacher, student in arrived:
            op = student.tape.ops[student.position]
            geometry, bias, y = Geometry.of(op, student.tape), _bias(student), teacher.step()
            rows, weights = self._choose(layer, y, size, samples)
            target = geometry.rows(y)[rows].index_select(1, outputs) - bias
            sinks = [self._timeline(run.tape).sinks[layer.weight] for run in (teacher, student)]
            gain = sinks[1].gain(student.tape, target)
            seen = Observation(geometry, student[op.inputs[0]], y.shape, rows, weights, target)
            if sinks[0].shortcut and sinks[1].shortcut:
                # The last layer of a residual branch also makes up for the error that arrives on the shortcut.
                ideal = _rows(teacher[sinks[0].shortcut], sinks[0])[rows].index_select(1, outputs)
                actual = _rows(student[sinks[1].shortcut], sinks[1])[rows]
                target += (ideal - actual) * reciprocal(gain)
            if sinks[0].activation is not None and sinks[1].activation is not None:
                teacher.advance(sinks[0].activation)
                drive = teacher[teacher.tape.ops[teacher.position].inputs[0]]
                function = _function(student.tape.ops[sinks[1].activation])
                seen.activation = Activation(
                    function, gain, _rows(drive, sinks[0])[rows].index_select(1, outputs)
                )
            yield seen

    def _observe_reused(self, layer: Layer) -> Iterator[Observation]:
        """Later calls depend on this very fit, so all calls are fitted on the dense model's inputs."""
        batches = first(self.batches, _SAMPLES_FOR_REUSED_LAYERS)
        samples = sum(batch.size for batch in batches) * layer.calls
        for batch in batches:
            run = self.players[0].start(self.subject.inputs(batch))
            for position in self._timeline(run.tape).calls.get(layer.weight, []):
                run.advance(position)
                op = run.tape.ops[position]
                geometry = Geometry.of(op, run.tape)
                x = run[op.inputs[0]].index_select(geometry.channel_dim, self._kept(layer.inputs))
                bias, y = _bias(run), run.step()
                rows, weights = self._choose(layer, y, batch.size, samples)
                target = (geometry.rows(y)[rows] - bias).index_select(1, self._kept(layer.outputs))
                if layer.whole_groups:
                    geometry = replace(
                        geometry, groups=geometry.groups * target.shape[1] // len(layer.outputs)
                    )
                yield Observation(geometry, x, y.shape, rows, weights, target)

    def _kept(self, units: Tensor) -> Tensor:
        return self.stays[units].nonzero()[:, 0].to(self.subject.device)

    def _choose(self, layer: Layer, y: Tensor, size: int, samples: int) -> tuple[Tensor, Tensor]:
        count, emphasis = y.numel() // len(layer.outputs), self.statistics[layer.weight].emphasis
        importance = (
            emphasis.repeat(size)
            if emphasis is not None and len(emphasis) * size == count
            else y.new_ones(count)
        )
        rows, weights = choose_rows(
            importance, -(-min(_ROWS, _TARGET_VALUES // len(layer.outputs)) * size // samples), self.generator
        )
        # Scaled so that the weights add up to the number of equally weighted rows that they are worth.
        return rows, weights / weights.square().sum()

    def _fit(
        self, layer: Layer, observations: list[Observation], factor: tuple[Kind, int] | None
    ) -> tuple[Tensor, Tensor] | None:
        tensors, kept = self.copies[0], self._kept(layer.outputs)
        intercept = self._timeline(self.subject.examples[0].tape).sinks.get(layer.weight, Sink()).intercept
        if intercept and intercept[0].rpartition(".")[0] in self.subject.keep:
            intercept = None
        limit = factor and (*factor, sensitivity(self.statistics[layer.weight])[kept][:, kept])
        fitted = LayerFit(observations, tensors[layer.weight], intercept is not None, limit).solve()
        values = {layer.weight: fitted.weight}
        if intercept is not None:
            values[intercept[0]] = tensors[intercept[0]] + intercept[1] * fitted.offset
        for copy in self.copies:
            for name, value in values.items():
                copy[name].copy_(value)
        return fitted.factors


def _rows(tensor: Tensor, sink: Sink) -> Tensor:
    return tensor.movedim(sink.channel_dim, -1).flatten(0, -2)


def _function(op: Op) -> Callable[[Tensor], Tensor]:
    return lambda x: op.func(x, *op.args[1:], **op.kwargs)


def _bias(run: Run) -> Tensor | float:
    """Of the layer at which the run waits."""
    slot = run.tape.ops[run.position].argument("bias")
    return 0.0 if slot is None else run[slot]
