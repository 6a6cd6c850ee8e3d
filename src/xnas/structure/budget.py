"""Budgets as users write them."""

from __future__ import annotations

import math
import re
from numbers import Real

from xnas.errors import BudgetError

Budget = float | str

_AMOUNT = re.compile(
    r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([kmgbt%]?)\s*(?:macs?|params?)?\s*", re.IGNORECASE
)
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9, "t": 1e12}


def upper_bound(name: str, budget: Budget, original: int) -> int:
    """A number is a fraction of the original. A string is a count, such as "2G", or a percentage."""
    if isinstance(budget, str) and (match := _AMOUNT.fullmatch(budget)):
        amount, unit = float(match[1]), match[2].lower()
        if unit == "%":
            return upper_bound(name, amount / 100, original)
        if (count := math.floor(amount * _UNITS[unit] + 1e-6)) >= 1:
            return count
    elif isinstance(budget, Real) and not isinstance(budget, bool) and 0 < budget <= 1:
        return math.floor(budget * original)
    raise BudgetError(
        f"{name}={budget!r} is not a budget. Give a fraction of the original above 0 and at most 1, "
        'such as 0.5, or a count as a string, such as "2G" or "92K".'
    )
