"""Add units to a model without changing what it computes.

A new unit starts as a copy of an old one, which gives every norm, scale and depthwise filter on its way a sound
value. Its input weights are then replaced, and every weight that reads it is zeroed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xnas.graph.channels import layout
from xnas.graph.cloning import clone
from xnas.graph.tape import named_tensors
from xnas.graph.traced import Traced
from xnas.moves.growth.sites import Site


@dataclass
class Addition:
    """New units at one site."""

    site: Site
    own: int = 0
    """How many are components of the site's own input."""
    carried: int = 0
    """How many pass on the new units of `source`."""
    source: Addition | None = None

    @property
    def units(self) -> int:
        return self.own + self.carried

    @property
    def template(self) -> int:
        """The output channel to copy: one of the site's group, of ordinary spread and on about half the time."""
        spread = (self.site.drive.yy() / self.site.drive.count).sqrt().cpu()
        oddness = (spread / spread.median()).log().abs() + (self.site.drive.mean_y.cpu() / spread).abs()
        candidates = torch.isin(self.site.layer.outputs, self.site.group.units).nonzero()[:, 0]
        return int(candidates[oddness[candidates].nan_to_num(torch.inf).argmin()])

    @property
    def unit(self) -> int:
        return int(self.site.layer.outputs[self.template])


def copies_for(traced: Traced, units: dict[int, int]) -> Tensor:
    copies = torch.ones(traced.graph.unit_count, dtype=torch.long)
    for unit, added in units.items():
        copies[unit] += added
    return copies


def with_idle_copies(traced: Traced, copies: Tensor) -> nn.Module:
    """The model with units repeated, and with nothing reading the repeats."""
    model = traced.graph.resize(clone(traced.model), copies)
    weights = named_tensors(model)
    for layer in traced.graph.layers.values():
        if (is_new := layout(layer.inputs, copies)[1] > 0).any():
            layer.silence(weights[layer.weight], is_new)
    return model


def widened(
    traced: Traced, additions: list[Addition], relay: bool, generator: torch.Generator
) -> tuple[nn.Module, Tensor]:
    """The wider model, and how many times it has each of the old units."""
    copies = copies_for(traced, {addition.unit: addition.units for addition in additions})
    model = with_idle_copies(traced, copies)
    for addition in additions:
        _set_inputs(traced, named_tensors(model), addition, copies, relay, generator)
    return model, copies


def _set_inputs(
    traced: Traced,
    tensors: dict[str, Tensor],
    addition: Addition,
    copies: Tensor,
    relay: bool,
    generator: torch.Generator,
) -> None:
    """Each new unit's activation gets its component, at a share of the template's spread."""
    site, template, geometry = addition.site, addition.template, addition.site.layer.geometry
    old = geometry.matrix(named_tensors(traced.model)[site.layer.weight])[0][:, template]
    gain = site.epilogue.gain(traced.examples[0].tape, site.drive.mean_y.unsqueeze(0))[template]
    gain = gain if site.epilogue.activation is not None else torch.ones_like(gain)
    inverse_gain, spread = (
        torch.where(gain != 0, 1 / gain, 0),
        (site.drive.yy()[template] / site.drive.count).sqrt(),
    )
    mean_patch = site.joint.mean_x[len(site.layer.outputs) :]
    spread = spread if relay else spread * site.settings.new_unit_spread
    filters = site.filters(addition.own, 1 if relay else 2, generator) * spread * inverse_gain
    to_zero_mean = old @ mean_patch - site.drive.mean_y[template] * inverse_gain
    offsets = torch.cat(
        [
            to_zero_mean + relay * site.settings.relay_lift * spread * inverse_gain - mean_patch @ filters,
            to_zero_mean.expand(addition.carried),
        ]
    )

    sources, copy = layout(site.layer.inputs, copies)
    matrix = geometry.matrix(tensors[site.layer.weight])[0].unflatten(0, (geometry.taps, -1)).clone()
    new = filters.new_zeros(geometry.taps, len(copy), addition.units)
    new[:, copy == 0, : addition.own] = filters.unflatten(0, (geometry.taps, -1))
    if addition.source is not None:
        relayed = ((copy > 0) & (site.layer.inputs[sources] == addition.source.unit)).nonzero()[:, 0]
        # After a flatten, a unit is many inputs, and their mean is what goes on.
        share = inverse_gain * addition.carried / len(relayed)
        new[geometry.taps // 2, relayed, addition.own + copy[relayed] - 1] = share
    channels = torch.arange(addition.units) + int(copies[site.layer.outputs[:template]].sum()) + 1
    matrix[..., channels] = new
    tensors[site.layer.weight].copy_(geometry.weight(matrix.flatten(0, 1).unsqueeze(0)))
    if site.epilogue.intercept is not None:
        name, sign = site.epilogue.intercept
        tensors[name][channels] += sign * offsets
