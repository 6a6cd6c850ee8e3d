"""A plain CNN for CIFAR-10 that is small enough to converge in minutes on one core."""

from itertools import pairwise

from torch import nn

FULL = (32, 32, 64, 64, 128, 128)


def build(widths=FULL):
    """Three stages of two layers. Each starts with a stride."""
    model = nn.Sequential()
    for index, (inputs, outputs) in enumerate(pairwise((3, *widths))):
        model.extend(
            [nn.Conv2d(inputs, outputs, 3, 2 - index % 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
        )
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)])


def scaled(share):
    return build([round(share * width) for width in FULL])
