"""X-learning on CIFAR-10, with the same data and the same time for every side.

python benchmarks/learning.py DATA NETWORK SIDE [SIDE ...] --macs 0.15 (--minutes 5 | --epochs 5) [--seeds 0 1 2]

NETWORK is resnet20 or resnet56, whose weights are in DATA, or cnn, which is first trained and kept in DATA. All sides
train on 45,000 images, or 48,000 for the ResNets, and choose on the rest. Our sides' times include their pruning.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import cifar_resnet
import pruning_peer
import small_cnn
import torch
from torch import nn
from torch.utils.data import Dataset

import xnas

SIDES = {
    "xnas": "`learn` with a budget, from the trained network",
    "once": "The same in one step",
    "search": "The same in three steps",
    "shrink": "`shrink`, then `learn`",
    "peer": "Torch-Pruning, then `learn`'s training with the dense teacher",
    "fixed": "From scratch, uniformly narrowed to the budget",
    "chex": "From scratch, by CHEX",
    "scratch": "From scratch, by the search",
    "grown": "From scratch, grown from half the widths",
}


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


def by_peer(dense, train, val, budget):
    """Torch-Pruning's best of two criteria and of uniform or global ratios, judged after a little training."""
    images = train[0][:1000]
    slopes = pruning_peer.gradients(dense, images[:256])
    is_kept = cifar_resnet.is_kept if isinstance(dense, cifar_resnet.ResNet) else lambda name: name == "20"
    return max(
        (pair[1] for pair in pruning_peer.candidates(dense, images, budget, slopes, is_kept)),
        key=lambda model: xnas.learn(model, train, val, epochs=0.2, steps=0, lr=0.03, progress=False).report.score,
    )


def untrained(network, share=1):
    if network == "cnn":
        return small_cnn.scaled(share).eval()
    width = 2 * max(1, round(8 * share))
    return cifar_resnet.ResNet(int(network[-2:]), (width, 2 * width, 4 * width)).eval()


def trained(arguments, train, val):
    if arguments.network != "cnn":
        return cifar_resnet.pretrained(arguments.data, int(arguments.network[-2:]))
    model, path = untrained("cnn"), arguments.data / "cifar10_cnn.pt"
    if not path.exists():
        torch.save(
            xnas.learn(model, Augmented(*train), val, epochs=6, steps=0, batch_size=128).model.state_dict(), path
        )
    model.load_state_dict(torch.load(path))
    return model


def start(side, arguments, dense, images, seed):
    """The model that a side gives to `learn`, and its options."""
    budget, network = arguments.macs, arguments.network
    bound = round(budget * pruning_peer.macs(dense, images))
    match side:
        case "xnas" | "once" | "search":
            return dense, {"macs": budget, "steps": {"once": 1, "search": 3}.get(side)}
        case "shrink":
            return xnas.shrink(dense, images, macs=budget, seed=seed, progress=False).model, {"steps": 0}
        case "peer":
            return arguments.by_peer, {"steps": 0, "pretrained": True, "teacher": dense}
        case "fixed":
            models = (untrained(network, percent / 100) for percent in range(100, 0, -1))
            return next(model for model in models if pruning_peer.macs(model, images) <= bound), {"steps": 0}
        case "chex" | "scratch":
            return untrained(network), {"macs": budget, "strategy": "chex" if side == "chex" else "search"}
    return untrained(network, budget**0.5 / 2), {"macs": str(bound)}


def run(side, arguments, dense, train, val, seed):
    torch.manual_seed(seed)
    started = time.perf_counter()
    model, options = start(side, arguments, dense, train[0], seed)
    pruning = time.perf_counter() - started
    options |= {"minutes": arguments.minutes and arguments.minutes - pruning / 60, "epochs": arguments.epochs}
    options |= {"batch_size": 128 if arguments.network == "cnn" else 64, "lr": arguments.lr, "seed": seed}
    return xnas.learn(model, Augmented(*train), val, progress=False, **options), pruning


@torch.no_grad()
def accuracy(model, images, labels):
    return 100 * float((pruning_peer.scores(model.eval(), images).argmax(1) == labels).double().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("network", choices=["cnn", "resnet20", "resnet56"])
    parser.add_argument("sides", nargs="+", choices=SIDES, help=str(SIDES))
    parser.add_argument("--macs", type=float, default=0.15)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--lr", type=float)
    parser.add_argument("--no-test", action="store_true", help="leave the test set alone, to choose settings")
    arguments = parser.parse_args()
    data, cut = cifar_resnet.images(arguments.data, "train"), 45_000 if arguments.network == "cnn" else 48_000
    train, val = [each[:cut] for each in data], [each[cut:] for each in data]
    train, val, test = tuple(train), tuple(val), cifar_resnet.images(arguments.data, "test")
    dense = trained(arguments, train, val)
    # The peer's search for its best settings is not timed.
    arguments.by_peer = by_peer(dense, train, val, arguments.macs) if "peer" in arguments.sides else None
    print("| Side | Seed | MACs | Test accuracy | Validation | Epochs | Time | Structural share |")
    for seed, side in product(arguments.seeds, arguments.sides):
        result, pruning = run(side, arguments, dense, train, val, seed)
        report, seconds = result.report, result.report.seconds + pruning
        top1 = "" if arguments.no_test else f"{accuracy(result.model, *test):.2f}"
        print(
            f"| {side} | {seed} | {report.after.macs / pruning_peer.macs(dense, val[0]):.1%} | {top1} "
            f"| {report.score:.2f} | {report.epochs:.1f} | {seconds:.0f} s "
            f"| {(report.structural_seconds + pruning) / seconds:.1%} |",
            flush=True,
        )
