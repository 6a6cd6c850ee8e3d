"""Torch-Pruning, brought to a MACs budget with its best settings."""

import copy

import torch
import torch_pruning
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

CRITERIA = {
    "L2": lambda: torch_pruning.importance.GroupMagnitudeImportance(p=2),
    "Taylor": torch_pruning.importance.GroupTaylorImportance,
}


def macs(model, x):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x[:1])
    return counter.get_total_flops() // 2


@torch.no_grad()
def scores(model, images):
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    return torch.cat([model(batch) for batch in images.split(4 if images.shape[-1] > 64 else 50)])


def divergence(model, dense, images):
    return float(nn.functional.cross_entropy(scores(model, images), scores(dense, images).softmax(1)))


def candidates(model, images, budget, slopes, ignored, criteria=CRITERIA):
    """Each criterion with uniform and with global ratios, as it is and with BatchNorm recalibrated."""
    for criterion in criteria:
        for globally in (False, True):
            if (small := prune(model, images, budget, criterion, slopes, ignored, globally)) is not None:
                yield small, recalibrated(small, images[:256])


def gradients(model, images):
    """For the Taylor criterion. The model's own predictions stand in for labels, which neither side gets."""
    model = copy.deepcopy(model)
    for batch in images.split(8):
        scores = model(batch)
        nn.functional.cross_entropy(scores, scores.argmax(1)).backward()
    return [parameter.grad for parameter in model.parameters()]


def prune(model, x, budget, criterion, slopes, ignored, globally):
    """The least pruned model within the budget, by bisection on the pruning ratio."""

    deepest = max(0.8, 1.1 - budget)

    def pruned(ratio):
        small = copy.deepcopy(model)
        for parameter, slope in zip(small.parameters(), slopes, strict=True):
            parameter.grad = slope.clone()
        torch_pruning.pruner.BasePruner(
            small,
            x[:1],
            CRITERIA[criterion](),
            pruning_ratio=ratio,
            max_pruning_ratio=max(0.9, deepest),
            global_pruning=globally,
            ignored_layers=[module for name, module in small.named_modules() if ignored(name)],
        ).step()
        return small.eval()

    low, high, best, bound = 0.0, deepest, None, budget * macs(model, x)
    for _ in range(7):
        small = pruned((low + high) / 2)
        if macs(small, x) <= bound:
            high, best = (low + high) / 2, small
        else:
            low = (low + high) / 2
    return best


@torch.no_grad()
def recalibrated(model, images):
    """A copy whose BatchNorm statistics are measured afresh."""
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.reset_running_stats()
            norm.train().momentum = None
    for batch in images.split(32):
        model(batch)
    return model.eval()
