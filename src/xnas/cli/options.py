"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Data = Annotated[Path, Option(help="A folder of images.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int, Option(help="Fixes every random choice.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. The default is a GPU if there is one.")]
Keep = Annotated[list[str] | None, Option(help="A module name or shell pattern to leave as it is. Repeatable.")]
MaxImages = Annotated[int | None, Option(min=1, help="The most images to draw from the folder.")]
