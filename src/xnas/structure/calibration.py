"""Measure what each layer reads, and how much the model's output cares about what it writes.

An error of covariance E in a layer's output costs about tr(SE), where S is the covariance of the gradient
there. That puts all layers on one scale.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xnas.errors import DataError
from xnas.graph.channels import Layer
from xnas.graph.geometry import Geometry, layer_calls
from xnas.graph.replay import Run
from xnas.graph.tape import Op, leaves
from xnas.io.samples import Batch, first
from xnas.report.progress import Progress
from xnas.structure.subject import Subject
from xnas.subspace.moments import Moments

_SAMPLES = 256
_ROWS = 12_000
# A wider layer's inputs are split into parts, and the covariance between parts is ignored.
_MOST_FEATURES = 5120
_TOP_PROBABILITY = 0.5
GAMMA = 1.0
CENTRE = 0.0


@dataclass
class Statistics:
    """What calibration learnt about one layer."""

    inputs: list[Moments] = field(default_factory=list)
    """Of the input patches, for each part of the input channels. Rows that matter more are drawn more."""
    gradients: Moments = field(default_factory=Moments)
    """Its uncentred product is S times the number of samples."""
    emphasis: Tensor | None = None
    """How much each position of a sample matters on average."""
    samples: int = 0


def parts(geometry: Geometry, channels: int) -> list[slice]:
    """Ranges of input channels that are narrow enough for a full covariance."""
    count = 1 if geometry.groups > 1 else -(-channels * geometry.taps // _MOST_FEATURES)
    size = -(-channels // count)
    return [slice(start, min(start + size, channels)) for start in range(0, channels, size)]


def patches(geometry: Geometry, x: Tensor, part: slice, output_shape: torch.Size, rows: Tensor) -> Tensor:
    """One part's patches, with a leading axis only if the layer has groups."""
    x = x.narrow(geometry.channel_dim, part.start, part.stop - part.start)
    return geometry.patches(x, output_shape, rows).squeeze(0)


def choose_rows(importance: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """About `count` distinct rows, and weights under which they stand for all rows weighted by importance."""
    share = importance / importance.sum()
    if count >= len(share):
        return torch.arange(len(share), device=share.device), share
    # Systematic sampling spreads the draws evenly, and the shuffle keeps it from lining up with the image.
    order = torch.randperm(len(share), generator=generator, device=share.device)
    draws = (torch.arange(count, device=share.device) + 0.5) / count
    picks = torch.searchsorted(share[order].cumsum(0), draws).clamp(max=len(share) - 1)
    rows, times = order[picks].unique(return_counts=True)
    return rows, times.to(share.dtype) / count


def calibrate(
    subject: Subject, batches: Sequence[Batch], seed: int, progress: Progress
) -> dict[str, Statistics]:
    """One forward and one backward pass over the first few hundred samples."""
    batches = first(
        batches, _SAMPLES if any(layer.rows > 1 for layer in subject.graph.layers.values()) else _ROWS
    )
    samples = sum(batch.size for batch in batches)
    player, generator = subject.player(subject.dense), torch.Generator(subject.device).manual_seed(seed)
    layers = {weight: layer for weight, layer in subject.graph.layers.items() if layer.calls}
    statistics = {weight: Statistics() for weight in layers}
    for batch in progress.track(batches, "Calibrating"):
        inputs = subject.inputs(batch)
        run, watchers = player.start(inputs), []
        calls = sorted(
            (at, weight) for weight, ats in layer_calls(run.tape).items() if weight in layers for at in ats
        )
        with torch.inference_mode(False), torch.enable_grad():
            for position, weight in calls:
                run.advance(position)
                rows = -(-_ROWS * batch.size // samples)
                watchers.append(
                    _Watcher(run, layers[weight], statistics[weight], batch.size, rows, generator)
                )
            outputs = [output for output in run.finish() if output.is_floating_point()]
            if any(output.isnan().any() for output in outputs):
                raise _nan_error(player.start(inputs))
            _send_back_probes(outputs, batch.size, generator)
        for watcher in watchers:
            watcher.observe(None)
        for weight in dict.fromkeys(weight for _, weight in calls):
            statistics[weight].samples += batch.size
    return statistics


class _Watcher:
    """Runs one call of a layer, and records it when its gradient arrives."""

    def __init__(
        self,
        run: Run,
        layer: Layer,
        statistics: Statistics,
        samples: int,
        rows: int,
        generator: torch.Generator,
    ) -> None:
        self.layer, self.statistics, self.samples, self.rows, self.generator = (
            layer,
            statistics,
            samples,
            rows,
            generator,
        )
        op = run.tape.ops[run.position]
        self.geometry, self.shape = Geometry.of(op, run.tape), run.tape.shapes[op.outputs[0]]
        self.x: Tensor | None = run[op.inputs[0]].detach()
        run.step(self._with_hook(run.execute))

    def _with_hook(self, execute: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def hooked(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
            y = execute(op, args, kwargs)
            if not y.requires_grad or y._is_view():
                # The next operation may work in place, which a leaf refuses and which drops a view's hooks.
                y = (y if y.requires_grad else y.detach().requires_grad_()).clone()
            y.register_hook(self.observe)
            return y

        return hooked

    @torch.no_grad()
    def observe(self, gradient: Tensor | None) -> None:
        if self.x is None:
            return
        x, self.x, geometry, statistics = self.x, None, self.geometry, self.statistics
        gradient = geometry.rows(x.new_zeros(self.shape) if gradient is None else gradient)
        importance = torch.linalg.vector_norm(gradient, dim=1).nan_to_num_(0, 0) ** GAMMA
        importance += 0.05 * importance.mean() + torch.finfo(x.dtype).tiny ** 0.5
        if len(importance) % self.samples == 0:
            emphasis = importance.view(self.samples, -1).sum(0)
            known = statistics.emphasis is not None and statistics.emphasis.shape == emphasis.shape
            statistics.emphasis = emphasis + statistics.emphasis if known else emphasis
        rows, weights = choose_rows(importance, self.rows, self.generator)
        stands_for = weights * importance.sum() / importance[rows]
        chosen = geometry.grouped(gradient[rows].nan_to_num_(0, 0, 0)).squeeze(0)
        statistics.gradients.update(chosen, weights=stands_for)
        if not self.layer.whole_groups:
            ranges = parts(geometry, len(self.layer.inputs))
            statistics.inputs = statistics.inputs or [Moments() for _ in ranges]
            for part, moments in zip(ranges, statistics.inputs, strict=True):
                moments.update(patches(geometry, x, part, self.shape, rows), weights=weights * len(rows))


def _send_back_probes(outputs: list[Tensor], samples: int, generator: torch.Generator) -> None:
    outputs = [output for output in outputs if output.requires_grad and output.numel()]
    probes = [_probe(output.detach(), samples, generator) for output in outputs]
    # An operation without a derivative ends the pass. The layers that it did not reach are scored without one.
    with contextlib.suppress(RuntimeError):
        torch.autograd.backward(outputs, probes)


def _probe(output: Tensor, samples: int, generator: torch.Generator) -> Tensor:
    """A random direction whose covariance says which errors in this output matter."""
    signs = torch.empty_like(output).bernoulli_(0.5, generator=generator) * 2 - 1
    finite = output.nan_to_num(0, 0, 0)
    if output.dim() != 2 or output.shape[1] < 2:
        spread = finite.std(correction=0)
        return signs / torch.where(spread > 0, spread, 1) / (output.numel() / samples) ** 0.5
    # Scores matter as in the Fisher information of a softmax, softened until the runners-up count as well.
    spread = finite.std(1).mean().clamp(min=torch.finfo(output.dtype).tiny ** 0.5)
    temperatures = spread * torch.logspace(-1, 1, 21, device=output.device, dtype=output.dtype)
    softened = (finite / temperatures[:, None, None]).softmax(-1)
    top = _TOP_PROBABILITY + (1 - _TOP_PROBABILITY) / output.shape[1]
    best = (softened.amax(-1).mean(-1) - top).abs().argmin()
    probe = softened[best].sqrt() * signs
    return (probe - CENTRE * softened[best] * probe.sum(1, keepdim=True)) / spread


@torch.no_grad()
def _nan_error(run: Run) -> DataError:
    for op in run.tape.ops:
        if any(result.isnan().any() for result in leaves(run.step())):
            break
    return DataError(
        f"The model's activations become NaN at `{op.name}` in {op.module or 'the model'!r}. "
        "Check its weights, and that the data is scaled as in training."
    )
