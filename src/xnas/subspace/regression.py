"""Ridge regression, Discriminant Information (DI) and RCA, all from the products XᵀX and XᵀY."""

from typing import NamedTuple

import torch
from torch import Tensor


class Components(NamedTuple):
    """Reduced-rank regression: `x @ encoder` are the components, and `x @ encoder @ decoder` predicts y."""

    eigenvalues: Tensor
    """`(rank,)`, falling: the DI that each component carries."""
    encoder: Tensor
    """`(features, rank)`"""
    decoder: Tensor
    """`(rank, targets)`, with orthonormal rows."""


def whitener(xx: Tensor, ridge: float = 0.0) -> Tensor:
    """A matrix T with TTᵀ = (XᵀX + ridge·I)⁻¹, so that `x @ T` is white.

    Directions that hold only rounding noise (dead or duplicate columns, fewer samples than features) get
    zero columns. Columns are scaled to unit energy first, so that their units do not decide what is noise.
    """
    energy = xx.diagonal(dim1=-2, dim2=-1) + ridge
    scale = torch.where(energy > 0, energy.rsqrt(), 0)
    correlation = xx * scale.unsqueeze(-1) * scale.unsqueeze(-2)
    correlation.diagonal(dim1=-2, dim2=-1).add_(ridge * scale.square())
    values, vectors = torch.linalg.eigh(correlation)
    noise = values[..., -1:] * xx.shape[-1] * torch.finfo(xx.dtype).eps
    return scale.unsqueeze(-1) * vectors * torch.where(values > noise, values.rsqrt(), 0).unsqueeze(-2)


def least_squares(xx: Tensor, xy: Tensor, ridge: float = 0.0) -> Tensor:
    """The `(features, targets)` weights H that minimise ‖Y − XH‖² + ridge·‖H‖²."""
    white = whitener(xx, ridge)
    return white @ (white.mT @ xy)


def discriminant_information(xx: Tensor, xy: Tensor, ridge: float = 0.0) -> Tensor:
    """DI = tr(YᵀXH): the part of ‖Y‖² that X explains."""
    return (whitener(xx, ridge).mT @ xy).square().sum((-2, -1))


def rca(xx: Tensor, xy: Tensor, rank: int, ridge: float = 0.0) -> Components:
    """The `rank` components of X that explain the most of Y (Regression Component Analysis)."""
    return whitened_rca(whitener(xx, ridge), xy, rank)


def whitened_rca(white: Tensor, xy: Tensor, rank: int) -> Components:
    """RCA for a caller that has a whitener of X already."""
    explained = white.mT @ xy
    eigenvalues, directions = principal_directions(explained, rank)
    return Components(eigenvalues, white @ (explained @ directions), directions.mT)


def principal_directions(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The top squared singular values and right singular vectors (as columns), from the smaller side."""
    if matrix.shape[-2] >= matrix.shape[-1]:
        return leading_eigenpairs(matrix.mT @ matrix, rank)
    values, left = leading_eigenpairs(matrix @ matrix.mT, rank)
    # QR keeps the directions orthonormal even where a singular value is zero.
    return values, torch.linalg.qr(matrix.mT @ left).Q


def leading_eigenpairs(symmetric: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The top eigenvalues, falling, and eigenvectors (as columns) of a positive semi-definite matrix."""
    values, vectors = torch.linalg.eigh(symmetric)
    return values.flip(-1)[..., :rank].clamp(min=0), vectors.flip(-1)[..., :rank]


def spectrum(matrix: Tensor) -> Tensor:
    """All squared singular values, falling, from the smaller side."""
    tall = matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix.mT
    return torch.linalg.eigvalsh(tall.mT @ tall).flip(-1).clamp(min=0)
