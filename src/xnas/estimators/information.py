"""Discriminant Information of tables: `di`, `diloss`, Lemma 1's bounds, and selection of features."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from sklearn.feature_selection import SelectorMixin
from torch import Tensor

from xnas.errors import DataError
from xnas.estimators.inputs import (
    as_data_errors,
    check_choice,
    check_columns,
    check_non_negative,
    check_whole,
    read_groups,
)
from xnas.estimators.streaming import Solved, Streaming
from xnas.estimators.tabular import ERCA, RCA
from xnas.subspace.extension import di_bounds
from xnas.subspace.moments import Moments
from xnas.subspace.problem import Problem
from xnas.subspace.selection import backward_selection, deletion_losses, forward_selection
from xnas.subspace.whitening import shortest_whitener


class DISelector(SelectorMixin, Streaming):
    """Greedy feature selection by Discriminant Information, the part of ‖y‖² that a ridge fit explains.

    One pass gathers the moments, and every step is then a closed-form update: nothing is fitted again.

    Parameters
    ----------
    n_features_to_select : int, float or None
        How many columns (or groups) stay, or which share. None is half, or whatever `threshold` leaves.
    direction : "forward" or "backward"
        Add the largest gain each step, or delete the least DiLOSS.
    groups : (n_features,) labels or None
        Columns with the same label come and go together.
    threshold : float or None
        Stop at the first gain below it, or the first DiLOSS that reaches it (Eq. 45 of the XNAS paper).
    normalize, target_ridge : bool, float
        Whiten the targets by (YᵀY + target_ridge·I)^-½ first (Eq. 46), so that their units do not matter.
    ridge, fit_intercept, targets
        As in `RCA`.

    Attributes
    ----------
    support_ : (n_features,) mask of the columns that stay
    order_ : the columns or groups as they were added, or deleted
    gains_ : the DI that each of those steps added, or cost
    di_ : the DI of the columns that stay
    """

    _reduces_wide_input = False

    support_ = Solved()
    order_ = Solved()
    gains_ = Solved()
    di_ = Solved()

    def __init__(
        self,
        n_features_to_select: float | None = None,
        *,
        direction: str = "forward",
        groups: Any = None,
        threshold: float | None = None,
        ridge: float = 0.0,
        normalize: bool = False,
        target_ridge: float = 0.0,
        fit_intercept: bool = True,
        targets: str = "auto",
    ) -> None:
        self.n_features_to_select = n_features_to_select
        self.direction = direction
        self.groups = groups
        self.threshold = threshold
        self.ridge = ridge
        self.normalize = normalize
        self.target_ridge = target_ridge
        self.fit_intercept = fit_intercept
        self.targets = targets

    def transform(self, X: Any) -> Any:
        """The columns that stay, in their original order."""
        support = self.support_
        if isinstance(X, Tensor):
            self._read_input(X, first=False)
            return X[:, torch.from_numpy(support).to(X.device)]
        with as_data_errors():
            return super().transform(X)

    def _get_support_mask(self) -> np.ndarray:
        return self.support_.copy()

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("direction", self.direction, "forward", "backward")
        check_choice("normalize", self.normalize, True, False)
        check_non_negative("target_ridge", self.target_ridge)
        if self.threshold is not None:
            check_non_negative("threshold", self.threshold)

    def _check_size(self, problem: Problem, rows: int, targets: int | None) -> None:
        super()._check_size(problem, rows, targets)
        self._count(len(read_groups(self.groups, problem.features)[0]))
        if self.normalize and targets:
            check_columns(targets, "targets", "Use fewer, or normalize=False.")

    def _count(self, candidates: int) -> int:
        """How many candidates stay, before the threshold has its say."""
        wanted = self.n_features_to_select
        if wanted is None and self.threshold is not None:
            return candidates if self.direction == "forward" else 0
        wanted = 0.5 if wanted is None else wanted
        if isinstance(wanted, Real) and not isinstance(wanted, Integral) and 0 < wanted <= 1:
            return max(int(wanted * candidates + 1e-9), 1)
        check_whole("n_features_to_select, unless it is a share up to 1.0,", wanted, 1)
        if wanted > candidates:
            raise DataError(
                f"n_features_to_select={wanted} is too many for {candidates} feature(s) or group(s). "
                f"Ask for at most {candidates}."
            )
        return int(wanted)

    def _also_add(self, x: Tensor, y: Tensor, first: bool) -> None:
        if first:
            self._target_moments = Moments()
        if self.normalize and self._target_form != "labels":
            self._target_moments.update(y.reshape(len(y), -1).double())

    def _weighted_products(self) -> tuple[Tensor, Tensor]:
        products, centred = self._products(), bool(self.fit_intercept)
        if not self.normalize:
            return products.xx, products.xy
        if self._target_form == "labels":
            # Indicators of different classes never overlap, so their means alone give the cross terms.
            yy = (-self._problem.count * products.mean_y.outer(products.mean_y)).diagonal_scatter(products.yy)
        elif self._target_moments.count == self._problem.count:
            yy = self._target_moments.xx(centred)
        else:
            raise DataError("normalize was switched on between batches. Call fit to start again.")
        return products.xx, products.xy @ shortest_whitener(yy, float(self.target_ridge))

    def _solve(self) -> dict[str, Any]:
        (xx, xy), ridge, forward = self._weighted_products(), float(self.ridge), self.direction == "forward"
        names, groups = read_groups(self.groups, len(xx), xx.device)
        count = self._count(len(names))
        if forward:
            order, gains = forward_selection(xx, xy, count, ridge, groups)
        else:
            order, gains = backward_selection(xx, xy, len(names) - count, ridge, groups)
        if self.threshold is not None:
            steps = int((gains >= self.threshold if forward else gains < self.threshold).cumprod(0).sum())
            order, gains = order[:steps], gains[:steps]
        stays = torch.full((len(names),), not forward, device=xx.device).index_fill_(0, order, forward)
        support = stays if groups is None else stays[groups]
        return {
            "support": support.cpu().numpy(),
            "order": names[order.cpu().numpy()],
            "gains": gains,
            "di": gains.sum() if forward else _di(xx[support][:, support], xy[support], ridge),
        }


def di(
    X: Any,
    y: Any,
    ridge: float = 0.0,
    *,
    normalize: bool = False,
    target_ridge: float = 0.0,
    fit_intercept: bool = False,
    targets: str = "auto",
) -> float:
    """Discriminant Information: ‖y‖² less the error of the ridge fit on X, its penalty included.

    The settings are those of `DISelector`, except that nothing is centred unless `fit_intercept` is set.
    """
    selector = DISelector(
        ridge=ridge,
        normalize=normalize,
        target_ridge=target_ridge,
        fit_intercept=fit_intercept,
        targets=targets,
    )
    selector._reduces_wide_input = True
    return float(_di(*selector.partial_fit(X, y)._weighted_products(), float(ridge)))


def diloss(
    X: Any,
    y: Any,
    ridge: float = 0.0,
    *,
    groups: Any = None,
    normalize: bool = False,
    target_ridge: float = 0.0,
    fit_intercept: bool = False,
    targets: str = "auto",
) -> Any:
    """The `di` lost by deleting each column alone, or each group in the order of the sorted labels."""
    selector = DISelector(
        ridge=ridge,
        normalize=normalize,
        target_ridge=target_ridge,
        fit_intercept=fit_intercept,
        targets=targets,
    )
    xx, xy = selector.partial_fit(X, y)._weighted_products()
    return selector._kind.export(deletion_losses(xx, xy, float(ridge), read_groups(groups, len(xx), xx.device)[1]))


def lse_bounds(
    X: Any,
    y: Any,
    n_components: int,
    A: Any = None,
    *,
    ridge: float = 0.0,
    fit_intercept: bool = False,
    targets: str = "auto",
) -> tuple[float, float]:
    """The least and the greatest error of a fit on `n_components` independent components of X (Lemma 1).

    With `A`, the components join those given features. `RCA` and `ERCA` reach the lower bound.
    """
    check_whole("n_components", n_components, 1)
    model = (RCA if A is None else ERCA)(ridge=ridge, fit_intercept=fit_intercept, targets=targets)
    model._reduces_wide_input = ridge == 0  # Under a ridge, components outside the span of the rows count too.
    products = model._add(X, y, A, None)._products()
    model.set_params(n_components=n_components)._rank({"n_features": model._problem.features})
    least, most = di_bounds(products.xx, products.xy, products.given, n_components, float(ridge))
    return max(float(products.yy.sum() - most), 0.0), max(float(products.yy.sum() - least), 0.0)


def _di(xx: Tensor, xy: Tensor, ridge: float) -> Tensor:
    return (shortest_whitener(xx, ridge).T @ xy).square().sum()
