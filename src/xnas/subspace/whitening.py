"""Whitening that knows which directions are null, so that dependent columns get the shortest weights."""

import torch
from torch import Tensor

from xnas.subspace.regression import whitener


def rounding_noise(energy: Tensor) -> Tensor:
    """The energy that rounding alone can leave in columns of this `energy` after they cancel."""
    return energy * (16 * len(energy) ** 0.5 * torch.finfo(energy.dtype).eps)


def full_rank_whitener(xx: Tensor, ridge: float, noise: Tensor) -> Tensor | None:
    """The inverse Cholesky factor of XᵀX + ridge·I, or None unless every direction is well above `noise`."""
    identity = torch.eye(len(xx), dtype=xx.dtype, device=xx.device)
    root, failed = torch.linalg.cholesky_ex(xx.add(identity, alpha=ridge))
    if failed:
        return None
    white = torch.linalg.solve_triangular(root.T, identity, upper=True)
    return white if (noise @ white.square()).sum() < 1e-2 else None


def split_directions(xx: Tensor, ridge: float = 0.0, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A whitener `(features, rank)` of XᵀX + ridge·I, and a basis `(features, features − rank)` of the rest.

    The basis is orthonormal for columns scaled to unit energy. A residual XᵀX must bring the `noise` of the
    columns that it came from.
    """
    energy = xx.diagonal() + ridge
    noise = rounding_noise(energy) if noise is None else noise
    if (white := full_rank_whitener(xx, ridge, noise)) is not None:
        return white, white[:, :0]
    live = energy > noise
    white = whitener(xx * live * live.unsqueeze(1), ridge) * live.unsqueeze(1)
    share_of_noise = noise @ white.square()
    white = white[:, (share_of_noise > 0) & (share_of_noise < 1)]
    complete = torch.linalg.qr(white * energy.clamp(min=0).sqrt().unsqueeze(1), mode="complete").Q
    return white, complete[:, white.shape[1] :]


def shortest_whitener(xx: Tensor, ridge: float = 0.0, noise: Tensor | None = None) -> Tensor:
    """A `(features, rank)` matrix T for which TTᵀ is the pseudo-inverse of XᵀX + ridge·I."""
    energy = xx.diagonal() + ridge
    live = energy > (0 if noise is None else noise)
    if not live.all():
        inner = shortest_whitener(xx[live][:, live], ridge, None if noise is None else noise[live])
        return xx.new_zeros(len(xx), inner.shape[1]).index_put_((live,), inner)
    white, null = split_directions(xx, ridge, noise)
    if null.shape[1] == 0:
        return white
    null = torch.linalg.qr(null * energy.rsqrt().unsqueeze(1)).Q
    return white - null @ (null.T @ white)


def shortest_least_squares(xx: Tensor, xy: Tensor, ridge: float = 0.0) -> Tensor:
    """The ridge weights; among equally good ones, those of least norm."""
    white = shortest_whitener(xx, ridge)
    return white @ (white.T @ xy)
