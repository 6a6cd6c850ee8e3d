"""What `grow` and `restructure` cost, in forward passes over the data that they are given.

python benchmarks/structural_steps.py DATA MODEL:IMAGES ...

MODEL is cifar10_resnet20 or a name of timm's. Time does not depend on the weights, so timm's are random.
"""

import argparse
import time
from pathlib import Path

import cifar_resnet
import timm
import torch
from shrinking import calibration_images

import xnas


def seconds(job):
    started = time.process_time()
    job()
    return time.process_time() - started


def jobs(data, name, count):
    torch.manual_seed(0)
    if name == "cifar10_resnet20":
        model, (images, labels) = cifar_resnet.pretrained(data, 20), cifar_resnet.images(data, "train", count)
    else:
        model = timm.create_model(name, zero_init_last=False).eval()
        images, labels = calibration_images(data, name, model)[:count], torch.arange(count) % 10
    train, val = (images, labels), (images[: count // 10], labels[: count // 10])

    @torch.no_grad()
    def forward():
        for batch in images.split(16):
            model(batch)

    return {
        "forward": forward,
        "grow": lambda: xnas.grow(model, train, params=1.5, progress=False),
        "restructure": lambda: xnas.restructure(model, torch.optim.SGD(model.parameters()), train, val, macs=0.7),
        "shrink": lambda: xnas.shrink(model, images, macs=0.5, progress=False),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+")
    arguments = parser.parse_args()
    print("| Model | Images | One pass | grow | restructure | shrink |")
    for name, count in (case.split(":") for case in arguments.cases):
        one, *others = map(seconds, jobs(arguments.data, name, int(count)).values())
        print(
            f"| {name} | {count} | {one:.1f} s |", " | ".join(f"{each / one:.1f}" for each in others), "|", flush=True
        )
