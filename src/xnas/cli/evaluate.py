"""`xnas evaluate` and `xnas predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from xnas.cli import options
from xnas.cli.output import show
from xnas.cli.source import Source, takes_model
from xnas.errors import DataError
from xnas.report.terminal import table
from xnas.report.text import literal


@takes_model
def evaluate(
    source: Source,
    data: Annotated[Path, Option(help="A folder of class folders, or the test split of an .npz file or of IDX files.")],
    as_json: options.AsJson = False,
) -> None:
    """Measure a classifier's accuracy."""
    import torch

    from xnas.io.arrays import ArrayImages, holds_arrays, outputs_of, read_test_arrays
    from xnas.io.images import find_images

    arrays = read_test_arrays(data) if holds_arrays(data) else None
    images = [] if arrays else find_images(data)
    opened = source.open(images)
    if arrays:
        batches = opened.all_scores(ArrayImages(arrays.images, opened.preprocessing), "Evaluating")
        outputs = opened.scores(opened.example()).shape[1]
        labels = torch.tensor(outputs_of(arrays.labels, opened.classes, outputs))
    else:
        labels = torch.tensor(opened.labels(data, images))
        batches = opened.all_scores(opened.dataset(images), "Evaluating")
    best = torch.cat([scores.topk(min(5, scores.shape[1])).indices for scores in batches])
    hits = (best == labels.unsqueeze(1)).double()
    result = {
        "top1": 100 * float(hits[:, 0].mean()),
        "top5": 100 * float(hits.sum(1).mean()),
        "images": len(labels),
    }
    view = table("Images", "Top-1", "Top-5")
    view.add_row(f"{len(labels):,}", f"{result['top1']:.2f}%", f"{result['top5']:.2f}%")
    show(result, view, as_json)


@takes_model
def predict(
    source: Source,
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help="Image files or folders.")],
    top: Annotated[int, Option(min=1, help="How many classes to list for each image.")] = 1,
    as_json: options.AsJson = False,
) -> None:
    """Name the class of each image."""
    from xnas.io.classes import display_name
    from xnas.io.images import find_images

    paths = [path for place in images for path in find_images(place)]
    opened = source.open(paths)
    rows = (row for scores in opened.all_scores(opened.dataset(paths), "Predicting") for row in scores.softmax(1))
    predictions, view = [], table("Image", "Class", "Probability")
    for path, row in zip(paths, rows, strict=True):
        names = opened.classes or [str(index) for index in range(len(row))]
        if len(names) != len(row):
            raise DataError(f"The class list has {len(names)} names, but the model has {len(row)} outputs.")
        for index in row.topk(min(top, len(row))).indices.tolist():
            name, probability = display_name(names[index]), float(row[index])
            predictions.append({"image": str(path), "index": index, "class": name, "probability": probability})
            view.add_row(literal(path), literal(name), f"{probability:.1%}")
    show({"predictions": predictions}, view, as_json)
