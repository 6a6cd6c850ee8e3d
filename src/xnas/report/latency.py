"""Time functions side by side."""

import time
from collections.abc import Callable, Sequence

import numpy as np


def milliseconds(functions: Sequence[Callable[[], object]], seconds: float = 1.5) -> list[float]:
    """Each function's time. They take turns, and the lower quartile counts, so other processes hardly matter."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 8 or time.perf_counter() < deadline:
        rounds.append([_timed(function) for function in functions])
    return (1000 * np.quantile(rounds[2:], 0.25, axis=0)).tolist()


def _timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
