"""PixelHop++ beside the paper's figures and a LeNet-5.

Run `python benchmarks/pixelhop.py DATA PART [--sets ...]`. DATA holds `mnist.npz` and `cifar10.npz`, each
with `x_train`, `y_train`, `x_test` and `y_test`, and a folder `fashion-mnist` of IDX files (or give
`--fashion`). Memory is read from Linux's /proc.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from torch import nn

import xnas
from xnas.hop.channelwise import by_depthwise, by_patches
from xnas.io.arrays import read_arrays
from xnas.search.latency import milliseconds

# Parameters and test accuracy of the paper's small and large models (its tables 3 and 4).
PAPER = {
    "mnist": {"small": (29_514, 97.98), "large": (111_981, 98.49)},
    "fashion": {"small": (33_017, 88.84), "large": (127_186, 90.17)},
    "cifar10": {"small": (62_150, 64.75), "large": (115_623, 66.81)},
}
SMALL = PAPER["fashion"]["small"][0]
MODELS = {
    "small": ("small", {}),
    "large": ("large", {}),
    "paper": ("large", {"method": "paper"}),
    "fast": ("small", {"max_macs": 500_000}),
    "huge": ("large", {"max_params": 750_000}),
}
RACED = {"`max_macs=500_000`": {"max_macs": 500_000}, f"`max_params={SMALL:_}`": {"max_params": SMALL}}


def load(arguments, name):
    place = arguments.data / f"{name}.npz"
    if name == "fashion":
        place = arguments.fashion or arguments.data / "fashion-mnist"
    return read_arrays(place, "train"), read_arrays(place, "test")


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def calibration_error(probabilities, labels):
    """The gap between confidence and accuracy in percent, averaged over 15 bins of confidence."""
    confidence = probabilities.max(1)
    gaps = np.bincount((confidence * 15).astype(int), confidence - (probabilities.argmax(1) == labels))
    return 100 * np.abs(gaps).sum() / len(labels)


def accuracy(arguments):
    print("| Set | Model | Parameters | MACs | Accuracy | Paper | Calibration error | Processor time |")
    for name in arguments.sets:
        train, test = load(arguments, name)
        for model in arguments.models:
            size, settings = MODELS[model]
            (budget, published), started = PAPER[name][size], time.process_time()
            classifier = xnas.PixelHopClassifier(budget).set_params(**settings).fit(*train)
            probabilities = classifier.predict_proba(test.images)
            top1 = 100 * (probabilities.argmax(1) == test.labels).mean()
            print(
                f"| {name} | {model} | {classifier.n_parameters_:,} | {classifier.n_macs_:,} | {top1:.2f} "
                f"| {published} ({budget:,}) | {calibration_error(probabilities, test.labels):.2f} "
                f"| {time.process_time() - started:.0f} s |",
                flush=True,
            )


def as_batch(images):
    return (torch.tensor(images).unsqueeze(1) / 255).to(memory_format=torch.channels_last)


def train_lenet(images, labels, epochs=10, batch=128):
    """The paper's Fashion-MNIST LeNet-5, made fast: channels last, pooling before ReLU, fused Adam."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, padding=2), nn.MaxPool2d(2), nn.ReLU(True)),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU(True), nn.Flatten()),
        *(nn.Linear(800, 200), nn.ReLU(True), nn.Linear(200, 100), nn.ReLU(True), nn.Linear(100, 10)),
    ).to(memory_format=torch.channels_last)
    labels = torch.tensor(labels).long()
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(batch)]
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(as_batch(images[rows.numpy()])), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.inference_mode()
def predict_lenet(model, images, batch):
    parts = (model(as_batch(images[start : start + batch])) for start in range(0, len(images), batch))
    return torch.cat(list(parts)).argmax(1).numpy()


def sessions_of(models, example):
    import onnxruntime

    # Idle threads of one session must not spin while another is timed.
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            xnas.export(model, example, Path(folder, "model.onnx"))
            yield onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)


def speed(arguments):
    (images, labels), test = load(arguments, "fashion")
    train = images[: arguments.images], labels[: arguments.images]
    lenet, seconds = timed(partial(train_lenet, *train))
    ours, times = zip(
        *(timed(partial(xnas.PixelHopClassifier(**each).fit, *train)) for each in RACED.values()), strict=True
    )
    print("| | LeNet-5 |", " | ".join(RACED), "|")
    print("Parameters and MACs:", [(each.n_parameters_, each.n_macs_) for each in ours])
    top1 = (predict_lenet(lenet, test.images, 256) == test.labels).mean()
    print(f"| Accuracy | {top1:.2%} |", " | ".join(f"{each.score(*test):.2%}" for each in ours), "|")

    def row(name, theirs, mine, unit="ms"):
        cells = " | ".join(f"{theirs / each:.2f}×" for each in mine)
        print(f"| {name} | {theirs:.3g} {unit} | {cells} |", flush=True)

    row("Fit", seconds, times, "s")
    for part in (test.images, test.images[:1]):
        rivals = [partial(predict_lenet, lenet, part, batch) for batch in (128, 256, 512)[: len(part)]]
        found = milliseconds([*(partial(each.predict, part) for each in ours), *rivals], 2)
        row(f"Predict {len(part):,}, Python", min(found[len(ours) :]), found[: len(ours)])
    sessions = list(sessions_of([lenet, *ours], ours[0].module_input(test.images[:1])))
    for count in (256, 1):
        inputs = {"input": ours[0].module_input(test.images[:count]).numpy()}
        theirs, *mine = milliseconds([partial(each.run, None, inputs) for each in sessions], 2)
        row(f"Predict {count}, ONNX Runtime", theirs, mine)


def command(arguments):
    train, test = load(arguments, "fashion")
    with tempfile.TemporaryDirectory() as folder:
        data, model = Path(folder, "data.npz"), Path(folder, "hop.safetensors")
        for count in (600, 60_000):
            np.savez(
                data,
                x_train=train.images[:count],
                y_train=train.labels[:count],
                x_test=test.images,
                y_test=test.labels,
            )
            for words in (
                ["hop", data, "--max-params", str(SMALL), "-o", model],
                ["evaluate", model, "--data", data],
            ):
                line = [Path(sys.executable).with_name("xnas"), *words]
                _, seconds = timed(partial(subprocess.run, line, check=True, capture_output=True))
                print(f"| xnas {words[0]}, {count:,} training images | {seconds:.1f} s |", flush=True)


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_fit(arguments, count, side):
    """Fashion-MNIST, repeated up to `count` images and enlarged by repeating pixels."""
    (images, labels), test = load(arguments, "fashion")
    pixels = np.arange(side) * 28 // side
    rows = np.arange(count) % len(labels)
    images = images[:count, pixels][:, :, pixels][rows]
    classifier, before = xnas.PixelHopClassifier(SMALL), mebibytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    _, seconds = timed(partial(classifier.fit, images, labels[rows]))
    peak = mebibytes("VmHWM")
    top1 = classifier.score(test.images[:, pixels][:, :, pixels], test.labels)
    memory = f"{peak - before:,.0f} MiB | {peak:,.0f} MiB"
    return f"| {count:,} of {side}×{side} | {seconds:.1f} s | {memory} | {top1:.2%} |"


def scaling(arguments):
    print("| Images | Fit | Working memory | Whole process | Accuracy |")
    for count in arguments.counts:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            print(fresh.submit(measure_fit, arguments, count, arguments.side).result(), flush=True)


def dense(maps, kernels, parents):
    """The weight of the ordinary convolution that does a channel-wise hop's job."""
    weight = kernels * torch.eye(maps.shape[1])[parents, :, None, None]
    return weight.contiguous(memory_format=torch.channels_last)


def transform(arguments):
    """Useful GFLOPS of each form of the channel-wise hops, on the maps that they meet in real models."""
    (images, labels), _ = load(arguments, "fashion")
    square = torch.randn(2048, 2048)
    print(f"Matrix product: {2 * 2048**3 / milliseconds([lambda: square @ square], 0.5)[0] / 1e6:.0f} GFLOPS")
    large = images[:200].repeat(4, 1).repeat(4, 2)
    stacks = {
        "SaabTree, T = 1e-4": (
            xnas.SaabTree(threshold=1e-4, drop_threshold=1e-5).fit(images).module_,
            images,
        ),
        "Default, 112×112": (xnas.PixelHopClassifier(SMALL).fit(large, labels[:200]).module_.stack, large),
    }
    print("| Hop | Parents → kernels | Patches | Depthwise | Dense convolution |")
    for name, (stack, source) in stacks.items():
        for depth, hop in enumerate(stack.hops):
            if hop.parents is None:
                continue
            maps, padding = as_batch(source[: stack.batch_size]), hop.layout.padding
            for earlier in stack.hops[:depth]:
                maps = earlier(maps)[1]
            calls = [
                partial(by_patches, maps, hop.weight, hop.parents, padding),
                partial(by_depthwise, maps, hop.weight, hop.parent_index, padding),
                partial(nn.functional.conv2d, maps, dense(maps, hop.weight, hop.parents), padding=padding),
            ]
            flops = 2 * len(maps) * hop.n_responses * hop.layout.size**2
            rates = " | ".join(f"{flops / each / 1e6:.1f}" for each in milliseconds(calls, 0.5))
            print(f"| {name}, hop {depth + 1} | {len(set(hop.parents))} → {len(hop.parents)} | {rates} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, speed, command, scaling, transform)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--fashion", type=Path)
    parser.add_argument("--sets", nargs="+", choices=PAPER, default=list(PAPER))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["small", "large", "paper"])
    parser.add_argument("--counts", nargs="+", type=int, default=[6_000, 60_000, 600_000])
    parser.add_argument("--images", type=int, help="to fit on, for `speed`")
    parser.add_argument("--side", type=int, default=28)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
