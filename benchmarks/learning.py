"""X-learning on CIFAR-10, with the same data and the same time for every side.

python benchmarks/learning.py DATA SIDE [SIDE ...] [--depth 56] [--macs 0.47] [--minutes 15]

Sides start from the pretrained network (`xnas`, `search`, `once`, `peer`) or from scratch (`chex`, `narrow`). They
train on 48,000 images and choose on 2,000. Each side's time includes its pruning.
"""

import argparse
import time
from pathlib import Path

import cifar_resnet
import pruning_peer
import torch
from torch import nn
from torch.utils.data import Dataset

import xnas

BATCH = 64


class Augmented(Dataset):
    """Shifts of up to four pixels, and mirror images."""

    def __init__(self, images, labels):
        self.images, self.labels = nn.functional.pad(images, [4] * 4, "reflect"), labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left, mirror = torch.randint(9, (3,)).tolist()
        image = self.images[index, :, top : top + 32, left : left + 32]
        return image.flip(-1) if mirror % 2 else image, self.labels[index]


def sgd(rate):
    return lambda weights: torch.optim.SGD(weights, rate, 0.9, weight_decay=5e-4, nesterov=True)


def by_peer(dense, images, budget):
    """Torch-Pruning's best of two criteria, with uniform or global ratios."""
    slopes = pruning_peer.gradients(dense, images[:256])
    return min(
        (pair[1] for pair in pruning_peer.candidates(dense, images, budget, slopes, cifar_resnet.is_kept)),
        key=lambda model: pruning_peer.divergence(model, dense, images[-512:]),
    )


def narrowed(depth, images, budget):
    """The widest network of the usual proportions within the budget."""
    bound = budget * pruning_peer.macs(cifar_resnet.ResNet(depth).eval(), images)
    models = (cifar_resnet.ResNet(depth, (width, 2 * width, 4 * width)).eval() for width in range(16, 0, -2))
    return next(model for model in models if pruning_peer.macs(model, images) <= bound)


def run(side, arguments, train, val):
    started, budget = time.perf_counter(), arguments.macs
    dense, options = cifar_resnet.pretrained(arguments.data, arguments.depth), {"macs": budget}
    plain = {"steps": 0, "distill": False}
    if side == "search":
        options["steps"] = 3
    elif side == "once":
        dense, options = xnas.shrink(dense, train[0], macs=budget, progress=False).model, plain
    elif side == "peer":
        dense, options = by_peer(dense, train[0][:1000], budget), plain | {"pretrained": True}
        options |= {"optimizer": sgd(arguments.sgd)} if arguments.sgd else {}
    elif side == "chex":
        dense, options["strategy"] = cifar_resnet.ResNet(arguments.depth), "chex"
    elif side == "narrow":
        dense, options = narrowed(arguments.depth, train[0], budget), plain
    pruning = time.perf_counter() - started
    options |= {"minutes": arguments.minutes - pruning / 60, "batch_size": BATCH, "lr": arguments.lr}
    return xnas.learn(dense, Augmented(*train), val, progress=False, **options), pruning


@torch.no_grad()
def accuracy(model, images, labels):
    return 100 * float((pruning_peer.scores(model.eval(), images).argmax(1) == labels).double().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sides", nargs="+", choices=["xnas", "search", "once", "peer", "chex", "narrow"])
    parser.add_argument("--depth", type=int, default=56)
    parser.add_argument("--macs", type=float, default=0.47)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--lr", type=float, help="of the default optimiser")
    parser.add_argument("--sgd", type=float, help="fine-tune the peer by SGD at this rate")
    parser.add_argument("--no-test", action="store_true", help="leave the test set alone, to choose settings")
    arguments = parser.parse_args()
    images, labels = cifar_resnet.images(arguments.data, "train")
    test = cifar_resnet.images(arguments.data, "test")
    full = pruning_peer.macs(cifar_resnet.ResNet(arguments.depth).eval(), images)
    print("| Side | MACs | Test accuracy | Validation | Epochs | Time | Structural share |")
    for side in arguments.sides:
        torch.manual_seed(0)
        result, pruning = run(side, arguments, (images[:48_000], labels[:48_000]), (images[48_000:], labels[48_000:]))
        report, seconds = result.report, result.report.seconds + pruning
        top1 = "" if arguments.no_test else f"{accuracy(result.model, *test):.2f}"
        print(
            f"| {side} | {report.after.macs / full:.1%} | {top1} | {report.score:.2f} | {report.epochs:.1f} "
            f"| {seconds:.0f} s | {(report.structural_seconds + pruning) / seconds:.1%} |",
            *report.steps,
            sep="\n",
            flush=True,
        )
