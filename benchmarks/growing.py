"""Growth by `xnas.grow`, beside random new units and the same size trained from scratch, on Fashion-MNIST.

python benchmarks/growing.py FOLDER_OF_IDX_FILES

A narrow model is trained, grown and trained on. All sides get the widths that xnas chose, and the same batches.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn

import xnas
from xnas.io.arrays import read_arrays

BEFORE = 900
SEEDS, BATCH, STEPS, EVERY = 3, 64, 300, 20


def mlp(first=8, second=8):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, first),
        nn.ReLU(),
        nn.Linear(first, second),
        nn.ReLU(),
        nn.Linear(second, 10),
    )


def cnn(first=4, second=4):
    layers = [nn.Conv2d(1, first, 3, 2, 1), nn.ReLU(), nn.Conv2d(first, second, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(49 * second, 10))


def layers(model):
    return [layer for layer in model if hasattr(layer, "weight")]


@torch.no_grad()
def randomly_grown(narrow, wide, idle):
    """Old weights in a freshly initialised wider model. With `idle`, new units start with no say, as in Net2Net."""
    for old, new in zip(layers(narrow), layers(wide), strict=True):
        outputs, inputs = old.weight.shape[:2]
        if idle:
            new.weight[:outputs] = 0
        new.weight[:outputs, :inputs], new.bias[:outputs] = old.weight, old.bias
    return wide


def train(model, data, test, seed, steps=STEPS):
    """The test accuracy at the start and then every few steps."""
    model.to(memory_format=torch.channels_last)
    optimizer, accuracies = torch.optim.Adam(model.parameters(), 1e-3, fused=True), []
    batches = torch.randint(len(data[0]), (steps + 1, BATCH), generator=torch.Generator().manual_seed(seed))
    for step, batch in enumerate(batches):
        if test and step % EVERY == 0:
            with torch.no_grad():
                answers = torch.cat([model(part).argmax(1) for part in test[0].split(500)])
                accuracies.append(100 * float((answers == test[1]).float().mean()))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data[0][batch]), data[1][batch]).backward()
        optimizer.step()
    return accuracies


def compare(build, data, test):
    curves = {}
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        narrow = build()
        train(narrow, data, None, seed + 100, BEFORE)
        grown = xnas.grow(narrow, data, params=4, seed=seed, progress=False).model
        widths = [len(layer.weight) for layer in layers(grown)[:-1]]
        sides = {
            "xnas.grow": grown,
            "Random units": randomly_grown(narrow, build(*widths), idle=False),
            "Random units, output weights zero": randomly_grown(narrow, build(*widths), idle=True),
            "Not grown": copy.deepcopy(narrow),
        }
        for name, model in sides.items():
            curves.setdefault(name, []).append(train(model, data, test, seed))
        train(scratch := build(*widths), data, None, seed + 100, BEFORE)
        curves.setdefault("From scratch, counting the narrow model's steps", []).append(
            train(scratch, data, test, seed)
        )
    means = {name: np.mean(runs, 0) for name, runs in curves.items()}
    # Single evaluations are noisy, so each point is the mean of three neighbours.
    smooth = {name: np.convolve(curve, np.ones(3) / 3, "valid") for name, curve in means.items()}
    for name, curve in smooth.items():
        reached = np.flatnonzero(smooth["xnas.grow"] >= curve[-1])
        steps = (reached[0] + 2) * EVERY if len(reached) else "never"
        print(f"| {build.__name__.upper()} | {name} | {means[name][0]:.1f} | {curve[-1]:.1f} | {steps} |", flush=True)


def tensors(folder, split):
    images, labels = read_arrays(folder, split)
    return torch.tensor(images).unsqueeze(1) / 127.5 - 0.57, torch.tensor(labels).long()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--validation", action="store_true", help="score on training images set aside, to choose settings"
    )
    arguments = parser.parse_args()
    images, labels = tensors(arguments.folder, "train")
    test = (images[55_000:], labels[55_000:]) if arguments.validation else tensors(arguments.folder, "test")
    print(f"| Model | Start | Just after growing | After {STEPS} steps | Steps for xnas.grow to match |")
    print("|---|---|---|---|---|")
    for build in (mlp, cnn):
        compare(build, (images[:55_000], labels[:55_000]), test)
