"""`xnas restore train` and `xnas restore apply`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from xnas.cli import options
from xnas.cli.learn import resumable
from xnas.cli.output import show, write_page
from xnas.extras import require
from xnas.io.files import check_outputs, make_folder
from xnas.report.views.terminal import view
from xnas.text import literal

app = Typer(help="Train and apply tiny networks that restore images.", no_args_is_help=True)


class Task(StrEnum):
    sr = "sr"
    denoise = "denoise"
    lowlight = "lowlight"
    jpeg = "jpeg"


@app.command()
def train(
    task: Task,
    data: Annotated[Path, Option(help="A folder of good images. For lowlight, of the folders low and high.")],
    output: options.Output,
    minutes: Annotated[float, Option(help="How long to train.")] = 30,
    params: Annotated[str, Option(help="The most parameters.")] = "92K",
    scale: Annotated[int, Option(help="For sr: 2, 3 or 4.")] = 4,
    sigma: Annotated[float, Option(help="For denoise: the noise's deviation, of 255.")] = 25,
    ratio: Annotated[float, Option(help="For jpeg: the raw size over the file's.")] = 20,
    network: Annotated[str | None, Option(help="For sr: subpixel, the default, srresnet or lapsrn.")] = None,
    start: Annotated[str | None, Option(help="direct, or large to train a larger network and prune it.")] = None,
    checkpoint: options.Checkpoint = None,
    logs: options.Logs = None,
    device: options.Device = None,
    seed: options.Seed = 0,
    page: options.Page = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a network for super-resolution, denoising, low light or JPEG. Run it again to resume."""
    check_outputs([output, page, checkpoint])
    from xnas import restore
    from xnas.io.devices import usual_device

    settings: dict[str, Any] = {"minutes": minutes, "params": params, "scale": scale, "sigma": sigma, "ratio": ratio}
    settings |= {"network": network, "start": start, "logs": logs, "seed": seed, "device": usual_device(device)}
    training = partial(restore.train, task.value, data, **settings)
    result = resumable(lambda path: training(checkpoint=path), output, checkpoint)
    show(result.report.to_dict() | {"output": str(output)}, view(result.report, layers=False), as_json)
    write_page(page, f"{task.value}, trained on {data.resolve().name}", result.report)


@app.command()
def apply(
    model: Annotated[Path, Argument(metavar="FILE", help="A file from `xnas restore train`.")],
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help="Image files or folders.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write in.")],
    overwrite: Annotated[bool, Option(help="Also replace files that are not earlier results of these images.")] = False,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Restore images of any size, and write them as PNG."""
    require("restore", "Restoring image files")
    make_folder(output)
    from xnas import load, restore
    from xnas.io.devices import usual_device

    written = restore.apply(load(model).to(usual_device(device)), images, output, overwrite=overwrite)
    show({"outputs": list(map(str, written))}, literal(f"Restored {len(written):,} into {output}"), as_json)
