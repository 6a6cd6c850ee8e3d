"""Networks that give what to add to an image. Their last layer starts at zero.

SRResNet and LapSRN upsample by nearest neighbours and a convolution, as X-SRGAN does, so that single channels can be
pruned there.
"""

from torch import Tensor, nn
from torch.nn import functional

_SLOPE = 0.1
# Pixels vary by about a quarter, and the detail that enlarging misses by a few hundredths.
_PIXEL_GAIN, _DETAIL = 4, 0.03


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _silent(inputs: int, outputs: int) -> nn.Conv2d:
    layer = _conv(inputs, outputs)
    for tensor in layer.parameters():
        nn.init.zeros_(tensor)
    return layer


def _activation() -> nn.Module:
    return nn.LeakyReLU(_SLOPE, inplace=True)


def _factors(scale: int) -> list[int]:
    return [2, 2] if scale == 4 else [scale]


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class SRResNet(nn.Module):
    """SRGAN's generator without BatchNorm. At scale 1 it works on 2×2 blocks, which takes a quarter of the time."""

    def __init__(self, inputs: int, width: int, blocks: int, scale: int) -> None:
        super().__init__()
        self.fold = 2 if scale == 1 else 1
        self.reach = self.fold * (2 * blocks + 4)
        """No output depends on input pixels further away than this."""
        self.head = _conv(inputs * self.fold**2, width)
        residuals = (_Residual(_conv(width, width), _activation(), _conv(width, width)) for _ in range(blocks))
        self.body = _Residual(*residuals, _conv(width, width))
        self.tail = nn.Sequential()
        for factor in _factors(scale)[:-1]:
            self.tail.extend([nn.Upsample(scale_factor=factor), _conv(width, width // 2), _activation()])
            width //= 2
        if scale > 1:
            self.tail.append(nn.Upsample(scale_factor=_factors(scale)[-1]))
        self.tail.append(_silent(width, 3 * self.fold**2))

    def forward(self, x: Tensor) -> Tensor:
        if self.fold == 1:
            return self.tail(self.body(self.head(x)))
        height, width = x.shape[2:]
        even = functional.pad(x, (0, width % 2, 0, height % 2), "replicate")
        folded = self.tail(self.body(self.head(functional.pixel_unshuffle(even, 2))))
        return functional.pixel_shuffle(folded, 2)[..., :height, :width]


class LapSRN(nn.Module):
    """Lai et al.'s pyramid: each level enlarges the features and adds its own detail to the enlarged image."""

    def __init__(self, inputs: int, width: int, blocks: int, scale: int) -> None:
        super().__init__()
        self.factors, self.reach = _factors(scale), 2 * blocks + 6
        self.head = _conv(inputs, width)
        self.levels, self.details = nn.ModuleList(), nn.ModuleList()
        for level, factor in enumerate(self.factors):
            # Later levels have four times the positions, so the depth goes to the first.
            deep = [each for _ in range(1 if level else 2 * blocks) for each in (_conv(width, width), _activation())]
            up = nn.Upsample(scale_factor=factor), _conv(width, max(2, width // 2)), _activation()
            self.levels.append(nn.Sequential(_Residual(*deep), *up))
            self.details.append(_silent(width := max(2, width // 2), 3))

    def forward(self, x: Tensor) -> Tensor:
        features, image = self.head(x), None
        for level, detail, factor in zip(self.levels, self.details, self.factors, strict=True):
            added = detail(features := level(features))
            image = added if image is None else added + functional.interpolate(image, None, factor, "bilinear")
        assert image is not None
        return image


class SubPixel(nn.Module):
    """Works at the low resolution throughout, as Shi et al.'s ESPCN does, with a shortcut around every layer."""

    def __init__(self, inputs: int, width: int, blocks: int, scale: int) -> None:
        super().__init__()
        self.scale, self.reach = scale, 2 * blocks + 2
        self.head = _conv(inputs, width)
        self.body = nn.Sequential(*(_Residual(_conv(width, width), _activation()) for _ in range(2 * blocks)))
        self.tail = _silent(width, 3 * scale**2)

    def forward(self, x: Tensor) -> Tensor:
        return functional.pixel_shuffle(_DETAIL * self.tail(self.body(self.head(_PIXEL_GAIN * x))), self.scale)


NETWORKS = {"srresnet": SRResNet, "lapsrn": LapSRN, "subpixel": SubPixel}
