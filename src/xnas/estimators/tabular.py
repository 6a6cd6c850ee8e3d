"""Component analyses of tables: RCA, and its extensions beside given features."""

from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin

from xnas.errors import DataError
from xnas.estimators.inputs import ArrayKind, read_table
from xnas.estimators.linear import Extended, ExtendedLowRank, LowRank
from xnas.subspace.extension import epca
from xnas.subspace.problem import Problem
from xnas.subspace.rows import Affine
from xnas.subspace.whitening import shortest_least_squares


class _TabularComponents(ClassNamePrefixFeaturesOutMixin, LowRank):
    def __init__(
        self,
        n_components: int | None = None,
        *,
        ridge: float = 0.0,
        fit_intercept: bool = True,
        targets: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.ridge = ridge
        self.fit_intercept = fit_intercept
        self.targets = targets

    @property
    def _n_features_out(self) -> int:
        return self.n_components_


class RCA(_TabularComponents):
    """Regression Component Analysis: the few components of X that predict the most of y.

    It is reduced-rank ridge regression. With no `y` it is PCA, and with every component it is least squares.
    A fit of n samples and d features takes O(nd·min(n, d)) time and O(d·min(n, d)) memory.

    Parameters
    ----------
    n_components : int or None
        At most the least of features, targets and samples. None keeps all.
    ridge : float
        The penalty on the squared weights, like `Ridge`'s `alpha`.
    fit_intercept : bool
        Centre X and y. The XNAS paper does not.
    targets : "auto", "values" or "labels"
        "auto" reads a 1-D `y` of integers, booleans or strings as class labels, and all else as values.

    Attributes
    ----------
    components_ : (n_components, n_features), rows of unit length
    eigenvalues_ : (n_components,), the DI that each component carries
    decoder_ : (n_targets, n_components)
    coef_, intercept_ : as in `LinearRegression`
    di_, lse_, ndi_ : the explained and the unexplained part of ‖y‖², and the explained share
    """

    def inverse_transform(self, X: Any) -> Any:
        """The least-squares estimate of the features from their components."""
        encoder = self._solution["encoder"].weights
        codes = read_table(X, "X")
        if codes.shape[1] != encoder.shape[1]:
            raise DataError(f"X has {codes.shape[1]} columns. Pass the {encoder.shape[1]} components.")
        products = self._products()
        encoder = encoder if products.basis is None else products.basis.project(encoder)
        cross = encoder.T @ products.xx
        loadings = products.restore(shortest_least_squares(cross @ encoder, cross).T).T
        kind = ArrayKind.of(X, codes)
        return kind.export(self._apply(Affine(loadings, products.mean_x), [codes], kind))


class ERCA(ExtendedLowRank, _TabularComponents):
    """Extended RCA: the components of X that, beside the given features A, predict the most of y.

    Call `fit(X, y, A)` and `predict(X, A)`. Parameters and attributes are those of `RCA`; `given_coef_` holds
    the weights on A, and `eigenvalues_` the DI that each component adds to A's.
    """

    _needs_y = True


class EPCA(ExtendedLowRank, _TabularComponents):
    """Extended PCA: the principal components of what the given features A leave of X.

    Call `fit(X, A=A)`. A `y` has no say in the components, but `predict(X, A)` then estimates it, not X.
    Parameters and attributes are those of `ERCA`; `eigenvalues_` holds the energy of each component.
    """

    _analyse = staticmethod(epca)

    def _rank_limits(self, problem: Problem, targets: int | None) -> dict[str, int]:
        return super()._rank_limits(problem, None)


class ExtendedLeastSquares(Extended):
    """Least squares on X and the given features A together: `ERCA` with no limit on the rank."""

    def __init__(self, *, ridge: float = 0.0, fit_intercept: bool = True, targets: str = "auto") -> None:
        self.ridge = ridge
        self.fit_intercept = fit_intercept
        self.targets = targets
