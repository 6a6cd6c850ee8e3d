"""Results go to standard output, and everything else to standard error."""

import json
from typing import Any

from rich.console import Console, RenderableType

from xnas.report.text import literal


def show(data: Any, view: RenderableType, as_json: bool) -> None:
    if as_json:
        print(json.dumps(data))
    else:
        console = Console()
        # A file or a pipe has no width to fit.
        (console if console.is_terminal else Console(width=200)).print(view)


def warn(message: str) -> None:
    Console(stderr=True).print(literal(message), soft_wrap=True)
