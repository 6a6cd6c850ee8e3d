"""Fit one layer to observations of what it reads and what it should write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xnas.graph.factorized import Kind, product
from xnas.graph.geometry import Geometry
from xnas.structure.calibration import patches
from xnas.structure.factoring import Quadratic, factorizer, join_weight, split_weight
from xnas.structure.scoring import ridge
from xnas.subspace.moments import Moments

# Products of fewer rows than this leave the processor waiting for memory.
_CHUNK_ROWS = 1500
ITERS = 0
STEP = 1.5
RIDGE_SCALE = 1.0


@dataclass
class Observation:
    """One batch at one call of a layer."""

    geometry: Geometry
    x: Tensor
    shape: torch.Size
    """Of the output."""
    rows: Tensor
    weights: Tensor
    target: Tensor
    """What the weights should make of the chosen rows, before the bias."""
    drive: Tensor | None = None
    """What the activation that follows gets from those rows in the dense model."""


@dataclass
class Activation:
    function: Callable[[Tensor], Tensor]
    gain: Tensor
    """How far each channel's drive moves when the layer's output moves by one."""


@dataclass
class Fitted:
    weight: Tensor
    offset: Tensor
    """To add to each output; zero for a fit without an intercept."""
    factors: tuple[Tensor, Tensor] | None


def reciprocal(gain: Tensor) -> Tensor:
    """1 / gain, except that channels which are all but switched off ask for nothing."""
    return gain / (gain.square() + 0.01 * gain.square().mean()).clamp(min=1e-12)


class LayerFit:
    """Ridge regression towards the old weights, under a rank limit if `factor` gives one."""

    def __init__(
        self,
        observations: list[Observation],
        weight: Tensor,
        intercept: bool,
        factor: tuple[Kind, int, Tensor] | None,
    ) -> None:
        self.observations, self.intercept, self.factor = observations, intercept, factor
        self.geometry = observations[0].geometry
        self.old, self.parts = split_weight(self.geometry, weight)

    def solve(self, activation: Activation | None) -> Fitted:
        matrices, grams, roots, means = list(self.old), [], [], []
        for index, part in enumerate(self.parts):
            moments = Moments()
            for chunk in self._chunks():
                target = self._grouped(torch.cat([seen.target for seen in chunk]))
                for other in set(range(len(self.parts))) - {index}:
                    target -= self._read(chunk, self.parts[other]) @ matrices[other]
                moments.update(self._read(chunk, part), target, torch.cat([seen.weights for seen in chunk]))
            gram, cross = (each(self.intercept).div_(moments.count) for each in (moments.xx, moments.xy))
            pull = RIDGE_SCALE * ridge(gram, moments.count).unsqueeze(-1)
            gram.diagonal(dim1=-2, dim2=-1).add_(pull.squeeze(-1))
            grams.append(gram)
            roots.append(torch.linalg.cholesky(gram))
            means.append(moments.mean_x.unsqueeze(-2))
            matrices[index] = torch.cholesky_solve(cross + pull * self.old[index], roots[-1])
        mean_output = moments.mean_y.unsqueeze(-2) + sum(map(torch.matmul, means[:-1], matrices[:-1]))
        count = moments.count
        del moments
        limit = None
        if self.factor is not None:
            kind, rank, sensitivity = self.factor
            limit = factorizer(
                Quadratic.of(self.geometry, join_weight(self.geometry, matrices), grams, sensitivity, roots),
                kind,
                rank,
            )

        def fitted() -> tuple[Fitted, list[Tensor]]:
            factors = limit and limit(matrices)
            weight = (
                product(*factors, kind, self.geometry.transposed)
                if factors
                else join_weight(self.geometry, matrices)
            )
            limited = split_weight(self.geometry, weight)[0]
            offset = mean_output - sum(map(torch.matmul, means, limited))
            return Fitted(weight, offset.flatten() * self.intercept, factors), limited

        result, limited = fitted()
        for _ in range(ITERS if activation is not None and len(self.parts) == 1 else 0):
            cross, mean = self._pull_of_activation(limited[0], result.offset, activation, count)
            if self.intercept:
                cross -= means[0].mT * mean
                mean_output = mean_output + mean
            matrices[0] = limited[0] + torch.cholesky_solve(
                cross + pull * (self.old[0] - limited[0]), roots[0]
            )
            result, limited = fitted()
        return result

    def _pull_of_activation(
        self, matrix: Tensor, offset: Tensor, activation: Activation, count: float
    ) -> tuple[Tensor, Tensor]:
        """The mean products with the input, and the mean, of the error that is left after the activation.

        Regressing that error (the GLM-tron step) stops the fit from spending itself on values that a ReLU
        throws away.
        """
        cross, mean = torch.zeros_like(matrix), torch.zeros_like(matrix[..., :1, :])
        for chunk in self._chunks():
            x = self._read(chunk, self.parts[0])
            target, drive, weights = (
                torch.cat([getattr(seen, name) for seen in chunk]) for name in ("target", "drive", "weights")
            )
            output = (x @ matrix).movedim(-2, 0).flatten(1)
            actual = output.add_(offset).sub_(target).mul_(activation.gain).add_(drive)
            error = activation.function(drive.float()).sub_(activation.function(actual))
            error = self._grouped(
                error.mul_(STEP * reciprocal(activation.gain)).mul_(weights.unsqueeze(1) / count)
            )
            cross += x.mT @ error
            mean += error.sum(-2, keepdim=True)
        return cross, mean

    def _chunks(self) -> Iterator[list[Observation]]:
        size = -(-_CHUNK_ROWS // len(self.observations[0].rows))
        return (self.observations[start : start + size] for start in range(0, len(self.observations), size))

    def _read(self, chunk: list[Observation], part: slice) -> Tensor:
        return torch.cat([patches(seen.geometry, seen.x, part, seen.shape, seen.rows) for seen in chunk], -2)

    def _grouped(self, rows: Tensor) -> Tensor:
        return self.geometry.grouped(rows).squeeze(0)
