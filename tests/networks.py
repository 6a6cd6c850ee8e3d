"""Small networks, one for each kind of situation that breaks pruning tools."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

SITUATIONS = {}
"""name: (a function that builds the model, the shape of one input)"""


def situation(*shape):
    def register(build):
        SITUATIONS[build.__name__] = (build, shape or (3, 8, 8))
        return build

    return register


def conv(inputs, outputs, kernel=3, **options):
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def head(inputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 5))


def around(width, *middle, out=None):
    return nn.Sequential(conv(3, width), *middle, conv(out or width, 16, 1), head(16))


def settled(model, inputs):
    """In evaluation mode, with BatchNorm statistics and scales like a trained model's."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.momentum = None
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias, 0, 0.2)
    with torch.no_grad():
        model.train()(inputs)
    return model.eval()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Concat(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, 8), nn.SiLU(), nn.Linear(8, width), nn.Sigmoid())

    def forward(self, x):
        batch, width = x.shape[:2]
        return x * self.gate(x.mean((2, 3))).view(batch, width, 1, 1).expand_as(x)


class Halves(nn.Module):
    def __init__(self, width, stored=False):
        super().__init__()
        self.sizes = [width // 2] * 2 if stored else None
        self.inner = conv(width // 2, width // 2)

    def forward(self, x):
        left, right = x.split(self.sizes, 1) if self.sizes else x.chunk(2, 1)
        return torch.cat([left, self.inner(right)], 1)


class Shuffle(nn.Module):
    def forward(self, x):
        batch, width, *size = x.shape
        return x.view(batch, 2, width // 2, *size).transpose(1, 2).reshape(batch, width, *size)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Attention(nn.Module):
    def __init__(self, width, heads, fused=True):
        super().__init__()
        self.num_heads, self.head_dim, self.fused = heads, width // heads, fused
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, tokens, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, tokens, 3, self.num_heads, self.head_dim).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (torch.einsum("bhid,bhjd->bhij", q, k) * self.head_dim**-0.5).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).reshape(batch, tokens, -1))


class GroupedQueryAttention(nn.Module):
    def __init__(self, native):
        super().__init__()
        self.heads, self.kv_heads, self.repeats, self.native = 16, 4, 4, native
        self.q, self.k, self.v, self.out = (
            nn.Linear(16, 64),
            nn.Linear(16, 16),
            nn.Linear(16, 16),
            nn.Linear(64, 16),
        )

    def forward(self, x):
        q = self.q(x).unflatten(-1, (self.heads, 4)).transpose(1, 2)
        k, v = (layer(x).unflatten(-1, (self.kv_heads, 4)).transpose(1, 2) for layer in (self.k, self.v))
        if not self.native:
            k, v = (each.repeat_interleave(self.repeats, 1) for each in (k, v))
        return self.out(
            functional.scaled_dot_product_attention(q, k, v, enable_gqa=self.native).transpose(1, 2).flatten(2)
        )


class Tokens(nn.Module):
    """A class token, a position embedding and a layer scale around a block."""

    def __init__(self, block, width):
        super().__init__()
        self.embed, self.norm, self.block = nn.Linear(4, width), nn.LayerNorm(width), block
        self.token, self.position = (
            nn.Parameter(torch.randn(1, 1, width)),
            nn.Parameter(torch.randn(1, 7, width)),
        )
        self.scale, self.head = nn.Parameter(torch.rand(width)), nn.Linear(width, 5)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.embed(x)], 1) + self.position
        return self.head((x + self.scale * self.block(self.norm(x)))[:, 0])


@situation()
def residual():
    return around(16, Residual(conv(16, 24), conv(24, 16)), Residual(conv(16, 24), SqueezeExcite(24), conv(24, 16)))


@situation()
def concatenation():
    return around(16, Concat([nn.Identity(), conv(16, 8), conv(16, 12, 1)]), nn.MaxPool2d(2), out=36)


@situation()
def self_concatenation():
    return around(16, Lambda(lambda x: torch.cat([x, x], 1)), out=32)


@situation()
def chunked():
    return around(32, Halves(32))


@situation()
def stored_split():
    return around(32, Halves(32, stored=True))


@situation()
def shuffled():
    return around(32, Halves(32), Shuffle(), Halves(32), nn.ChannelShuffle(2))


@situation()
def grouped():
    return around(
        32,
        conv(32, 32, groups=2),
        conv(32, 32, 1),
        conv(32, 64, groups=8),
        conv(64, 16, 1),
        conv(16, 32, groups=16),
        out=32,
    )


@situation()
def norms():
    middle = [
        nn.GroupNorm(2, 32),
        nn.Conv2d(32, 32, 3),
        nn.GroupNorm(8, 32),
        nn.PReLU(32),
        nn.Conv2d(32, 32, 3),
    ]
    return around(32, *middle, nn.InstanceNorm2d(32, affine=True), nn.PReLU())


@situation()
def flattened():
    return nn.Sequential(
        conv(3, 16), conv(16, 16, stride=2), nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 5)
    )


@situation()
def pixel_shuffle():
    return nn.Sequential(
        conv(3, 16),
        conv(16, 64),
        nn.PixelShuffle(2),
        nn.Conv2d(16, 3, 3, padding="same", padding_mode="reflect"),
    )


@situation(6)
def generator():
    upward = [nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(16, 1, 3, 2, 1, 1)]
    return nn.Sequential(nn.Linear(6, 128), Lambda(lambda x: x.view(len(x), -1, 2, 2)), nn.ReLU(), *upward)


@situation(2, 16)
def one_dimensional():
    return nn.Sequential(
        nn.Conv1d(2, 16, 3),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Conv1d(16, 16, 3, 2, dilation=2),
        nn.GLU(1),
        nn.Conv1d(8, 2, 1),
    )


@situation(2, 4, 4, 4)
def three_dimensional():
    return nn.Sequential(
        nn.Conv3d(2, 16, 3, padding=1),
        nn.BatchNorm3d(16),
        nn.ReLU(),
        nn.Conv3d(16, 16, 3),
        nn.AvgPool3d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


@situation(10)
def table():
    return nn.Sequential(
        nn.Linear(10, 64),
        nn.LayerNorm(64),
        nn.GELU(),
        nn.Dropout(),
        nn.Linear(64, 64),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Linear(64, 1),
    )


@situation(6, 4)
def fused_attention():
    return Tokens(Attention(32, 8), 32)


@situation(6, 4)
def as_many_heads_as_their_width():
    return Tokens(Attention(16, 4, fused=False), 16)


@situation(6, 4)
def repeated_key_heads():
    return Tokens(GroupedQueryAttention(native=False), 16)


@situation(6, 4)
def native_key_heads():
    return Tokens(GroupedQueryAttention(native=True), 16)


@situation(6, 4)
def torch_transformer():
    return Tokens(nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2), 16)


@situation()
def parametrised():
    return around(16, weight_norm(nn.Conv2d(16, 32, 3)), nn.ReLU(), spectral_norm(nn.Conv2d(32, 16, 3)))


@situation()
def hooked_weight_norm():
    return around(16, nn.utils.weight_norm(nn.Conv2d(16, 32, 3)), nn.ReLU(), out=32)


@situation()
def unpooled():
    return around(32, Lambda(lambda x: functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2)))


@situation()
def constants_made_in_forward():
    return around(32, Lambda(lambda x: x * torch.tensor(0.5).add_(1) / torch.tensor([2.0])))


@situation()
def called_twice():
    block = conv(16, 16)
    return around(16, block, block)


@situation()
def shared_weight():
    one, other = conv(16, 16), conv(16, 16)
    other[0].weight = one[0].weight
    return around(16, one, other)


@situation()
class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom = conv(3, 16), conv(16, 32)
        self.up, self.mix, self.last = nn.ConvTranspose2d(32, 16, 2, 2), conv(32, 16), nn.Conv2d(16, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.last(self.mix(torch.cat([self.up(self.bottom(functional.max_pool2d(skip, 2))), skip], 1)))


@situation()
class Fusion(nn.Module):
    """Fusion weights, and a one-output convolution that gates every channel."""

    def __init__(self):
        super().__init__()
        self.one, self.other, self.gate, self.head = conv(3, 32), conv(3, 32), nn.Conv2d(32, 1, 1), head(32)
        self.weights = nn.Parameter(torch.rand(2))

    def forward(self, x):
        weights = self.weights.softmax(0)
        x = weights[0] * self.one(x) + weights[1] * self.other(x)
        return self.head(x * self.gate(x).sigmoid())


@situation()
class HardCodedView(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Sequential(conv(3, 32), conv(32, 8, stride=2)), nn.Linear(128, 5)

    def forward(self, x):
        return self.head(self.features(x).view(-1, 128))


@dataclass
class Outputs:
    scores: torch.Tensor
    extra: dict


@situation()
class AuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.top, self.head, self.auxiliary = conv(3, 32), conv(32, 32), head(32), head(32)

    def forward(self, x):
        x = self.body(x)
        return Outputs(self.head(self.top(x)), {"auxiliary": self.auxiliary(x)} if self.training else {})


@situation()
class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = conv(3, 8), head(8)
        self.usual, self.rare = (nn.Sequential(conv(8, 32), conv(32, 8)) for _ in range(2))

    def forward(self, x):
        branch = self.rare if x.mean() > 5 else self.usual
        return self.head(branch(self.stem(x)))


@situation(6, 4)
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 8))
        self.lstm, self.after = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        return self.after(self.lstm(self.before(x))[0][:, -1])


@torch.library.custom_op("tests::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


@situation()
def custom_operator():
    return around(32, conv(32, 8), Lambda(lambda x: running_sum(x.detach())), out=8)


@situation()
def through_numpy():
    return around(
        32,
        conv(32, 8),
        Lambda(lambda x: torch.from_numpy(np.sort(x.detach().cpu().numpy(), 1)).to(x.device)),
        out=8,
    )
