"""Make vision models small by closed-form subspace analysis."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xnas.errors import BudgetError, DataError, ModelError, XnasError

# Names load on first use, so that the command line starts without PyTorch.
_HOMES = {
    "export": "xnas.io.onnx",
    "inspect": "xnas.structure.inspection",
    "load": "xnas.io.saving",
    "save": "xnas.io.saving",
    "shrink": "xnas.structure.shrinking",
}

if TYPE_CHECKING:
    from xnas.io.onnx import export as export
    from xnas.io.saving import load as load
    from xnas.io.saving import save as save
    from xnas.structure.inspection import inspect as inspect
    from xnas.structure.shrinking import shrink as shrink

__all__ = ["BudgetError", "DataError", "ModelError", "XnasError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'xnas' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
