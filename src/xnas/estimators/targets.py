"""Targets, values or class labels, as columns to regress on; and predictions back from those columns."""

import warnings
from typing import Any

import numpy as np
import torch
from sklearn.utils import column_or_1d
from torch import Tensor

from xnas.errors import DataError
from xnas.estimators.inputs import ArrayKind, as_data_errors, check_columns, read_array
from xnas.subspace.problem import Problem


def to_numpy(data: Any) -> np.ndarray:
    if isinstance(data, Tensor):
        data = data.detach().cpu()
        return (data.double() if data.is_floating_point() else data).numpy()
    with as_data_errors():
        array = np.asarray(data)
        return np.asarray(array.tolist()) if array.dtype == object else array


def read_targets(y: Any, kind: str, classes: Any = None) -> tuple[Tensor, np.ndarray | None]:
    """Values and None, or each sample's place among the sorted classes and those classes.

    Under "auto", one axis of anything but floats holds labels, as does any `y` that comes with `classes`.
    """
    if kind == "auto" and classes is None:
        y = y if isinstance(y, Tensor) else to_numpy(y)
        floats = y.is_floating_point() if isinstance(y, Tensor) else y.dtype.kind in "fc"
        kind = "values" if floats or y.ndim != 1 else kind
    if kind == "values":
        return read_array(y, "y"), None
    labels = to_numpy(y)
    if labels.shape[1:] == (1,):
        labels = column_or_1d(labels, warn=True)
    if labels.ndim != 1:
        raise DataError(f"Class labels must have one axis, but y has shape {labels.shape}. Pass one each.")
    if labels.dtype == object or _has_missing(labels):
        raise DataError("y contains NaN or missing labels. Drop those samples first.")
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise DataError("Unknown label type: y is continuous. Pass targets='values' to regress on it.")
    names = np.unique(labels if classes is None else np.concatenate([labels, to_numpy(classes)]))
    check_columns(len(names), "classes", "If y holds quantities, pass targets='values'.")
    if kind == "auto" and classes is None and labels.dtype.kind in "iu" and len(names) > max(20, len(labels) / 2):
        warnings.warn(
            f"y is read as {len(names)} classes because it holds integers. "
            "Pass targets='values' for quantities, or targets='labels' to confirm.",
            stacklevel=2,
        )
    return torch.from_numpy(np.searchsorted(names, labels)), names


def _has_missing(labels: np.ndarray) -> bool:
    if labels.dtype.kind == "f":
        return not np.isfinite(labels).all()
    # Among strings, NumPy spells a NaN out.
    return labels.dtype.kind == "U" and bool((labels == "nan").any())


def one_hot(places: Tensor, classes: np.ndarray) -> Tensor:
    """`(rows, 1)` places among the classes as `(rows, classes)` indicators."""
    return (places == torch.arange(len(classes), device=places.device)).double()


def admit_classes(problem: Problem, known: np.ndarray, names: np.ndarray) -> np.ndarray:
    """All classes so far. One that is new gets a target column that was zero until now."""
    if (known.dtype.kind in "US") != (names.dtype.kind in "US"):
        raise DataError("y mixes strings and numbers across batches. Use one kind of label.")
    classes = np.union1d(known, names)
    check_columns(len(classes), "classes", "If y holds quantities, pass targets='values'.")
    places = torch.from_numpy(np.searchsorted(classes, known))

    def widen(old: Tensor) -> Tensor:
        return old.new_zeros(*old.shape[:-1], len(classes)).index_copy_(-1, places.to(old.device), old)

    if len(classes) > len(known):
        problem.move_targets(widen)
    return classes


def best_labels(scores: Tensor, classes: np.ndarray, kind: ArrayKind) -> Any:
    """The class with the highest score; a tensor if tensors came in and the labels are numbers."""
    if kind.tensor and classes.dtype.kind in "biuf":
        return torch.tensor(classes, device=scores.device)[scores.argmax(-1)]
    return classes[scores.argmax(-1).cpu().numpy()]
