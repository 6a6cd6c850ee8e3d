"""Users' arrays of images, checked and then read a batch at a time."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xnas.errors import DataError, XnasWarning
from xnas.hop.network import HopStack
from xnas.io.devices import device_named
from xnas.subspace.precision import precise_device

MAX_CHANNELS = 64
MAX_PIXELS = 2048 * 2048
_SUSPICIOUS = 20


class Images:
    """`(N, H, W)` or `(N, H, W, C)` images, never copied whole. uint8 is read as 0 to 1."""

    def __init__(self, images: Any, device: str | torch.device = "cpu") -> None:
        array = _as_array(images)
        if array.ndim not in (3, 4) or 0 in array.shape:
            raise DataError(
                f"Images must have the shape (N, H, W) or (N, H, W, C) and not be empty, but have "
                f"{array.shape}. Reshape flat rows into images, and pass a single image as image[None]."
            )
        self.array = array if array.ndim == 4 else array[..., None]
        self.device = precise_device(device_named(device))
        self.divisor = 255 if array.dtype == np.uint8 else 1
        _, height, width, channels = self.array.shape
        self.shape = (channels, height, width)
        if channels > MAX_CHANNELS or channels > 4 >= height:
            raise DataError(
                f"Images of shape {array.shape[1:]} would have {channels} channels (the limit is "
                f"{MAX_CHANNELS}). If they are (N, C, H, W), pass np.moveaxis(images, 1, -1)."
            )
        if height * width > MAX_PIXELS:
            raise DataError(f"Images of {height}×{width} pass the limit of {MAX_PIXELS:,} pixels. Resize them.")

    def __len__(self) -> int:
        return len(self.array)

    def read(self, rows: np.ndarray | slice) -> Tensor:
        """These images as float32 `(N, C, H, W)`."""
        batch = self.array[rows].astype(np.float32, order="C")
        if self.array.dtype == np.uint8:
            batch /= self.divisor
        elif not np.isfinite(batch).all():
            raise DataError("The images hold NaN or infinity. Replace those pixels, or drop those images.")
        return torch.from_numpy(batch.transpose(0, 3, 1, 2)).to(self.device)

    def map(self, function: Callable[[Tensor], Tensor], rows: np.ndarray, batch_size: int) -> Tensor:
        """The function's results for these images, which it sees `batch_size` at a time."""
        return torch.cat([function(self.read(batch)) for batch in batches(rows, batch_size)])

    @torch.inference_mode()
    def map_all(self, function: Callable[[Tensor], Tensor], batch_size: int) -> np.ndarray:
        """The function's results for every image, written straight into one array."""
        first = function(self.read(slice(batch_size))).cpu().numpy()
        if len(self) <= batch_size:
            return first
        results = np.empty((len(self), first.shape[1]), np.float32)
        results[:batch_size] = first
        for start in range(batch_size, len(self), batch_size):
            rows = slice(start, start + batch_size)
            results[rows] = function(self.read(rows)).cpu().numpy()
        return results

    @classmethod
    def for_model(cls, images: Any, stack: HopStack) -> Images:
        """Images to predict on, which must be like those that `stack` was fitted on."""
        self = cls(images)
        self.device = stack.gain.device
        if self.shape != stack.image_shape:
            fitted, given = (f"{h}×{w} with {c} channel(s)" for c, h, w in (stack.image_shape, self.shape))
            raise DataError(f"The model was fitted on images of {fitted}, not {given}. Convert them to match.")
        if self.divisor != 1:
            self.divisor = stack.byte_divisor
        first, offset = self.array[:16], float(stack.offset)
        excess = max(float(first.max()) / self.divisor - offset, offset - float(first.min()) / self.divisor) * float(
            stack.gain
        )
        if _SUSPICIOUS < excess < math.inf:
            warnings.warn(
                f"These pixels span {excess:.0f} times the range of the training images. "
                "Scale them in the same way; uint8 is read as 0 to 1.",
                XnasWarning,
                stacklevel=3,
            )
        return self


def batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """The fewest batches of at most `size` rows, all about equally long."""
    return np.array_split(rows, math.ceil(len(rows) / size))


def _as_array(images: Any) -> np.ndarray:
    if isinstance(images, Tensor):
        images = images.detach().cpu()
    elif isinstance(images, list | tuple) or (getattr(images, "dtype", None) == object and images.ndim):  # noqa: E721
        images = [np.asarray(image) for image in images]
        shapes = sorted({image.shape for image in images})
        if len(shapes) > 1:
            raise DataError(
                f"The images have mixed sizes, such as {shapes[0]} and {shapes[-1]}. Resize them to one size."
            )
    array = np.asarray(images)
    if array.dtype.kind not in "buif":
        raise DataError(f"Images must be an array of real numbers, not of {array.dtype}. Pass uint8 or floats.")
    return array
