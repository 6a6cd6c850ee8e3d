"""How `shrink` depends on the number of images and on depth, and how well it meets a latency budget.

python benchmarks/scaling.py DATA images|floor|depth|latency
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import pruning_peer
import timm
import torch
from shrinking import calibration_images, dense_model, test_images

import xnas
from xnas.report.latency import Runtime

SMALL = "resnet18.a1_in1k"


def images(data):
    model = dense_model(data, SMALL)
    test, labels = test_images(data, SMALL, model)
    for count in (32, 100, 320):
        result = xnas.shrink(model, calibration_images(data, SMALL, model, count), macs=0.5, progress=False)
        top1 = 100 * (pruning_peer.scores(result.model, test).argmax(1) == labels).double().mean()
        print(f"| {count} images | {top1:.1f} | {result.report.seconds:.0f} s |", flush=True)


@torch.no_grad()
def floor(data):
    """ResNet-50's forward pass, at the best of two batch sizes."""
    x = torch.randn(32, 3, 224, 224)
    for layout in (torch.contiguous_format, torch.channels_last):
        model, times = timm.create_model("resnet50").eval().to(memory_format=layout), []
        model(x[:4])
        for size in (4, 16):
            started = time.perf_counter()
            for batch in x.split(size):
                model(batch)
            times.append((time.perf_counter() - started) * 1000 / len(x))
        print(f"| {layout} | {min(times):.0f} s for 1,000 images |", flush=True)


def depth(data):
    """Time does not depend on the weights, so they are random."""
    for name in ("resnet50", "resnet152"):
        model = timm.create_model(name, zero_init_last=False).eval()
        report = xnas.shrink(model, torch.randn(16, 3, 224, 224), macs=0.5, progress=False).report
        print(f"| {name} | {len(report.layers)} layers | {report.seconds:.0f} s |", flush=True)


def latency(data):
    """The last case is shrunk beside a process that keeps a core busy. All are timed again afterwards."""
    model = dense_model(data, SMALL)
    x = calibration_images(data, SMALL, model, 16)
    cases = [("onnxruntime", 1, [0.7, 0.5], False), ("pytorch", 4, [0.6], False), ("pytorch", 1, [0.6], True)]
    for name, batch, budgets, noisy in cases:
        noise = subprocess.Popen([sys.executable, "-c", f"while {noisy}: pass"])
        try:
            results = xnas.shrink(model, x, latency=budgets, runtime=name, batch_size=batch, progress=False)
        finally:
            noise.kill()
        runtime = Runtime(name, x.device)
        dense, *times = runtime.time([runtime.job(each, x[:batch]) for each in (model, *(r.model for r in results))], 4)
        for budget, result, own in zip(budgets, results, times, strict=True):
            share = result.report.after.macs / result.report.before.macs
            print(f"| {name} | {batch} | {noisy} | {budget} | {own / dense:.3f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (images, floor, depth, latency)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.data)
