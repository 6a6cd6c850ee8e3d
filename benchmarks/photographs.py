"""PixelHop++ on a user's kind of folder, beside a small CNN that trains for the same time.

python benchmarks/photographs.py DATA [--sides 64 128]

The photographs are crops of COCO's boxes, in unbalanced classes. Each fold tests on crops of images that it has not
trained on.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from torch import nn

import xnas

SMALLEST_BOX, MOST_OF_A_CLASS, FOLDS, BATCH = 32, 200, 3, 32


def crops(data, side, ranks):
    """The images, labels and source photographs of the classes that have these ranks by their number of boxes."""
    found = json.loads((data / "coco/instances_val.json").read_text())
    files = {image["id"]: data / "coco/val" / image["file_name"] for image in found["images"]}
    boxes = [box for box in found["annotations"] if min(box["bbox"][2:]) >= SMALLEST_BOX and not box["iscrowd"]]
    rows = []
    for label, (category, _) in enumerate(Counter(box["category_id"] for box in boxes).most_common()[slice(*ranks)]):
        for box in [box for box in boxes if box["category_id"] == category][:MOST_OF_A_CLASS]:
            left, top, width, height = box["bbox"]
            with Image.open(files[box["image_id"]]) as image:
                crop = image.convert("RGB").crop((left, top, left + width, top + height)).resize((side, side))
            rows.append((np.array(crop), label, box["image_id"]))
    return map(np.array, zip(*rows, strict=True))


def as_batch(images):
    return torch.tensor(images).permute(0, 3, 1, 2) / 64 - 2


def train_cnn(images, labels, seconds, rate):
    """Four strided convolutions with BatchNorm, on shifted and mirrored images, by AdamW with a falling rate."""
    torch.manual_seed(0)
    model, side = nn.Sequential(), images.shape[1]
    for inputs, outputs in ((3, 16), (16, 32), (32, 48), (48, 64)):
        model.extend([nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, labels.max() + 1)])
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    padded, labels = nn.functional.pad(as_batch(images), [side // 16] * 4, "reflect"), torch.tensor(labels)
    started = time.process_time()
    while (done := (time.process_time() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(10 * done + 0.1, 1 - done)
        rows, (top, left) = torch.randint(len(labels), (BATCH,)), torch.randint(side // 8 + 1, (2,))
        batch = padded[rows, :, top : top + side, left : left + side]
        batch[::2] = batch[::2].flip(3)
        optimizer.zero_grad()
        scores = model(batch.contiguous(memory_format=torch.channels_last))
        nn.functional.cross_entropy(scores, labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
    return model.eval()


def compare(data, side, ranks, rates):
    images, labels, sources = crops(data, side, ranks)
    folds = list(StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0).split(images, labels, sources))
    started = time.process_time()
    answers = {"PixelHop++": cross_val_predict(xnas.PixelHopClassifier(), images, labels, cv=folds)}
    seconds = (time.process_time() - started) / FOLDS
    for rate in rates:
        answers[name := f"CNN, rate {rate}"] = np.empty_like(labels)
        for train, test in folds:
            with torch.enable_grad():
                model = train_cnn(images[train], labels[train], seconds, rate)
            answers[name][test] = model(as_batch(images[test])).argmax(1).numpy()
    print(f"{side} pixels, classes of {np.bincount(labels).tolist()}, {seconds:.1f} s a fit")
    for name, each in answers.items():
        print(f"| {name} | {(each == labels).mean():.1%} | {balanced_accuracy_score(labels, each):.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sides", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--ranks", nargs=2, type=int, default=[0, 8], help="8 24 are for choosing settings")
    parser.add_argument("--rates", nargs="*", type=float, default=[0.003, 0.01])
    arguments = parser.parse_args()
    for side in arguments.sides:
        compare(arguments.data, side, arguments.ranks, arguments.rates)
