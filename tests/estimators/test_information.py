import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import brute_force_di, random_arrays, residual

import xnas

seeds, ridges = st.integers(0, 999), st.sampled_from([0.0, 0.7])
GROUPS = np.array(list("abcbcdeaf"))


def awkward(seed, samples):
    x, y = random_arrays(seed, samples, 6, 2)
    return np.hstack([x, x[:, 1:2] + x[:, 3:4], 5 * x[:, 2:3], 0 * x[:, :1]]), y


@given(seeds, st.integers(2, 20), ridges, st.booleans())
def test_di_and_diloss_equal_brute_force(seed, samples, ridge, grouped):
    x, y = awkward(seed, samples)
    whole, labels = brute_force_di(x, y, ridge), GROUPS if grouped else np.arange(9)
    assert xnas.di(x, y, ridge) == pytest.approx(whole)
    expected = [whole - brute_force_di(x[:, labels != label], y, ridge) for label in np.unique(labels)]
    assert_allclose(xnas.diloss(x, y, ridge, groups=GROUPS if grouped else None), expected, atol=1e-8)


@given(seeds, ridges, st.sampled_from([0.0, 0.3]), st.booleans(), st.booleans())
def test_normalised_di_is_equation_46(seed, ridge, target_ridge, labelled, centred):
    x, y = random_arrays(seed, 20, 4, 3)
    labels = np.arange(20) % 3
    given_y, y = (labels, np.eye(3)[labels]) if labelled else (y, y)
    settings = {"normalize": True, "target_ridge": target_ridge, "fit_intercept": centred}

    def equation_46(x):
        x, a = x - centred * x.mean(0), y - centred * y.mean(0)
        inner = x.T @ a @ np.linalg.pinv(a.T @ a + target_ridge * np.eye(3), 1e-12) @ a.T @ x
        return np.trace(np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), inner))

    assert xnas.di(x, given_y, ridge, **settings) == pytest.approx(equation_46(x))
    assert xnas.diloss(x, given_y, ridge, **settings)[0] == pytest.approx(equation_46(x) - equation_46(x[:, 1:]))


@given(seeds, st.integers(1, 4), st.integers(1, 6), st.booleans())
def test_any_components_fall_within_lemma_1s_bounds(seed, rank, targets, extended):
    x, y, a = random_arrays(seed, 15, 4, targets, 2 * extended)
    least, most = xnas.lse_bounds(x, y, rank, a if extended else None)
    for encoder in random_arrays(seed, 4, *[rank] * 10):
        assert least - 1e-9 <= (residual(y, np.hstack([a, x @ encoder])) ** 2).sum() <= most + 1e-9
    # Both ends are reached, by the first and the last singular directions.
    basis = np.linalg.qr(residual(x, a))[0]
    ordered = basis @ np.linalg.svd(basis.T @ y)[0]
    ends = [(residual(y, np.hstack([a, part])) ** 2).sum() for part in (ordered[:, :rank], ordered[:, -rank:])]
    assert (least, most) == pytest.approx(ends)


@given(seeds, st.integers(5, 20), ridges, st.booleans(), st.sampled_from(["forward", "backward"]))
def test_each_step_of_the_selector_is_the_best(seed, samples, ridge, grouped, direction):
    x, y = awkward(seed, samples)
    labels, forward = GROUPS if grouped else np.arange(9), direction == "forward"
    selector = xnas.DISelector(3, direction=direction, groups=GROUPS if grouped else None, ridge=ridge).fit(x, y)

    def di(steps):
        return brute_force_di((x - x.mean(0))[:, np.isin(labels, steps) == forward], y - y.mean(0), ridge)

    order = selector.order_.tolist()
    for step, gain in enumerate(selector.gains_):
        done, best = order[:step], di(order[: step + 1])
        assert best == pytest.approx(max(di([*done, label]) for label in set(labels) - set(done)), abs=1e-3)
        assert gain == pytest.approx(abs(best - di(done)), abs=1e-3)
    assert selector.di_ == pytest.approx(di(order))
    assert len(set(labels[selector.get_support()])) == 3
    assert_allclose(selector.transform(x), x[:, np.isin(labels, order) == forward])


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_threshold_keeps_one_copy_of_each_useful_column(direction):
    x, noise = random_arrays(0, 500, 8, 1)
    y = x[:, 2] - x[:, 5] + 0.1 * noise[:, 0]
    x = (np.hstack([x, x]) + 1e4).astype("float32")
    support = xnas.DISelector(threshold=5.0, direction=direction).fit(x, y).get_support(indices=True)
    assert sorted(support % 8) == [2, 5]


@pytest.mark.parametrize(("wanted", "count"), [(None, 5), (0.3, 3), (1.0, 10), (1, 1), (0.01, 1)])
def test_how_many_stay(wanted, count):
    for direction in ("forward", "backward"):
        selector = xnas.DISelector(wanted, direction=direction).fit(*random_arrays(0, 30, 10, 1))
        assert selector.support_.sum() == count
