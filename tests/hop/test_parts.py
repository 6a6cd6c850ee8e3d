"""The closed forms inside the classifier, each against an independent computation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mutual_info_score

from xnas.hop import discriminant, head, ridge
from xnas.hop.calibration import calibrate
from xnas.hop.hops import Layout, RectifiedHop
from xnas.hop.images import Images
from xnas.hop.paper import cross_entropy, lag_targets
from xnas.hop.signed import SignedHop
from xnas.hop.training_set import TrainingSet
from xnas.hop.tree import grow_tree
from xnas.progress import Progress


def training_set(images, labels):
    return TrainingSet(Images(images), labels, np.random.RandomState(0), Progress(False))


@pytest.fixture(scope="module")
def start(digits):
    data = training_set(digits[0], digits[2])
    stack = grow_tree(data.images, data.rows, [Layout(3, 1, grid=(3, 3))], [6]).stack
    model = head.Features.fit(stack, data, 30)
    return data, model, model.of(data.images.read(slice(None)))


def test_least_squares_is_ridge_regression(start):
    data, _, features = start
    targets, standard = data.targets_of(np.arange(len(features))), ridge.Standardiser.fit(features)
    scaled = standard.apply(features.clone())
    oracle = Ridge(0.1 * len(features)).fit(scaled, targets)
    assert features.shape[1] == 30
    np.testing.assert_allclose(
        ridge.Ridge.fit(features, targets, 0.1).scores(features), oracle.predict(scaled), atol=1e-4
    )


def test_the_descent_nears_the_optimum_of_logistic_regression(start):
    data, model, features = start
    features, penalty = features.double().numpy(), 0.1 * ridge.usual_ridge(len(features))

    def objective(weights, intercept):
        probabilities = softmax(features @ weights + intercept, 1)
        return log_loss(data.labels, probabilities) + penalty / 2 * np.square(weights).sum()

    oracle = LogisticRegression(alpha=penalty * len(features), max_iter=500).fit(features, data.labels)
    [(weights, intercept)] = head.descend(model, ((0.1, 1.0),), data, data.rows)
    assert objective(weights.numpy(), intercept.numpy()) < 1.01 * objective(oracle.coef_.T, oracle.intercept_)


@given(sides=st.tuples(st.integers(1, 45), st.integers(1, 45)), cells=st.integers(1, 6), halved=st.booleans())
def test_pooling_averages_every_response_into_the_grid_in_both_its_forms(sides, cells, halved):
    grid = [max(1, side // 2) if halved else min(cells, side) for side in sides]
    hop, responses = RectifiedHop((1, *sides), 2, Layout(1, 0, grid=grid)), torch.randn(3, 2, *sides)
    with torch.inference_mode():
        by_products = hop.pool(responses.clone())
    torch.testing.assert_close(hop.pool(responses), by_products)
    assert by_products.shape == (3, 2, *grid)
    for windows in (hop.row_windows, hop.column_windows):
        assert (windows.sum(0) > 0).all()
        assert ((windows.sum(1) > 0.5) & (windows.sum(1) < 1.001)).all()


def test_signed_features_are_roots_of_the_mean_positive_and_negative_parts():
    hop, maps = SignedHop((2, 7, 9), 3, Layout(3, 0, (1, 1), (2, 3))), torch.randn(4, 2, 7, 9)
    hop.weight.normal_()
    responses = torch.nn.functional.conv2d(maps, hop.weight)
    parts = torch.stack([responses.relu(), (-responses).relu()], 1)
    means = torch.einsum("nskhw,ih,jw->nsijk", parts, hop.row_windows, hop.column_windows)
    torch.testing.assert_close(hop(maps)[0], (2 * means.flatten(1) + 1e-3).sqrt(), atol=1e-4, rtol=1e-4)


def test_the_discriminant_directions_recover_planted_ones():
    planted = torch.linalg.qr(torch.randn(12, 3)).Q.T
    noise = 0.02 * torch.randn(8, 12, 12)
    contrasts = torch.einsum("mk,ki,kj->mij", torch.randn(8, 3), planted, planted) + noise + noise.mT
    found = discriminant._best_directions(contrasts, 3, planted[:0])
    assert ((found @ planted.T).abs().amax(0) > 0.98).all()
    for left in range(3):
        [last] = discriminant._best_directions(contrasts, 1, planted[torch.arange(3) != left])
        assert abs(last @ planted[left]) > 0.98


def test_cross_entropy_is_the_entropy_less_the_mutual_information():
    labels = torch.randint(3, (200,))
    bins = (torch.randint(14, (200, 300)) + labels[:, None] * torch.randint(2, (300,))).byte()
    expected = [mutual_info_score(labels, labels) - mutual_info_score(labels, bins[:, at]) for at in (0, 7, 299)]
    np.testing.assert_allclose(cross_entropy(bins, labels, 3)[[0, 7, 299]], expected, rtol=1e-4)


def test_lag_targets_are_soft_within_the_own_class_only():
    centres = torch.tensor([[[1.0], [-1.1]], [[5.0], [0.0]]])
    targets = lag_targets(torch.tensor([[0.0], [5.0]]), torch.tensor([0, 1]), centres)
    np.testing.assert_allclose(targets, [[*softmax([-10, -11]), 0, 0], [0, 0, 1, 0]], atol=1e-6)


def test_calibration_finds_the_true_temperature_and_doubts_a_few_right_answers():
    scores = 2 * torch.randn(5000, 4)
    labels = torch.multinomial(scores.softmax(1), 1).flatten()
    assert calibrate(scores / 7, labels)[0] == pytest.approx(7, rel=0.05)
    factor, _ = calibrate(torch.eye(2), torch.arange(2))
    assert 0.6 < float((factor * torch.eye(2)).softmax(1).max()) < 0.95


def test_the_split_holds_out_a_share_of_each_class_but_never_all_of_it():
    labels = np.repeat([0, 1, 2], [50, 2, 1])
    data = training_set(np.zeros((53, 3, 3)), labels)
    assert sorted([*data.fitted, *data.held_out]) == list(range(53))
    assert np.bincount(labels[data.held_out], minlength=3).tolist() == [10, 1, 0]
