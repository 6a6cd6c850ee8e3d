"""The paper's pipeline: a max-pooled tree, cross-entropy ranking, LAG and a least-squares classifier.

Chen, Rouhsedaghat, You, Rao and Kuo, "PixelHop++", 2020.
"""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from xnas.hop.budget import Budget
from xnas.hop.calibration import Head, best_calibrated
from xnas.hop.network import HopStack, PixelHopNet, count_parameters, take_columns
from xnas.hop.training_set import Features, TrainingSet
from xnas.hop.tree import grow_tree, max_pooling_layouts
from xnas.subspace.moments import Moments
from xnas.subspace.regression import least_squares

_KERNEL_SIZE = 5
_KERNEL_SHARE = 0.3
_MOST_KERNELS = 2048
# A LAG unit is solved from a square matrix of features, which at this size takes 0.4 GiB.
_MOST_FEATURES = 10_240
_DROP_SHARE = 0.1
# Larger maps give too many and too local features, so they only feed the next hop.
_LARGEST_MAP = 256
_SAMPLE = 8000
_BINS = 16
_LAG_SHARPNESS = 10.0
_RIDGES = (0.01, 0.05, 0.25, 1.25)
_CLASSIFIER_SAMPLE, _UNSEEN_FOR_AN_OUTPUT = 20_000, 30


def fit_paper(
    data: TrainingSet, max_params: int | None, threshold: float, n_selected: int | None, clusters: int
) -> tuple[PixelHopNet, list[Tensor]]:
    """The network and its tree's energies. At most `n_selected` features of each hop are used."""
    layouts = max_pooling_layouts(data.images.shape, _KERNEL_SIZE, None)
    budget = Budget(max_params, data, layouts)
    widths = budget.widths(_KERNEL_SHARE, _MOST_KERNELS)
    stack, energies = grow_tree(data.images, data.fitted, layouts, widths, threshold, _DROP_SHARE * threshold)
    columns = _rank_features(stack, data, min(_MOST_FEATURES, budget.features(count_parameters(stack))), n_selected)
    selected = torch.cat(columns)

    def features(rows: np.ndarray) -> Tensor:
        return data.images.map(lambda images: take_columns(stack(images), selected), rows, stack.batch_size)

    sizes = [len(chosen) for chosen in columns]
    heads = _fit_heads(features, sizes, data, data.fitted, clusters, _RIDGES)
    best, factor = len(heads) - 1, 1.0
    if len(data.held_out):
        x, labels = features(data.held_out), data.labels_of(data.held_out)
        best, factor = best_calibrated((x @ weights + intercept for weights, intercept in heads), labels)
    weights, intercept = heads[best]
    if data.is_scarce:
        [(weights, intercept)] = _fit_heads(features, sizes, data, data.rows, clusters, [_RIDGES[best]])
    return PixelHopNet.of(stack, selected, factor * weights, factor * intercept), energies


def cross_entropy(bins: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each column of `(samples, features)` bin numbers, the mean of −log p(class | bin)."""
    losses = []
    for part in bins.split(256, 1):
        cells = (torch.arange(part.shape[1], device=part.device) * _BINS + part) * classes + labels[:, None]
        counts = cells.flatten().bincount(minlength=part.shape[1] * _BINS * classes).view(-1, _BINS, classes)
        losses.append(-torch.xlogy(counts, counts / counts.sum(2, keepdim=True).clamp(min=1)).sum((1, 2)))
    return torch.cat(losses) / len(labels)


def lag_targets(features: Tensor, labels: Tensor, centres: Tensor) -> Tensor:
    """Each sample's soft membership of the `(classes, clusters, features)` centres of its own class."""
    classes, clusters, _ = centres.shape
    own = torch.arange(len(labels), device=labels.device), labels
    distances = torch.cdist(features, centres.flatten(0, 1)).view(-1, classes, clusters)[own].clamp(min=1e-12)
    targets = features.new_zeros(len(labels), classes, clusters)
    targets[own] = (-_LAG_SHARPNESS * distances / distances.amin(1, keepdim=True)).softmax(1)
    return targets.flatten(1)


def _rank_features(stack: HopStack, data: TrainingSet, total: int, n_selected: int | None) -> list[Tensor]:
    """For each hop that gets a share of the `total`, its columns with the lowest cross-entropy."""
    everything = torch.arange(stack.n_features, device=data.images.device)
    blocks = everything.split([hop.n_features for hop in stack.hops])
    candidates = [
        columns
        for hop, columns in zip(stack.hops, blocks, strict=True)
        if math.prod(hop.output_shape[1:]) <= _LARGEST_MAP or hop is stack.hops[-1]
    ]
    skipped = int(candidates[0][0])
    rows = data.fitted[: max(100, min(_SAMPLE, 200_000_000 // (stack.n_features - skipped)))]
    first = data.images.map(lambda images: stack(images)[:, skipped:], rows[: len(rows) // 16 + 16], stack.batch_size)
    mean, deviation = first.mean(0), first.std(0, correction=0) + 1e-12

    def quantise(images: Tensor) -> Tensor:
        # Equal bins that span three deviations on either side of the mean.
        positions = (stack(images)[:, skipped:] - mean) * (_BINS / 6 / deviation) + _BINS / 2
        return positions.clamp_(0, _BINS - 1).byte()

    losses = cross_entropy(data.images.map(quantise, rows, stack.batch_size), data.labels_of(rows), data.classes)
    chosen: list[Tensor] = []
    # Hops share the total equally. Late ones have small maps, and leave what they cannot use.
    for waiting, columns in reversed(list(enumerate(candidates, 1))):
        count = min(len(columns), total // waiting, n_selected or total)
        total -= count
        if count:
            chosen.append(columns[losses[columns - skipped].topk(count, largest=False).indices.sort().values])
    return chosen[::-1]


def _fit_heads(
    features: Features,
    sizes: list[int],
    data: TrainingSet,
    rows: np.ndarray,
    clusters: int,
    ridges: Sequence[float],
) -> list[Head]:
    """For each ridge: a LAG unit on each hop and least squares on their outputs, as one linear map."""
    centres = _class_centres(features, sizes, data, rows, clusters) if clusters > 1 else None
    units, outputs = [Moments() for _ in sizes], [Moments() for _ in ridges]

    def observe(x: Tensor, y: Tensor) -> None:
        for hop, part in enumerate(x.split(sizes, 1)):
            units[hop].update(part, y if centres is None else lag_targets(part, y.argmax(1), centres[hop]))

    def solved() -> list[Tensor]:
        return [torch.block_diag(*(_ridge_regression(unit, ridge) for unit in units)) for ridge in ridges]

    # On their own training images, the units with the most features would seem better than they are.
    unseen = min(len(rows) // 6, _CLASSIFIER_SAMPLE)
    unseen *= unseen >= _UNSEEN_FOR_AN_OUTPUT * len(sizes) * data.classes * clusters
    for x, y in data.stream(features, rows[: len(rows) - unseen], "LAG"):
        observe(x, y)
    lags = solved()
    for x, y in data.stream(features, rows[-unseen:] if unseen else rows[:_CLASSIFIER_SAMPLE], "Classifier"):
        for output, lag in zip(outputs, lags, strict=True):
            output.update((x @ lag).double(), y.double())
        if unseen:
            observe(x, y)
    lags = solved() if unseen else lags
    heads = []
    for output, lag in zip(outputs, lags, strict=True):
        weights = least_squares(output.xx(), output.xy(), 1e-6 * output.count)
        heads.append((lag @ weights.float(), (output.mean_y - output.mean_x @ weights).float()))
    return heads


def _ridge_regression(moments: Moments, ridge: float) -> Tensor:
    xx = moments.xx()
    xx.diagonal().add_(ridge * (xx.diagonal() + 1e-3 * xx.diagonal().mean()) + 1e-12)
    return torch.cholesky_solve(moments.xy(), torch.linalg.cholesky(xx))


def _class_centres(
    features: Features, sizes: list[int], data: TrainingSet, rows: np.ndarray, clusters: int
) -> list[Tensor]:
    """For each hop, `(classes, clusters, features)` from k-means within each class."""
    centres: list[list[Tensor]] = [[] for _ in sizes]
    labels = data.labels[rows]
    for label in range(data.classes):
        members = rows[labels == label][: _SAMPLE // 8]
        # A class with fewer images than clusters repeats them, and some of its centres coincide.
        x = features(np.resize(members, max(len(members), clusters)))
        for found, part in zip(centres, x.split(sizes, 1), strict=True):
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                means = KMeans(clusters, random_state=data.random).fit(part.cpu().numpy())
            found.append(x.new_tensor(means.cluster_centers_))
    return [torch.stack(found) for found in centres]
