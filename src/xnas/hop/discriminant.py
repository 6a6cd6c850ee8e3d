"""The discriminant hop: kernels whose energy explains what the features so far get wrong.

A kernel w, squared and averaged over a region, gives the feature wᵀCw, where C is the covariance of that
region's patches in one image. Its covariance with the residual r of a class is wᵀ(Σ rC)w, so the best
kernels are the extreme eigenvectors of the *contrasts* Σ rC, taken on whitened patches.
"""

import math

import numpy as np
import torch
from torch import Tensor

from xnas.hop.head import LeastSquares
from xnas.hop.images import batches
from xnas.hop.network import Hop, HopStack, Layout
from xnas.hop.training_set import TrainingSet
from xnas.hop.tree import sample_patches
from xnas.subspace.moments import Moments
from xnas.subspace.regression import leading_eigenpairs, principal_directions
from xnas.subspace.selection import forward_selection

_SAMPLE = 8000
_WHITENING_SAMPLE = 500
_WHITE_DIMENSIONS = 128
_WHITENING_RIDGE = 0.1
# The most kernels that one round finds.
_ROUND = 96
# Many classes are summarised by this many principal directions of their residuals.
_RESIDUALS = 16


def add_discriminant_hop(stack: HopStack, data: TrainingSet, layout: Layout, kernels: int) -> None:
    """Append a hop of up to `kernels` kernels, in rounds that each answer the errors left so far."""
    depth, input_shape = len(stack.hops), stack.output_shape
    whitening = _whitening_hop(stack, data, layout)
    mixes = whitening.weight.new_empty(0, len(whitening.weight))
    rounds = batches(np.arange(kernels), min(_ROUND, math.ceil(kernels / 2)))
    for index, new in enumerate(data.progress.track(rounds, "Kernels")):
        rows = np.roll(data.fitted, -index * _SAMPLE)[:_SAMPLE]
        contrasts = _contrasts(stack, depth, whitening, data, rows)
        mixes = torch.cat([mixes, _best_directions(contrasts, len(new))])
        hop = Hop(input_shape, len(mixes), layout, bias=True).to(mixes.device)
        white = whitening.state_dict()
        hop.load_state_dict({name: torch.tensordot(mixes, part, 1) for name, part in white.items()})
        del stack.hops[depth:]
        stack.hops.append(hop)


def _whitening_hop(stack: HopStack, data: TrainingSet, layout: Layout) -> Hop:
    """A hop whose responses are the centred and nearly white coordinates of each patch."""
    moments = Moments()
    for batch in batches(data.fitted[:_WHITENING_SAMPLE], stack.batch_size):
        moments.update(sample_patches(stack.maps(data.images.read(batch)), layout).flatten(1))
    covariance = moments.xx() / moments.count
    variances, directions = leading_eigenpairs(covariance, _WHITE_DIMENSIONS)
    white = directions * (variances + _WHITENING_RIDGE * covariance.diagonal().mean() + 1e-12).rsqrt()
    hop = Hop(stack.output_shape, len(variances), layout, bias=True).to(white.device)
    hop.load_state_dict({"weight": white.T.reshape_as(hop.weight), "bias": -moments.mean_x @ white})
    return hop


def _contrasts(stack: HopStack, depth: int, whitening: Hop, data: TrainingSet, rows: np.ndarray) -> Tensor:
    """`(regions × residuals, d, d)`: the patch covariances of each quadrant, summed with residual weights."""
    model = LeastSquares.fit(stack, data, rows, stack.n_features)
    scores = data.images.map(model.scores, rows, stack.batch_size)
    residuals = data.targets_of(rows) - scores
    residuals -= residuals.mean(0)
    if data.classes > _RESIDUALS:
        residuals = residuals @ principal_directions(residuals, _RESIDUALS)[1]
    size = len(whitening.weight)
    contrasts = residuals.new_zeros(4, residuals.shape[1], size * size)
    for batch in batches(np.arange(len(rows)), min(64, stack.batch_size)):
        white = whitening.respond(stack.maps(data.images.read(rows[batch]), depth)).permute(0, 2, 3, 1)
        # Damping strong patches mimics the rectifier, which grows more slowly than a square.
        white *= (torch.linalg.vector_norm(white, dim=3, keepdim=True).square() + 5) ** -0.25
        quadrants = [part for half in white.tensor_split(2, 1) for part in half.tensor_split(2, 2)]
        for contrast, quadrant in zip(contrasts, quadrants, strict=True):
            patches = quadrant.flatten(1, 2)
            contrast.addmm_(residuals[batch].T, (patches.mT @ patches).flatten(1))
    return contrasts.view(-1, size, size)


def _best_directions(contrasts: Tensor, count: int) -> Tensor:
    """`(count, d)` unit vectors w whose outer products wwᵀ together span the most of the contrasts."""
    values, vectors = torch.linalg.eigh(contrasts)
    strongest = values.abs().flatten().topk(min(values.numel(), max(640, 4 * count))).indices
    candidates = vectors.mT.flatten(0, 1)[strongest]
    # The inner product of wwᵀ with vvᵀ is (wᵀv)², and with a contrast M it is wᵀMw.
    overlaps = (candidates @ candidates.T).square()
    explained = torch.stack([((candidates @ contrast) * candidates).sum(1) for contrast in contrasts], 1)
    return candidates[forward_selection(overlaps, explained, count, ridge=0.01).order]
