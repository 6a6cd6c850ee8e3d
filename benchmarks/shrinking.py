"""Top-1 accuracy after shrinking without training: xnas beside Torch-Pruning at equal MACs.

python benchmarks/shrinking.py DATA [MODEL:BUDGET ...] [--no-peer]

docs/benchmarks.md says what DATA must hold. The shrunk ImageNet models are left in the current folder.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import cifar_resnet
import pruning_peer
import timm
import torch
from torch.utils.data import default_collate

import xnas
from xnas.io.card import card_of
from xnas.io.classes import class_folders, outputs_for
from xnas.io.images import Images, find_images

CASES = ["resnet50.tv_in1k:0.5", "resnet18.a1_in1k:0.5", "cifar10_resnet56:0.5"]


def load(data, name):
    """The model, 1,000 calibration images, and the test images with their labels."""
    if name.startswith("cifar10_resnet"):
        model = cifar_resnet.pretrained(data, int(name.removeprefix("cifar10_resnet")))
        return model, cifar_resnet.images(data, "train", 1000)[0], *cifar_resnet.images(data, "test")
    model = timm.create_model(name, pretrained=True).eval()
    card, test = card_of(model), data / "imagenet/val"
    paths = find_images(data / "imagenet/calibration"), find_images(test)
    calibration, images = (default_collate(list(Images(each, card.preprocessing))) for each in paths)
    labels = torch.tensor(outputs_for(class_folders(test, paths[1]), card.classes, 1000))
    return model, calibration[torch.randperm(len(calibration))], images, labels


@torch.no_grad()
def scores(model, images):
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    return torch.cat([model(batch) for batch in images.split(4 if images.shape[-1] > 64 else 50)])


def peers(name, model, calibration, budget):
    """Each criterion, with uniform or global ratios: whichever follows the dense model better on spare images."""

    def ignored(module):
        # The CIFAR network pads its shortcuts with zeros, so Torch-Pruning must leave its residual stream whole.
        return (
            module == "linear" or module.endswith("conv2")
            if name.startswith("cifar")
            else module in ("fc", "classifier")
        )

    slopes, spare = pruning_peer.gradients(model, calibration[:64]), calibration[-48:]
    ideal = scores(model, spare).softmax(1)
    for criterion in pruning_peer.CRITERIA:
        pruned = (
            pruning_peer.prune(model, calibration, budget, criterion, slopes, ignored, each) for each in (False, True)
        )
        pairs = [(small, pruning_peer.recalibrated(small, calibration[:256])) for small in pruned if small is not None]
        plain, mended = min(pairs, key=lambda pair: torch.nn.functional.cross_entropy(scores(pair[1], spare), ideal))
        yield f"Torch-Pruning, {criterion}", plain
        yield f"Torch-Pruning, {criterion}, BatchNorm recalibrated", mended


def by_command_line(data, name, budget):
    """The shrunk model, and the time, the peak memory and the speed-ups of `xnas shrink`."""
    output = Path(f"{name}-{budget}.safetensors")
    command = f"shrink timm/{name} --macs {budget} -o {output} --json".split()
    process = subprocess.Popen(
        [sys.executable, "-m", "xnas", *command, "--data", data / "imagenet/calibration"],
        stdout=subprocess.PIPE,
    )
    report = json.load(process.stdout)
    gibibytes = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
    before, after = report["before"]["latency_ms"], report["after"]["latency_ms"]
    faster = ", ".join(f"{before[runtime] / after[runtime]:.2f}× in {runtime}" for runtime in before)
    return xnas.load(output), f"{report['seconds']:.0f} s, {gibibytes:.2f} GiB; {faster}"


def compare(data, name, budget, with_peer):
    torch.manual_seed(0)
    model, calibration, images, labels = load(data, name)

    def accuracy(network):
        return 100 * float((scores(network, images).argmax(1) == labels).double().mean())

    def row(method, network, seconds=""):
        top1, share = accuracy(network), pruning_peer.macs(network, images) / pruning_peer.macs(model, images)
        print(f"| {name} | {method} | {share:.1%} | {top1:.1f} | {dense - top1:.1f} | {seconds} |", flush=True)

    start = time.perf_counter()
    dense = accuracy(model)
    print(
        f"| {name} | Dense | 100% | {dense:.1f} | | {time.perf_counter() - start:.0f} s to evaluate |",
        flush=True,
    )
    if name.startswith("cifar"):
        result = xnas.shrink(model, calibration, macs=budget, progress=False)
        row("**xnas**", result.model, f"{result.report.seconds:.0f} s")
    else:
        row("**xnas**", *by_command_line(data, name, budget))
    for method, network in peers(name, model, calibration, budget) if with_peer else ():
        row(method, network)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    print("| Model | Method | MACs | Top-1 | Drop | Cost and speed-up |\n|---|---|---|---|---|---|")
    for case in arguments.cases:
        name, budget = case.split(":")
        compare(arguments.data, name, float(budget), not arguments.no_peer)
