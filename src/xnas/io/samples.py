"""Draw a bounded, shuffled set of samples from whatever the user calls data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from xnas.errors import DataError
from xnas.graph.tape import leaves, substitute

MOST_SAMPLES = 1024
# Rows of a table are cheap, and give each layer only one observation each.
_MOST_SMALL_SAMPLES, _SMALL_SAMPLE = 8192, 512
_MOST_VALUES = 160_000_000
# Batches of this many input values keep a CPU's activations in its cache, and a GPU busy.
_BATCH_VALUES = {"cpu": 620_000, "gpu": 5_000_000}
_LARGEST_BATCH = 64


@dataclass
class Batch:
    inputs: Any
    """What the forward function is given."""
    targets: Tensor | None
    size: int
    divisible: bool = True
    """False for a batch whose layout only the user's `forward` knows."""

    def __getitem__(self, part: slice) -> Batch:
        if not self.divisible:
            return self

        def take(tensor: Tensor) -> Tensor:
            return tensor[part] if tensor.shape[:1] == (self.size,) else tensor

        inputs, targets = substitute((self.inputs, self.targets), Tensor, take)
        return Batch(inputs, targets, len(range(self.size)[part]))

    def to(self, device: torch.device, dtype: torch.dtype) -> Any:
        """The inputs, ready for a model on this device."""
        return substitute(
            self.inputs, Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None)
        )


def call(model: nn.Module, inputs: Any) -> Any:
    """The usual forward function: a dict holds keyword arguments, and a tuple positional ones."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, list | tuple) else model(inputs)


def draw(
    data: Any, seed: int, device: torch.device, *, limit: int | None = None, opaque: bool = False
) -> list[Batch]:
    """At most `limit` samples in random order, in batches that suit the device.

    With `opaque`, batches are meant for the user's own forward function and keep their form.
    """
    generator = torch.Generator().manual_seed(seed)
    samples: list[Batch] = []
    count = 0
    for batch in _batches(data, generator, opaque):
        most = limit or _usual_limit(batch)
        pieces = (
            [batch[at : at + 1] for at in range(min(batch.size, most - count))]
            if batch.divisible
            else [batch]
        )
        samples += pieces
        count += sum(piece.size for piece in pieces)
        if count >= most:
            break
    if not count:
        raise DataError("The data is empty. Give at least one input; a few hundred are best.")
    samples = [samples[at] for at in torch.randperm(len(samples), generator=generator)]
    batches = _regroup(samples, device)
    if not all(tensor.isfinite().all() for batch in batches for tensor in list(leaves(batch.inputs))[:1]):
        raise DataError("The data holds NaN or infinite values. Remove or replace them.")
    return batches


def batch_size(sample_values: int, device: torch.device) -> int:
    return max(
        2, min(_LARGEST_BATCH, _BATCH_VALUES["cpu" if device.type == "cpu" else "gpu"] // sample_values)
    )


def hold_out(batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """Split into batches to fit on, and a tenth of the samples to judge the result by."""
    fit, held = list(batches), []
    wanted = min(sum(batch.size for batch in batches) // 10, 128)
    while wanted > 0 and (len(fit) > 1 or fit[0].divisible):
        last = fit.pop()
        if last.divisible and last.size > wanted:
            fit.append(last[wanted:])
            last = last[:wanted]
        held.append(last)
        wanted -= last.size
    return fit, held


def first(batches: Sequence[Batch], samples: int) -> list[Batch]:
    """The fewest leading batches that hold this many samples."""
    return list(batches[: int(np.searchsorted(np.cumsum([batch.size for batch in batches]), samples)) + 1])


def joined(batches: Sequence[Batch]) -> Batch:
    """One batch from several of the same form."""
    size = batches[0].size
    columns = zip(*(leaves((batch.inputs, batch.targets)) for batch in batches), strict=True)
    merged = (torch.cat(column) if column[0].shape[:1] == (size,) else column[0] for column in columns)
    inputs, targets = substitute((batches[0].inputs, batches[0].targets), Tensor, lambda _: next(merged))
    return Batch(inputs, targets, sum(batch.size for batch in batches))


def _values(batch: Batch) -> int:
    return max(1, sum(tensor.numel() for tensor in leaves(batch.inputs)) // max(1, batch.size))


def _usual_limit(batch: Batch) -> int:
    most = _MOST_SMALL_SAMPLES if _values(batch) <= _SMALL_SAMPLE else MOST_SAMPLES
    return max(2, min(most, _MOST_VALUES // _values(batch)))


def _batches(data: Any, generator: torch.Generator, opaque: bool) -> Iterator[Batch]:
    """Data is often sorted by class, so whatever can be indexed is read in random order."""
    if isinstance(data, str | bytes) or not isinstance(data, Iterable | Dataset):
        raise DataError(
            f"`data` must be a tensor, a dataset or an iterable of batches, not a {type(data).__name__}."
        )
    is_pair = (
        isinstance(data, tuple) and len(data) == 2 and len({np.shape(part)[1:] for part in leaves(data)}) == 2
    )
    if isinstance(data, Tensor | np.ndarray | Mapping) or (is_pair and isinstance(data[1], Tensor)):
        whole = _as_batch(data, opaque, divisible=True)
        yield from (whole[at : at + 1] for at in torch.randperm(whole.size, generator=generator).tolist())
    elif isinstance(data, IterableDataset):
        yield from _from_stream(data, opaque)
    elif isinstance(data, Dataset):
        for at in torch.randperm(len(data), generator=generator).tolist():  # type: ignore[arg-type]
            yield _as_batch(default_collate([data[at]]), opaque, divisible=True)
    elif isinstance(data, DataLoader) and data.batch_size and not isinstance(data.dataset, IterableDataset):
        indices = sorted(data.sampler)
        order = [indices[at] for at in torch.randperm(len(indices), generator=generator).tolist()]
        loader = DataLoader(
            data.dataset,
            data.batch_size,
            sampler=order,
            num_workers=data.num_workers,
            collate_fn=data.collate_fn,
        )
        yield from (_as_batch(batch, opaque, divisible=not opaque) for batch in loader)
    else:
        if isinstance(data, Sequence):
            data = [data[at] for at in torch.randperm(len(data), generator=generator).tolist()]
        yield from (_as_batch(batch, opaque, divisible=not opaque) for batch in data)


def _from_stream(stream: IterableDataset, opaque: bool) -> Iterator[Batch]:
    """Like any dataset, it yields single samples."""
    return (_as_batch(default_collate([sample]), opaque, divisible=True) for sample in stream)


def _as_batch(batch: Any, opaque: bool, divisible: bool) -> Batch:
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = substitute(substitute(batch, np.ndarray, torch.tensor), Tensor, Tensor.detach)
    inputs, targets = batch, None
    if not opaque and isinstance(batch, list | tuple) and batch:
        inputs = dict(batch[0]) if isinstance(batch[0], Mapping) else batch[0]
        targets = batch[1] if len(batch) > 1 and isinstance(batch[1], Tensor) else None
    size = next((len(tensor) for tensor in leaves(inputs) if tensor.dim()), None)
    if size is None:
        raise DataError(
            f"A batch is a {type(inputs).__name__} that holds no tensor of samples. "
            "Give tensors, (input, target) pairs or dicts of keyword arguments."
        )
    return Batch(inputs, targets, size, divisible)


def _regroup(samples: list[Batch], device: torch.device) -> list[Batch]:
    """Join single samples of the same form."""
    alike = defaultdict(list)
    for sample in samples:
        form = substitute(
            (sample.inputs, sample.targets), Tensor, lambda tensor: (tensor.shape, tensor.dtype)
        )
        alike[repr(form) if sample.divisible else id(sample)].append(sample)
    batches = []
    for group in alike.values():
        size = batch_size(_values(group[0]), device)
        batches += [
            joined(group[at : at + size]) if group[0].divisible else group[0]
            for at in range(0, len(group), size)
        ]
    return batches
