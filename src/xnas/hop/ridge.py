"""Standardised features, and the ridge regression by which hops are fitted and compared."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from xnas.subspace.selection import forward_selection


class Standardiser(NamedTuple):
    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> Standardiser:
        mean = features.mean(0)
        variance = torch.stack([(part - mean).square_().sum(0) for part in features.split(64)]).sum(0) / len(features)
        return cls(mean, (variance + 1e-3 * variance.mean() + 1e-12).rsqrt())

    def apply(self, features: Tensor) -> Tensor:
        """In place."""
        return features.sub_(self.mean).mul_(self.scale)


def usual_ridge(samples: int) -> float:
    """For the correlation of standardised features."""
    return 0.03 * max(0.5, math.sqrt(50_000 / samples))


def most_telling(features: Tensor, targets: Tensor, count: int) -> Tensor:
    """The `count` columns that forward selection picks by their DI, in rising order."""
    if count >= features.shape[1]:
        return torch.arange(features.shape[1], device=features.device)
    x = Standardiser.fit(features).apply(features.clone())
    return forward_selection(x.T @ x, x.T @ targets, count, usual_ridge(len(x)) * len(x)).order.sort().values


class Ridge(NamedTuple):
    weights: Tensor
    intercept: Tensor

    @classmethod
    def fit(cls, features: Tensor, targets: Tensor, ridge: float) -> Ridge:
        standard = Standardiser.fit(features)
        x = standard.apply(features.clone())
        gram = x.T @ x
        gram.diagonal().add_(ridge * len(x))
        weights = standard.scale.unsqueeze(1) * torch.cholesky_solve(x.T @ targets, torch.linalg.cholesky(gram))
        return cls(weights, targets.mean(0) - standard.mean @ weights)

    def scores(self, features: Tensor) -> Tensor:
        return torch.addmm(self.intercept, features, self.weights)
