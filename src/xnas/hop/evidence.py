"""Which regions of an image drove a decision, found by hiding them one at a time."""

import numpy as np
import torch
from torch import Tensor

from xnas.hop.images import batches
from xnas.hop.network import PixelHopNet

# The hidden window spans this share of each side, and takes at most this many places along it.
_WINDOW, _PLACES = 0.2, 32


def evidence(network: PixelHopNet, image: Tensor) -> Tensor:
    """For a `(C, H, W)` image, the `(H, W)` mean fall in the winning class's log-odds when a pixel is hidden.

    Hidden pixels take the image's median colour.
    """
    winner = int(network(image[None]).argmax())

    def log_odds(images: Tensor) -> Tensor:
        scores = network(images)
        own = scores[:, winner].clone()
        scores[:, winner] = -torch.inf
        return own - scores.logsumexp(1)

    rows, columns = (_windows(side).to(image.device) for side in image.shape[1:])
    background = image.flatten(1).median(1).values[:, None, None]
    hidden = []
    for places in batches(np.arange(len(rows) * len(columns)), network.stack.batch_size):
        masks = rows[places // len(columns), None, :, None] & columns[places % len(columns), None, None, :]
        hidden.append(log_odds(torch.where(masks, background, image)))
    falls = (log_odds(image[None]) - torch.cat(hidden)).view(len(rows), len(columns))
    return (rows / rows.sum(0)).T @ falls @ (columns / columns.sum(0))


def _windows(side: int) -> Tensor:
    """`(places, side)`: which pixels each window covers."""
    centres = torch.linspace(0, side - 1, min(side, _PLACES)).round()
    return (torch.arange(side) - centres[:, None]).abs() <= max(1, _WINDOW * side / 2)
