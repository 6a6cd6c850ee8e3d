"""Components of X that add the most to given columns A: ERCA, EPCA and Lemma 1's bounds.

Every function takes the products of the joined matrix [A X], whose first `given` columns are A. With
`given=0` they are plain RCA and PCA. The ridge acts on the final weights of A and X alike.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from xnas.subspace.regression import leading_eigenpairs, spectrum, whitened_rca
from xnas.subspace.whitening import rounding_noise, shortest_whitener


class Residuals(NamedTuple):
    """The products of Res(X|A) and Res(Y|A), and the weights on A that were taken out."""

    xx: Tensor
    xy: Tensor
    x_on_given: Tensor
    y_on_given: Tensor
    noise: Tensor


class Extension(NamedTuple):
    """Components are `(x - a @ x_on_given) @ encoder`, and y ≈ `a @ y_on_given + components @ decoder`."""

    eigenvalues: Tensor
    """`(rank,)`, falling."""
    encoder: Tensor
    """`(features, rank)`. Columns past the rank of the data are zero."""
    decoder: Tensor
    """`(rank, targets)`"""
    x_on_given: Tensor
    y_on_given: Tensor

    def joined_encoder(self) -> Tensor:
        """The weights that take [A X] to the components."""
        return torch.cat([-self.x_on_given @ self.encoder, self.encoder])

    def weights(self) -> Tensor:
        """The weights that take [A X] to the prediction."""
        return self.joined_encoder() @ self.decoder + pad(self.y_on_given, (0, 0, 0, len(self.encoder)))


def residuals(xx: Tensor, xy: Tensor, given: int, ridge: float = 0.0) -> Residuals:
    """Regress A out of both X and Y."""
    noise = rounding_noise(xx.diagonal() + ridge)[given:]
    if given == 0:
        return Residuals(xx, xy, xx[:0], xy[:0], noise)
    white = shortest_whitener(xx[:given, :given], ridge)
    ax, ay = white.T @ xx[:given, given:], white.T @ xy[:given]
    x_on_given = white @ ax
    # Large weights on A cancel, and bring A's rounding with them.
    noise = noise + rounding_noise(xx.diagonal())[:given] @ x_on_given.square()
    return Residuals(xx[given:, given:] - ax.T @ ax, xy[given:] - ax.T @ ay, x_on_given, white @ ay, noise)


def erca(xx: Tensor, xy: Tensor, given: int, rank: int, ridge: float = 0.0) -> Extension:
    """RCA(Res(X|A), Res(Y|A)): the `rank` components that, beside A, explain the most of Y."""
    left = residuals(xx, xy, given, ridge)
    white = shortest_whitener(left.xx, ridge, left.noise)
    eigenvalues, encoder, decoder = whitened_rca(white, left.xy, rank)
    # A component this far below the first is rounding, and its direction is arbitrary.
    size = (white.T @ (left.xy @ decoder.T)).square().sum(0)
    real = size > size[:1] * torch.finfo(xx.dtype).eps ** 1.4
    return _extension(eigenvalues * real, encoder * real, decoder, left, rank)


def epca(xx: Tensor, xy: Tensor, given: int, rank: int, ridge: float = 0.0) -> Extension:
    """PCA(Res(X|A)). Y has no say in the components; the decoder is its least-squares fit on them."""
    left = residuals(xx, xy, given, ridge)
    eigenvalues, encoder = leading_eigenpairs(left.xx, rank)
    real = eigenvalues > left.noise @ encoder.square() + rounding_noise(eigenvalues)[:1]
    decoder = encoder.T @ left.xy * torch.where(real, 1 / (eigenvalues + ridge), 0).unsqueeze(1)
    return _extension(eigenvalues * real, encoder * real, decoder, left, rank)


def di_bounds(xx: Tensor, xy: Tensor, given: int, rank: int, ridge: float = 0.0) -> tuple[Tensor, Tensor]:
    """The least and the most DI of A with `rank` components of X that are independent beside it (Lemma 1)."""
    left = residuals(xx, xy, given, ridge)
    explained = shortest_whitener(left.xx, ridge, left.noise).T @ left.xy
    eigenvalues = spectrum(explained)
    eigenvalues = pad(eigenvalues, (0, len(explained) - len(eigenvalues)))
    of_given = (xy[:given] * left.y_on_given).sum()
    return of_given + eigenvalues.flip(0)[:rank].sum(), of_given + eigenvalues[:rank].sum()


def unit_scale(encoder: Tensor) -> Tensor:
    """Divisors that give each column unit length and a positive largest entry; one for a zero column."""
    size = encoder.abs()
    # The first of near-equal entries decides, so that rounding cannot flip a sign.
    largest = (size >= size.amax(0) * (1 - 1e-6)).byte().argmax(0, keepdim=True)
    scale = encoder.square().sum(0).sqrt() * encoder.gather(0, largest)[0].sign()
    return torch.where(scale == 0, 1, scale)


def _extension(eigenvalues: Tensor, encoder: Tensor, decoder: Tensor, left: Residuals, rank: int) -> Extension:
    if missing := rank - len(eigenvalues):
        eigenvalues, encoder = pad(eigenvalues, (0, missing)), pad(encoder, (0, missing))
        decoder = pad(decoder, (0, 0, 0, missing))
    return Extension(eigenvalues, encoder, decoder, left.x_on_given, left.y_on_given)
