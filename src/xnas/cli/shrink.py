"""`xnas shrink` and `xnas inspect`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import xnas
from xnas.cli import options
from xnas.cli.output import show, warn
from xnas.cli.source import Source, takes_model
from xnas.errors import BudgetError, DataError, ModelError, XnasError
from xnas.io.files import check_writable
from xnas.report.progress import Progress
from xnas.report.terminal import view

if TYPE_CHECKING:
    from torch import Tensor, nn

    from xnas.structure.result import Result


@takes_model
def shrink(
    source: Source,
    data: options.Data,
    output: options.Output,
    macs: Annotated[str | None, Option(help="The most MACs: a fraction such as 0.5, or a count such as 2G.")] = None,
    params: Annotated[str | None, Option(help="The most parameters: a fraction, or a count such as 5M.")] = None,
    keep: options.Keep = None,
    factorize: Annotated[bool, Option(help="Also split layers into two thinner ones.")] = True,
    score: Annotated[str, Option(help="`weights` chooses without looking at the images, and fits nothing.")] = "data",
    max_images: options.MaxImages = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Make a trained model smaller, from unlabelled images and without training."""
    if macs is None and params is None:
        raise BudgetError("Give a budget, such as `--macs 0.5` or `--params 5M`.")
    check_writable(output)
    if source.weights is not None and output.resolve() == source.weights.resolve():
        raise XnasError(f"{output} holds the original weights. Write the result to another file.")
    from xnas.io.images import find_images

    images = find_images(data)
    opened = source.open(images)
    settings: dict[str, Any] = {
        "keep": keep or (),
        "factorize": factorize,
        "score": score,
        "max_samples": max_images,
    }
    result = xnas.shrink(
        opened.model,
        opened.dataset(images),
        macs=_budget(macs),
        params=_budget(params),
        seed=seed,
        **settings,
    )
    xnas.save(result.model, output)
    add_latency(result, opened.model, opened.example())
    show(result.report.to_dict() | {"output": str(output)}, view(result.report, layers=False), as_json)
    warn(f"Wrote {output}")


@takes_model
def inspect(
    source: Source,
    data: options.Data,
    keep: options.Keep = None,
    max_images: options.MaxImages = 512,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Show each layer's cost, DI and deleterious channels, and whether it can be cut."""
    from xnas.io.classes import class_folders
    from xnas.io.images import find_images

    images = find_images(data)
    opened = source.open(images)
    labels = None
    # DI does not care which output a class is, and images outside class folders simply have no labels.
    with suppress(DataError):
        folders = class_folders(data, images)
        numbers = {folder: number for number, folder in enumerate(dict.fromkeys(folders))}
        labels = [numbers[folder] for folder in folders]
    report = xnas.inspect(
        opened.model, opened.dataset(images, labels), keep=keep or (), max_samples=max_images, seed=seed
    )
    show(report.to_dict(), view(report), as_json)


def add_latency(result: Result, original: nn.Module, example: Tensor) -> None:
    """Time both models on this batch: in PyTorch, and on a CPU also in ONNX Runtime if they can be exported."""
    import torch

    from xnas.graph.tape import leaves
    from xnas.io.onnx import runner
    from xnas.report.latency import milliseconds

    @torch.no_grad()
    def run(model: nn.Module) -> None:
        # Fetching the output waits for a GPU to finish.
        next(leaves(model(example))).cpu()

    def compare(runtime: str, functions: list[Callable[[], object]]) -> None:
        before, after = result.report.before, result.report.after
        assert after is not None
        before.latency_ms[runtime], after.latency_ms[runtime] = milliseconds(functions)

    compare("PyTorch", [lambda: run(original), lambda: run(result.model)])
    if example.is_cpu:
        with suppress(ModelError):
            models = Progress().track([original, result.model], "Timing")
            compare("ONNX Runtime", [runner(model, example) for model in models])


def _budget(text: str | None) -> float | str | None:
    """On the command line everything is text, so a bare number up to 1 is the fraction."""
    with suppress(TypeError, ValueError):
        if (number := float(text)) <= 1:  # type: ignore[arg-type]
            return number
    return text
