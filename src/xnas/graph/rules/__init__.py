"""One rule for each kind of operation: given the labels of its inputs, tie what must be tied and label its
outputs. An operation that has no rule freezes every channel that it reads."""

from xnas.graph.rules import arithmetic, layers, movement
from xnas.graph.rules.registry import RULES

__all__ = ["RULES", "arithmetic", "layers", "movement"]
