"""Give new units their output weights: a least-squares step, if it really lowers the loss."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from xnas.graph.channels import Layer
from xnas.graph.geometry import Geometry, layer_calls
from xnas.graph.replay import Player
from xnas.graph.tape import named_tensors
from xnas.io.batches import Batch, count
from xnas.statistics.calibration import choose_rows, parts
from xnas.statistics.context import Context
from xnas.statistics.objective import Objective
from xnas.statistics.quadratic import ridge
from xnas.subspace.moments import Moments

_PIECES, _FIRST_HALVINGS, _HALVINGS = 16, 3, 11


def connect(
    model: nn.Module,
    readers: list[Layer],
    objective: Objective,
    rounds: Sequence[Sequence[Batch]],
    check: Sequence[Batch],
    generator: torch.Generator,
    context: Context,
) -> bool:
    """Take a step on each round's samples while the loss falls beyond doubt on `check`. Says if it took any."""
    size = max(1, count(check) // _PIECES)
    pieces = [batch[at : at + size] for batch in check for at in range(0, batch.size if batch.divisible else 1, size)]
    if len(pieces) < 4:
        return False
    player = objective.traced.player(model)
    tensors = named_tensors(model)

    def move(length: float) -> None:
        player.write(tensors, {name: start[name] + length * step for name, step in steps.items()})

    def losses_at(halvings: int) -> Tensor:
        move(longest / 2**halvings)
        return objective.losses(player, pieces).nan_to_num(torch.inf)

    before, best = objective.losses(player, pieces).nan_to_num(torch.inf), _FIRST_HALVINGS
    for taken, fit in enumerate(rounds):
        steps, slope = _steps(player, readers, objective, fit, generator, context)
        start = {name: tensors[name].clone() for name in steps}
        # No useful step is longer than the one that would take a parabola down to zero.
        longest = 2 * float(before.sum().abs()) / count(pieces) / max(slope, 1e-30)
        # The next step will be about as long as the last.
        best, after = _line_search(cache(losses_at), best)
        falls = before - after
        if not falls.mean() > 2 * falls.std() / len(falls) ** 0.5:
            move(0)
            return taken > 0
        move(longest / 2**best)
        before = after
    return True


def _line_search(losses_at: Callable[[int], Tensor], halvings: int) -> tuple[int, Tensor]:
    """Go downhill from a guess. Shorter steps come first, since a long one may overflow."""
    for way, end in ((1, _HALVINGS), (-1, 0)):
        first = halvings
        while halvings != end and not losses_at(halvings).sum() < losses_at(halvings + way).sum():
            halvings += way
        if halvings != first:
            break
    return halvings, losses_at(halvings)


def _steps(
    player: Player,
    readers: list[Layer],
    objective: Objective,
    batches: Sequence[Batch],
    generator: torch.Generator,
    context: Context,
) -> tuple[dict[str, Tensor], float]:
    """Regress the negative gradient at each reader's output on its input, old and new.

    Also returns how fast the mean loss falls along the steps.
    """
    epilogues, wanted = objective.traced.epilogues, context.settings.growth_rows
    moments: dict[Layer, Moments] = defaultdict(Moments)
    for batch in context.progress.track(batches, "Connecting"):
        run = player.start(batch.inputs)
        calls = {at: layer for layer in readers for at in layer_calls(run.tape).get(layer.weight, ())}
        for at, tap in objective.taps(run, batch, calls).items():
            geometry = Geometry.of(run.tape.ops[at], run.tape)
            if len(parts(geometry, tap.x.shape[geometry.channel_dim])) == 1:
                gradient = geometry.rows(tap.gradient)
                rows, _ = choose_rows(
                    gradient.new_ones(len(gradient)), -(-wanted * batch.size // count(batches)), generator
                )
                moments[calls[at]].update(geometry.patches(tap.x, tap.y.shape, rows), -geometry.grouped(gradient[rows]))
    steps, slope = {}, 0.0
    for layer, seen in moments.items():
        intercept = epilogues[layer.weight].intercept
        gram, cross = seen.xx(intercept is not None) / seen.count, seen.xy(intercept is not None) / seen.count
        gram.diagonal(dim1=-2, dim2=-1).add_(ridge(gram, seen.mean_x, seen.count, context.settings))
        # The gradient's variance stands in for the curvature, as in the natural gradient.
        energy = seen.yy(centred=False).unsqueeze(-2)
        curvature = (energy + energy.mean()) / (2 * seen.count)
        step = (torch.cholesky_solve(cross, torch.linalg.cholesky(gram)) / curvature).nan_to_num(0, 0, 0)
        steps[layer.weight] = layer.geometry.weight(step)
        slope += layer.rows * float((step * cross).sum())
        if intercept is not None:
            steps[intercept[0]] = -intercept[1] * (seen.mean_x.unsqueeze(-2) @ step).flatten()
    return steps, slope
