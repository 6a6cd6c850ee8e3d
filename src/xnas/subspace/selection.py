"""Greedy selection of features, or groups of features, by DI. Both directions are a pivoted Cholesky."""

from typing import NamedTuple

import torch
from torch import Tensor

from xnas.subspace.whitening import full_rank_whitener, rounding_noise, split_directions

# One matrix product brings this many likely pivots up to date, for little more than the cost of one.
_SHORTLIST = 32


class Ranking(NamedTuple):
    """The steps of a greedy search."""

    order: Tensor
    """`(steps,)`: the column, or the group, that each step took."""
    gains: Tensor
    """`(steps,)`: the DI that it carries, given the steps before it."""


def forward_selection(
    xx: Tensor, xy: Tensor, count: int, ridge: float | Tensor = 0.0, groups: Tensor | None = None
) -> Ranking:
    """Pick `count` columns greedily by DI, or `count` groups if `groups` gives each column one of 0, 1, ….

    `ridge` is one number or one a column. Candidates that the earlier picks already span come last and gain
    zero. `xx` is neither changed nor copied: k picks among n columns take O(nk²) time and O(nk) memory.
    """
    return _search(xx, xy, count, ridge, groups, sign=1)


def backward_selection(xx: Tensor, xy: Tensor, count: int, ridge: float = 0.0, groups: Tensor | None = None) -> Ranking:
    """Delete `count` columns or groups, each time the one with the least DiLOSS."""
    white = full_rank_whitener(xx, ridge, 10 * rounding_noise(xx.diagonal() + ridge))
    if white is None:
        # Dependent columns have no inverse. Under a faint ridge they cost next to nothing and go first.
        faint = torch.where(xx.diagonal() > 0, xx.diagonal() * torch.finfo(xx.dtype).eps ** 0.6, 1)
        white, _ = split_directions(xx + faint.diag(), ridge)
    # Deleting a column updates P and H exactly as adding one updates XᵀX and XᵀY.
    return _search(white @ white.T, white @ (white.T @ xy), count, 0.0, groups, sign=-1)


def deletion_losses(xx: Tensor, xy: Tensor, ridge: float = 0.0, groups: Tensor | None = None) -> Tensor:
    """The DiLOSS of each column or group, exact for dependent columns too."""
    white, null = split_directions(xx, ridge)
    explained = white.T @ xy
    # The other columns can stand in for whatever part of a deletion lies in the null space.
    tolerance = torch.finfo(xx.dtype).eps ** 0.75
    if groups is None:
        losses = (white @ explained).square().sum(1) / white.square().sum(1)
        return torch.where(null.square().sum(1) > tolerance, 0, losses)
    white = white * (xx.diagonal() + ridge).sqrt().unsqueeze(1)
    losses = xx.new_empty(int(groups.max()) + 1)
    for group, columns in enumerate(members_of(groups)):
        overlap, directions = torch.linalg.eigh(null[columns] @ null[columns].T)
        irreplaceable = white[columns].T @ directions[:, overlap <= tolerance]
        losses[group] = (torch.linalg.qr(irreplaceable).Q.T @ explained).square().sum()
    return losses


def _search(xx: Tensor, xy: Tensor, count: int, ridge: float | Tensor, groups: Tensor | None, sign: int) -> Ranking:
    """Take the largest gain at each step if `sign` is 1, and the smallest if it is −1."""
    members = None if groups is None else members_of(groups)
    count = min(count, len(xx) if members is None else len(members))
    capacity = count if members is None else sum(sorted(map(len, members), reverse=True)[:count])
    residual = Residual(xx, xy, ridge, capacity)
    steps = _pick_columns(residual, count, sign) if members is None else _pick_groups(residual, members, count, sign)
    order = torch.tensor([pick for pick, _ in steps], dtype=torch.long, device=xx.device)
    return Ranking(order, xx.new_tensor([gain for _, gain in steps]))


def members_of(groups: Tensor) -> tuple[Tensor, ...]:
    """The columns of each group."""
    return groups.argsort(stable=True).split(groups.bincount().tolist())


class Residual:
    """What is left of XᵀX + ρI and XᵀY once the columns taken so far are regressed out."""

    def __init__(self, xx: Tensor, xy: Tensor, ridge: float | Tensor, capacity: int) -> None:
        self.xx = xx
        self.ridge = torch.as_tensor(ridge, dtype=xx.dtype, device=xx.device).expand(len(xx))
        self.energy = xx.diagonal() + self.ridge
        self.noise = rounding_noise(self.energy)
        self.yx = xy.T.clone(memory_format=torch.contiguous_format)
        self.factor = xx.new_empty(capacity, len(xx))
        self.rank = 0
        self._fetched: dict[int, Tensor] = {}
        self._fetched_at = 0

    def gains(self) -> Tensor:
        """The DI that each column would add, or −1 for one that is spanned already."""
        return torch.where(self.energy > self.noise, self.yx.square().sum(0) / self.energy, -1)

    def has_fetched(self, column: int) -> bool:
        return column in self._fetched

    def fetch(self, columns: Tensor) -> None:
        """Bring these columns' rows of the residual XᵀX up to date. Only they can be taken next."""
        rows, factor = self.xx[columns], self.factor[: self.rank]
        rows[torch.arange(len(columns), device=columns.device), columns] += self.ridge[columns]
        rows.addmm_(factor[:, columns].T, factor, alpha=-1)
        self._fetched, self._fetched_at = dict(zip(columns.tolist(), rows, strict=True)), self.rank

    def take(self, column: int) -> float:
        """Regress a fetched column out of all the others, and return its gain."""
        energy = float(self.energy[column])
        if energy <= float(self.noise[column]):
            return 0.0
        recent, scale = self.factor[self._fetched_at : self.rank], energy**-0.5
        row = self.factor[self.rank]
        torch.addmv(self._fetched[column], recent.T, recent[:, column], beta=scale, alpha=-scale, out=row)
        explained = self.yx[:, column] * scale
        self.yx.addr_(explained, row, alpha=-1)
        self.energy.addcmul_(row, row, value=-1)
        self.rank += 1
        return float(explained @ explained)


def _pick_columns(residual: Residual, count: int, sign: int) -> list[tuple[int, float]]:
    steps: list[tuple[int, float]] = []
    taken = torch.zeros_like(residual.energy, dtype=torch.bool)
    for _ in range(count):
        gains = residual.gains().mul_(sign).masked_fill_(taken, -torch.inf)
        best = int(gains.argmax())
        if not residual.has_fetched(best):
            gains[best] = torch.inf  # So that a tie cannot push it off the shortlist.
            residual.fetch(gains.topk(min(_SHORTLIST, len(gains))).indices)
        taken[best] = True
        steps.append((best, residual.take(best)))
    return steps


def _pick_groups(residual: Residual, members: tuple[Tensor, ...], count: int, sign: int) -> list[tuple[int, float]]:
    steps: list[tuple[int, float]] = []
    batches = [_EqualGroups(residual, members, size) for size in set(map(len, members))]
    gains = residual.energy.new_empty(len(members))
    for _ in range(count):
        gains.fill_(-torch.inf)
        for batch in batches:
            gains[batch.names] = sign * batch.gains(residual)
        best, rank = int(gains.argmax()), residual.rank
        residual.fetch(members[best])
        steps.append((best, sum(map(residual.take, members[best].tolist()))))
        for batch in batches:
            batch.advance(best, residual.factor[rank : residual.rank])
    return steps


class _EqualGroups:
    """The groups of one size that are still free, with their diagonal blocks of the residual XᵀX."""

    def __init__(self, residual: Residual, members: tuple[Tensor, ...], size: int) -> None:
        names = [name for name, columns in enumerate(members) if len(columns) == size]
        self.names = torch.tensor(names, device=residual.xx.device)
        self.columns = torch.stack([members[name] for name in names])
        self.blocks = residual.xx[self.columns.unsqueeze(2), self.columns.unsqueeze(1)]
        self.blocks.diagonal(dim1=1, dim2=2).add_(residual.ridge[self.columns])

    def gains(self, residual: Residual) -> Tensor:
        # In units of each column's rounding noise, a direction is real if its energy is above one.
        noise = residual.noise[self.columns]
        scale = torch.where(noise > 0, noise.rsqrt(), 0).unsqueeze(2)
        blocks, xy = self.blocks * scale * scale.mT, residual.yx.T[self.columns] * scale
        root, failed = torch.linalg.cholesky_ex(blocks)
        gains = torch.linalg.solve_triangular(root, xy, upper=False).square().sum((1, 2))
        singular = (failed > 0) | (root.diagonal(dim1=1, dim2=2) <= 1).any(1)
        values, vectors = torch.linalg.eigh(blocks[singular])
        along = (vectors.mT @ xy[singular]).square().sum(2)
        gains[singular] = torch.where(values > 1, along / values, 0).sum(1)
        return gains

    def advance(self, taken: int, factor_rows: Tensor) -> None:
        free = self.names != taken
        self.names, self.columns, self.blocks = self.names[free], self.columns[free], self.blocks[free]
        rows = factor_rows.T[self.columns]
        self.blocks.baddbmm_(rows, rows.mT, alpha=-1)
