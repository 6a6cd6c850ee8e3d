"""Budgets in MACs and latency, and the designs that the classifier chooses for its data."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import xnas
from xnas.hop import choosing, timing
from xnas.hop.design import Design, Limits


def counted_macs(model, images):
    with FlopCounterMode(display=False) as counter:
        model.module_(model.module_input(images[:1]))
    return counter.get_total_flops() // 2


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(3, 50), st.integers(3, 50), st.integers(1, 4)),
    classes=st.integers(2, 12),
    factor=st.sampled_from([1, 1.1, 3, 30, 200]),
)
def test_the_macs_are_pytorchs_count_and_within_the_budget(stripes, shape, classes, factor):
    images, labels = stripes(3 * classes, shape, classes)
    with pytest.raises(xnas.BudgetError, match=r"max_macs=1 .* at least") as refusal:
        xnas.PixelHopClassifier(max_macs=1).fit(images, labels)
    budget = int(factor * refusal.value.smallest)
    model = xnas.PixelHopClassifier(max_macs=budget).fit(images, labels)
    assert counted_macs(model, images) == model.n_macs_ <= budget


def test_few_macs_still_read_digits_well(digits):
    train, test, labels, truth = digits
    model = xnas.PixelHopClassifier(max_macs=40_000).fit(train, labels)
    assert 30_000 < model.n_macs_ <= 40_000
    assert model.score(test, truth) > 0.97


@pytest.mark.parametrize("ms", [0.3, 1.0, 3.0])
def test_a_latency_budget_is_used_and_not_passed(stripes, monkeypatch, ms):
    def time(_, design):
        return 0.1 + (design.sketch().n_macs / 3e5) ** 0.9

    monkeypatch.setattr(timing.Deadline, "time", time)
    model = xnas.PixelHopClassifier(max_latency=f"{ms}ms").fit(*stripes(60, (28, 28), 3))
    assert 0.7 * ms < 0.1 + (model.n_macs_ / 3e5) ** 0.9 <= ms


def test_with_no_time_for_another_hop_the_tree_alone_is_used_in_full(digits, monkeypatch):
    monkeypatch.setattr(timing.Deadline, "time", lambda _, design: 2 if design.kernels else 0.5)
    train, test, labels, truth = digits
    assert xnas.PixelHopClassifier(max_latency="1ms").fit(train, labels).score(test, truth) > 0.95


@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime"])
def test_a_latency_that_no_model_meets_is_refused(stripes, runtime):
    with pytest.raises(xnas.BudgetError, match=r"smallest model .* needs"):
        xnas.PixelHopClassifier(max_latency="0.01us", runtime=runtime).fit(*stripes(20, (8, 8)))


def test_a_large_budget_is_used():
    for design in choosing.rivals(Design((3, 32, 32), 10, size=0), Limits(1_000_000, np.inf, 10**6)):
        assert 980_000 < sum(weight.numel() for weight in design.sketch().parameters()) <= 1_000_000


def test_a_wide_mirrored_model_saves_and_exports(stripes, tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "_WIDE_FROM", 64)
    images, labels = stripes(100, (20, 20, 3))
    model = xnas.PixelHopClassifier(200_000).fit(images, labels)
    last = model.module_.stack.hops[-1]
    assert model.module_.stack.mirrored and last.normalised and last.mixes is not None
    assert model.score(*stripes(40, (20, 20, 3), seed=1)) == 1
    inputs = model.module_input(images[:5])
    scores = model.module_(inputs)
    torch.testing.assert_close(model.module_(inputs.flip(3)), scores)
    xnas.save(model, tmp_path / "hop.safetensors")
    torch.testing.assert_close(xnas.load(tmp_path / "hop.safetensors")(inputs), scores)
    xnas.export(model, inputs[:1], tmp_path / "hop.onnx")
    [exported] = onnxruntime.InferenceSession(tmp_path / "hop.onnx").run(None, {"input": inputs.numpy()})
    np.testing.assert_allclose(exported, scores, atol=1e-2)


def test_classes_that_are_mirror_images_stay_apart(stripes):
    def slants(count, seed):
        images, labels = stripes(2 * count, (16, 16), 4, seed)
        return images[1::2], labels[1::2]

    assert xnas.PixelHopClassifier(2000).fit(*slants(60, 0)).score(*slants(40, 1)) == 1


def test_every_colour_is_seen():
    def tinted(count, seed):
        random, labels = np.random.default_rng(seed), np.arange(count) % 7
        tints = np.concatenate([np.zeros((1, 3)), np.eye(3) - 1 / 3, 1 / 3 - np.eye(3)])[labels]
        grey = random.uniform(0.3, 0.7, (count, 1, 1, 1)) + random.uniform(-0.1, 0.1, (count, 12, 12, 1))
        return grey + 0.2 * tints[:, None, None], labels

    assert xnas.PixelHopClassifier(3000).fit(*tinted(210, 0)).score(*tinted(140, 1)) > 0.97
