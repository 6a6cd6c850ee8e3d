"""Turn a model's statistics into the curves of loss against size that allocation needs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor

from xnas.graph.channels import Group, Layer
from xnas.graph.factorized import Kind
from xnas.graph.tape import named_tensors
from xnas.report.progress import Progress
from xnas.structure.calibration import Statistics
from xnas.structure.quadratic import Quadratic
from xnas.structure.removal import Reader, Removal, readers, removal
from xnas.structure.sinks import find_sinks
from xnas.structure.subject import Subject
from xnas.structure.trials import Trial, factor_trial, removal_trial


@dataclass
class Curves:
    removals: dict[Group, Removal] = field(default_factory=dict)
    ranks: dict[str, dict[Kind, Tensor]] = field(default_factory=dict)
    """By the name of the layer's weight."""
    trials: list[Trial] = field(default_factory=list)
    means: dict[str, list[Tensor]] = field(default_factory=dict)
    """The mean patches of each layer that has an intercept."""


def score(
    subject: Subject, statistics: dict[str, Statistics] | None, factorize: bool, progress: Progress
) -> Curves:
    """Score every move, from the weights alone if there are no statistics. Uses up the input moments."""
    graph, weights, curves = subject.graph, named_tensors(subject.dense), Curves()
    sinks = find_sinks(subject.examples[0].tape)
    reads = defaultdict(list)
    for group in graph.groups:
        for layer in group.consumers if group.frozen is None else []:
            reads[layer].append(group)
    gathered: dict[Group, list[Reader]] = defaultdict(list)
    # A layer's loss is held only until every group that it reads has been scored.
    losses: dict[Group, dict[Layer, Quadratic]] = defaultdict(dict)
    layers = [
        layer
        for layer in graph.layers.values()
        if layer in reads or (factorize and layer.kinds and layer.calls)
    ]
    for layer in progress.track(layers, "Scoring"):
        measured = None if statistics is None else statistics[layer.weight]
        if measured is None or not measured.inputs:
            loss = Quadratic.blind(layer.geometry, weights[layer.weight])
        else:
            centred = layer.weight in sinks and sinks[layer.weight].intercept is not None
            if centred:
                curves.means[layer.weight] = [moments.mean_x for moments in measured.inputs]
            loss, measured.inputs = Quadratic.measured(layer, weights[layer.weight], measured, centred), []
        for kind in layer.kinds if factorize else ():
            if kind == "channel" or len(loss.parts) == 1:
                curves.trials.append(factor_trial(layer, loss, kind))
                curves.ranks.setdefault(layer.weight, {})[kind] = curves.trials[-1].curve
        if layer in reads:
            for group, reader in readers(layer, loss, reads[layer], leverage=statistics is None):
                gathered[group].append(reader)
        loss.grams = loss.gram_roots = []
        for group in reads.get(layer, []):
            losses[group][layer] = loss
            if len(losses[group]) == len(group.consumers):
                curves.removals[group] = removal(len(group.units), gathered.pop(group))
                curves.trials.append(removal_trial(group, curves.removals[group], losses.pop(group)))
    return curves
