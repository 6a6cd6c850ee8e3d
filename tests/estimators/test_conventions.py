"""What every estimator promises: scikit-learn's rules, streaming, kinds of array and clear errors."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import random_arrays
from sklearn import config_context
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import xnas

X, Y, A = random_arrays(0, 24, 12, 3, 2)
IMAGES, MAPS, GIVEN = (part.reshape(24, 6, 7, -1) for part in random_arrays(0, 24, 126, 84, 42))
LABELS = np.repeat(["m", "z", "a", "m"], 6)
CASES = [
    (xnas.RCA(2), {"X": X}),
    (xnas.RCA(2, ridge=1.0), {"X": X, "y": Y}),
    (xnas.RCA(2), {"X": X, "y": LABELS}),
    (xnas.ERCA(2), {"X": X, "y": Y, "A": A}),
    (xnas.EPCA(2), {"X": X, "A": A}),
    (xnas.ExtendedLeastSquares(), {"X": X, "y": Y, "A": A}),
    (xnas.DISelector(4, normalize=True), {"X": X, "y": Y}),
    (xnas.DISelector(4, direction="backward", normalize=True), {"X": X, "y": LABELS}),
    (xnas.DPCA(2, refine=1), {"X": IMAGES}),
    (xnas.DRCA(2), {"X": IMAGES, "y": MAPS}),
    (xnas.DRCA(2), {"X": IMAGES, "y": LABELS}),
    (xnas.EDPCA(2, kind="pca"), {"X": IMAGES, "A": GIVEN}),
    (xnas.EDRCA(1), {"X": IMAGES, "y": MAPS, "A": GIVEN}),
    (xnas.KernelLeastSquares(), {"X": IMAGES, "y": MAPS}),
]
every_case = pytest.mark.parametrize(("model", "data"), CASES, ids=[type(model).__name__ for model, _ in CASES])


def outputs(model, data):
    inputs = {name: value for name, value in data.items() if name != "y"}
    method = model.transform if hasattr(model, "transform") else model.predict
    return method(**inputs)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "model",
    [xnas.RCA(targets=targets) for targets in ("auto", "values", "labels")]
    + [xnas.DISelector(), xnas.DISelector(direction="backward", normalize=True)],
    ids=repr,
)
def test_scikit_learns_checks(model):
    estimator_checks.check_estimator(model)
    estimator_checks.check_dataframe_column_names_consistency("model", model)
    estimator_checks.check_transformer_get_feature_names_out_pandas("model", model)
    estimator_checks.check_set_output_transform("model", model)


@every_case
def test_partial_fit_equals_fit(model, data):
    whole, streamed = clone(model).fit(**data), clone(model)
    for part in (slice(1), slice(1, 5), slice(5, 9), slice(9, 20), slice(20, None)):
        streamed.partial_fit(**{name: value[part] for name, value in data.items()})
        if part.stop == 20:
            assert streamed.di_ != pytest.approx(whole.di_)
            streamed = pickle.loads(pickle.dumps(streamed))
    assert streamed.di_ == pytest.approx(whole.di_)
    assert_allclose(outputs(streamed, data), outputs(whole, data), atol=1e-8)
    assert streamed.fit(**data).di_ == whole.di_


@every_case
def test_tensors_come_back_as_tensors_on_their_own_device(model, data):
    tensors = {
        name: torch.tensor(np.unique(value, return_inverse=True)[1])
        if value is LABELS
        else torch.tensor(value, dtype=torch.float32, requires_grad=True)
        for name, value in data.items()
    }
    # A tensor made without naming the input's device would land on "meta" and fail.
    with torch.device("meta"):
        result = outputs(clone(model).fit(**tensors), tensors)
    assert (result.dtype, result.device.type) == (torch.float32, "cpu")
    assert_allclose(result.detach(), outputs(clone(model).fit(**data), data), atol=1e-4)


@every_case
def test_bad_data_is_refused_and_leaves_the_fit_alone(model, data):
    with pytest.raises(NotFittedError):
        outputs(clone(model), data)
    fitted = clone(model).fit(**data)
    before = outputs(fitted, data)
    for name, value in data.items():
        spoilt = [] if len(data) == 1 else [(value[1:], "samples|differ")]
        if value is not LABELS:
            holed = value.copy()
            holed.flat[7] = np.nan
            spoilt += [
                (holed, "NaN"),
                (np.concatenate([value, value], -1), "features|channels|columns|earlier"),
            ]
        for bad, message in spoilt:
            with pytest.raises(xnas.DataError, match=message):
                fitted.partial_fit(**data | {name: bad})
    assert_allclose(outputs(fitted, data), before)
    for size in {"n_components", "n_features_to_select"} & set(model.get_params()):
        with pytest.raises(xnas.DataError, match="too many"):
            clone(model).set_params(**{size: 99}).partial_fit(**data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xnas.RCA(0).fit(X, Y), "n_components"),
        (lambda: xnas.RCA(4).fit(X, Y), "n_targets=3"),
        (lambda: xnas.RCA(4).fit(X[:3]), "n_samples=3"),
        (lambda: xnas.RCA(ridge=-1).fit(X, Y), "ridge"),
        (lambda: xnas.RCA().fit(X * 1e200, Y), "overflow"),
        (lambda: xnas.RCA().fit(IMAGES, Y), "Reshape"),
        (lambda: xnas.RCA().fit(X, [None] + ["a"] * 23), "missing"),
        (lambda: xnas.RCA().fit(X, pd.Series([None] + ["a"] * 23)), "missing"),
        (lambda: xnas.RCA().fit(np.ma.masked_greater(X, 1), Y), "NaN"),
        (lambda: xnas.RCA().fit(X, LABELS).partial_fit(X, np.arange(24) % 2), "mixes"),
        (lambda: xnas.EPCA().fit(X, A), "Pass A="),
        (lambda: xnas.DISelector(groups=[[0, 1], [2]]).fit(X, Y), "one label"),
        (lambda: xnas.DISelector(direction="both").fit(X, Y), "direction"),
        (lambda: xnas.DISelector().fit(np.zeros((2, 20_000)), Y[:2]), "limit"),
        (lambda: xnas.DPCA().fit(np.zeros((2, 50, 2))), r"such as \(3,\)"),
        (lambda: xnas.DPCA().fit(np.zeros((1, 9, 9, 1000))), "limit"),
        (lambda: xnas.DPCA(kernel_size=(3, 3, 3)).fit(IMAGES), "kernel_size"),
        (lambda: xnas.DRCA().fit(IMAGES, MAPS[:, 1:]), "X's size"),
        (lambda: xnas.lse_bounds(X, Y, 13), "too many"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(xnas.DataError, match=message):
        call()


def test_reversed_and_big_endian_arrays():
    assert_allclose(xnas.RCA().fit(X[::-1], Y[::-1].astype(">f8")).coef_, xnas.RCA().fit(X, Y).coef_)


def test_data_frames_keep_their_column_names():
    x, y = load_iris(return_X_y=True, as_frame=True)
    selector = xnas.DISelector(2).set_output(transform="pandas").fit(x, y)
    pd.testing.assert_frame_equal(selector.transform(x), x.loc[:, selector.support_])
    model = xnas.ERCA().set_output(transform="pandas").fit(x.iloc[:, :2], y, x.iloc[:, 2:])
    assert list(model.transform(x.iloc[:, :2], x.iloc[:, 2:])) == ["erca0", "erca1"]
    with pytest.raises(xnas.DataError, match="petal length"):
        model.predict(x.iloc[:, :2], x.iloc[:, [3, 2]])


def test_pipelines_and_grid_search():
    x, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(xnas.DISelector(), xnas.RCA(), StandardScaler(), LogisticRegression())
    grid = {"diselector__n_features_to_select": [2, 4], "rca__n_components": [1, 2]}
    assert GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(x, y).best_score_ > 0.95
    with config_context(enable_metadata_routing=True):
        model = xnas.ERCA().set_fit_request(A=True).set_score_request(A=True)
        search = GridSearchCV(model, {"n_components": [1, 2]}, cv=3).fit(X[:, :3], X[:, :2] + A, A=A)
    assert search.best_params_ == {"n_components": 2}
