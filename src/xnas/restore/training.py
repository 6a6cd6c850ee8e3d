"""`xnas.restore.train`: each task as a call of `xnas.learn`."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import default_collate

from xnas.errors import BudgetError, DataError
from xnas.io.card import Card, Preprocessing, set_card
from xnas.io.devices import device_named
from xnas.io.files import PathLike
from xnas.progress import Progress
from xnas.restore.pairs import find_pairs
from xnas.restore.patches import MOST_IMAGES, Patches
from xnas.restore.restorer import Restorer
from xnas.search.budget import SHRINKING, upper_bound
from xnas.verbs.learn import learn, undisturbed
from xnas.verbs.result import Result

_BATCH, _VALIDATION_PATCHES, _HELD_OUT = 16, 96, 0.05
_MOST_PARAMS = 20_000_000
_OVERSIZE = 1.6
# What a unit of the stand-in's rate is worth, in squared errors over the squared step. Much less, and the first
# network would gain by amplifying the image.
_RATE_WORTH, _CLOSENESS = 0.35, 0.5


def train(
    task: str,
    data: PathLike,
    *,
    minutes: float | None = None,
    params: int | str = "92K",
    start: Literal["direct", "large"] | None = None,
    network: str | None = None,
    scale: int = 4,
    sigma: float = 25,
    ratio: float = 20,
    device: str | torch.device = "cpu",
    **options: Any,
) -> Result:
    """Train a `Restorer` on a folder of images.

    Args:
        task: "sr", "denoise", "lowlight" or "jpeg". For "lowlight", `data` holds the folders `low` and `high`.
        minutes: The length of the training, after the images are read. Or give `epochs`, of 4,096 patches each.
        params: The most parameters.
        start: "direct" trains a network of that size. "large" trains a larger one, prunes it and trains on.
            The default is "large" for "jpeg", and else "direct".
        network: For "sr": "subpixel", the default, "srresnet" or "lapsrn". Other tasks use "srresnet".
        scale: For "sr": 2, 3 or 4.
        sigma: For "denoise": the deviation of the noise, in grey levels of 255.
        ratio: For "jpeg": the raw image's size over the file's.
        options: Passed to `xnas.learn`.
    """
    start = start or ("large" if task == "jpeg" else "direct")
    if start not in ("direct", "large"):
        raise DataError(f'start must be "direct" or "large", not {start!r}.')
    if (budget := upper_bound("params", str(params), 0, SHRINKING)) > _MOST_PARAMS:
        raise BudgetError(f"params={params!r} is above the limit of {_MOST_PARAMS:,} for restoration networks.")
    network = network or ("subpixel" if task == "sr" else "srresnet")
    build = partial(Restorer, task, network=network, scale=scale, sigma=sigma, ratio=ratio)
    with undisturbed(options.get("seed", 0)):
        model = _largest(build, budget * (_OVERSIZE if start == "large" else 1)).to(device_named(device))
        set_card(model, Card(Preprocessing((3, 64, 64))))
        files = find_pairs(Path(data), task)
        files = random.sample(files, min(len(files), MOST_IMAGES))
        held_out, side = max(1, round(_HELD_OUT * len(files))), 24 if task == "sr" else 48
        training = Patches(files[held_out:] or files, model, side, Progress(options.get("progress", True)))
        checking = Patches(files[:held_out], model, 3 * side // 2, Progress(shown=False))
        val = [default_collate([checking[0] for _ in range(_BATCH)]) for _ in range(_VALIDATION_PATCHES // _BATCH)]
    settings: dict[str, Any] = {
        "loss": {"jpeg": _rate_and_distortion, "denoise": functional.mse_loss}.get(task, functional.l1_loss),
        "metric": None if task == "jpeg" else psnr,
        "steps": None if start == "large" else 0,
        "batch_size": _BATCH,
        "factorize": False,
    }
    return learn(model, training, val, params=str(budget), minutes=minutes, pretrained=False, **settings | options)


def psnr(output: Tensor, targets: Tensor) -> Tensor:
    return -10 * (functional.mse_loss(output.clamp(0, 1), targets) + 1e-10).log10()


def _rate_and_distortion(output: list[Tensor], targets: Tensor) -> Tensor:
    """The prepared image must stay close too, so that the file looks right in any viewer."""
    *images, rate, step = output
    restored, prepared = ((image - targets).square().mean((1, 2, 3)) / step.square() for image in images)
    return (restored + _CLOSENESS * prepared + _RATE_WORTH * rate).mean()


def _largest(build: Callable[[int, int], Restorer], budget: float) -> Restorer:
    """Of networks about eight times as wide as they are deep, the one that uses most of the budget."""

    def size(shape: tuple[int, int]) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in build(*shape).parameters())

    best = (0, (4, 1))
    for width in (4, 6, 8, 12, *range(16, 257, 8)):
        shapes = [(width, blocks) for blocks in range(max(1, width // 10), width // 6 + 2)]
        if not (fitting := [(count, shape) for shape in shapes if (count := size(shape)) <= budget]):
            break
        best = max(best, *fitting)
    if not best[0]:
        raise BudgetError(f"The smallest network has {size(best[1]):,} parameters. Allow at least that.", size(best[1]))
    return build(*best[1])
