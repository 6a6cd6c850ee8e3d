"""Temperature scaling: the one factor that turns class scores into honest probabilities."""

import math
from collections.abc import Iterable

from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

type Head = tuple[Tensor, Tensor]
"""`(features, classes)` weights and `(classes,)` intercepts."""


def calibrate(scores: Tensor, labels: Tensor) -> tuple[float, float]:
    """The factor for `scores` with the least log loss on images that were not fitted, and that loss.

    As in Platt's method the labels are softened by half a pseudo-count, so that a handful of correct answers
    cannot claim certainty.
    """

    def loss(log_factor: float) -> float:
        scaled = scores * math.exp(log_factor)
        return float(functional.cross_entropy(scaled, labels, label_smoothing=0.5 / (len(labels) + 1)))

    best = minimize_scalar(loss, bounds=(-5, 6), method="bounded", options={"xatol": 1e-2})
    return math.exp(best.x), best.fun


def best_calibrated(scores: Iterable[Tensor], labels: Tensor) -> tuple[int, float]:
    """Which head's scores have the least log loss once they are calibrated, and their factor."""
    trials = [calibrate(each, labels) for each in scores]
    best = min(range(len(trials)), key=lambda index: trials[index][1])
    return best, trials[best][0]
