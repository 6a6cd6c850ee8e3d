"""Refit the cut model, front to back: each layer regresses the dense model's output on the input that it
really gets, and so repairs the layers before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from xnas.graph.channels import Layer
from xnas.graph.factorized import Kind
from xnas.graph.geometry import Geometry, layer_calls
from xnas.graph.replay import Run
from xnas.graph.tape import Op, named_tensors
from xnas.io.batches import Batch, split
from xnas.report.progress import Progress
from xnas.structure.calibration import Statistics, choose_rows
from xnas.structure.fitting import Activation, LayerFit, Observation, reciprocal
from xnas.structure.lockstep import Lockstep
from xnas.structure.quadratic import sensitivity
from xnas.structure.subject import Subject

_ROWS, _TARGET_VALUES = 48_000, 32_000_000
_SAMPLES_FOR_REUSED_LAYERS = 128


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
        self.lockstep = Lockstep(subject, student, batches)
        # The replayed copy shares the student's parameters, but has buffers of its own.
        self.copies = [named_tensors(model) for model in (student, self.lockstep.players[1].model)]
        self.sinks = subject.sinks()
        self.generator = torch.Generator(subject.device).manual_seed(seed)

    @torch.no_grad()
    def run(self, factors: dict[str, tuple[Kind, int]], progress: Progress) -> dict[str, tuple[Tensor, Tensor]]:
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
        progress: dict[str, float] = {}
        for example in self.subject.examples:
            for weight, calls in layer_calls(example.tape).items() if not example.training else ():
                progress.setdefault(weight, calls[0] / len(example.tape.ops))
        return [
            self.subject.graph.layers[weight]
            for weight in sorted(progress, key=progress.__getitem__)
            if weight in self.statistics
        ]

    def _observe(self, layer: Layer) -> Iterator[Observation]:
        arrived = list(self.lockstep.bring_to(layer.weight))
        samples = sum(size for size, _, _ in arrived)
        outputs = self._kept(layer.outputs)
        for size, teacher, student in arrived:
            op = student.tape.ops[student.position]
            geometry, bias, y = Geometry.of(op, student.tape), _bias(student), teacher.step()
            rows, weights = self._choose(layer, y, size, samples)
            target = geometry.rows(y)[rows].index_select(1, outputs) - bias
            sinks = [self.lockstep.timeline(run.tape).sinks[layer.weight] for run in (teacher, student)]
            gain = sinks[1].gain(student.tape, target)
            seen = Observation(geometry, student[op.inputs[0]], y.shape, rows, weights, target)
            if sinks[0].shortcut and sinks[1].shortcut:
                # The last layer of a residual branch also makes up for the error on the shortcut.
                ideal = sinks[0].rows(teacher[sinks[0].shortcut])[rows].index_select(1, outputs)
                actual = sinks[1].rows(student[sinks[1].shortcut])[rows]
                target += (ideal - actual) * reciprocal(gain)
            if sinks[0].activation is not None and sinks[1].activation is not None:
                teacher.advance(sinks[0].activation)
                drive = teacher[teacher.tape.ops[teacher.position].inputs[0]]
                function = _function(student.tape.ops[sinks[1].activation])
                seen.activation = Activation(function, gain, sinks[0].rows(drive)[rows].index_select(1, outputs))
            yield seen

    def _observe_reused(self, layer: Layer) -> Iterator[Observation]:
        """Later calls depend on this very fit, so all calls are fitted on the dense model's inputs."""
        batches = split(self.batches, _SAMPLES_FOR_REUSED_LAYERS)[0]
        samples = sum(batch.size for batch in batches) * layer.calls
        for batch in batches:
            run = self.lockstep.players[0].start(self.subject.inputs(batch))
            for position in self.lockstep.timeline(run.tape).calls.get(layer.weight, []):
                run.advance(position)
                op = run.tape.ops[position]
                geometry = Geometry.of(op, run.tape)
                x = run[op.inputs[0]].index_select(geometry.channel_dim, self._kept(layer.inputs))
                bias, y = _bias(run), run.step()
                rows, weights = self._choose(layer, y, batch.size, samples)
                target = (geometry.rows(y)[rows] - bias).index_select(1, self._kept(layer.outputs))
                if layer.whole_groups:
                    geometry = replace(geometry, groups=geometry.groups * target.shape[1] // len(layer.outputs))
                yield Observation(geometry, x, y.shape, rows, weights, target)

    def _kept(self, units: Tensor) -> Tensor:
        return self.stays[units].nonzero()[:, 0].to(self.subject.device)

    def _choose(self, layer: Layer, y: Tensor, size: int, samples: int) -> tuple[Tensor, Tensor]:
        count, emphasis = y.numel() // len(layer.outputs), self.statistics[layer.weight].emphasis
        importance = (
            emphasis.repeat(size) if emphasis is not None and len(emphasis) * size == count else y.new_ones(count)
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
        intercept = self.sinks[layer.weight].intercept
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


def _function(op: Op) -> Callable[[Tensor], Tensor]:
    return lambda x: op.func(x, *op.args[1:], **op.kwargs)


def _bias(run: Run) -> Tensor | float:
    """Of the layer at which the run waits."""
    slot = run.tape.ops[run.position].argument("bias")
    return 0.0 if slot is None else run[slot]
