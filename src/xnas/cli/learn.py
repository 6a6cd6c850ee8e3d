"""`xnas learn`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import xnas
from xnas.cli import options
from xnas.cli.output import leads, show, warn, write_model, write_page
from xnas.cli.source import Source, takes_model
from xnas.errors import DataError, TrainingError
from xnas.io.files import check_outputs
from xnas.report.views.terminal import view

if TYPE_CHECKING:
    from xnas.io.data import Split
    from xnas.verbs.result import Result

_HELD_OUT, _MOST_HELD_OUT = 0.1, 5000


@takes_model
def learn(
    source: Source,
    data: Annotated[Path, Option(help="Images with their classes. Of splits, the training split.")],
    output: options.Output,
    val: Annotated[
        Path | None, Option(help="The same, to choose by. The default is its val split, or a tenth.")
    ] = None,
    macs: Annotated[str | None, Option(help="The most MACs: a multiple such as 0.5 or 2, or such as 2G.")] = None,
    params: Annotated[str | None, Option(help="The most parameters: a multiple, or a count such as 5M.")] = None,
    epochs: Annotated[float | None, Option(help="The default is 10, unless --minutes is given.")] = None,
    minutes: Annotated[float | None, Option(help="A time limit, to which the schedule is fitted.")] = None,
    strategy: Annotated[str, Option(help="search, or chex to train from scratch.")] = "search",
    steps: Annotated[int | None, Option(help="How many structural steps to take.")] = None,
    labels: Annotated[bool, Option(help="Without labels, the model learns to imitate the original.")] = True,
    distill: Annotated[bool, Option(help="Also imitate the original.")] = True,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="Imitate this instead, such as the model that MODEL was shrunk from.")
    ] = None,
    teacher_weights: Annotated[Path | None, Option(help="As --weights, for the teacher.")] = None,
    flip: Annotated[bool, Option(help="Also train on mirror images, if that keeps their class.")] = False,
    lr: Annotated[float | None, Option(help="The share of its size by which a matrix moves in a step.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Over all processes.")] = 64,
    precision: Annotated[str | None, Option(help="float32, bfloat16 or float16.")] = None,
    keep: options.Keep = None,
    factorize: options.Factorize = True,
    checkpoint: options.Checkpoint = None,
    logs: options.Logs = None,
    screen: options.Screen = True,
    seed: options.Seed = 0,
    page: options.Page = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a model while pruning, factorising and growing it. Run it again to resume."""
    taught_by = teacher and replace(source, name=teacher, weights=teacher_weights)
    check_outputs([output, page, checkpoint], source.files + (taught_by.files if taught_by else []))
    if teacher_weights and not teacher:
        raise DataError("`--teacher-weights` needs `--teacher`, to name the model that they are for.")
    import torch

    from xnas.cli.models import open_model
    from xnas.cli.opened import Opened
    from xnas.io.data import find_data
    from xnas.io.images import Images

    splits = find_data(data)
    torch.manual_seed(seed)
    opened = Opened(source, training := splits.training())
    if labels and opened.task.name != "classify":
        labels = False
        warn(f"The model's task is `{opened.task.name}`, so it learns to imitate the original and needs no labels.")
    if val:
        checking = apart(find_data(val).held_out(lambda split: split, "val", "test"), training)
    elif "val" in splits and splits["val"] is not training:
        checking = apart(splits["val"], training)
    else:
        training, checking = _with_held_out(training, seed)
    # One list of classes serves both, even if each lacks some.
    known = opened.outputs_for(training.labels() + checking.labels()) if labels else None
    count = len(training.images)
    sets = [opened.dataset(training, known and known[:count]), opened.dataset(checking, known and known[count:])]
    if isinstance(sets[0], Images):
        sets[0].augment(flip)
    elif flip:
        raise DataError("`--flip` mirrors image files, and arrays stay as they are. Leave it out.")
    loaders = [opened.loader(each, batch_size) for each in sets]
    settings: dict[str, Any] = {"macs": options.budget(macs, 100), "params": options.budget(params, 100)}
    settings |= {"epochs": epochs, "minutes": minutes, "strategy": strategy, "steps": steps, "distill": distill}
    settings |= {
        "teacher": open_model(taught_by) if taught_by else None,
        "lr": lr,
        "precision": precision,
        "keep": keep or (),
        "factorize": factorize,
        "logs": logs,
        "seed": seed,
        "settings": xnas.Settings(screen=screen),
    }
    result = resumable(
        lambda path: xnas.learn(opened.given, *loaders, checkpoint=path, **settings),
        output,
        checkpoint,
        opened.example(),
    )
    show(result.report.to_dict() | {"output": str(output)}, view(result.report, layers=False), as_json)
    write_page(page, f"{source.title}, after X-learning", result.report)


def _with_held_out(split: Split, seed: int) -> tuple[Split, Split]:
    import torch

    order = torch.randperm(len(split.images), generator=torch.Generator().manual_seed(seed)).tolist()
    if len(order) < 2:
        raise DataError(
            f"{split.place} holds one image, which cannot serve for both training and validation. Add more."
        )
    count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT * len(order))))
    return split.part(order[count:]), split.part(order[:count])


def apart(checking: Split, training: Split) -> Split:
    """The validation data, after a warning if it is not apart from the training data."""
    from xnas.io.data import shared_images

    if shared := shared_images(training, checking):
        warn(
            f"{shared:,} of the {len(checking.images):,} validation images are the same as in the training data, "
            "so the score is too high. Give `--val` other images."
        )
    return checking


def resumable(train: Callable[[Path], Result], output: Path, checkpoint: Path | None, example: Any = None) -> Result:
    """Train with a checkpoint and write the result, or else the last good model beside where it would be."""
    path = checkpoint or output.with_name(f"{output.name}.checkpoint")
    try:
        result = train(path)
    except TrainingError as error:
        write_model(error.model, output.with_stem(f"{output.stem}-last-good"), example)
        if checkpoint is None and leads():
            path.unlink(missing_ok=True)
        raise
    write_model(result.model, output, example)
    if checkpoint is None and leads():
        path.unlink(missing_ok=True)
    return result
