"""`xnas hop`."""

import math
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import xnas
from xnas.cli import options
from xnas.cli.learn import apart
from xnas.cli.output import show, warn, write_model, write_page
from xnas.errors import DataError
from xnas.io.files import check_outputs, make_folder, write_atomically
from xnas.progress import Progress
from xnas.report.views.terminal import table

if TYPE_CHECKING:
    from xnas.hop.classifier import PixelHopClassifier
    from xnas.io.arrays import Labelled
    from xnas.io.data import Split

_PAPER_PANEL = "The paper's method"
_CAPTIONS = {
    "tree": "The energy tree",
    "kernels": "The kernels of each hop",
    "decision": "The regions that drove one decision",
    "size": "Accuracy against size",
}
_LARGEST_NATIVE_SIDE, _USUAL_SIDE = 128, 64


class Method(StrEnum):
    default = "default"
    paper = "paper"


def hop(
    data: Annotated[Path, Argument(metavar="DATA", help="Class folders, an .npz file, or IDX files or their folder.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The model file to write.")] = None,
    max_params: Annotated[int | None, Option(min=1, help="The most floats that the model may store.")] = None,
    max_macs: Annotated[int | None, Option(min=1, help="The most multiply-accumulates for one image.")] = None,
    max_latency: Annotated[str | None, Option(help="The most time for one image, such as 50us or 2ms.")] = None,
    runtime: Annotated[str, Option(help="Where latency is measured: pytorch or onnxruntime.")] = "pytorch",
    test: Annotated[Path | None, Option(help="Data to measure on, if DATA has no test split.")] = None,
    size: Annotated[str | None, Option(help="Resize image files to this, as 64 or HEIGHTxWIDTH.")] = None,
    pictures: Annotated[
        Path | None,
        Option(help="A folder for pictures that explain the model.", callback=options.needs("report", "--pictures")),
    ] = None,
    method: Annotated[Method, Option(help="`paper` is the pipeline of Chen et al.")] = Method.default,
    threshold: Annotated[float, Option(help="The energy threshold T.", rich_help_panel=_PAPER_PANEL)] = 1e-4,
    n_selected: Annotated[
        int | None, Option(min=1, help="N_S, the most features of each hop.", rich_help_panel=_PAPER_PANEL)
    ] = None,
    device: options.Device = None,
    seed: options.Seed = 0,
    page: options.Page = None,
    as_json: options.AsJson = False,
) -> None:
    """Fit a small PixelHop++ image classifier, without back-propagation."""
    check_outputs([output, page], [data, test])
    if pictures:
        make_folder(pictures)
    from xnas.io.devices import usual_device

    training, testing = _read(data, test, size)
    classifier = xnas.PixelHopClassifier(
        max_params,
        max_macs=max_macs,
        max_latency=max_latency,
        runtime=runtime,
        method=method.value,
        threshold=threshold,
        n_selected=n_selected,
        device=str(usual_device(device)),
        random_state=seed % 2**32,
        verbose=True,
    )
    start = time.perf_counter()
    classifier.fit(*training)
    result: dict[str, Any] = {
        "images": len(training.labels),
        "classes": [str(name) for name in classifier.classes_],
        "params": classifier.n_parameters_,
        "macs": classifier.n_macs_,
        "seconds": time.perf_counter() - start,
        "top1": None,
        "output": output and str(output),
    }
    if output:
        write_model(classifier, output)
    if testing:
        # Folders name their classes in text, and arrays often in numbers.
        hits = classifier.predict(testing.images).astype(str) == testing.labels.astype(str)
        result["top1"] = 100 * float(hits.mean())
    facts = {
        "Images": f"{result['images']:,}",
        "Classes": f"{len(result['classes']):,}",
        "Parameters": f"{result['params']:,}",
        "MACs": f"{result['macs']:,}",
        "Fit time": f"{result['seconds']:.1f} s",
        "Test accuracy": f"{result['top1']:.2f}%" if testing else "no test data",
    }
    show(result, table([tuple(facts), tuple(facts.values())]), as_json)
    if pictures or page:
        _explain(classifier, training, testing, facts, pictures, page)


def _read(data: Path, test: Path | None, size: str | None) -> tuple[Labelled, Labelled | None]:
    from xnas.io.data import find_data

    splits = find_data(data)
    first = splits.training()
    if isinstance(first.images, list):
        shape = _input_size(first.images, size)
    elif size:
        raise DataError("`--size` resizes image files, and arrays keep their size. Leave it out.")
    else:
        shape = (math.prod(first.images.shape[3:]), *first.images.shape[1:3])
    training = _labelled(first, shape)
    if test:
        return training, find_data(test).held_out(lambda split: _labelled(apart(split, first), shape), "test", "val")
    return training, splits.held_out(lambda split: _labelled(split, shape), "test", "val") if len(splits) > 1 else None


def _labelled(split: Split, shape: tuple[int, ...]) -> Labelled:
    import numpy as np

    from xnas.io.arrays import Labelled, decoded
    from xnas.io.images import Images
    from xnas.io.preprocessing import Preprocessing

    labels = np.array(split.labels())
    if isinstance(split.images, np.ndarray):
        return Labelled(split.images, labels)
    return Labelled(decoded(Images(split.images, Preprocessing(shape, crop_mode="squash")), Progress()), labels)


def _input_size(paths: list[Path], size: str | None) -> tuple[int, ...]:
    """Small images of one size keep it, and grey ones stay grey."""
    from PIL import Image

    from xnas.io.images import opened, shared_size

    channels = 1
    for path in paths[:: max(1, len(paths) // 256)]:
        with opened(path) as image:
            channels = channels if Image.getmodebase(image.mode) == "L" else 3
    if size:
        return (channels, *options.sides(size))
    if (shared := shared_size(paths)) and max(shared) <= _LARGEST_NATIVE_SIDE:
        return (channels, *shared)
    warn(f"Resizing the images to {_USUAL_SIDE}×{_USUAL_SIDE}; `--size` changes that.")
    return (channels, _USUAL_SIDE, _USUAL_SIDE)


def _explain(
    classifier: PixelHopClassifier,
    training: Labelled,
    testing: Labelled | None,
    facts: dict[str, str],
    folder: Path | None,
    page: Path | None,
) -> None:
    from xnas.hop import pictures
    from xnas.hop.report import report
    from xnas.report.views.charts import png

    figures = {
        "tree": pictures.energy_tree(classifier),
        "kernels": pictures.kernels(classifier),
        "decision": pictures.decision(classifier, (testing or training).images[0]),
    }
    if testing and testing.labels.dtype.kind == training.labels.dtype.kind:
        figures["size"] = pictures.accuracy_against_size(classifier, training, testing)
    if folder:
        for name, figure in figures.items():
            write_atomically(folder / f"{name}.png", png(figure))
        warn(f"Wrote {', '.join(f'{name}.png' for name in figures)} in {folder}")
    if page:
        captioned = {_CAPTIONS[name]: figure for name, figure in figures.items()}
        write_page(page, "PixelHop++", report(classifier, *(testing or training)), facts=facts, figures=captioned)
