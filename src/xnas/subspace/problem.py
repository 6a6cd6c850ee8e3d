"""A streamed regression problem, kept in the smaller of two forms: its rows or its moments."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from xnas.subspace.extension import Extension, unit_scale
from xnas.subspace.moments import Moments
from xnas.subspace.rows import Affine


class Products(NamedTuple):
    """The products of [A X] and Y. If there is a `basis`, X is in its coordinates, except in `mean_x`."""

    xx: Tensor
    xy: Tensor
    yy: Tensor
    mean_x: Tensor
    mean_y: Tensor
    given: int
    basis: Tensor | None

    def restore(self, weights: Tensor, start: int = 0) -> Tensor:
        """Weights whose rows from `start` on belong to X, in X's own coordinates."""
        return weights if self.basis is None else torch.cat([weights[:start], self.basis @ weights[start:]])

    def standard(self, fit: Extension) -> Extension:
        """The fit in X's own coordinates, with components of unit length and fixed sign."""
        encoder = self.restore(fit.encoder)
        scale = unit_scale(encoder)
        decoder, x_on_given = fit.decoder * scale.unsqueeze(1), self.restore(fit.x_on_given.T).T
        return Extension(fit.eigenvalues, encoder / scale, decoder, x_on_given, fit.y_on_given)

    def predictor(self, weights: Tensor) -> Affine:
        return Affine(weights, self.mean_y - self.mean_x @ weights)


class Problem:
    """Rows of [A X] and Y. While they are far fewer than X's columns, they are kept instead of XᵀX."""

    def __init__(self, given: int, features: int) -> None:
        self.given, self.features, self.count = given, features, 0
        self._moments = Moments()
        self._held: list[tuple[Tensor, Tensor]] = []

    def is_wide(self, more: int = 0) -> bool:
        return 2 * (self.count + more) <= self.features

    def update(self, x: Tensor, y: Tensor) -> None:
        self.count += len(x)
        if self.is_wide():
            self._held.append((x.clone(), y.clone()))
            return
        while self._held:
            self._moments.update(*self._held.pop(0))
        self._moments.update(x, y)

    def move_targets(self, move: Callable[[Tensor], Tensor]) -> None:
        """See `Moments.move_targets`."""
        self._held = [(x, move(y)) for x, y in self._held]
        if self._moments.count:
            self._moments.move_targets(move)

    def products(self, centred: bool, reduced: bool = True) -> Products:
        """With `reduced`, wide X is turned into the span of its rows, which changes no least-squares fit."""
        moments, basis = self._moments, None
        if not self._held:
            mean_x = moments.mean_x
        else:
            x, y = (torch.cat(part) for part in zip(*self._held, strict=True))
            mean_x = x.mean(0)
            if reduced:
                # Differences from the first row span the centred rows, and lose no digits to a large mean.
                wide = (x - x[0] if centred else x)[:, self.given :]
                basis = _row_space(wide)
                x = torch.cat([x[:, : self.given], wide @ basis], 1)
            moments = Moments().update(x, y)
        products = moments.xx(centred), moments.xy(centred), moments.yy(centred)
        return Products(*products, mean_x * centred, moments.mean_y * centred, self.given, basis)


def _row_space(x: Tensor) -> Tensor:
    vectors, values, _ = torch.linalg.svd(x.T, full_matrices=False)
    rank = int((values > values[0] * x.shape[1] * torch.finfo(x.dtype).eps).sum())
    return vectors[:, : max(rank, 1)]
