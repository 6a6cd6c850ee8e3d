"""`xnas.inspect`: what each layer costs, knows and could lose."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xnas.graph.geometry import Geometry, layer_calls
from xnas.graph.tape import Forward
from xnas.io.batches import Batch
from xnas.report.data import Report
from xnas.report.progress import Progress
from xnas.structure.calibration import calibrate
from xnas.structure.curves import Curves, score_moves
from xnas.structure.describing import frozen_channels, layer_reports, original_size
from xnas.structure.subject import Subject, isolated
from xnas.subspace.moments import Moments
from xnas.subspace.regression import whitener

_MOST_TARGETS = 1024


def inspect(
    model: nn.Module,
    data: Any,
    *,
    keep: Iterable[str] = (),
    threshold: float = 0.1,
    forward: Forward | None = None,
    max_samples: int | None = 512,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Report each layer's cost, DI and deleterious channels, and whether it can be cut.

    The arguments are those of `shrink`. If batches are `(input, target)` pairs, the report also has each
    layer's DI against the targets. A channel is deleterious when its DiLOSS is below `threshold` times the
    mean of the channels that it is removed with.
    """
    bars = Progress(progress)
    with isolated(seed):
        subject = Subject(model, data, forward, keep, max_samples, seed)
        curves = score_moves(subject, calibrate(subject, subject.batches, seed, bars), False, bars)
        entries, deleterious = layer_reports(subject.graph), _deleterious(subject, curves, threshold)
        for weight, entry in entries.items():
            if entry.can_cut:
                entry.deleterious = deleterious[subject.graph.layers[weight].outputs].nonzero()[:, 0].tolist()
        for weight, features, targets in _observations(subject, bars.track(subject.batches, "Correlating")):
            entries[weight].di, entries[weight].label_di = _shares_explained(features, targets)
        samples = sum(batch.size for batch in subject.batches)
        return Report(original_size(subject), list(entries.values()), frozen_channels(subject.graph), samples)


def _deleterious(subject: Subject, curves: Curves, threshold: float) -> Tensor:
    """Equation 45, with each DiLOSS taken after the units before it have gone."""
    gone = {}
    for group, removal in curves.removals.items():
        steps = removal.losses.diff()
        gone[group] = removal.order[: int((steps < threshold * steps.mean()).cumprod(0).sum())]
    return ~subject.graph.stays(gone)


def _observations(subject: Subject, batches: Iterable[Batch]) -> Iterator[tuple[str, Tensor, list[Tensor | None]]]:
    """For each layer: its output averaged over each sample's positions, the model's output and the labels."""
    player = subject.player(subject.dense)
    features, seen = defaultdict(list), defaultdict(list)
    outputs: list[Tensor | None] = []
    labels: list[Tensor | None] = []
    for index, batch in enumerate(batches):
        run = player.start(subject.inputs(batch))
        for position, weight in sorted((calls[-1], weight) for weight, calls in layer_calls(run.tape).items()):
            run.advance(position)
            rows = Geometry.of(run.tape.ops[position], run.tape).rows(run.step())
            if weight in subject.graph.layers and len(rows) % batch.size == 0:
                features[weight].append(rows.unflatten(0, (batch.size, -1)).mean(1))
                seen[weight].append(index)
        outputs.append(_per_sample(next((each for each in run.finish() if each.is_floating_point()), None), batch))
        labels.append(_per_sample(batch.targets, batch))
    for weight, means in features.items():
        targets = [_joined([each[index] for index in seen[weight]], subject) for each in (outputs, labels)]
        yield weight, torch.cat(means), targets


def _per_sample(values: Tensor | None, batch: Batch) -> Tensor | None:
    """One row for each sample. Of a dense output, evenly spaced values stand for the rest."""
    if values is None or values.shape[:1] != (batch.size,):
        return None
    rows = values.reshape(batch.size, -1)
    return rows[:, :: -(-rows.shape[1] // _MOST_TARGETS)].clone()


def _joined(parts: list[Any], subject: Subject) -> Tensor | None:
    if any(part is None or part.shape[1] != parts[0].shape[1] for part in parts):
        return None
    targets = torch.cat(parts).to(subject.device)
    if targets.shape[1] == 1 and not targets.is_floating_point():
        targets = functional.one_hot(targets[:, 0].unique(return_inverse=True)[1])
    return targets.to(subject.dtype)


def _shares_explained(features: Tensor, targets: list[Tensor | None]) -> list[float | None]:
    """DI over the targets' energy, less what as many random features would explain by chance."""
    samples, width = features.shape
    if samples < 3:
        return [None] * len(targets)
    features = ((features - features.mean(0)) / features.std(0)).nan_to_num(0, 0, 0)
    white = features @ whitener(Moments().update(features).xx(), ridge=0.1 * width)
    chance = float(white.square().sum()) / (samples - 1)

    def share(target: Tensor) -> float | None:
        target = target - target.mean(0)
        energy = float(target.square().sum())
        return max(0.0, (float((white.T @ target).square().sum()) / energy - chance) / (1 - chance)) if energy else None

    return [None if target is None else share(target) for target in targets]
