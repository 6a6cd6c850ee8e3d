"""The patch matrix (STEM) as a view, and DPCA's convolutional decoder from the moments of wider patches.

Maps are `(samples, *positions, channels)`. A patch lists its values channel by channel, as a kernel does.
"""

from math import prod

import torch
from torch import Tensor

from xnas.subspace.regression import leading_eigenpairs
from xnas.subspace.whitening import shortest_least_squares, shortest_whitener

_GRADIENT_STEPS = 20
_LEAST_GAIN = 1e-10


def stem(maps: Tensor, kernel: tuple[int, ...]) -> Tensor:
    """Every whole patch, `(samples, *positions, channels, *kernel)`, with no copy."""
    for axis, size in enumerate(kernel, 1):
        maps = maps.unfold(axis, size, 1)
    return maps


def centre(kernel: tuple[int, ...]) -> tuple[int, ...]:
    """The tap that lines up with the output, as in PyTorch's "same" padding."""
    return tuple((size - 1) // 2 for size in kernel)


def pad_edges(maps: Tensor, kernel: tuple[int, ...]) -> Tensor:
    """Repeat the edges, so that there is one patch for each position."""
    for axis, (size, before) in enumerate(zip(kernel, centre(kernel), strict=True), 1):
        length = maps.shape[axis]
        source = (torch.arange(length + size - 1, device=maps.device) - before).clamp(0, length - 1)
        maps = maps[(slice(None),) * axis + (source,)]
    return maps


def _centre_tap(patches: Tensor, kernel: tuple[int, ...]) -> Tensor:
    for tap in reversed(centre(kernel)):
        patches = patches[..., tap]
    return patches


def crop_edges(maps: Tensor, kernel: tuple[int, ...]) -> Tensor:
    """The centre tap of every whole patch, with no copy."""
    return _centre_tap(stem(maps, kernel), kernel)


def field_of(kernel: tuple[int, ...]) -> tuple[int, ...]:
    """The patch that two convolutions in a row can see."""
    return tuple(2 * size - 1 for size in kernel)


class Autoencoder:
    """Two convolutions in a row, fitted from `xx`, the products of patches of `field_of(kernel)`.

    The target is the input at the centre (Eq. 38) or, with `whole_patch`, the patch round it (Eq. 39).
    Encoders are `(channels·taps, rank)` and decoders `(rank·taps, targets)`. The ridge acts on their product.
    """

    def __init__(self, xx: Tensor, kernel: tuple[int, ...], whole_patch: bool, ridge: float = 0.0) -> None:
        field = field_of(kernel)
        numbers = torch.arange(len(xx), device=xx.device).view(1, -1, *field).movedim(1, -1)
        patches = stem(numbers, kernel)[0]
        middle = patches[centre(kernel)]
        self.target = middle.flatten() if whole_patch else _centre_tap(middle, kernel)
        # Column t lists where in the field the patch under the decoder's tap t lies.
        self.windows = patches.reshape(prod(kernel), -1).T
        self.xy, self.energy = xx[:, self.target], xx.diagonal()[self.target].sum()
        self.xx = xx.diagonal_scatter(xx.diagonal() + ridge)

    def spread(self, encoder: Tensor) -> Tensor:
        """The weights that take the field to the patch of components."""
        taps, rank = self.windows.shape[1], encoder.shape[1]
        weights = encoder.new_zeros(len(self.xx), rank, taps)
        weights[self.windows, :, torch.arange(taps, device=encoder.device)] = encoder.unsqueeze(1)
        return weights.flatten(1)

    def decode(self, encoder: Tensor) -> tuple[Tensor, Tensor]:
        """The best decoder for this encoder, and its DI."""
        weights = self.spread(encoder)
        xy = weights.T @ self.xy
        decoder = shortest_least_squares(weights.T @ self.xx @ weights, xy)
        return decoder, (decoder * xy).sum()

    def refine(self, encoder: Tensor, rounds: int) -> Tensor:
        """Alternate least squares between the decoder and the encoder; the DI never falls.

        From one tap it can settle on the wrong delay, so the patches' own PCA is a second start.
        """
        patch_xx = self.xx[self.windows[:, 0]][:, self.windows[:, 0]]
        white, principal = shortest_whitener(patch_xx), leading_eigenpairs(patch_xx, encoder.shape[1])[1]
        ends = [self._alternate(start, rounds, white) for start in (encoder, principal)]
        return ends[int(ends[1][1] > ends[0][1] * (1 + _LEAST_GAIN))][0]

    def _alternate(self, encoder: Tensor, rounds: int, white: Tensor) -> tuple[Tensor, Tensor]:
        decoder, di = self.decode(encoder)
        for _ in range(rounds):
            candidate = self._encode(encoder, decoder, white)
            decoder, candidate_di = self.decode(candidate)
            if not candidate_di > di * (1 + _LEAST_GAIN):
                break
            encoder, di = candidate, candidate_di
        return encoder, di

    def _encode(self, encoder: Tensor, decoder: Tensor, white: Tensor) -> Tensor:
        """A better encoder for this decoder, by conjugate gradients, as the normal matrix is huge."""
        per_component = decoder.view(encoder.shape[1], -1)
        mixing = shortest_whitener(per_component @ per_component.T)
        gradient = self._gather((self.xy - self.xx @ (self.spread(encoder) @ decoder)) @ decoder.T)
        direction, previous = torch.zeros_like(encoder), 1.0
        for _ in range(_GRADIENT_STEPS):
            whitened = white.T @ gradient @ mixing
            size = float(whitened.square().sum())
            if size <= self.energy * torch.finfo(encoder.dtype).eps:
                break
            direction = white @ whitened @ mixing.T + size / previous * direction
            bend = self._gather(self.xx @ (self.spread(direction) @ decoder) @ decoder.T)
            step = size / (direction * bend).sum()
            encoder, gradient, previous = encoder + step * direction, gradient - step * bend, size
        return encoder

    def _gather(self, weights: Tensor) -> Tensor:
        """The adjoint of `spread`."""
        taps = self.windows.shape[1]
        by_tap = weights.view(len(weights), -1, taps)
        return by_tap[self.windows, :, torch.arange(taps, device=weights.device)].sum(1)
