"""Train each restoration task on the benchmark's training images, and score it beside its plain remedy.

python benchmarks/restoration.py DATA TASK[:START] ... [--minutes 15] [--photographs 300]
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch

import xnas

SETS = {
    "sr": ("sr/T91", ["sr/Set5", "sr/Set14"], "92.6K"),
    "denoise": ("sr/T91", ["sr/Set14"], "92K"),
    "lowlight": ("lol/train", ["lol/test"], "92K"),
    "jpeg": ("sr/T91", ["sr/Set14"], "110K"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--photographs", type=int, default=0, help="of ImageNet's calibration images, to train on too")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for case in arguments.cases:
        task, _, start = case.partition(":")
        training, tests, params = SETS[task]
        settings = {"minutes": arguments.minutes, "params": params, "start": start or None}
        with tempfile.TemporaryDirectory() as folder:
            images = (arguments.data / training).copy(Path(folder, "images"))
            extra = sorted((arguments.data / "imagenet/calibration").glob("*/*"))
            for path in random.Random(0).sample(extra, arguments.photographs):
                path.copy(images / f"{path.parent.name}{path.suffix}")
            result = xnas.restore.train(task, images, progress=False, seed=arguments.seed, **settings)
        xnas.save(result.model, f"{task}{start}.safetensors")
        report = result.report
        print(
            f"{case}: {report.after.params:,} parameters, {report.seconds:.0f} s on {torch.get_num_threads()} threads"
        )
        print(f"Validation {report.metric}: {report.score:.4g}", *report.steps, sep="\n")
        for test in tests:
            quality = xnas.restore.evaluate(result.model, arguments.data / test, progress=False)
            for name, each in (quality.baselines | {"xnas": quality.to_dict()}).items():
                print(f"| {test} | {name} | {each['psnr']:.2f} | {each['ssim']:.4f} |", flush=True)
