"""The discriminant hop: kernels whose energy explains what the features so far get wrong.

A kernel w, squared and averaged over a region, gives the feature wᵀCw, where C is the covariance of that
region's patches in one image. Its covariance with the residual r of a class is wᵀ(Σ rC)w, so the best
kernels are the extreme eigenvectors of the *contrasts* Σ rC, taken on whitened patches.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xnas.hop.design import Design
from xnas.hop.hops import Layout, RectifiedHop
from xnas.hop.images import batches
from xnas.hop.network import HopStack
from xnas.hop.ridge import Ridge, usual_ridge
from xnas.hop.training_set import TrainingSet
from xnas.hop.tree import sample_patches
from xnas.subspace import extension
from xnas.subspace.regression import leading_eigenpairs, principal_directions
from xnas.subspace.selection import forward_selection

_SAMPLE, _WHITENING_SAMPLE, _BATCH = 4000, 500, 64
_WHITENING_RIDGE, _OVERLAP_RIDGE = 0.03, 0.01
# The most kernels that one round finds, and the most features from which it takes the errors.
_ROUND, _KNOWN_FEATURES = 256, 1200
_KNOWN_CELLS = 4
# Many classes are summarised by this many principal directions of their residuals.
_RESIDUALS = 16


class Sample(NamedTuple):
    """What the tree makes of some images, and their one-hot targets."""

    maps: Tensor
    targets: Tensor

    @classmethod
    def of(cls, tree: HopStack, data: TrainingSet, rows: np.ndarray) -> Sample:
        return cls(data.images.map(tree.maps, rows, tree.batch_size), data.targets_of(rows))

    def features(self, hop: RectifiedHop) -> Tensor:
        return torch.cat([hop(maps, last=True)[0] for maps in self.maps.split(_BATCH)])


class Kernels:
    """Discriminant kernels as mixes of whitened components, the most telling of each round first."""

    def __init__(self, sample: Sample, design: Design) -> None:
        self.design, self.input_shape = design, sample.maps.shape[1:]
        patches = sample_patches(sample.maps[:_WHITENING_SAMPLE], Layout(design.size, 0)).flatten(1)
        mean = patches.mean(0)
        covariance = (patches - mean).T @ (patches - mean) / len(patches)
        variances, directions = leading_eigenpairs(covariance, design.rank)
        white = directions * (variances + _WHITENING_RIDGE * covariance.diagonal().mean() + 1e-12).rsqrt()
        self.weight, self.bias = white.T.reshape(len(variances), -1, design.size, design.size), -mean @ white
        self.mixes = white.new_empty(0, len(variances))

    def add(self, sample: Sample, count: int) -> None:
        """Kernels that answer the errors which the tree and the latest kernels leave on this sample."""
        known = functional.adaptive_avg_pool2d(sample.maps, _KNOWN_CELLS).flatten(1)
        if latest := min(len(self.mixes), _KNOWN_FEATURES // min(self.design.cells, _KNOWN_CELLS) ** 2):
            design = replace(self.design, kernels=latest, cells=min(self.design.cells, _KNOWN_CELLS))
            known = torch.cat([known, sample.features(self.hop(design, len(self.mixes) - latest))], 1)
        residuals = sample.targets - Ridge.fit(known, sample.targets, usual_ridge(len(known))).scores(known)
        if residuals.shape[1] > _RESIDUALS:
            residuals = residuals @ principal_directions(residuals, _RESIDUALS)[1]
        self.mixes = torch.cat(
            [self.mixes, _best_directions(self._contrasts(sample.maps, residuals), count, self.mixes)]
        )

    def hop(self, design: Design, first: int = 0) -> RectifiedHop:
        """The design's hop, with the kernels from `first` on."""
        hop, mixes = (
            design.discriminant_hop(self.input_shape).to(self.mixes.device),
            self.mixes[first:][: design.kernels],
        )
        state = {"weight": self.weight, "bias": self.bias}
        if hop.mixes is None:
            hop.load_state_dict({name: torch.tensordot(mixes, part, 1) for name, part in state.items()})
        else:
            hop.load_state_dict(state | {"mixes": mixes[:, :, None, None]})
        return hop

    def _contrasts(self, maps: Tensor, residuals: Tensor) -> Tensor:
        """`(regions × residuals, d, d)`: the patch covariances of each quadrant, summed with residual weights."""
        size = len(self.weight)
        contrasts = residuals.new_zeros(4, residuals.shape[1], size * size)
        for batch, errors in zip(maps.split(_BATCH), residuals.split(_BATCH), strict=True):
            white = functional.conv2d(batch, self.weight, self.bias).permute(0, 2, 3, 1)
            # Damping strong patches mimics the rectifier, which grows more slowly than a square.
            white *= (torch.linalg.vector_norm(white, dim=3, keepdim=True).square() + 5) ** -0.25
            quadrants = [part for half in white.tensor_split(2, 1) for part in half.tensor_split(2, 2)]
            for contrast, quadrant in zip(contrasts, quadrants, strict=True):
                patches = quadrant.flatten(1, 2)
                contrast.addmm_(errors.T, (patches.mT @ patches).flatten(1))
        return contrasts.view(-1, size, size)


def discriminant_hop(tree: HopStack, data: TrainingSet, design: Design) -> RectifiedHop:
    """The hop to follow the tree, from rounds that each see other images."""
    rounds = batches(np.arange(design.kernels), min(_ROUND, math.ceil(design.kernels / 2)))
    kernels = None
    for index, new in enumerate(data.progress.track(rounds, "Kernels")):
        if kernels is None or len(data.fitted) > _SAMPLE:
            sample = Sample.of(tree, data, np.roll(data.fitted, -index * _SAMPLE)[:_SAMPLE])
        kernels = kernels or Kernels(sample, design)
        kernels.add(sample, len(new))
    assert kernels is not None
    return kernels.hop(design)


def _best_directions(contrasts: Tensor, count: int, taken: Tensor) -> Tensor:
    """`(count, d)` unit vectors w whose outer products wwᵀ span the most of the contrasts, beside those `taken`."""
    values, vectors = torch.linalg.eigh(contrasts)
    strongest = values.abs().flatten().topk(min(values.numel(), max(640, 4 * count))).indices
    candidates = vectors.mT.flatten(0, 1)[strongest]
    # The inner product of wwᵀ with vvᵀ is (wᵀv)², and with a contrast M it is wᵀMw.
    both = torch.cat([taken, candidates])
    explained = torch.stack([((both @ contrast) * both).sum(1) for contrast in contrasts], 1)
    left = extension.residuals((both @ both.T).square(), explained, len(taken), _OVERLAP_RIDGE)
    chosen = candidates[forward_selection(left.xx, left.xy, count, _OVERLAP_RIDGE).order]
    # When the candidates run out, each comes again with the other sign.
    return torch.cat([chosen * (-1) ** turn for turn in range(math.ceil(count / len(chosen)))])[:count]
