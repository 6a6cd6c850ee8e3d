"""The report, as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import Console, Group


@dataclass
class Size:
    macs: int
    """Multiply-accumulates for one sample: half of what PyTorch's `FlopCounterMode` counts."""
    params: int
    latency_ms: dict[str, float] = field(default_factory=dict)
    """By runtime. The command line measures it."""


@dataclass
class Fidelity:
    """The changed model against the original, on samples that were kept out of the fit."""

    samples: int
    agreement: float | None
    """For class scores: how often both choose the same class, in percent."""
    relative_error: float
    """The norm of the difference between the outputs over the norm of the original's."""


@dataclass
class LayerReport:
    name: str
    inputs: int
    outputs: int
    macs: int
    params: int
    can_cut: bool
    """Whether any of its output channels can be removed."""
    can_factorize: bool
    inputs_after: int | None = None
    outputs_after: int | None = None
    factorization: str | None = None
    """`channel` or `spatial`."""
    rank: int | None = None
    di: float | None = None
    """The share of the model's output that this layer's output explains linearly, from 0 to 1."""
    label_di: float | None = None
    """The same for the labels."""
    deleterious: list[int] | None = None
    """The output channels whose DiLOSS is too small to be worth their place."""


@dataclass
class Frozen:
    """Output channels that cannot be removed."""

    layers: list[str]
    channels: int
    reason: str
    operation: str
    module: str
    line: str
    """`file:line` in the model's own code."""


@dataclass
class Report:
    """What `inspect` found or `shrink` did. `print` it, or take `to_dict()` for JSON."""

    before: Size
    layers: list[LayerReport]
    frozen: list[Frozen] = field(default_factory=list)
    samples: int = 0
    """How many samples the statistics came from."""
    after: Size | None = None
    fidelity: Fidelity | None = None
    seconds: float | None = field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __rich__(self) -> Group:
        from xnas.report.terminal import view

        return view(self)

    def __str__(self) -> str:
        console = Console(width=120, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return capture.get()
