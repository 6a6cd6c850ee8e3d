"""Walk large views a few float64 rows at a time, so that no copy of the whole is ever made."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

# A chunk stays in the cache, yet has enough rows for a matrix product to run at full speed.
_CHUNK_VALUES, _LEAST_ROWS = 2**18, 1024


class Affine(NamedTuple):
    """The map `rows @ weights + bias`."""

    weights: Tensor
    bias: Tensor

    def __call__(self, views: Sequence[Tensor], axes: int, dtype: torch.dtype) -> Tensor:
        """Apply it to the views' joined rows. The result keeps their first `axes` axes."""
        weights, bias = (part.to(views[0].device) for part in self)
        result = weights.new_empty(prod(views[0].shape[:axes]), len(bias), dtype=dtype)
        start = 0
        for chunks in row_chunks(views, axes, spare=len(bias)):
            rows = join(chunks)
            result[start : start + len(rows)] = torch.addmm(bias, rows, weights)
            start += len(rows)
        return result.view(*views[0].shape[:axes], len(bias))


def row_chunks(views: Sequence[Tensor], axes: int, spare: int = 0) -> Iterator[list[Tensor]]:
    """Matching `(rows, columns)` pieces of views whose first `axes` axes count rows.

    `spare` leaves room for that many columns that the caller will make from each piece.
    """
    width = spare + sum(prod(view.shape[axes:]) for view in views)
    rows, rows_per_slice = max(_CHUNK_VALUES // width, _LEAST_ROWS), prod(views[0].shape[1:axes])
    if rows_per_slice > rows:
        for index in range(len(views[0])):
            yield from row_chunks([view[index] for view in views], axes - 1, spare)
        return
    step = rows // rows_per_slice
    for start in range(0, len(views[0]), step):
        pieces = [view[start : start + step] for view in views]
        pieces = [piece.to(torch.float64, memory_format=torch.contiguous_format) for piece in pieces]
        yield [piece.reshape(len(piece) * rows_per_slice, -1) for piece in pieces]


def join(chunks: Sequence[Tensor]) -> Tensor:
    """Chunks side by side; a lone one is not copied."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks), 1)
