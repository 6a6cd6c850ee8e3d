"""How the convolutional estimators read signals and images: each whole patch is one row."""

from math import prod
from typing import Any

from torch import Tensor, nn

from xnas.errors import DataError
from xnas.estimators.inputs import ArrayKind, check_choice, check_whole, read_array
from xnas.estimators.layers import convolution
from xnas.estimators.linear import Linear
from xnas.estimators.targets import to_numpy
from xnas.subspace.convolutional import crop_edges, pad_edges, stem
from xnas.subspace.rows import Affine

_SHAPES = "Images are (N, H, W) or (N, H, W, C). Signals are (N, L) or (N, L, C), with a kernel_size such as (3,)."


class Convolutional(Linear):
    """Overrides the hooks with which `Linear` reads tables."""

    kernel_size: int | tuple[int, ...]
    padding: str

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("padding", self.padding, "same", "valid")
        sizes = self.kernel_size if isinstance(self.kernel_size, tuple | list) else [self.kernel_size]
        if len(sizes) not in (1, 2):
            raise DataError(f"kernel_size must be a number, (length,) or (height, width), not {sizes!r}.")
        for size in sizes:
            check_whole("kernel_size", size, 1)

    def _read_input(self, X: Any, first: bool) -> Tensor:
        x = read_array(X, "X")
        if first:
            size = self.kernel_size
            self._kernel = tuple(size) if isinstance(size, tuple | list) else (size,) * (1 if x.dim() == 2 else 2)
            self._axes, self._input_axes = len(self._kernel) + 1, x.dim()
        x = self._maps(x, "X")
        if first:
            self.n_channels_in_ = x.shape[-1]
        if x.shape[-1] != self.n_channels_in_:
            raise DataError(f"X has {x.shape[-1]} channels, but the fit had {self.n_channels_in_}. {_SHAPES}")
        return x

    def _read_given(self, A: Any) -> Tensor:
        return self._maps(read_array(A, "A"), "A")

    def _maps(self, values: Tensor, name: str) -> Tensor:
        """With an axis for the channels."""
        if values.dim() not in (self._axes, self._axes + 1):
            raise DataError(f"{name} of shape {tuple(values.shape)} does not suit kernel {self._kernel}. {_SHAPES}")
        return values.unsqueeze(-1) if values.dim() == self._axes else values

    def _check_fits(self, maps: Tensor, window: tuple[int, ...]) -> None:
        if any(length < size for length, size in zip(maps.shape[1:-1], window, strict=True)):
            raise DataError(
                f"Samples of size {tuple(maps.shape[1:-1])} are smaller than the {window} that kernel "
                f"{self._kernel} needs. Use a smaller kernel, or check the axes. {_SHAPES}"
            )

    def _rows(self, values: Tensor) -> Tensor:
        self._check_fits(values, self._kernel)
        return stem(values, self._kernel)

    def _own_target(self, x: Tensor) -> Tensor:
        return crop_edges(x, self._kernel)

    def _target_rows(self, y: Tensor, x: Tensor) -> Tensor:
        inner = self._rows(x).shape[: self._axes]
        if y.dim() < self._axes:  # One target for a whole sample is the target of each of its patches.
            return y.reshape(len(y), *[1] * len(self._kernel), -1).expand(*inner, -1)
        y = self._maps(y, "y")
        if y.shape[:-1] not in (inner, x.shape[:-1]):
            raise DataError(
                f"y has size {tuple(y.shape[1:-1])}. It must have X's size, {tuple(x.shape[1:-1])}, "
                f"or one value for each whole patch, {tuple(inner[1:])}."
            )
        return y if y.shape[:-1] == inner else crop_edges(y, self._kernel)

    def _shape_weights(self, weights: Tensor) -> Tensor:
        return weights.T.reshape(weights.shape[1], len(weights) // prod(self._kernel), *self._kernel)

    def _apply(self, step: Affine, inputs: list[Tensor], kind: ArrayKind) -> Tensor:
        return super()._apply(step, [self._rows(self._padded(maps)) for maps in inputs], kind)

    def _padded(self, maps: Tensor) -> Tensor:
        return pad_edges(maps, self._kernel) if self.padding == "same" else maps

    def _outputs(self, X: Any, A: Any) -> tuple[Tensor, ArrayKind]:
        outputs, kind = super()._outputs(X, A)
        return (outputs.flatten(1, -2).mean(1) if self._target_axes < self._axes else outputs), kind

    def _wanted(self, X: Any, y: Any) -> Any:
        x = self._read_input(X, first=False)
        if y is None:
            return self._own_target(self._padded(x))
        if self._target_axes < self._axes or self.padding == "same":
            return to_numpy(y)
        return self._target_rows(read_array(y, "y"), x)

    def _layer(self, step: Affine, pointwise: bool = False) -> nn.Module:
        if pointwise:
            return convolution(step, (1,) * len(self._kernel), "valid", self._kind.dtype)
        return convolution(step, self._kernel, self.padding, self._kind.dtype)
