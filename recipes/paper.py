"""The XNAS paper's classifiers, by X-learning.

torchrun --nproc-per-node 8 recipes/paper.py NAME DATA -o FILE

DATA holds the class folders `train` and `val`: ImageNet's, or CIFAR-10's for x-resnet164. Validation images for
the search are taken from `train`, so `val` is only used for the final figure. A stopped run resumes.
"""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

import xnas

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CHOOSING_IMAGES = 5000


@dataclass
class Recipe:
    model: str
    macs: str | float
    epochs: int
    side: int = 224


RECIPES = {
    "x-resnet50": Recipe("resnet50.tv_in1k", "2G", 90),
    "x-mobilenetv1": Recipe("mobilenetv1_100.ra4_e3600_r224_in1k", "170M", 150),
    "x-mobilenetv2": Recipe("mobilenetv2_100.ra_in1k", "210M", 150),
    # The paper names these two without giving their sizes.
    "x-mnasnet": Recipe("mnasnet_100.rmsp_in1k", 0.7, 150),
    "x-resnet164": Recipe("resnet164", 0.5, 200, side=32),
}


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        steps = (inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)
        self.branch = nn.Sequential()
        for ins, outs, kernel, step in steps:
            self.branch.extend(
                [nn.BatchNorm2d(ins), nn.ReLU(), nn.Conv2d(ins, outs, kernel, step, kernel // 2, bias=False)]
            )
        self.shortcut = nn.Identity() if inputs == 4 * width else nn.Conv2d(inputs, 4 * width, 1, stride, bias=False)

    def forward(self, x):
        return self.shortcut(x) + self.branch(x)


def resnet164(blocks=18):
    """He et al.'s pre-activation network for CIFAR-10."""
    layers, inputs = [nn.Conv2d(3, 16, 3, padding=1, bias=False)], 16
    for width in (16, 32, 64):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if width > 16 and not block else 1))
            inputs = 4 * width
    return nn.Sequential(
        *layers, nn.BatchNorm2d(256), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)
    )


def folder(path, side, training):
    if side <= 32:
        steps = [transforms.RandomCrop(side, 4)] * training
    elif training:
        steps = [transforms.RandomResizedCrop(side)]
    else:
        steps = [transforms.Resize(side * 8 // 7), transforms.CenterCrop(side)]
    steps += [transforms.RandomHorizontalFlip()] * training + [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return datasets.ImageFolder(path, transforms.Compose(steps))


def main(name, data, output, smoke=False, epochs=None, batch_size=256):
    """With `smoke`: no download, 32-pixel images, one epoch and one small step."""
    recipe = RECIPES[name]
    torch.manual_seed(0)
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    model = resnet164(2 if smoke else 18) if recipe.model == "resnet164" else timm.create_model(recipe.model, not smoke)
    side, workers = (32, 0) if smoke else (recipe.side, min(8, torch.get_num_threads() - 1))
    training, choosing = (folder(data / "train", side, each) for each in (True, False))
    order, count = torch.randperm(len(training)).tolist(), min(CHOOSING_IMAGES, len(training) // 4)
    parts = Subset(training, order[count:]), Subset(choosing, order[:count])
    settings = {"macs": recipe.macs, "epochs": epochs or recipe.epochs, "logs": f"{output}.logs"}
    result = xnas.learn(
        model.to(device),
        *(DataLoader(part, batch_size, num_workers=workers) for part in parts),
        batch_size=batch_size,
        checkpoint=f"{output}.checkpoint",
        **({"macs": 0.9, "epochs": 1, "factorize": False} if smoke else settings),
    )
    if os.environ.get("RANK", "0") == "0":
        xnas.save(result.model, output)
        testing = folder(data / "val", side, False)
        # A part of the validation set may lack some classes.
        testing.target_transform = [training.class_to_idx[name] for name in testing.classes].__getitem__
        final = DataLoader(testing, batch_size, num_workers=workers)
        with torch.no_grad():
            hits = sum(int((result.model.eval()(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in final)
        print(f"{name}: top-1 {hits / len(final.dataset):.2%} at {result.report.after.macs:,} MACs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--smoke", action="store_true", help="a quick check of the whole recipe")
    main(**vars(parser.parse_args()))
