"""Progress bars on standard error."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


class Progress:
    """One bar for each stage of a job. In a log, each stage leaves one line."""

    def __init__(self, shown: bool = True) -> None:
        self.shown = shown

    def track(self, items: Collection[Item], stage: str) -> Iterator[Item]:
        if self.shown and len(items):
            yield from track(items, f"{stage:<12}", console=Console(stderr=True), update_period=0.5)
        else:
            yield from items
