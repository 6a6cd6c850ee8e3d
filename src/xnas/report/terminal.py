"""The report as tables for the terminal."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table

from xnas.report.text import amount, literal

if TYPE_CHECKING:
    from xnas.report.data import LayerReport, Report


def table(first: str, *others: str) -> Table:
    """A table whose first column holds names and whose others hold numbers."""
    columns = [Column(first, overflow="fold"), *(Column(name, justify="right") for name in others)]
    return Table(*columns, box=box.SIMPLE_HEAD)


def view(report: Report, layers: bool = True) -> Group:
    parts: list[RenderableType] = []
    if layers:
        parts.append(_inspected(report.layers) if report.after is None else _changed(report.layers))
    return Group(*parts, *_frozen(report), summary(report))


def summary(report: Report) -> Table:
    before, after = report.before, report.after
    if after is None:
        result = table("", "Model")
        result.add_row("MACs", amount(before.macs))
        result.add_row("Parameters", amount(before.params))
        return result
    result = table("", "Before", "After", "Ratio")
    for name, old, new in (("MACs", before.macs, after.macs), ("Parameters", before.params, after.params)):
        result.add_row(name, amount(old), amount(new), f"{new / max(old, 1):.1%}")
    for runtime, slow in before.latency_ms.items():
        fast = after.latency_ms[runtime]
        result.add_row(f"Latency in {runtime}", f"{slow:.3g} ms", f"{fast:.3g} ms", f"{fast / slow:.1%}")
    if fidelity := report.fidelity:
        where = f"on {fidelity.samples} held-out samples"
        if fidelity.agreement is None:
            result.add_row(f"Output error {where}", "", f"{fidelity.relative_error:.1%}", "")
        else:
            result.add_row(f"Agreement {where}", "", f"{fidelity.agreement:.1f}%", "")
    return result


def _changed(layers: list[LayerReport]) -> Table:
    def change(old: int, new: int | None) -> str:
        return str(old) if new in (old, None) else f"{old} → {new}"

    result = table("Layer", "MACs before", "Inputs", "Outputs", "Factorised")
    for layer in layers:
        factors = f"{layer.factorization}, rank {layer.rank}" if layer.factorization else ""
        widths = change(layer.inputs, layer.inputs_after), change(layer.outputs, layer.outputs_after)
        result.add_row(literal(layer.name), amount(layer.macs), *widths, factors)
    return result


def _inspected(layers: list[LayerReport]) -> Table:
    def share(value: float | None) -> str:
        return "" if value is None else f"{value:.3f}"

    result = table("Layer", "Outputs", "MACs", "Params", "DI", "Label DI", "Deleterious", "Can")
    for layer in layers:
        costs = str(layer.outputs), amount(layer.macs), amount(layer.params)
        deleterious = "" if layer.deleterious is None else str(len(layer.deleterious))
        moves = ", ".join(["cut"] * layer.can_cut + ["factorise"] * layer.can_factorize)
        result.add_row(literal(layer.name), *costs, share(layer.di), share(layer.label_di), deleterious, moves)
    return result


def _frozen(report: Report) -> list[RenderableType]:
    """One line for each place in the code, since repeated blocks share theirs."""
    alike: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for frozen in report.frozen:
        alike[frozen.operation, frozen.reason, frozen.line] += frozen.layers
    lines: list[RenderableType] = []
    for (operation, reason, line), names in alike.items():
        names = list(dict.fromkeys(names))
        layers = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        why = (f"`{operation}` " if operation else "") + reason + (f" ({line})" if line else "")
        lines.append(literal(f"Frozen channels of {layers}: {why}", "dim"))
    return lines
