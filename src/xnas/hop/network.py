"""The modules that a fitted PixelHop++ model predicts with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xnas.errors import DataError
from xnas.hop.hops import Hop, Layout, RectifiedHop, fixed
from xnas.hop.signed import SignedHop


class HopStack(nn.Module):
    """Hops in a row: `(N, C, H, W)` images in, features out. If `mirrored`, the mirror image's are added."""

    offset: Tensor
    gain: Tensor

    def __init__(self, image_shape: Sequence[int], hops: Sequence[dict[str, Any]] = (), mirrored: bool = False) -> None:
        super().__init__()
        self.image_shape, self.mirrored = tuple(image_shape), mirrored
        self.offset, self.gain = fixed(1), fixed(1)
        self.hops: Any = nn.ModuleList()
        for hop in hops:
            self.hops.append(_rebuilt(self.output_shape, **hop))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.hops[-1].output_shape if self.hops else self.image_shape

    @property
    def n_features(self) -> int:
        return sum(hop.n_features for hop in self.hops if hop is self.hops[-1] or not isinstance(hop, RectifiedHop))

    @property
    def n_macs(self) -> int:
        return (1 + self.mirrored) * sum(hop.n_macs for hop in self.hops)

    @property
    def batch_size(self) -> int:
        """How many images keep the largest response maps within the processor's cache."""
        _, height, width = self.image_shape
        largest = max([8 * height * width, *(hop.n_responses for hop in self.hops)])
        return max(1, min(256, (3_000_000 if self.gain.is_cpu else 50_000_000) // largest))

    @property
    def byte_divisor(self) -> int:
        """What 8-bit pixels are divided by: 255, unless the training images were themselves well above 1."""
        return 255 if float(self.offset) + 1 / float(self.gain) < 8 else 1

    def maps(self, images: Tensor) -> Tensor:
        """What the last hop would hand to another."""
        maps = self._normalise(images)
        for hop in self.hops:
            maps = hop(maps)[1]
        return maps

    def forward(self, images: Tensor) -> Tensor:
        maps = self._normalise(images)
        return self._features(maps) + self._features(maps.flip(3)) if self.mirrored else self._features(maps)

    def _features(self, maps: Tensor) -> Tensor:
        features = []
        for left, hop in enumerate(self.hops, 1 - len(self.hops)):
            found, maps = hop(maps, last=not left)
            if found is not None:
                features.append(found)
        return torch.cat(features, 1) if len(features) > 1 else features[0]

    def _normalise(self, images: Tensor) -> Tensor:
        if tuple(images.shape[1:]) != self.image_shape:
            raise DataError(
                f"The model takes (N, C, H, W) images with C, H, W = {self.image_shape}, "
                f"not {tuple(images.shape)}. Resize the images, or fit a model on their size."
            )
        # ONNX Runtime leaves out the addition of zero, but not its subtraction.
        return (images.add(self.offset, alpha=-1) * self.gain).to(memory_format=torch.channels_last)


class PixelHopNet(nn.Module):
    """Hops, a choice among their features and a linear head: `(N, C, H, W)` images in, class scores out.

    The softmax of the scores is the calibrated probability. It ignores a shift of all scores, so the first
    class always scores zero and needs no weights.
    """

    selected: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        image_shape: Sequence[int],
        hops: Sequence[dict[str, Any]],
        features: int,
        classes: int,
        mirrored: bool = False,
    ) -> None:
        super().__init__()
        self.stack = HopStack(image_shape, hops, mirrored)
        self.weight, self.bias = fixed(classes - 1, features), fixed(classes - 1)
        self.register_buffer("selected", torch.arange(features))

    @classmethod
    def of(cls, stack: HopStack, selected: Tensor, weights: Tensor, intercept: Tensor) -> PixelHopNet:
        """The network whose scores are `stack(images)[:, selected] @ weights + intercept`, up to a shift."""
        network = cls(stack.image_shape, (), *weights.shape).to(weights.device)
        network.stack = stack
        network.selected, order = selected.sort()
        network.weight.copy_((weights[order, 1:] - weights[order, :1]).T)
        network.bias.copy_(intercept[1:] - intercept[0])
        return network.eval()

    def arguments(self) -> dict[str, Any]:
        """JSON-able arguments that rebuild this network, ready for `load_state_dict`."""
        return {
            "image_shape": list(self.stack.image_shape),
            "hops": [hop.arguments() for hop in self.stack.hops],
            "features": len(self.selected),
            "classes": len(self.bias) + 1,
            "mirrored": self.stack.mirrored,
        }

    @property
    def n_macs(self) -> int:
        return self.stack.n_macs + self.weight.numel()

    def forward(self, images: Tensor) -> Tensor:
        features = take_columns(self.stack(images), self.selected)
        if torch.compiler.is_exporting():
            # The exporter pads the weights once, which saves an operation.
            return functional.linear(
                features, functional.pad(self.weight, (0, 0, 1, 0)), functional.pad(self.bias, (1, 0))
            )
        return functional.pad(functional.linear(features, self.weight, self.bias), (1, 0))


def count_parameters(module: nn.Module) -> int:
    """Every float in the module's saved state."""
    return sum(tensor.numel() for tensor in module.state_dict().values() if tensor.is_floating_point())


def take_columns(features: Tensor, columns: Tensor) -> Tensor:
    """`features[:, columns]`, five times as fast. The columns are distinct and in rising order."""
    if len(columns) == features.shape[1]:
        return features
    return features.gather(1, columns.expand(features.shape[0], -1))


def _rebuilt(input_shape: Sequence[int], layout: dict[str, Any], rectified: bool = False, **arguments: Any) -> Hop:
    kind = RectifiedHop if rectified else Hop if layout["grid"] is None else SignedHop
    return kind(input_shape, layout=Layout(**layout), **arguments)
