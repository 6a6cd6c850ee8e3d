import copy
import gc
import math
import random
import sys
import time
import weakref
from itertools import count, pairwise

import pytest
import timm
import torch
from promise import macs, state
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from toy import accuracy, cnn, mlp

import xnas
from xnas.graph.tokens import LeadingTokensLinear
from xnas.training import run
from xnas.training.schedule import Workload
from xnas.verbs import candidates as search
from xnas.verbs import chex


def learn(*arguments, **options):
    return xnas.learn(*arguments, progress=False, **options)


def size(model):
    return sum(weight.numel() for weight in model.parameters())


def test_a_large_model_comes_down_and_keeps_its_accuracy(dense, data, tmp_path):
    before = state(dense)
    result = learn(dense, *data, macs=0.2, epochs=4, steps=2, logs=tmp_path / "logs")
    torch.testing.assert_close(state(dense), before, rtol=0, atol=0)
    assert type(result.model) is type(dense)
    assert not result.model.training
    assert result.report.after.macs == macs(result.model, data[0][0]) <= 0.2 * macs(dense, data[0][0])
    assert result.report.score == pytest.approx(accuracy(result.model, data[1]))
    assert result.report.score > accuracy(dense, data[1]) - 2
    assert [all(name in step for name in ("pruned", "grown")) for step in result.report.steps] == [True, True]
    original, *front = result.report.front
    assert original.score == pytest.approx(accuracy(dense, data[1]))
    assert front[-1].score == result.report.score
    assert all(a.size.macs > b.size.macs and a.score > b.score for a, b in pairwise(front))
    xnas.save(result.model, tmp_path / "small.safetensors")
    assert accuracy(xnas.load(tmp_path / "small.safetensors", cnn()), data[1]) == accuracy(result.model, data[1])
    logged = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert max(event.value for event in logged.Scalars("val/score")) >= result.report.score - 1e-4
    assert len(logged.Scalars("train/loss")) == 4


def test_a_small_model_goes_up(data):
    narrow = mlp(2)
    grown, plain = (learn(narrow, *data, epochs=8, **options) for options in ({"params": 6, "steps": 2}, {"steps": 0}))
    assert 4 * size(narrow) < size(grown.model) <= 6 * size(narrow)
    assert grown.report.score > plain.report.score + 15


def test_a_fixed_budget_exchanges_units(data):
    result = learn(mlp(), *data, epochs=4, steps=1)
    assert size(result.model) <= size(mlp())
    assert "pruned and grown" in result.report.steps[0]
    assert result.report.score > 80


def test_deleterious_units_are_offered_for_removal(dense, data):
    flawed = copy.deepcopy(dense)
    flawed[3].weight.data[:, :12] = 0
    assert "rid of deleterious units" in learn(flawed, *data, epochs=1, steps=1, pretrained=True).report.steps[0]


def test_chex_trains_from_scratch(data):
    model = cnn()
    result = learn(model, *data, macs=0.3, epochs=6, strategy="chex", steps=4)
    assert macs(result.model, data[0][0]) <= 0.3 * macs(model, data[0][0])
    assert result.report.score > 90
    assert [step.split("and ")[1].split()[0] for step in result.report.steps] == ["11%", "6%", "2%", "0%"]


def test_channels_return_to_chex_without_changing_the_output(dense, data, monkeypatch):
    changes, real = [], chex.Chex.step

    def step(self, model, way, seed):
        before = self.stays
        candidate, note = real(self, model, way, seed)
        without_returning = self.graph.resize(copy.deepcopy(self.full), self.stays & before)
        outputs = [copy.deepcopy(each).eval()(data[1][0]) for each in (candidate.model, without_returning)]
        changes.append((int((self.stays & ~before).sum()), float((outputs[0] - outputs[1]).abs().max())))
        return candidate, note

    monkeypatch.setattr(chex.Chex, "step", step)
    learn(dense, *data, macs=0.2, epochs=2, strategy="chex", steps=4)
    assert sum(returned for returned, _ in changes) > 3
    assert max(change for _, change in changes) < 1e-4


def test_chex_empties_no_layer(data):
    stages = [(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for inputs in (1, 32, 32, 32)]
    model = nn.Sequential(*(each for stage in stages for each in stage), nn.Flatten(), nn.Linear(32 * 64, 10))
    # The next norm undoes this, so it says nothing of the layer's worth.
    model[4].weight.data *= 0.1
    small = learn(model, *data, macs=0.25, epochs=0.3, strategy="chex", steps=1).model
    assert min(small[at].out_channels for at in (0, 3, 6, 9)) >= 8


def test_regression_with_the_users_loss_metric_and_optimiser():
    x = torch.randn(900, 64)
    y = x[:, :10] - x[:, 10:20]

    def closeness(output, targets):
        return -(output - targets).abs().mean()

    options = {"loss": nn.HuberLoss(), "metric": closeness, "optimizer": lambda each: torch.optim.AdamW(each, 0.02)}
    result = learn(mlp(64), (x[:800], y[:800]), (x[800:], y[800:]), params=0.4, epochs=15, **options)
    assert result.report.metric == "closeness"
    assert result.report.score == pytest.approx(closeness(result.model(x[800:]), y[800:]).item(), rel=1e-4)
    assert result.report.score > -0.4


@pytest.mark.parametrize("metric", ["agreement", "accuracy"])
def test_without_labels_it_imitates_the_original(dense, data, metric):
    result = learn(dense, data[0][0], data[1] if metric == "accuracy" else data[1][0], macs=0.3, epochs=2, steps=1)
    assert result.report.metric == metric
    assert accuracy(result.model, data[1]) > accuracy(dense, data[1]) - 4


def test_the_original_is_a_teacher_by_default(dense, data):
    """With labels that are all wrong, only a teacher can keep the model near the original."""
    wrong = (data[0][0], torch.randint(10, (640,)))
    later = count()
    options = {"macs": 0.5, "epochs": 3, "pretrained": True, "lr": 0.03, "metric": lambda *_: next(later)}
    results = [learn(dense, wrong, data[1], **options, **extra) for extra in ({}, {"distill": False})]
    errors = [result.report.fidelity.relative_error for result in results]
    assert errors[0] < 0.7 * errors[1]


def test_a_shrunk_model_learns_as_if_learn_had_cut_it(dense, data, tmp_path):
    def first_step(model, **options):
        logs = tmp_path / str(len(list(tmp_path.iterdir())))
        learn(model, *data, epochs=1, logs=logs, **options)
        return EventAccumulator(str(logs)).Reload().Scalars("train/loss")[0].value

    ancestor = copy.deepcopy(dense)
    small = xnas.shrink(ancestor, data[0][0], macs=0.1, progress=False).model
    xnas.save(small, tmp_path / "small")
    taught, alone = (first_step(small, steps=0, distill=each) for each in (True, False))
    assert taught != alone
    assert first_step(xnas.load(tmp_path / "small", cnn()), steps=0, teacher=dense) == pytest.approx(taught, rel=1e-3)
    watched = weakref.ref(ancestor)
    del ancestor
    gc.collect()
    assert watched() is None
    # So small a model must not imitate itself.
    assert first_step(small, steps=0) == alone


def test_a_deep_cut_trains_at_a_higher_rate(dense, data, monkeypatch):
    rates, real = [], run.Trainer.step
    monkeypatch.setattr(run.Trainer, "step", lambda self, *rest: rates.append(self.rates[0]) or real(self, *rest))
    small = xnas.shrink(dense, data[0][0], macs=0.1, progress=False).model
    trained = learn(small, *data, epochs=0.1, steps=0).model
    learn(dense, *data, epochs=0.1, macs=0.1)
    learn(trained, *data, epochs=0.1, steps=0)
    shrunk, cut, again = rates
    assert shrunk == pytest.approx(cut, rel=0.5)
    assert cut > 5 * again


@pytest.mark.parametrize(("share", "minutes", "steps"), [(0.15, 10, 3), (0.15, 1, 1), (0.5, 10, 1)])
def test_a_deep_cut_takes_several_steps_if_there_is_time(share, minutes, steps):
    resnet20 = Workload(40e6, 20, 64, math.inf, 60 * minutes, True, xnas.Settings())
    assert resnet20.steps_down(share) == steps


def test_a_teacher_of_another_shape_is_refused(data):
    with pytest.raises(xnas.ModelError, match="teacher must"):
        learn(mlp(), *data, teacher=nn.Linear(3, 3))


def test_training_is_kept_when_the_original_knows_the_validation_data_by_heart():
    x, labels = torch.randn(2600, 64), torch.randint(10, (2600,))
    x[torch.arange(2600), labels] += 6
    labels[:6] = (labels[:6] + 1) % 10
    seen, unseen = (x[:600], labels[:600]), (x[600:], labels[600:])
    memoriser = learn(mlp(128), seen, (x[:600], labels[:600]), epochs=20, steps=0).model
    report = learn(memoriser, unseen, seen, params=0.95, epochs=20, lr=0.03, distill=False).report
    assert report.front[0].score == 100
    assert 98 < report.score < 99.5
    assert "was trained on them" in report.notes[-1]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision(data, precision):
    seen, model = set(), mlp()
    model[1].register_forward_hook(lambda _module, _inputs, output: seen.add(output.dtype))
    result = learn(model, *data, epochs=4, steps=0, precision=precision)
    assert getattr(torch, precision) in seen
    assert result.model[1].weight.dtype == torch.float32
    assert result.report.score > 80


def test_frozen_parameters_stay_as_they_are(data):
    model = mlp()
    model[1].requires_grad_(False)
    result = learn(model, *data, epochs=1, steps=0)
    assert torch.equal(result.model[1].weight, model[1].weight)
    assert not torch.equal(result.model[3].weight, model[3].weight)


def test_the_schedule_fits_a_time_limit(data, monkeypatch):
    clock, model = [0.0], mlp()
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    model.register_forward_hook(
        lambda module, *_: clock.append(clock.pop() + torch.is_grad_enabled() * module.training)
    )
    result = learn(model, *data, params=0.5, minutes=1)
    assert 55 <= result.report.seconds <= 61
    assert size(result.model) <= size(model) / 2


class Noisy(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] + 0.1 * random.random() * torch.randn(8, 8), self.labels[index]


FORMS = {
    "pair": lambda pair: pair,
    "augmenting loader": lambda pair: DataLoader(Noisy(*pair), 64, shuffle=True),
    "list of batches": lambda pair: list(DataLoader(TensorDataset(*pair), 64)),
}


@pytest.mark.parametrize(
    ("form", "strategy", "place", "call"),
    [
        ("pair", "search", (search.Search, "step"), 2),
        ("augmenting loader", "search", (run.Trainer, "step"), 16),
        ("list of batches", "chex", (run.Trainer, "step"), 16),
    ],
)
def test_a_killed_run_resumes_to_the_same_result(dense, data, form, strategy, place, call, tmp_path, monkeypatch):
    def go(**options):
        return learn(dense, FORMS[form](data[0]), data[1], macs=0.4, epochs=3, steps=2, strategy=strategy, **options)

    expected, calls, real = go(), [], getattr(*place)

    def dying(*arguments):
        calls.append(result := real(*arguments))
        if len(calls) == call:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(*place, dying)
    monkeypatch.setattr(run, "_CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        go(checkpoint=tmp_path / "run")
    resumed = go(checkpoint=tmp_path / "run")
    assert len(calls) < (4 if call == 2 else 30 + 8)
    torch.testing.assert_close(state(resumed.model), state(expected.model), rtol=0, atol=0)
    assert "resumed" in resumed.report.notes.pop()
    assert resumed.report == expected.report


def test_another_runs_checkpoint_is_refused_and_kept(data, tmp_path):
    model, path = mlp(), tmp_path / "run"
    learn(model, *data, epochs=1, steps=0, checkpoint=path)
    content = path.read_bytes()
    with pytest.raises(xnas.DataError, match="another length"):
        learn(model, *data, epochs=2, steps=0, checkpoint=path)
    assert path.read_bytes() == content
    path.write_bytes(content[:500])
    with pytest.raises(xnas.DataError, match="damaged"):
        learn(model, *data, epochs=1, steps=0, checkpoint=path)


def test_nan_stops_the_run_and_keeps_the_last_good_model(data):
    steps = []

    def loss(output, targets):
        steps.extend([None] * output.requires_grad)
        return nn.functional.cross_entropy(output, targets) * (math.nan if len(steps) > 25 else 1)

    with pytest.raises(xnas.TrainingError, match="NaN") as raised:
        learn(mlp(), *data, epochs=5, steps=0, loss=loss)
    assert accuracy(raised.value.model, data[1]) > 60


def test_a_transformer_reaches_about_as_far_as_by_shrink_and_skips_unread_tokens():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 1, "num_classes": 3}
    model, pair = timm.create_model("vit_tiny_patch16_224", **sizes), (torch.randn(48, 3, 16, 16), torch.arange(48) % 3)
    floors = []
    for attempt in (lambda: xnas.shrink(model, pair, macs=1e-6), lambda: learn(model, pair, pair, macs=1e-6)):
        with pytest.raises(xnas.BudgetError) as refusal:
            attempt()
        floors.append(refusal.value.smallest)
    assert floors[0] <= floors[1] < 1.05 * floors[0]
    small = learn(model, pair, pair, macs=0.6, epochs=1).model
    assert any(isinstance(module, LeadingTokensLinear) for module in small.modules())
    assert macs(small, pair[0]) <= 0.6 * macs(model, pair[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"strategy": "best"}, "strategy must be"),
        ({"macs": 0.5, "steps": 0}, "over the budget"),
        ({"macs": 1e-6}, "out of reach"),
        ({"precision": "int8"}, "precision must be"),
    ],
)
def test_bad_settings_are_named(data, options, message):
    with pytest.raises(xnas.XnasError, match=message):
        learn(mlp(), *data, **options)


def test_data_that_can_be_read_only_once_is_refused(data):
    with pytest.raises(xnas.DataError, match="more than once"):
        learn(mlp(), iter([data[0]]), data[1])


def test_logs_without_tensorboard_name_the_extra(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(xnas.XnasError, match="pip install tensorboard"):
        learn(mlp(), *data, logs=tmp_path)


@pytest.mark.parametrize("changed", [0, 1])
def test_a_checkpoint_of_other_training_data_is_refused_and_left_alone(data, changed, tmp_path):
    model, options = mlp(), {"epochs": 1, "steps": 0, "checkpoint": tmp_path / "run"}
    learn(model, *data, **options)
    other, before = [each.clone() for each in data[0]], (tmp_path / "run").read_bytes()
    other[changed][317] = (other[changed][317] + 1) % 10
    with pytest.raises(xnas.DataError, match="another training set"):
        learn(model, tuple(other), data[1], **options)
    assert (tmp_path / "run").read_bytes() == before
