"""Where a model can grow, and the new units that would help there.

A layer's new units are components of its input: ERCA's against the gradient at its activation (the teacher,
broadcast back), or EPCA's without targets. On a convolution's patches these are EDRCA and EDPCA.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from xnas.errors import DataError
from xnas.graph.channels import Group, Layer
from xnas.graph.epilogue import Epilogue
from xnas.graph.geometry import Geometry, layer_calls
from xnas.graph.traced import Traced
from xnas.io.batches import Batch, count
from xnas.settings import Settings
from xnas.statistics.calibration import choose_rows, parts
from xnas.statistics.context import Context
from xnas.statistics.objective import Objective, Tap
from xnas.statistics.quadratic import ridge
from xnas.subspace.extension import epca, erca
from xnas.subspace.moments import Moments
from xnas.subspace.precision import precise


@dataclass(eq=False)
class Site:
    """A group that can grow, and the layer that makes its channels first."""

    group: Group
    layer: Layer
    epilogue: Epilogue
    settings: Settings
    joint: Moments = field(default_factory=Moments)
    """Of the layer's activations beside its input patches, against the negative gradient at the activations."""
    drive: Moments = field(default_factory=Moments)
    """Has the activation's input as its targets."""
    directions: Tensor = field(init=False)
    """`(features, components)`, the best first, each giving a response of unit variance."""
    gains: Tensor = field(init=False)
    """The share of the teacher, or of the input, that each component adds to what the activations explain."""

    def observe(self, geometry: Geometry, layer: Tap, after: Tap, wanted: int, generator: torch.Generator) -> None:
        as_rows = geometry.rows if after is layer else self.epilogue.rows
        activations = as_rows(after.y)
        rows, _ = choose_rows(activations.new_ones(len(activations)), wanted, generator)
        patches = geometry.patches(layer.x, layer.y.shape, rows)[0]
        self.joint.update(torch.cat([activations[rows], patches], 1), -as_rows(after.gradient)[rows])
        self.drive.update(patches[:, :0], as_rows(layer.y if after is layer else after.x)[rows])

    def analyse(self, supervised: bool) -> None:
        given, samples = len(self.layer.outputs), self.joint.count
        gram = self.joint.xx() / samples
        if not gram.isfinite().all() or not self.joint.yy().isfinite().all():
            raise DataError(f"The values or gradients at {self.layer.name!r} are NaN. Check the weights and the loss.")
        gram.diagonal().add_(ridge(gram, self.joint.mean_x, self.joint.count, self.settings))
        features, scale = len(gram) - given, gram.diagonal().rsqrt()
        correlation = precise(gram * scale * scale.unsqueeze(1))
        cross = precise(self.joint.xy() * scale.unsqueeze(1)) / precise(samples * self.joint.yy().sum()).sqrt()
        if supervised and cross.isfinite().all():
            found = erca(correlation, cross, given, min(given, features))
            chance = (features**0.5 + given**0.5) ** 2 / (samples * given)
            gains = (found.eigenvalues - chance).clamp(min=0)
        else:
            found = epca(correlation, cross[:, :0], given, features)
            gains = found.eigenvalues / features
        real = found.encoder.any(0)
        directions = found.encoder[:, real].to(gram.dtype).to(gram.device) * scale[given:].unsqueeze(1)
        self.directions = directions * (directions * (gram[given:, given:] @ directions)).sum(0).rsqrt()
        self.gains = gains[real].cpu()

    def gain(self, start: int, stop: int, signs: int) -> float:
        """Of new units `start` to `stop`, when each component takes `signs` units."""
        width = len(self.group.units)
        measured = self.gains.repeat_interleave(signs)[start:stop].sum() / signs
        # The prior falls steeply as the layer widens, or the cheapest layer would take the whole budget.
        prior = self.settings.prior_gain / width * (width / (width + torch.arange(start, stop))) ** 3
        return float(measured + prior.sum())

    def filters(self, units: int, signs: int, generator: torch.Generator) -> Tensor:
        """`(features, units)`. A ReLU passes half of a component, so with two `signs` each has a pair of units."""
        features, given = len(self.directions), len(self.layer.outputs)
        found = torch.stack([self.directions, -self.directions][:signs], -1).flatten(1)[:, :units]
        # When the components run out, the rest are random.
        spare = torch.empty(features, units - found.shape[1], dtype=found.dtype, device=found.device)
        spare.normal_(generator=generator)
        variance = (spare * (self.joint.xx()[given:, given:] @ spare)).sum(0) / self.joint.count
        return torch.cat([found, spare * torch.where(variance > 0, variance.rsqrt(), 0)], 1)


def find_sites(traced: Traced, settings: Settings) -> list[Site]:
    """Groups of single channels, between ungrouped layers that run once on the usual path."""
    epilogues, calls = traced.epilogues, layer_calls(traced.examples[0].tape)

    def is_simple(layer: Layer) -> bool:
        narrow = len(parts(layer.geometry, len(layer.inputs))) == 1
        return layer.geometry.groups == 1 and narrow and len(calls.get(layer.weight, ())) == 1

    sites = []
    for group in traced.graph.groups:
        layer = group.producers[0]
        if group.frozen is None and is_simple(layer) and int((layer.outputs == group.units[0]).sum()) == 1:
            sites.append(Site(group, layer, epilogues[layer.weight], settings))
    return sites


def measure(
    sites: list[Site],
    objective: Objective,
    batches: Sequence[Batch],
    context: Context,
) -> None:
    traced, generator = objective.traced, context.generator(objective.traced.device, "sites")
    player, usual = traced.player(traced.model), traced.examples[0].tape
    calls = layer_calls(usual)
    places = {
        site: (calls[site.layer.weight][0], site.epilogue.activation or calls[site.layer.weight][0]) for site in sites
    }
    for batch in context.progress.track(batches, "Measuring"):
        run = player.start(batch.inputs)
        if layer_calls(run.tape) != calls:
            continue
        taps = objective.taps(run, batch, {position for pair in places.values() for position in pair})
        for site, (at, after) in places.items():
            wanted = -(-context.settings.growth_rows * batch.size // count(batches))
            site.observe(Geometry.of(run.tape.ops[at], run.tape), taps[at], taps[after], wanted, generator)
    sites[:] = [site for site in sites if site.joint.count > 1]
    for site in sites:
        site.analyse(objective.supervised)
