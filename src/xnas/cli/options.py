"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_MODEL_PANEL = "Your own model"

Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="timm/NAME, torchvision/NAME, file.py:function, or a file that xnas saved."
    ),
]
Data = Annotated[Path, Option(help="A folder of images.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int, Option(help="Fixes every random choice.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. The default is a GPU if there is one.")]
Keep = Annotated[
    list[str] | None, Option(help="A module name or shell pattern to leave as it is. Repeatable.")
]
MaxImages = Annotated[int | None, Option(min=1, help="The most images to draw from the folder.")]
Classes = Annotated[Path | None, Option(help="A text file whose line i names output i.")]
Weights = Annotated[
    Path | None, Option(help="A safetensors file or a PyTorch state dict.", rich_help_panel=_MODEL_PANEL)
]
Architecture = Annotated[
    str | None,
    Option(
        "--model", help="file.py:function, for a saved model of your own class.", rich_help_panel=_MODEL_PANEL
    ),
]
Size = Annotated[
    str | None, Option(help="The input size, as 224 or HEIGHTxWIDTH.", rich_help_panel=_MODEL_PANEL)
]
Mean = Annotated[str | None, Option(help="As 0.5 or 0.485,0.456,0.406.", rich_help_panel=_MODEL_PANEL)]
Std = Annotated[str | None, Option(help="As 0.5 or 0.229,0.224,0.225.", rich_help_panel=_MODEL_PANEL)]
