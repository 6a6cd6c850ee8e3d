"""Budgets as users write them."""

import math
import re
from collections.abc import Callable
from numbers import Real

import numpy as np
from torch import nn

from xnas.errors import BudgetError
from xnas.graph.costs import Cost
from xnas.graph.traced import Traced
from xnas.report.data import Size

type Budget = float | str

_NUMBER = r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*"
_AMOUNT = re.compile(rf"{_NUMBER}([kmgbt%]?)\s*(?:macs?|params?)?\s*", re.IGNORECASE)
_DURATION = re.compile(rf"{_NUMBER}(us|ms|s|%)\s*", re.IGNORECASE)
_MOST_GROWTH = 100
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9, "t": 1e12}
_MILLISECONDS = {"us": 1e-3, "ms": 1, "s": 1e3}

NOUNS = {"macs": "MACs", "params": "parameters"}
SHRINKING, GROWING, EITHER = (0, 1), (1, _MOST_GROWTH), (0, _MOST_GROWTH)
"""The multiples of the original that a budget may lie between."""


def bounds(macs: Budget | None, params: Budget | None, original: Size, span: tuple[int, int] = SHRINKING) -> Cost:
    """The most MACs and parameters, with infinity for a cost that has no budget."""
    given = zip(NOUNS, (macs, params), strict=True)
    limits = [
        np.inf if each is None else upper_bound(name, each, getattr(original, name), span) for name, each in given
    ]
    return np.array([*limits, np.inf])


def size_of(traced: Traced, model: nn.Module, counted: nn.Module | None = None) -> Size:
    """With the parameters of `counted`, if that is the model that `model` is a working copy of."""
    return Size(traced.macs(model), sum(each.numel() for each in (model if counted is None else counted).parameters()))


def as_cost(size: Size, time: float = 0) -> Cost:
    return np.array([size.macs, size.params, time], float)


def upper_bound(name: str, budget: Budget, original: int, span: tuple[int, int]) -> int:
    """A number is a fraction of the original. A string is a count, such as "2G", or a percentage."""
    least, most = span
    if isinstance(budget, str) and (match := _AMOUNT.fullmatch(budget)):
        amount, unit = float(match[1]), match[2].lower()
        if unit == "%":
            return upper_bound(name, amount / 100, original, span)
        if (count := math.floor(amount * _UNITS[unit] + 1e-6)) >= 1:
            return count
    elif _is_between(budget, least, most):
        return math.floor(float(budget) * original)
    raise BudgetError(
        f"{name}={budget!r} is not a budget. Give a multiple of the original above {least} and at most {most}, "
        f'such as {least + 0.5}, or a count as a string, such as "2G" or "92K".'
    )


def duration_ms(budget: object) -> float:
    """Of a time with its unit, such as "30ms". Anything else gives zero."""
    match = _DURATION.fullmatch(budget) if isinstance(budget, str) else None
    return float(match[1]) * _MILLISECONDS.get(match[2].lower(), 0) if match else 0


def latency_share(budget: Budget, original_ms: Callable[[], float]) -> float:
    """The share of the original's time that a fraction, a percentage or a duration such as "30ms" allows."""
    if ms := duration_ms(budget):
        return ms / original_ms()
    if isinstance(budget, str) and (match := _DURATION.fullmatch(budget)) and match[2] == "%" and float(match[1]):
        return latency_share(float(match[1]) / 100, original_ms)
    if _is_between(budget, *SHRINKING):
        return float(budget)
    raise BudgetError(
        f"latency={budget!r} is not a budget. Give a fraction of the original above 0 and at most 1, such as 0.5, "
        'or a time with its unit, such as "30ms".'
    )


def _is_between(budget: object, least: int, most: int) -> bool:
    return isinstance(budget, Real) and not isinstance(budget, bool) and least < float(budget) <= most
