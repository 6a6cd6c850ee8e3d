"""Budgets as users write them."""

from __future__ import annotations

import math
import re
from numbers import Real

import numpy as np

from xnas.errors import BudgetError
from xnas.report.data import Size
from xnas.structure.costs import Cost

Budget = float | str

_AMOUNT = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([kmgbt%]?)\s*(?:macs?|params?)?\s*", re.IGNORECASE)
_MOST_GROWTH = 100
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9, "t": 1e12}


NOUNS = {"macs": "MACs", "params": "parameters"}


def bounds(macs: Budget | None, params: Budget | None, original: Size, growing: bool = False) -> Cost:
    """The most MACs and parameters, with infinity for one that has no budget."""
    if macs is None and params is None:
        raise BudgetError(f"Give a budget, such as macs={growing + 0.5} or params={growing + 0.5}.")
    given = zip(NOUNS, (macs, params), strict=True)
    return np.array(
        [
            np.inf if budget is None else _upper_bound(name, budget, getattr(original, name), growing)
            for name, budget in given
        ]
    )


def as_cost(size: Size) -> Cost:
    return np.array([size.macs, size.params], float)


def _upper_bound(name: str, budget: Budget, original: int, growing: bool) -> int:
    """A number is a fraction of the original. A string is a count, such as "2G", or a percentage."""
    least, most = (1, _MOST_GROWTH) if growing else (0, 1)
    if isinstance(budget, str) and (match := _AMOUNT.fullmatch(budget)):
        amount, unit = float(match[1]), match[2].lower()
        if unit == "%":
            return _upper_bound(name, amount / 100, original, growing)
        if (count := math.floor(amount * _UNITS[unit] + 1e-6)) >= 1:
            return count
    elif isinstance(budget, Real) and not isinstance(budget, bool) and least < budget <= most:
        return math.floor(budget * original)
    raise BudgetError(
        f"{name}={budget!r} is not a budget. Give a multiple of the original above {least} and at most {most}, "
        f'such as {least + 0.5}, or a count as a string, such as "2G" or "92K".'
    )
