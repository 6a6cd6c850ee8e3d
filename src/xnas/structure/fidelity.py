"""How closely a changed model follows the original."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from xnas.io.batches import Batch
from xnas.report.data import Fidelity
from xnas.structure.subject import Subject


@torch.no_grad()
def fidelity(subject: Subject, model: nn.Module, batches: Iterable[Batch]) -> Fidelity | None:
    """Compare the first floating-point output of both models. None if there is nothing to compare."""
    players = subject.player(subject.dense), subject.player(model)
    pairs = []
    for batch in batches:
        outputs = (player.start(subject.inputs(batch)).finish() for player in players)
        ideal, actual = (
            next((each for each in output if each.is_floating_point() and each.dim()), None) for output in outputs
        )
        if ideal is not None and actual is not None and ideal.shape == actual.shape and ideal.numel():
            scores = ideal.dim() == 2 and ideal.shape[1] > 1
            agreeing = float((ideal.argmax(1) == actual.argmax(1)).float().mean()) if scores else math.nan
            error, energy = float((ideal - actual).square().mean()), float(ideal.square().mean())
            pairs.append((batch.size, agreeing, error, energy))
    if not pairs:
        return None
    sizes, *columns = torch.tensor(pairs, dtype=torch.float64).T
    agreement, error, energy = (float(column @ sizes / sizes.sum()) for column in columns)
    return Fidelity(
        samples=int(sizes.sum()),
        agreement=None if math.isnan(agreement) else 100 * agreement,
        relative_error=math.sqrt(error / energy) if energy else 0.0,
    )
