"""Time every command, and the function behind it, on a small and a large input.

python benchmarks/interfaces.py DATA [small|large ...]

Time hardly depends on the weights, so they are random. Estimators have their own benchmark.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch

import xnas
from xnas.io.card import card_of
from xnas.io.images import Images, find_images

# The model, its number of photographs, the number of digits for PixelHop++, and the images to restore.
INPUTS = {"small": ("test_resnet", 30, 2_000, "Set5"), "large": ("regnetx_002", 300, 20_000, "T91")}
TRAINING_MINUTES = 0.1


def seconds(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def prepared(data, folder, name, photographs, digits):
    """Writes the inputs that commands read, and returns the same for functions."""
    torch.manual_seed(0)
    model = timm.create_model(name, zero_init_last=False).eval()
    xnas.save(model, folder / "model")
    for source in sorted((data / "imagenet/calibration").iterdir())[:photographs]:
        shutil.copytree(source, folder / "images" / source.name)
    images = torch.stack(list(Images(find_images(folder / "images"), card_of(model).preprocessing)))
    mnist = np.load(data / "mnist.npz")
    arrays = {key: mnist[key][: digits if "train" in key else digits // 5] for key in mnist}
    np.savez(folder / "digits.npz", **arrays)
    return model, images, arrays


def jobs(data, folder, name, photographs, digits, restored):
    """For each job: its command's arguments, and its call in Python."""
    model, x, mnist = prepared(data, folder, name, photographs, digits)
    labelled, quiet, pictures = (x, torch.arange(len(x))), {"progress": False}, data / "sr" / restored
    tenth = tuple(each[: len(x) // 10] for each in labelled)
    own = partial(xnas.load, folder / "sr")

    def restructure():
        xnas.restructure(model, torch.optim.SGD(model.parameters()), labelled, labelled, macs=0.7)

    @torch.no_grad()
    def forward():
        for batch in x.split(8):
            model(batch)

    return {
        "A forward pass": (None, forward),
        "--help": ("--help", None),
        "evaluate": ("evaluate model --data images", None),
        "predict": ("predict model images", None),
        "inspect": ("inspect model --data images", lambda: xnas.inspect(model, labelled, **quiet)),
        "shrink": ("shrink model --data images --macs 0.5 -o small", lambda: xnas.shrink(model, x, macs=0.5, **quiet)),
        "grow": (None, lambda: xnas.grow(model, labelled, params=1.5, **quiet)),
        "restructure": (None, restructure),
        "learn, one epoch": (
            "learn model --data images --macs 0.7 --epochs 1 -o learnt",
            lambda: xnas.learn(model, labelled, tenth, macs=0.7, epochs=1, **quiet),
        ),
        "save": (None, lambda: xnas.save(model, folder / "again")),
        "load": (None, lambda: xnas.load(folder / "small")),
        "export": ("export model -o model.onnx", lambda: xnas.export(model, x[:1], folder / "again.onnx")),
        "hop": (
            "hop digits.npz --max-params 30000 -o hop",
            lambda: xnas.PixelHopClassifier(30000).fit(mnist["x_train"], mnist["y_train"]),
        ),
        f"restore train, {60 * TRAINING_MINUTES:.0f} s asked": (
            f"restore train sr --data {pictures} --minutes {TRAINING_MINUTES} -o sr",
            lambda: xnas.restore.train("sr", pictures, minutes=TRAINING_MINUTES, **quiet),
        ),
        "restore apply": (
            f"restore apply sr {pictures} -o restored",
            lambda: xnas.restore.apply(own(), [pictures], folder / "again restored", **quiet),
        ),
        "restore evaluate": (
            f"evaluate sr --data {pictures}",
            lambda: xnas.restore.evaluate(own(), pictures, **quiet),
        ),
        "demo": ("demo" if name == INPUTS["small"][0] else None, None),
    }


def measure(data, size):
    with tempfile.TemporaryDirectory() as folder:
        print(f"| {size} | Command | Python |\n|---|---|---|")
        for job, (arguments, call) in jobs(data, Path(folder), *INPUTS[size]).items():
            command = arguments and partial(
                subprocess.run,
                [sys.executable, "-m", "xnas", *arguments.split()],
                cwd=folder,
                check=True,
                capture_output=True,
            )
            times = (f"{seconds(each):.2f}" if each else "" for each in (command, call))
            print(f"| {job} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sizes", nargs="*", default=list(INPUTS))
    arguments = parser.parse_args()
    for size in arguments.sizes:
        measure(arguments.data.resolve(), size)
