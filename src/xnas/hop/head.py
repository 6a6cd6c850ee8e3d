"""The default head: a few preconditioned passes of logistic regression, in memory that no number of images raises."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xnas.hop.calibration import Head, best_calibrated
from xnas.hop.images import batches
from xnas.hop.network import HopStack, PixelHopNet, take_columns
from xnas.hop.ridge import Standardiser, most_telling, usual_ridge
from xnas.hop.training_set import TrainingSet
from xnas.subspace.regression import leading_eigenpairs

# Heads are tried side by side: a penalty, as a share of the usual ridge, and a step. A weak penalty suits an easy
# problem, whose loss is flat and allows long steps.
_TRIED = ((0.5, 0.5), (0.1, 1.0), (0.03, 1.0), (0.01, 2.0), (0.002, 4.0))
_SAMPLE, _SAMPLE_VALUES, _LEAST_SAMPLE = 2500, 100_000_000, 500
# Steps are as long as the noise of a batch allows, which evening out more directions than this does not change.
_DIRECTIONS = 128
_STEP, _LONGEST_STEP, _DAMPING = 1.7, 2.0, 0.02
_BATCH_SIZES, _FEWEST_BATCHES = (32, 256), 16
# So many passes over 50,000 images. Fewer images get more passes, and so do more features.
_EPOCHS, _MOST_EPOCHS, _USUAL_FEATURES = 3, 16, 4096
# With fewer images than this for each feature, shifts curb overfitting. They span this share of a side.
_SHIFT_BELOW, _SHIFT = 15, 1 / 32
_SMALLEST_SHIFTED = 16


@dataclass
class Features:
    """The standardised features that the head reads, and their leading principal components."""

    stack: HopStack
    selected: Tensor
    standard: Standardiser
    directions: Tensor
    variances: Tensor
    rest: float
    """The variance outside those components."""

    @classmethod
    def fit(cls, stack: HopStack, data: TrainingSet, count: int) -> Features:
        """Of the `count` features, or all if there are fewer, that carry the most DI."""
        rows = data.fitted[: int(np.clip(_SAMPLE_VALUES // stack.n_features, _LEAST_SAMPLE, _SAMPLE))]
        x = data.images.map(stack, rows, stack.batch_size)
        x = take_columns(x, selected := most_telling(x, data.targets_of(rows), count))
        standard = Standardiser.fit(x)
        standard.apply(x)
        # The first rows span the leading components roughly, and a power iteration sharpens that.
        basis = torch.linalg.qr(x.T @ (x @ x[: 5 * _DIRECTIONS // 4].T)).Q
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
        variances, turn = leading_eigenpairs((projected := x @ basis).T @ projected / len(x), _DIRECTIONS)
        rest = max(0, float(torch.linalg.vector_norm(x, dim=1).square().mean() - variances.sum()))
        return cls(stack, selected, standard, basis @ turn, variances, rest)

    def of(self, images: Tensor) -> Tensor:
        return self.standard.apply(take_columns(self.stack(images), self.selected))

    def network(self, weights: Tensor, intercept: Tensor) -> PixelHopNet:
        """With the standardisation folded into the head."""
        weights = self.standard.scale.unsqueeze(1) * weights
        return PixelHopNet.of(self.stack, self.selected, weights, intercept - self.standard.mean @ weights)


def fit_head(stack: HopStack, data: TrainingSet, count: int) -> PixelHopNet:
    """The calibrated network that classifies by `count` of the stack's features."""
    features = Features.fit(stack, data, count)
    if len(data.held_out) == 0:
        return features.network(*descend(features, _TRIED[:1], data, data.rows)[0])
    heads = descend(features, _TRIED, data, data.fitted)
    weights, intercepts = (torch.cat(parts, -1) for parts in zip(*heads, strict=True))
    scores = data.images.map(lambda images: features.of(images) @ weights + intercepts, data.held_out, stack.batch_size)
    best, factor = best_calibrated(scores.split(data.classes, 1), data.labels_of(data.held_out))
    head = descend(features, _TRIED[best : best + 1], data, data.rows)[0] if data.is_scarce else heads[best]
    return features.network(factor * head[0], factor * head[1])


def descend(
    features: Features, tried: tuple[tuple[float, float], ...], data: TrainingSet, rows: np.ndarray
) -> list[Head]:
    """A ridge logistic regression for each penalty and step.

    The features' covariance bounds this convex problem's Hessian, so steps that even out its leading components need
    only a few passes. Features are computed anew in each.
    """
    directions, count = features.directions, len(features.selected)
    shares, lengths = directions.new_tensor(tried).repeat_interleave(data.classes, 0).T.unsqueeze(2)
    penalties = shares * usual_ridge(len(rows))
    least = features.variances[-1] + penalties + _DAMPING
    evening = 1 / (features.variances + penalties + _DAMPING) - 1 / least
    size = int(np.clip(len(rows) // _FEWEST_BATCHES, *_BATCH_SIZES))
    dimension = (features.variances * (evening + 1 / least)).sum(1, keepdim=True) + features.rest / least
    rates = lengths * (_STEP * size / dimension).clamp(max=_LONGEST_STEP)
    need = 50_000 / len(rows) * max(1, count / _USUAL_FEATURES)
    epochs = int(np.clip(round(_EPOCHS * need ** (1 / 3)), 1, _MOST_EPOCHS))
    steps = [batch for _ in range(epochs) for batch in batches(data.random.permutation(rows), size)]
    shift = len(rows) < _SHIFT_BELOW * count and min(data.images.shape[1:]) >= _SMALLEST_SHIFTED
    weights = directions.new_zeros(len(shares), count)
    intercepts = directions.new_tensor(np.bincount(data.labels[rows]) / len(rows)).log().repeat(len(tried))

    def read(images: Tensor) -> Tensor:
        return features.of(_shifted(images, data.random) if shift else images)

    for step, batch in enumerate(data.progress.track(steps, "Head")):
        x = data.images.map(read, batch, features.stack.batch_size)
        scores = torch.addmm(intercepts, x, weights.T).view(len(batch), len(tried), -1)
        errors = (scores.softmax(2) - data.targets_of(batch).unsqueeze(1)).flatten(1) / len(batch)
        gradient, left = torch.addmm(penalties * weights, errors.T, x), 1 - step / len(steps)
        weights -= left * rates * torch.addmm(gradient / least, evening * (gradient @ directions), directions.T)
        intercepts -= left * errors.sum(0)
    return list(zip(weights.T.split(data.classes, 1), intercepts.split(data.classes), strict=True))


def _shifted(images: Tensor, random: np.random.RandomState) -> Tensor:
    """Move about half of the images a little, in place."""
    _, _, height, width = images.shape
    reach = max(1, round(_SHIFT * min(height, width)))
    for part in torch.from_numpy(np.flatnonzero(random.randint(2, size=len(images)))).tensor_split(4):
        top, left = random.randint(2 * reach + 1, size=2)
        padded = functional.pad(images[part], (reach,) * 4, "replicate")
        images[part] = padded[:, :, top : top + height, left : left + width]
    return images
