"""The best pair of factors for a layer, by RCA under the layer's loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xnas.graph.factorized import Kind
from xnas.graph.geometry import Geometry
from xnas.structure.calibration import parts
from xnas.subspace.regression import principal_directions, spectrum

SWEEPS = 1
CG = 3


@dataclass
class Quadratic:
    """The loss tr(S ΔᵀGΔ) of changing a layer's weights by Δ. Tensors have a leading axis if it has groups."""

    geometry: Geometry
    parts: list[slice]
    weights: list[Tensor]
    """`(features, outputs)` for each part of the input."""
    grams: list[Tensor]
    """G for each part, with its ridge."""
    gram_roots: list[Tensor]
    """Their lower Cholesky factors."""
    root: Tensor
    """The lower Cholesky factor of S."""

    @classmethod
    def of(
        cls,
        geometry: Geometry,
        weight: Tensor,
        grams: list[Tensor],
        sensitivity: Tensor,
        gram_roots: list[Tensor] | None = None,
    ) -> Quadratic:
        weights, ranges = split_weight(geometry, weight)
        if not sensitivity.any():
            sensitivity = torch.diag_embed(torch.ones_like(sensitivity[..., 0]))
        gram_roots = gram_roots or [torch.linalg.cholesky(gram) for gram in grams]
        return cls(geometry, ranges, weights, grams, gram_roots, torch.linalg.cholesky(sensitivity))

    def weighted(self) -> list[Tensor]:
        """W S^½ for each part."""
        return [weight @ self.root for weight in self.weights]

    def whitened(self) -> Tensor:
        """G^½ W S^½, whose squared norm is the loss of losing the whole layer."""
        return torch.cat(
            [root.mT @ weight for root, weight in zip(self.gram_roots, self.weighted(), strict=True)], -2
        )


def split_weight(geometry: Geometry, weight: Tensor) -> tuple[list[Tensor], list[slice]]:
    """A weight as one `(features, outputs)` matrix for each part of its input, and those parts."""
    matrix = geometry.matrix(weight.detach())
    ranges = parts(geometry, matrix.shape[1] // geometry.taps * geometry.groups)
    by_tap = matrix.unflatten(1, (geometry.taps, -1))
    return [by_tap[:, :, part].flatten(1, 2).squeeze(0) for part in ranges], ranges


def join_weight(geometry: Geometry, matrices: list[Tensor]) -> Tensor:
    """The inverse of `split_weight`."""
    by_tap = [matrix.reshape(geometry.groups, geometry.taps, -1, matrix.shape[-1]) for matrix in matrices]
    return geometry.weight(torch.cat(by_tap, 2).flatten(1, 2))


def factor_spectrum(loss: Quadratic, kind: Kind) -> Tensor:
    """The loss that each further unit of rank avoids, falling."""
    return spectrum(loss.whitened() if kind == "channel" else _Spatial(loss).whitened(loss.weights[0]))


def factorizer(loss: Quadratic, kind: Kind, rank: int) -> Callable[[list[Tensor]], tuple[Tensor, Tensor]]:
    """A function from weights, as `loss.weights` has them, to the weights of the first and second factor."""
    if kind == "spatial":
        spatial = _Spatial(loss)
        return lambda weights: spatial.factors(weights[0], rank)
    return lambda weights: _channel_factors(replace(loss, weights=weights), rank)


def _channel_factors(loss: Quadratic, rank: int) -> tuple[Tensor, Tensor]:
    directions = _directions(loss.whitened(), rank)
    first = join_weight(loss.geometry, [weight @ directions for weight in loss.weighted()])
    second = torch.linalg.solve_triangular(loss.root.T, directions, upper=True)
    return _balanced(
        first, second.reshape(*second.shape, *[1] * len(loss.geometry.kernel)), loss.geometry.transposed
    )


def _directions(matrix: Tensor, rank: int) -> Tensor:
    directions = principal_directions(matrix / matrix.abs().max().clamp(min=1e-30), rank)[1]
    return torch.nn.functional.pad(directions, (0, rank - directions.shape[1]))


def _balanced(first: Tensor, second: Tensor, transposed: bool = False) -> tuple[Tensor, Tensor]:
    """Give each component one norm in both factors: that trains best, and suits half precision."""
    first = first.transpose(0, 1) if transposed else first
    norms = [torch.linalg.vector_norm(side.flatten(1), dim=1) for side in (first, second.transpose(0, 1))]
    scale = torch.where(norms[0] * norms[1] > 0, (norms[1] / norms[0]).sqrt(), 0).view(
        -1, *[1] * (first.dim() - 1)
    )
    first, second = first * scale, second * torch.where(scale > 0, 1 / scale, 0).transpose(0, 1)
    return (first.transpose(0, 1) if transposed else first), second


class _Spatial:
    """k×1 then 1×k is a low-rank form of the weight arranged as (row, input) × (column, output)."""

    def __init__(self, loss: Quadratic) -> None:
        self.loss, (self.height, self.width) = loss, loss.geometry.kernel
        self.channels = len(loss.grams[0]) // loss.geometry.taps
        shape = (self.height, self.width, self.channels)
        # Features are reordered to (column, (row, input)), so that the first factor acts on each column alike.
        self.gram = loss.grams[0].view(*shape, *shape).permute(1, 0, 2, 4, 3, 5)
        column = torch.diagonal(self.gram, dim1=0, dim2=3).mean(-1).flatten(2).flatten(0, 1)
        self.column_root = torch.linalg.cholesky(column)
        self._first: Tensor | None = None

    def whitened(self, weight: Tensor) -> Tensor:
        return self.column_root.T @ self._by_column(weight).transpose(0, 1).flatten(1)

    def _by_column(self, weight: Tensor) -> Tensor:
        return (
            (weight @ self.loss.root)
            .view(self.height, self.width, self.channels, -1)
            .transpose(0, 1)
            .flatten(1, 2)
        )

    def factors(self, weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Solve for each factor in turn under all of G, from the last result or the optimum for uncorrelated columns."""
        self.gram = self.gram.contiguous()
        gram, target = self.gram.flatten(3).flatten(0, 2), self._by_column(weight)
        pull = (gram @ target.flatten(0, 1)).view_as(target)
        first = self._first
        if first is None:
            directions = _directions(self.whitened(weight).T, rank)
            first = torch.linalg.solve_triangular(self.column_root.T, directions, upper=True)
        second = self._best_second(gram, pull, first)
        for _ in range(SWEEPS):
            first = self._better_first(gram, pull, first, second)
            second = self._best_second(gram, pull, first)
        self._first = first
        second = torch.linalg.solve_triangular(self.loss.root, second, upper=False, left=False)
        first = first.reshape(self.height, self.channels, rank).permute(2, 1, 0)
        return _balanced(first.unsqueeze(-1), second.permute(2, 1, 0).unsqueeze(2))

    def _best_second(self, gram: Tensor, pull: Tensor, first: Tensor) -> Tensor:
        half = (gram.view(-1, len(first)) @ first).view(self.width, len(first), -1)
        root = _safe_root((first.T @ half).flatten(0, 1))
        return torch.cholesky_solve((first.T @ pull).flatten(0, 1), root).view(self.width, first.shape[1], -1)

    def _better_first(self, gram: Tensor, pull: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """A few conjugate-gradient steps, preconditioned by the solution for uncorrelated columns."""
        second_root = _safe_root((second @ second.mT).sum(0))

        def curvature(direction: Tensor) -> Tensor:
            return ((gram @ (direction @ second).flatten(0, 1)).view_as(pull) @ second.mT).sum(0)

        def preconditioned(residual: Tensor) -> Tensor:
            return torch.cholesky_solve(torch.cholesky_solve(residual, self.column_root).T, second_root).T

        residual = (pull @ second.mT).sum(0) - curvature(first)
        direction, progress = torch.zeros_like(first), first.new_ones(())
        for _ in range(CG):
            step = preconditioned(residual)
            progress, before = (residual * step).sum(), progress
            direction = step + (progress / before).nan_to_num(0, 0, 0) * direction
            change = curvature(direction)
            length = (progress / (direction * change).sum()).nan_to_num(0, 0, 0)
            first, residual = first + length * direction, residual - length * change
        return first.contiguous()


def _safe_root(matrix: Tensor) -> Tensor:
    """The rank can be more than the weights have, which leaves this matrix singular."""
    diagonal = matrix.diagonal()
    diagonal += 1e-4 * diagonal + 1e-7 * diagonal.mean() + torch.finfo(matrix.dtype).tiny ** 0.5
    return torch.linalg.cholesky(matrix)
