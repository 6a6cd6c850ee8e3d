"""The channel-wise transform: every kernel reads one input channel, its parent."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional


def by_depthwise(maps: Tensor, kernels: Tensor, parents: Tensor, padding: int) -> Tensor:
    """Copy each parent once for each child, then convolve depthwise. Best when parents have few children."""
    pixels = maps.permute(0, 2, 3, 1)
    copies = pixels.gather(3, parents.expand(*pixels.shape[:3], -1)).permute(0, 3, 1, 2)
    return functional.conv2d(copies, kernels, padding=padding, groups=len(kernels))


def by_patches(
    maps: Tensor,
    kernels: Tensor,
    parents: Sequence[int],
    padding: int,
    pool: Callable[[Tensor], Tensor] = lambda responses: responses,
) -> Tensor:
    """Multiply each parent's patches by its kernels. Best when parents have many children.

    The images go on the last axis, so that even a 1×1 response is a long row. Neighbouring parents with
    equally many children share one batched product, which therefore multiplies no zeros. Each product is
    handed to `pool` while it is still in the cache.
    """
    size = kernels.shape[-1]
    families = [(parent, len(list(children))) for parent, children in groupby(parents)]
    used = torch.tensor([parent for parent, _ in families], device=maps.device)
    planes = functional.pad(maps, (padding,) * 4) if padding else maps
    planes = planes.permute(1, 2, 3, 0).contiguous().index_select(0, used)
    windows = planes.unfold(1, size, 1).unfold(2, size, 1).permute(0, 4, 5, 1, 2, 3)
    runs = [(len(list(run)), children) for children, run in groupby(children for _, children in families)]
    banks = kernels.split([members * children for members, children in runs])
    results = []
    for patches, bank in zip(windows.split([members for members, _ in runs]), banks, strict=True):
        responses = torch.bmm(bank.view(len(patches), -1, size * size), patches.reshape(len(patches), size * size, -1))
        responses = responses.view(len(bank), *patches.shape[3:5], -1).permute(3, 0, 1, 2)
        results.append(pool(responses).permute(1, 2, 3, 0))
    return torch.cat(results).permute(3, 0, 1, 2)
