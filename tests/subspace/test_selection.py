import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import brute_force_di, random_arrays

from xnas.subspace.selection import forward_selection


def products(x, y, dtype=torch.float64):
    return torch.tensor(x.T @ x, dtype=dtype), torch.tensor(x.T @ y, dtype=dtype)


def assert_greedy(x, y, ridge, groups, ranking):
    """Each step gains what it says, and no other step would have gained more."""

    def di(chosen):
        return brute_force_di(x[:, np.isin(groups, chosen)], y, ridge)

    order = ranking.order.tolist()
    assert len(set(order)) == len(order)
    for step, gain in enumerate(ranking.gains.tolist()):
        before = di(order[:step])
        assert gain == pytest.approx(di(order[: step + 1]) - before, abs=1e-7)
        assert gain == pytest.approx(max(di([*order[:step], g]) for g in set(groups)) - before, abs=1e-7)


@given(st.integers(0, 999), st.integers(3, 20), st.sampled_from([0.0, 0.5]), st.booleans())
def test_forward_selection_is_greedy_with_dead_and_duplicate_columns(seed, samples, ridge, grouped):
    x, y = random_arrays(seed, samples, 6, 2)
    x = np.hstack([0 * x[:, :1], x, x[:, :2]])
    groups = np.array([0, 1, 2, 3, 2, 3, 4, 1, 4]) if grouped else np.arange(9)
    ranking = forward_selection(*products(x, y), 99, ridge, torch.tensor(groups) if grouped else None)
    assert sorted(ranking.order.tolist()) == sorted(set(groups))
    assert_greedy(x, y, ridge, groups, ranking)


def test_more_candidates_than_the_shortlist_holds():
    x, y, shared = random_arrays(0, 100, 70, 2, 1)
    x += shared
    assert_greedy(x, y, 0.1, np.arange(70), forward_selection(*products(x, y), 40, 0.1))


def test_a_ridge_for_each_column_equals_scaling_the_columns():
    x, y = random_arrays(0, 30, 8, 2)
    scale = np.arange(1.0, 9)
    scaled = forward_selection(*products(x / scale, y), 5, 3.0)
    torch.testing.assert_close(forward_selection(*products(x, y), 5, torch.tensor(3 * scale**2)), scaled)


def test_float32_picks_what_float64_picks_and_changes_no_input():
    x, y = random_arrays(0, 400, 100, 1)
    x = np.hstack([x, x[:, :20]]) * np.logspace(-3, 3, 120)
    xx, xy = products(x, y, torch.float32)
    single, double = forward_selection(xx, xy, 30), forward_selection(*products(x, y), 30)
    assert (single.order % 100).tolist() == (double.order % 100).tolist()
    np.testing.assert_allclose(single.gains, double.gains, rtol=1e-3)
    torch.testing.assert_close((xx, xy), products(x, y, torch.float32), rtol=0, atol=0)
