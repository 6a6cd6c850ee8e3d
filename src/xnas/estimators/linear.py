"""The methods of the linear estimators, whether their rows are samples or patches."""

from typing import Any, Self

import torch
from sklearn.base import TransformerMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from xnas.errors import DataError
from xnas.estimators.inputs import ArrayKind, as_data_errors, check_whole
from xnas.estimators.streaming import Solved, Streaming
from xnas.estimators.targets import best_labels, to_numpy
from xnas.subspace.extension import Extension, erca
from xnas.subspace.problem import Problem, Products
from xnas.subspace.rows import Affine
from xnas.subspace.whitening import shortest_least_squares


def _may_have_labels(estimator: Streaming) -> bool:
    return hasattr(estimator, "classes_") or estimator.targets == "labels"


class Linear(Streaming):
    """Least squares at full rank."""

    coef_ = Solved()
    intercept_ = Solved()
    di_ = Solved()
    lse_ = Solved()
    ndi_ = Solved()

    def predict(self, X: Any) -> Any:
        """Values shaped like `y`, or class labels. With no `y` in the fit, the reconstruction of X."""
        return self._predict(X, None)

    @available_if(_may_have_labels)
    def decision_function(self, X: Any) -> Any:
        """A score for each class; with two classes, the second's lead over the first."""
        return self._decide(X, None)

    def score(self, X: Any, y: Any = None) -> float:
        """Accuracy for labels, R² for values, and the share of X's variance after a fit with no `y`."""
        return self._score(X, y, None)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if self.targets == "labels":
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags(poor_score=True)
        elif self.targets == "values":
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def _solve(self) -> dict[str, Any]:
        products = self._products()
        weights = shortest_least_squares(products.xx, products.xy, float(self.ridge))
        return self._describe(products, weights)

    def _describe(self, products: Products, weights: Tensor) -> dict[str, Any]:
        di, energy = (weights * products.xy).sum(), products.yy.sum()
        predictor = products.predictor(products.restore(weights, products.given))
        one = 0 if self._target_axes == 1 and self._target_form != "labels" else slice(None)
        return {
            "predictor": predictor,
            "coef": self._shape_weights(predictor.weights[products.given :])[one],
            "given_coef": self._shape_weights(predictor.weights[: products.given])[one],
            "intercept": predictor.bias[one],
            "di": di,
            "lse": (energy - di).clamp(min=0),
            "ndi": normalised(di, energy),
        }

    def _shape_weights(self, weights: Tensor) -> Tensor:
        """`(inputs, outputs)` weights as users see them."""
        return weights.T

    def _apply(self, step: Affine, inputs: list[Tensor], kind: ArrayKind) -> Tensor:
        return step(inputs, self._axes, kind.dtype)

    def _outputs(self, X: Any, A: Any) -> tuple[Tensor, ArrayKind]:
        inputs = self._read(X, A, first=False, needs_given=self._needs_given)
        kind = ArrayKind.of(X, inputs[-1])
        return self._apply(self._solution["predictor"], inputs, kind), kind

    def _predict(self, X: Any, A: Any) -> Any:
        outputs, kind = self._outputs(X, A)
        if self._target_form == "labels":
            return best_labels(outputs, self.classes_, kind)
        return kind.export(outputs.squeeze(-1) if outputs.dim() > self._target_axes else outputs)

    def _decide(self, X: Any, A: Any) -> Any:
        scores, kind = self._outputs(X, A)
        return kind.export(scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores)

    def _score(self, X: Any, y: Any, A: Any) -> float:
        predicted = to_numpy(self._predict(X, A))
        own = self._target_form == "absent"
        if y is None and not own:
            raise DataError("score needs the targets. Pass y.")
        wanted = to_numpy(self._wanted(X, None if own else y))
        with as_data_errors():
            if self._target_form == "labels":
                return float(accuracy_score(wanted, predicted))
            if self._axes > 1 and self._target_axes >= self._axes:
                width = predicted.shape[-1] if predicted.ndim > self._axes else 1
                wanted, predicted = wanted.reshape(-1, width), predicted.reshape(-1, width)
            return float(r2_score(wanted, predicted, multioutput="variance_weighted" if own else "uniform_average"))

    def _wanted(self, X: Any, y: Any) -> Any:
        """What a perfect `predict` would return."""
        return X if y is None else y


class LowRank(TransformerMixin, Linear):
    """Least squares through `n_components` components."""

    n_components: int | None
    _needs_y = False
    _analyse = staticmethod(erca)

    eigenvalues_ = Solved()
    components_ = Solved()
    decoder_ = Solved()
    n_components_ = Solved()

    def transform(self, X: Any) -> Any:
        """The components, along the last axis."""
        return self._transform(X, None)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.n_components is not None:
            check_whole("n_components", self.n_components, 1)

    def _check_size(self, problem: Problem, rows: int, targets: int | None) -> None:
        super()._check_size(problem, rows, targets)
        self._rank(self._rank_limits(problem, targets))

    def _rank_limits(self, problem: Problem, targets: int | None) -> dict[str, int]:
        return {"n_features": problem.features} | ({} if targets is None else {"n_targets": targets})

    def _rank(self, limits: dict[str, int]) -> int:
        cause = min(limits, key=limits.__getitem__)
        if self.n_components is not None and self.n_components > limits[cause]:
            raise DataError(
                f"n_components={self.n_components} is too many for {cause}={limits[cause]}. "
                f"Ask for at most {limits[cause]}."
            )
        return int(self.n_components or limits[cause])

    def _extend(self, products: Products) -> Extension:
        # Centred class indicators sum to zero, so by default the last, empty, component is left out.
        empty = self._target_form == "labels" and self.fit_intercept and self.n_components is None
        limits = self._rank_limits(self._problem, max(len(products.yy) - empty, 1))
        rank = self._rank(limits | {"n_samples": self._problem.count})
        return self._analyse(products.xx, products.xy, products.given, rank, float(self.ridge))

    def _solve(self) -> dict[str, Any]:
        products = self._products()
        fit = self._extend(products)
        return self._describe(products, fit.weights()) | self._describe_components(products, products.standard(fit))

    def _describe_components(self, products: Products, fit: Extension) -> dict[str, Any]:
        joined = fit.joined_encoder()
        return {
            "encoder": Affine(fit.encoder, -products.mean_x[products.given :] @ fit.encoder),
            "residual_encoder": Affine(joined, -products.mean_x @ joined),
            "eigenvalues": fit.eigenvalues,
            "components": self._shape_weights(fit.encoder),
            "decoder": fit.decoder.T,
            "n_components": len(fit.eigenvalues),
        }

    def _transform(self, X: Any, A: Any) -> Any:
        inputs = self._read(X, A, first=False, needs_given=False)
        kind = ArrayKind.of(X, inputs[-1])
        encoder = self._solution["encoder" if A is None else "residual_encoder"]
        return kind.export(self._apply(encoder, inputs, kind))


class Extended(Linear):
    """The same methods with the extra argument `A`: features that are given already."""

    _needs_given = True

    given_coef_ = Solved()

    def fit(self, X: Any, y: Any = None, A: Any = None) -> Self:
        """Fit from scratch."""
        return self._fit(X, y, A)

    def partial_fit(self, X: Any, y: Any = None, A: Any = None, classes: Any = None) -> Self:  # type: ignore[override]
        """Add a batch. The result equals `fit` on all batches."""
        return self._add(X, y, A, classes)

    def predict(self, X: Any, A: Any = None) -> Any:
        """The prediction from A and X together."""
        return self._predict(X, A)

    @available_if(_may_have_labels)
    def decision_function(self, X: Any, A: Any = None) -> Any:
        """A score for each class; with two classes, the second's lead over the first."""
        return self._decide(X, A)

    def score(self, X: Any, y: Any = None, A: Any = None) -> float:
        """Accuracy for labels, and R² for values."""
        return self._score(X, y, A)


class ExtendedLowRank(Extended, LowRank):
    """Components of X beside A."""

    def transform(self, X: Any, A: Any = None) -> Any:
        """The components of Res(X|A). Without `A`, those of X itself, which beside A span the same space."""
        return self._transform(X, A)

    def fit_transform(self, X: Any, y: Any = None, A: Any = None) -> Any:
        """Fit, and return the components of Res(X|A)."""
        return self.fit(X, y, A).transform(X, A)


def normalised(di: Tensor, energy: Tensor) -> Tensor:
    """NDI = DI / ‖target‖². A target with no energy leaves nothing unexplained."""
    return torch.where(energy > 0, di / energy, 1).clamp(max=1)
