"""The estimated drop beside the measured one, on a GPU if there is one.

python benchmarks/drops.py DATA MODEL:ARGUMENTS ...

The arguments are those of `shrink`, as in `resnet34.a1_in1k:max_drop=1` or `cifar10_resnet20:macs=0.5,minutes=5`.
"""

import argparse
import time
from pathlib import Path

import pruning_peer
import torch
from shrinking import calibration_images, dense_model, keywords, test_images

import xnas

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def row(data, name, arguments):
    model = dense_model(data, name).to(DEVICE)
    calibration, started = calibration_images(data, name, model), time.process_time()
    result = xnas.shrink(model, calibration, progress=False, **keywords(arguments))
    seconds = time.process_time() - started
    report, (images, labels) = result.report, test_images(data, name, model)
    dense, small = (
        100 * float((pruning_peer.scores(each, images.to(DEVICE)).argmax(1).cpu() == labels).double().mean())
        for each in (model, result.model)
    )
    return (
        f"| {name} ({dense:.1f}) | `{arguments}` | {report.after.macs / report.before.macs:.0%} "
        f"| {report.fidelity.drop:.1f} | {dense - small:.1f} | {seconds:.0f} s |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+")
    arguments = parser.parse_args()
    print("| Model | Asked for | MACs | Estimated | Measured | Processor time |", "|---" * 6 + "|", sep="\n")
    for case in arguments.cases:
        print(row(arguments.data, *case.split(":")), flush=True)
