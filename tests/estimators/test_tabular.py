import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import random_arrays, residual, ridge_weights
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, Ridge, RidgeClassifier

import xnas

seeds, ridges = st.integers(0, 999), st.sampled_from([0.0, 0.7])


def reduced_rank_weights(x, y, rank, ridge=0.0):
    weights = ridge_weights(x, y, ridge)
    directions = np.linalg.svd(np.vstack([x @ weights, ridge**0.5 * weights]))[2][:rank]
    return weights @ directions.T @ directions


@given(seeds, st.integers(4, 40), st.integers(2, 30), st.integers(1, 3), ridges, st.booleans())
def test_rca_is_reduced_rank_regression_on_awkward_columns(seed, samples, features, rank, ridge, intercept):
    x, y = random_arrays(seed, samples, features, 4)
    x = np.hstack([x, 3 * x[:, :1], np.full((samples, 1), 0.1), np.zeros((samples, 1))])
    model = xnas.RCA(rank, ridge=ridge, fit_intercept=intercept).fit(x, y)
    centred_x, centred_y = x - intercept * x.mean(0), y - intercept * y.mean(0)
    assert_allclose(model.coef_.T, reduced_rank_weights(centred_x, centred_y, rank, ridge), atol=1e-7)
    error = ((y - model.predict(x)) ** 2).sum() + ridge * (model.coef_**2).sum()
    assert model.di_ + error == pytest.approx((centred_y**2).sum())
    assert (model.lse_, model.di_) == pytest.approx((error, model.eigenvalues_.sum()), abs=1e-8)


@pytest.mark.parametrize("shape", [(50, 6), (12, 16), (10, 200)])
def test_full_rank_is_least_squares_and_no_target_is_pca(shape):
    x, y, new = random_arrays(0, shape[0], shape[1], 3, shape[1])
    assert_allclose(xnas.RCA().fit(x, y).predict(new), LinearRegression().fit(x, y).predict(new))
    assert_allclose(xnas.RCA(ridge=2).fit(x, y[:, 0]).predict(new), Ridge(2).fit(x, y[:, 0]).predict(new))
    ours, theirs = xnas.RCA(3).fit(x), PCA(3, svd_solver="full").fit(x)
    assert_allclose(ours.transform(new), theirs.transform(new))
    assert_allclose(ours.eigenvalues_, theirs.singular_values_**2)
    rebuilt = theirs.inverse_transform(theirs.transform(new))
    assert_allclose(ours.predict(new), rebuilt)
    assert_allclose(ours.inverse_transform(ours.transform(new)), rebuilt)
    assert ours.score(x) == pytest.approx(theirs.explained_variance_ratio_.sum())


@pytest.mark.parametrize("rows", [[0], [0, 0], [0, 1, 1, 2, 0]])
def test_wide_data_with_repeated_samples(rows):
    x, y, new = random_arrays(0, 5, 40, 2, 40)
    x, y = x[rows], y[: len(rows)]
    assert_allclose(xnas.RCA().fit(x, y).predict(new), LinearRegression().fit(x, y).predict(new))


def test_a_hundred_thousand_features_need_no_square_matrix():
    x, y = random_arrays(0, 8, 100_000, 2)
    assert_allclose(xnas.RCA().fit(x, y).predict(x), y)


@pytest.mark.parametrize("shape", [(3000, 5), (20, 60)])
def test_float32_with_a_large_mean(shape):
    x, y = ((part + 1e4).astype("float32") for part in random_arrays(0, *shape, 2))
    model, exact = xnas.RCA().fit(x, y), LinearRegression().fit(x.astype(float), y.astype(float))
    assert model.predict(x).dtype == np.float32
    assert_allclose(model.coef_, exact.coef_, atol=1e-6)
    assert_allclose(model.predict(x), exact.predict(x.astype(float)), rtol=1e-7)


def test_units_of_columns_do_not_change_the_fit():
    x, y = random_arrays(0, 40, 5, 2)
    scaled = np.hstack([x, x[:, 1:3]]) * np.logspace(-5, 5, 7)
    assert_allclose(xnas.RCA(1).fit(scaled, y).predict(scaled), xnas.RCA(1).fit(x, y).predict(x), atol=1e-5)


def test_components_past_the_rank_of_the_data_are_zero():
    x, y = random_arrays(0, 30, 1, 3)
    model = xnas.RCA(3).fit(np.hstack([x, x, 0 * x]), y)
    assert_allclose(model.components_, [[0.5**0.5, 0.5**0.5, 0], [0, 0, 0], [0, 0, 0]])
    assert_allclose(xnas.RCA().fit(np.ones((30, 2)), y).predict([[5, 6]])[0], y.mean(0))


@pytest.mark.parametrize("names", [[0, 1, 2], ["c", "a", "b"], [False, True, True]])
def test_labels_give_a_ridge_classifier(names):
    x, y = load_iris(return_X_y=True)
    y = np.array(names)[y]
    ours, theirs = xnas.RCA(ridge=1.0).fit(x, y), RidgeClassifier().fit(x, y)
    assert ours.predict(x).tolist() == theirs.predict(x).tolist()
    assert ours.score(x, y) == theirs.score(x, y)
    assert ours.transform(x).shape == (150, len(set(names)) - 1)


def test_integers_that_look_like_quantities_get_a_warning():
    x = np.arange(50.0)[:, None]
    with pytest.warns(UserWarning, match="targets='values'"):
        xnas.RCA().fit(x, np.arange(50))
    assert xnas.RCA(targets="values").fit(x, np.arange(50)).predict([[70]]) == pytest.approx(70)


@given(seeds, st.integers(9, 30), st.integers(2, 40), st.integers(1, 2))
def test_extensions_analyse_the_residuals(seed, samples, features, rank):
    x, y, a = random_arrays(seed, samples, features, 3, 3)
    x, a = np.hstack([x + a[:, :1], a @ [[1.0], [2], [3]], x[:, :1] + a[:, 1:2]]), np.hstack([a, a[:, :1]])
    with_one = np.hstack([a, np.ones((samples, 1))])
    left_x, left_y = residual(x, with_one), residual(y, with_one)
    u, s, vt = np.linalg.svd(left_x, full_matrices=False)
    left_x = u * np.where(s > 1e-9, s, 0) @ vt
    erca, epca = xnas.ERCA(rank).fit(x, y, a), xnas.EPCA(rank).fit(x, y, a)
    weights = reduced_rank_weights(left_x, left_y, rank)
    assert_allclose(erca.coef_.T, weights, atol=1e-7)
    assert_allclose(y - erca.predict(x, a), left_y - left_x @ weights, atol=1e-7)
    assert_allclose(abs(epca.transform(x, a)), abs(u[:, :rank] * s[:rank]), atol=1e-7)
    assert_allclose(y - epca.predict(x, a), residual(left_y, u[:, :rank]), atol=1e-7)
    assert erca.lse_ <= epca.lse_ + 1e-9


@given(seeds, ridges)
def test_full_rank_extensions_are_a_joint_ridge(seed, ridge):
    x, y, a = random_arrays(seed, 30, 4, 4, 2)
    joint = Ridge(ridge, solver="svd").fit(np.hstack([a, x]), y)
    for kind in (xnas.ExtendedLeastSquares, xnas.ERCA, xnas.EPCA):
        model = kind(ridge=ridge).fit(x, y, a)
        assert_allclose(np.hstack([model.given_coef_, model.coef_]), joint.coef_, atol=1e-9)
        assert_allclose(model.intercept_, joint.intercept_, atol=1e-9)


@given(seeds, st.sampled_from([xnas.ERCA, xnas.EPCA]))
def test_nothing_is_added_when_a_spans_x(seed, kind):
    a, y = random_arrays(seed, 20, 4, 2)
    model = kind(2).fit(a @ random_arrays(seed, 4, 3)[0], y, a)
    assert not model.eigenvalues_.any()
    assert not model.coef_.any()
