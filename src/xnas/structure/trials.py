"""Check each curve at one point against fresh samples, and scale it to fit.

tr(SE) takes the errors at different positions and in different layers as independent, and E is measured on the
samples that it was fitted to. Both mislead by a factor that differs between moves: the errors of a removed
channel are smooth and add up, while those of a k×1, 1×k pair are rough and cancel. A trial makes the move on
paper and measures (Σ gradient·error)² for each sample, which assumes neither.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from xnas.graph.channels import Group, Layer
from xnas.graph.factorized import Kind, product
from xnas.io.samples import Batch, first
from xnas.report.progress import Progress
from xnas.structure.calibration import calibration_batches, parts, patches
from xnas.structure.factoring import factoring
from xnas.structure.gradients import Call, show_gradients
from xnas.structure.quadratic import Quadratic, split_weight
from xnas.structure.removal import Removal, feature_units
from xnas.structure.subject import Subject

_SHARE = 0.6
"""A trial keeps this share of what its move acts on."""
_SAMPLES = 128


@dataclass
class Trial:
    curve: Tensor
    predicted: float
    changes: dict[str, list[Tensor]] = field(default_factory=dict)
    """For each layer's weight, the change to each part."""


def factor_trial(layer: Layer, loss: Quadratic, kind: Kind) -> Trial:
    """Its curve is the loss at every rank from zero up."""
    solver = factoring(loss, kind)
    curve = functional.pad(solver.energies.flip(0).cumsum(0).flip(0), (0, 1))
    inputs, outputs, geometry = len(layer.inputs), len(layer.outputs), layer.geometry
    per_rank = (
        inputs * geometry.taps + outputs
        if kind == "channel"
        else inputs * geometry.kernel[0] + outputs * geometry.kernel[1]
    )
    rank = max(1, min(len(curve) - 2, round(_SHARE * inputs * outputs * geometry.taps / per_rank)))
    limited, _ = split_weight(geometry, product(*solver.factors(rank), kind, geometry.transposed))
    return Trial(
        curve,
        float(curve[rank]),
        {layer.weight: [new - old for new, old in zip(limited, loss.weights, strict=True)]},
    )


def removal_trial(group: Group, scored: Removal, consumers: dict[Layer, Quadratic]) -> Trial:
    count = max(1, round((1 - _SHARE) * len(group.units)))
    units = group.units[scored.order[:count]]
    changes = {layer.weight: _removal_change(layer, loss, units) for layer, loss in consumers.items()}
    return Trial(scored.losses, float(scored.losses[count]), changes)


def _removal_change(layer: Layer, loss: Quadratic, units: Tensor) -> list[Tensor]:
    """The change to a layer's weights when these units go and the others make up for them."""
    changes = []
    for part, inverse, weight in zip(loss.parts, loss.inverses, loss.weights, strict=True):
        gone = torch.isin(feature_units(layer, part), units).nonzero()[:, 0].to(weight.device)
        columns = inverse[..., gone]
        root = torch.linalg.cholesky_ex(columns[..., gone, :]).L
        changes.append(-columns @ torch.cholesky_solve(weight[..., gone, :], root))
    return changes


def rescale(
    subject: Subject,
    trials: list[Trial],
    means: dict[str, list[Tensor]],
    batches: Sequence[Batch],
    seed: int,
    progress: Progress,
) -> None:
    """Scale the trials' curves in place. `means` are the mean patches of layers that have an intercept."""
    used = len(calibration_batches(subject, batches))
    batches = first([*batches[used:], *batches[:used]], _SAMPLES)
    numbers, changes = defaultdict(list), {}
    for number, trial in enumerate(trials):
        for weight in trial.changes:
            numbers[weight].append(number)
    for weight, chosen in numbers.items():
        by_part = zip(*(trials[number].changes.pop(weight) for number in chosen), strict=True)
        changes[weight] = [torch.stack(each).flatten(1) for each in by_part]

    def observe(effects: Tensor, call: Call) -> None:
        samples, geometry = len(effects), call.geometry
        if call.gradient is None or len(call.gradient) % samples:
            return
        gradient = geometry.grouped(call.gradient).unflatten(1, (samples, -1)).transpose(0, 1)
        rows = torch.arange(len(call.gradient), device=gradient.device)
        for index, part in enumerate(parts(geometry, call.x.shape[geometry.channel_dim])):
            x = patches(geometry, call.x, part, call.shape, rows)
            if call.weight in means:
                x -= means[call.weight][index].unsqueeze(-2)
            x = x.reshape(geometry.groups, samples, -1, x.shape[-1]).transpose(0, 1)
            effects[:, numbers[call.weight]] += (x.mT @ gradient).flatten(1) @ changes[call.weight][index].T

    player, generator = subject.player(subject.dense), torch.Generator(subject.device).manual_seed(seed + 1)
    measured = []
    for batch in progress.track(batches, "Trying moves"):
        measured.append(torch.zeros(batch.size, len(trials), dtype=subject.dtype, device=subject.device))
        show_gradients(
            player, subject.inputs(batch), batch.size, changes, partial(observe, measured[-1]), generator
        )
    losses = torch.cat(measured).double().square()
    ratios = (losses.mean(0).cpu() / torch.tensor([trial.predicted for trial in trials])).log()
    if (known := ratios.isfinite()).any():
        # Few samples give a noisy ratio, so each is drawn towards the usual one.
        usual, trust = ratios[known].median(), len(losses) / (len(losses) + 8)
        for trial, ratio in zip(trials, torch.where(known, ratios - usual, 0).clamp(-4, 4), strict=True):
            trial.curve *= (trust * ratio).exp()
