"""Calibrate a model and turn its statistics into the curves that allocation needs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from xnas.graph.channels import Group
from xnas.graph.factorized import Kind
from xnas.graph.tape import named_tensors
from xnas.report.progress import Progress
from xnas.structure.calibration import Statistics
from xnas.structure.scoring import (
    Removal,
    blind_loss,
    measured_loss,
    rank_losses,
    readers,
    removal,
    sensitivity,
)
from xnas.structure.sinks import find_sinks
from xnas.structure.subject import Subject

BETA = 0.0


@dataclass
class Curves:
    removals: dict[Group, Removal] = field(default_factory=dict)
    ranks: dict[str, dict[Kind, Tensor]] = field(default_factory=dict)
    """By the name of the layer's weight."""


@torch.no_grad()
def score(
    subject: Subject, statistics: dict[str, Statistics] | None, factorize: bool, progress: Progress
) -> Curves:
    """Score every move, from the weights alone if there are no statistics. Uses up the input moments."""
    graph, weights, curves = subject.graph, named_tensors(subject.dense), Curves()
    sinks = find_sinks(subject.examples[0].tape)
    read_by = defaultdict(list)
    for group in graph.groups:
        for layer in group.consumers if group.frozen is None else []:
            read_by[layer].append(group)
    waiting = {group: len(group.consumers) for groups in read_by.values() for group in groups}
    gathered = defaultdict(list)
    layers = [
        layer
        for layer in graph.layers.values()
        if layer in read_by or (factorize and layer.kinds and layer.calls)
    ]
    for layer in progress.track(layers, "Scoring"):
        measured = None if statistics is None else statistics[layer.weight]
        if measured is None or not measured.inputs:
            loss = blind_loss(layer.geometry, weights[layer.weight])
        else:
            centred = layer.weight in sinks and sinks[layer.weight].intercept is not None
            loss = measured_loss(layer, weights[layer.weight], measured, centred)
            measured.inputs = []
            loss.root *= max(layer.rows, 49 if BETA < 9 else 1) ** (-BETA / 2)
            if not sensitivity(measured).any():
                # Without a gradient, assume that the output is as much at stake as this layer's own is.
                loss.root /= torch.linalg.vector_norm(loss.whitened()).clamp(min=1e-15)
        if factorize:
            curves.ranks[layer.weight] = rank_losses(layer, loss)
        if layer in read_by:
            for group, reader in readers(layer, loss, read_by[layer], leverage=statistics is None):
                gathered[group].append(reader)
        for group in read_by.get(layer, []):
            waiting[group] -= 1
            if not waiting[group]:
                curves.removals[group] = removal(len(group.units), gathered.pop(group, []))
    return curves
