"""Fitted kernels as PyTorch layers."""

import torch
from torch import Tensor, nn

from xnas.subspace.rows import Affine


class ExtendedConv(nn.Module):
    """`decoder(encoder(x)) + given(a)`: new channels from x beside the channels `a` that exist already."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, given: nn.Module) -> None:
        super().__init__()
        self.encoder, self.decoder, self.given = encoder, decoder, given

    def forward(self, x: Tensor, a: Tensor) -> Tensor:
        return self.decoder(self.encoder(x)) + self.given(a)


def convolution(step: Affine, kernel: tuple[int, ...], padding: str, dtype: torch.dtype) -> nn.Module:
    """The layer that applies `step` to every patch."""
    weight = step.weights.T.reshape(len(step.bias), -1, *kernel)
    layer = nn.utils.skip_init(
        (nn.Conv1d, nn.Conv2d)[len(kernel) - 1],
        weight.shape[1],
        weight.shape[0],
        kernel,
        padding=padding,
        padding_mode="replicate" if padding == "same" else "zeros",
        device=weight.device,
        dtype=dtype,
    )
    layer.load_state_dict({"weight": weight, "bias": step.bias})
    return layer
