import json
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import xnas
from xnas.hop.images import Images

METHODS = ["default", "paper"]


def test_it_beats_a_linear_model_on_digits(fitted, digits):
    train, test, labels, truth = digits
    linear = LogisticRegression(max_iter=300).fit(train.reshape(-1, 64) / 255, labels)
    assert fitted.score(test, truth) > linear.score(test.reshape(-1, 64) / 255, truth)


@pytest.mark.parametrize("method", METHODS)
def test_probabilities_match_the_known_share_of_wrong_labels(stripes, method):
    images, labels = stripes(4000, (7, 7))
    wrong = np.random.default_rng(0).random(4000) < 0.2
    model = xnas.PixelHopClassifier(400, method=method).fit(images, labels ^ wrong)
    test, truth = stripes(500, (7, 7), seed=1)
    probabilities = model.predict_proba(test)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert probabilities[np.arange(500), truth].mean() == pytest.approx(0.8, abs=0.04)


@settings(max_examples=15)
@given(
    method=st.sampled_from(METHODS),
    shape=st.tuples(st.integers(5, 45), st.integers(5, 45), st.integers(1, 4)),
    classes=st.integers(2, 20),
    extra=st.sampled_from([0, 1, 40, 900, 4000]),
)
def test_the_budget_is_never_passed_and_its_smallest_is_exact(stripes, method, shape, classes, extra):
    data = stripes(3 * classes, shape, classes)
    with pytest.raises(xnas.BudgetError, match="at least") as refusal:
        xnas.PixelHopClassifier(1, method=method).fit(*data)
    budget = refusal.value.smallest + extra
    model = xnas.PixelHopClassifier(budget, method=method).fit(*data)
    assert sum(parameter.numel() for parameter in model.module_.parameters()) == model.n_parameters_ <= budget
    assert extra > 0 or model.n_parameters_ == budget
    assert np.isfinite(model.predict_proba(data[0])).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(6, 7), (9, 70, 3), (67, 48, 1)])
def test_tens_of_images_of_any_shape_with_text_labels(stripes, method, shape):
    names = np.array(["wide", "[slant]", "tall"])
    (train, labels), (test, truth) = stripes(45, shape, 3), stripes(60, shape, 3, seed=1)
    model = xnas.PixelHopClassifier(3000, method=method).fit(list(train), list(names[labels]))
    assert model.score(test, names[truth]) > (0.9 if method == "default" else 0.8)


def test_a_rare_class_is_found(stripes):
    images, labels = stripes(600, (12, 12))
    kept = (labels == 0) | (np.arange(600) < 16)
    model = xnas.PixelHopClassifier(600).fit(images[kept], labels[kept])
    test, truth = stripes(100, (12, 12), seed=1)
    assert model.score(test, truth) > 0.95
    np.testing.assert_array_equal(model.decision_function(test) > 0, model.predict(test))


@pytest.mark.parametrize("method", METHODS)
def test_one_image_a_class_and_blank_images(stripes, method):
    images, labels = stripes(2, (8, 8))
    assert xnas.PixelHopClassifier(500, method=method).fit(images, labels).score(images, labels) == 1
    blank = np.zeros((20, 8, 8))
    model = xnas.PixelHopClassifier(500, method=method).fit(blank, np.arange(20) < 5)
    np.testing.assert_allclose(model.predict_proba(blank[:1]), [[0.75, 0.25]], atol=0.12)


def test_the_units_of_the_pixels_do_not_matter(digits):
    train, test, labels, _ = digits
    small = xnas.PixelHopClassifier(1500)
    expected = clone(small).fit(train, labels).predict(test)
    for convert in (lambda x: x / 255, lambda x: torch.tensor(x * 3e4 - 1e7), lambda x: x * 1e-9):
        assert (clone(small).fit(convert(train), labels).predict(convert(test)) == expected).mean() > 0.98
    for convert in (lambda x: x / 255, np.float32):
        model = clone(small).fit(convert(train), labels)
        np.testing.assert_allclose(model.predict_proba(test), model.predict_proba(convert(test)), atol=1e-4)


def test_pixels_in_other_units_draw_a_warning(fitted, digits):
    with pytest.warns(UserWarning, match="times the range"):
        fitted.predict(digits[1].astype(float))


def test_the_papers_settings_take_effect(digits, stripes):
    train, test, labels, truth = digits
    model = xnas.PixelHopClassifier(method="paper", n_selected=150, lag_clusters=3).fit(train, labels)
    assert len(model.module_.selected) == 150
    assert model.score(test, truth) > 0.93
    trees = [xnas.PixelHopClassifier(method="paper", threshold=t, n_selected=20) for t in (1e-1, 1e-3)]
    coarse, fine = (tree.fit(*stripes(30, (16, 16))).energies_[1] for tree in trees)
    assert len(coarse) < len(fine)


@pytest.mark.parametrize("method", METHODS)
def test_a_memory_map_is_read_only_in_batches(stripes, tmp_path, monkeypatch, method):
    images, labels = stripes(3000, (6, 6))
    np.save(tmp_path / "images.npy", images)
    mapped, sizes, read = np.load(tmp_path / "images.npy", mmap_mode="r"), [], Images.read

    def spy(self, rows):
        assert np.may_share_memory(self.array, mapped)
        sizes.append(len(batch := read(self, rows)))
        return batch

    monkeypatch.setattr(Images, "read", spy)
    assert xnas.PixelHopClassifier(150, method=method).fit(mapped, labels).score(mapped, labels) > 0.95
    assert max(sizes) <= 256


def test_scikit_learns_conventions(fitted, digits, stripes):
    train, test, labels, _ = digits
    expected, original = fitted.predict_proba(test), train.copy()
    np.testing.assert_array_equal(clone(fitted).fit(train, labels).predict_proba(test), expected)
    np.testing.assert_array_equal(train, original)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(test), expected)
    assert cross_val_score(clone(fitted), *stripes(40, (8, 8)), cv=2).min() > 0.9
    with pytest.raises(NotFittedError):
        clone(fitted).predict(test)


def test_the_module_is_rebuilt_from_its_arguments_and_from_a_file(fitted, digits, tmp_path):
    module, inputs = fitted.module_, torch.tensor(digits[1][:, None]) / 255
    rebuilt = type(module)(**json.loads(json.dumps(module.arguments())))
    rebuilt.load_state_dict(module.state_dict())
    xnas.save(fitted, tmp_path / "hop.safetensors")
    for network in (rebuilt, xnas.load(tmp_path / "hop.safetensors")):
        np.testing.assert_allclose(network(inputs).softmax(1), fitted.predict_proba(digits[1]), atol=1e-4)
    stored = load_file(tmp_path / "hop.safetensors")
    # The pooling windows follow from the geometry, so loading does not need them.
    floats = [value.size for name, value in stored.items() if value.dtype.kind == "f" and name in module.state_dict()]
    assert sum(floats) == fitted.n_parameters_


@pytest.mark.parametrize("method", METHODS)
def test_onnx_runtime_agrees_at_any_batch_size(stripes, tmp_path, method):
    images, labels = stripes(30, (18, 45, 3), 3)
    model = xnas.PixelHopClassifier(3000, method=method, threshold=1e-2).fit(images, labels)
    assert model.parents_[1] is not None
    xnas.export(model, images[:1] if method == "default" else model.module_input(images[:1]), tmp_path / "hop.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "hop.onnx")
    [scores] = session.run(None, {"input": model.module_input(images).numpy()})
    np.testing.assert_allclose(scores, model.decision_function(images), atol=1e-2)


GOOD, LABELS = np.random.default_rng(0).random((8, 6, 6)), np.arange(8) % 2


@pytest.mark.parametrize(
    ("images", "labels", "setting", "message"),
    [
        (GOOD, np.zeros(8), {}, "one class"),
        ([*GOOD[:7], np.zeros((7, 6))], LABELS, {}, "mixed sizes"),
        (np.array([*GOOD[:7], np.zeros((7, 6))], object), LABELS, {}, "mixed sizes"),
        (GOOD[:, :2], LABELS, {}, "too small for a hop"),
        (GOOD[:, :4, :4], LABELS, {"method": "paper"}, "too small for a hop"),
        (GOOD.reshape(8, -1), LABELS, {}, "Reshape"),
        (GOOD[:0], LABELS[:0], {}, "empty"),
        (np.zeros((8, 3, 32, 32)), LABELS, {}, "moveaxis"),
        (np.broadcast_to(0, (8, 5000, 5000)), LABELS, {}, "limit"),
        (np.where(GOOD > 0.99, np.nan, GOOD), LABELS, {}, "NaN"),
        (GOOD.astype(str), LABELS, {}, "real numbers"),
        (GOOD, LABELS[:5], {}, "5 labels"),
        (GOOD, LABELS + 0.5, {}, "continuous"),
        (GOOD, np.array(["a", None] * 4), {}, "sorted"),
        (GOOD, LABELS, {"method": "best"}, "method must"),
        (GOOD, LABELS, {"max_params": 0.5}, "whole number"),
        (GOOD, LABELS, {"max_macs": 0.5}, "whole number"),
        (GOOD, LABELS, {"max_latency": 0.5}, "with its unit"),
        (GOOD, LABELS, {"max_latency": "1ms", "runtime": "abacus"}, "runtime must"),
        (GOOD, LABELS, {"max_macs": 10_000, "method": "paper"}, "no budget for MACs"),
        (GOOD, LABELS, {"device": "abacus"}, "device"),
    ],
)
def test_bad_input_gets_a_clear_error(images, labels, setting, message):
    with pytest.raises(xnas.DataError, match=message):
        xnas.PixelHopClassifier(**setting).fit(images, labels)


def test_images_of_another_size_are_refused(fitted):
    with pytest.raises(xnas.DataError, match=r"8×8 .* not 6×6"):
        fitted.predict(GOOD)
    with pytest.raises(xnas.DataError, match="C, H, W"):
        fitted.module_(torch.zeros(1, 1, 9, 9))
