"""The channel-wise transform: every kernel reads one input channel, its parent."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional


def by_depthwise(maps: Tensor, kernels: Tensor, parents: Tensor, padding: int) -> Tensor:
    """Copy each parent once for each child, then convolve depthwise. Best when parents have few children."""
    pixels = maps.permute(0, 2, 3, 1)
    copies = pixels.gather(3, parents.expand(*pixels.shape[:3], -1)).permute(0, 3, 1, 2)
    return functional.conv2d(copies, kernels, padding=padding, groups=len(kernels))


def by_patches(maps: Tensor, kernels: Tensor, parents: Sequence[int], padding: int) -> Tensor:
    """Multiply each parent's patches by its kernels. Best when parents have many children.

    The images go on the last axis, so that even a 1×1 response is a long row. Neighbouring parents with
    equally many children share one batched product, which therefore multiplies no zeros.
    """
    size = kernels.shape[-1]
    planes = functional.pad(maps, (padding,) * 4).permute(1, 2, 3, 0)
    height, width = planes.shape[1] - size + 1, planes.shape[2] - size + 1
    families = [(parent, len(list(children))) for parent, children in groupby(parents)]
    responses, start = [], 0
    for children, run in groupby(families, key=lambda family: family[1]):
        members = [parent for parent, _ in run]
        windows = planes[members].contiguous().unfold(1, size, 1).unfold(2, size, 1)
        patches = windows.permute(0, 4, 5, 1, 2, 3).reshape(len(members), size * size, -1)
        stop = start + len(members) * children
        responses.append((kernels[start:stop].view(len(members), children, -1) @ patches).flatten(0, 1))
        start = stop
    return torch.cat(responses).view(len(kernels), height, width, -1).permute(3, 0, 1, 2)
