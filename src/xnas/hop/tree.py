"""Saab kernels, and the tree that channel-wise Saab transforms grow from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xnas.errors import DataError
from xnas.hop.hops import Hop, Layout, RectifiedHop
from xnas.hop.images import Images, batches
from xnas.hop.network import HopStack
from xnas.subspace.moments import Moments
from xnas.subspace.regression import leading_eigenpairs

# Kernels have few taps, so this many images, at about this many positions along each side, settle them.
_SAMPLE = 2000
_POSITIONS = 8


class Tree(NamedTuple):
    stack: HopStack
    energies: list[Tensor]
    """For each hop, the share of the images' energy that each of its kernels carries."""


def saab_kernels(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The variances `(..., taps)` and orthonormal kernels `(..., taps, taps)` of patches' covariance.

    The first kernel is constant (DC). The others (AC) are the principal components of what it leaves.
    """
    taps = covariance.shape[-1]
    spanning = torch.eye(taps, dtype=covariance.dtype, device=covariance.device)
    spanning[:, 0] = 1
    basis = torch.linalg.qr(spanning).Q
    rotated = basis.T @ covariance @ basis
    variances, directions = leading_eigenpairs(rotated[..., 1:, 1:], taps - 1)
    dc = basis[:, 0].expand(*covariance.shape[:-2], 1, taps)
    kernels = torch.cat([dc, (basis[:, 1:] @ directions).mT], -2)
    # Max pooling is not symmetric, so the sign must not be left to the eigensolver.
    kernels = kernels * kernels.gather(-1, kernels.abs().argmax(-1, keepdim=True)).sign()
    return torch.cat([rotated[..., :1, 0], variances], -1), kernels


def max_pooling_layouts(shape: Sequence[int], size: int, hops: int | None) -> list[Layout]:
    """The paper's geometry: 2×2 max pooling after every hop, and hops while a kernel fits."""
    sides = list(shape[1:])
    require_room(sides, size)
    # The paper pads 28×28 to 32×32, which makes room for its third hop.
    padding = size // 2 if min(sides) < 32 else 0
    layouts: list[Layout] = []
    while min(sides) >= size and len(layouts) != hops:
        responses = Layout(size, padding, (1, 1)).response_shape(sides)
        layouts.append(Layout(size, padding, [min(2, side) for side in responses]))
        sides, padding = layouts[-1].output_shape(sides), 0
    return layouts


def require_room(sides: Sequence[int], size: int) -> None:
    if min(sides) < size:
        raise DataError(
            f"Images of {sides[0]}×{sides[1]} are too small for a hop with {size}×{size} kernels. "
            "Enlarge them, and check that they are laid out as (N, H, W) or (N, H, W, C)."
        )


def grow_tree(
    images: Images,
    rows: np.ndarray,
    layouts: Sequence[Layout],
    widths: Sequence[int],
    split: float = 0.0,
    drop: float = 0.0,
    signs: int = 1,
) -> Tree:
    """Fit one hop for each layout on the first of the shuffled `rows`.

    A node with at least `split` of the energy has children, and a child with less than `drop` is left out.
    Hop i keeps at most its `widths[i]` strongest kernels. The tree ends early once nothing is left to split.
    With two `signs`, the first hop has each kernel and its negative.
    """
    rows = rows[:_SAMPLE]
    stack = _normalising_stack(images, rows)
    energies: list[Tensor] = []
    parent_energy = torch.ones(1, device=images.device)
    for depth, layout in enumerate(layouts):
        parents = (parent_energy >= (split if depth else 0)).nonzero().flatten()
        if len(parents) == 0:
            break
        moments = Moments()
        for batch in batches(rows, stack.batch_size):
            maps = stack.maps(images.read(batch))
            patches = sample_patches(maps[:, parents] if depth else maps, layout)
            moments.update(patches.transpose(0, 1) if depth else patches.flatten(1).unsqueeze(0))
        variances, kernels = saab_kernels(moments.xx().double())
        shares = variances / variances.sum(1, keepdim=True).clamp(min=1e-30)
        energy = (parent_energy[parents].unsqueeze(1) * shares).float()
        if layout.grid is not None and not depth:
            kernels, energy = _with_negatives(kernels, energy, images.shape[0], signs)
        family, child = _strongest(energy, drop, widths[depth])
        kind = Hop if layout.grid is None else RectifiedHop
        hop = kind(stack.output_shape, len(child), layout, parents[family].tolist() if depth else None)
        hop.to(images.device).weight.copy_(kernels[family, child].view_as(hop.weight))
        stack.hops.append(hop)
        parent_energy = energy[family, child]
        energies.append(parent_energy)
    return Tree(stack, energies)


def _with_negatives(kernels: Tensor, energy: Tensor, channels: int, signs: int) -> tuple[Tensor, Tensor]:
    """A rectifier passes one of two opposite colours, so kernels that answer a flat tint always get both signs."""
    tint = kernels[0].unflatten(1, (channels, -1)).sum(2).var(1, correction=0) * channels**2 / kernels.shape[2]
    twinned = (tint > 0.5) | (signs == 2)
    energy = energy / (1 + twinned)
    return torch.cat([kernels, -kernels[:, twinned]], 1), torch.cat([energy, energy[:, twinned]], 1)


def sample_patches(maps: Tensor, layout: Layout) -> Tensor:
    """`(patches, channels, taps)` from a lattice of positions in every map."""
    windows = functional.pad(maps, (layout.padding,) * 4).permute(0, 2, 3, 1)
    for axis in (1, 2):
        # An odd step does not lock on to the grids of JPEG blocks or of enlarged pixels.
        windows = windows.unfold(axis, layout.size, maps.shape[axis + 1] // _POSITIONS | 1)
    return windows.flatten(0, 2).flatten(2)


def _normalising_stack(images: Images, rows: np.ndarray) -> HopStack:
    """A stack without hops that maps the pixels to about 0 to 1, so that their units do not matter."""
    stack = HopStack(images.shape).to(images.device)
    ranges = images.map(lambda batch: torch.stack(batch.flatten(1).aminmax(dim=1), 1), rows, stack.batch_size)
    # Quantiles, so that a few wild images do not set the scale of all the others.
    low, high = ranges[:, 0].quantile(0.05), ranges[:, 1].quantile(0.95)
    stack.offset.copy_(low)
    stack.gain.copy_(torch.where(high > low, 1 / (high - low), 1))
    return stack


def _strongest(energy: Tensor, drop: float, width: int) -> tuple[Tensor, Tensor]:
    """The rows and columns of the children to keep, at least one, with the largest families first."""
    count = max(1, min(width, int((energy >= drop).sum())))
    kept = torch.zeros_like(energy, dtype=torch.bool)
    kept.view(-1)[energy.flatten().topk(count).indices] = True
    order = kept.sum(1).argsort(descending=True, stable=True)
    family, child = kept[order].nonzero().T
    return order[family], child
