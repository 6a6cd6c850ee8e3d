"""Each feature on a GPU, against the same work on the CPU. Without a GPU these are skipped."""

import copy

import numpy as np
import pytest
import torch
from networks import SITUATIONS, settled
from PIL import Image
from promise import macs, outputs, shrink
from sklearn.datasets import load_digits, load_sample_images
from toy import accuracy, cnn, mlp, trained

import xnas
from xnas.graph.tape import leaves, named_tensors

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated"),
]
# These make tensors on the CPU in their own code.
CPU_ONLY = {"constants_made_in_forward", "through_numpy"}


def on_gpu(model):
    return all(tensor.is_cuda for tensor in named_tensors(model).values())


def error(small, model, x):
    pairs = zip(outputs(small, x), outputs(model, x), strict=True)
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs if ours.is_floating_point())


@pytest.fixture(scope="module")
def dense(dense):
    return copy.deepcopy(dense).cuda()


@pytest.mark.parametrize("name", sorted(SITUATIONS.keys() - CPU_ONLY))
def test_every_situation_shrinks_as_on_the_cpu(name, tmp_path):
    build, shape = SITUATIONS[name]
    x = torch.randn(96, *shape)
    model, moved = settled(build(), x), build().eval()
    moved.load_state_dict(model.state_dict())
    here, there = shrink(model, x, macs=0.7), shrink(moved.cuda(), x, macs=0.7)
    assert on_gpu(there.model)
    assert [each.layers for each in there.report.frozen] == [each.layers for each in here.report.frozen]
    assert there.report.before.macs == here.report.before.macs
    assert macs(there.model, x.cuda()) <= 0.7 * macs(moved, x.cuda())
    assert error(there.model, moved, x.cuda()) < 2 * error(here.model, model, x) + 0.02
    xnas.save(there.model, tmp_path / "small.safetensors")
    loaded = xnas.load(tmp_path / "small.safetensors", model=build()).eval()
    expected = [each.cpu() for each in outputs(there.model, x.cuda())]
    torch.testing.assert_close(outputs(loaded, x), expected, atol=2e-2, rtol=2e-2)
    sum(y.sum() for y in leaves(there.model.train()(x[:3].cuda()))).backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_trained_model_keeps_its_accuracy_and_its_precision(dense, data, dtype, tmp_path):
    result = shrink(copy.deepcopy(dense).to(dtype), [each.cuda() for each in data[0]], macs=0.3)
    assert {weight.dtype for weight in result.model.parameters()} == {dtype}
    assert "was class" in result.report.to_html()
    xnas.export(result.model, data[0][0][:2].cuda(), tmp_path / "small.onnx")
    assert accuracy(result.model.float().cpu(), data[1]) > accuracy(copy.deepcopy(dense).cpu(), data[1]) - 3


def test_several_budgets_are_timed_on_the_device(dense, data):
    large, small = shrink(dense, data[0], macs=[0.7, 0.4], batch_size=16)
    assert small.report.after.macs < large.report.after.macs
    assert small.report.after.latency_ms["PyTorch"] > 0


def test_scores_from_weights_and_inspection(dense, data):
    assert on_gpu(shrink(dense, data[0][0][:1], macs=0.5, score="weights").model)
    reports = [xnas.inspect(each, data[0], progress=False) for each in (dense, copy.deepcopy(dense).cpu())]
    assert [layer.di for layer in reports[0].layers] == pytest.approx([each.di for each in reports[1].layers], abs=0.02)


@pytest.mark.parametrize("narrow", [lambda: mlp(3), lambda: cnn(2)])
def test_growing_lowers_the_loss(narrow, data):
    model, (x, y) = trained(narrow(), data[0]).cuda(), (each.cuda() for each in data[0])
    grown = xnas.grow(model, data[0], params=3, progress=False).model
    before, after = (torch.nn.functional.cross_entropy(outputs(each, x)[0], y) for each in (model, grown))
    assert on_gpu(grown)
    assert after < before


@pytest.mark.parametrize("options", [{}, {"steps": 2}, {"strategy": "chex"}])
def test_learning_keeps_the_accuracy(dense, data, options):
    result = xnas.learn(dense, *data, macs=0.4, epochs=6, progress=False, **options)
    assert on_gpu(result.model)
    assert accuracy(result.model.cpu(), data[1]) > accuracy(copy.deepcopy(dense).cpu(), data[1]) - 4


@pytest.mark.parametrize("task", ["sr", "denoise", "jpeg"])
def test_restoration_beats_the_plain_remedy(task, tmp_path):
    for index, image in enumerate(load_sample_images().images):
        Image.fromarray(image[60:316, 200:456]).save(tmp_path / f"{index}.png")
    model = xnas.restore.train(task, tmp_path, params="6K", epochs=1, device="cuda", progress=False).model
    quality = xnas.restore.evaluate(model, tmp_path, progress=False)
    assert on_gpu(model)
    assert quality.psnr > next(iter(quality.baselines.values()))["psnr"]
    assert len(xnas.restore.apply(model, [tmp_path / "0.png"], tmp_path / "out")) == 1


@pytest.mark.parametrize("method", ["default", "paper"])
def test_pixelhop_scores_as_on_the_cpu(method):
    found = load_digits()
    x, y = (found.images * 15).astype(np.uint8), found.target
    fits = (xnas.PixelHopClassifier(5000, method=method, device=each).fit(x[:800], y[:800]) for each in ("cpu", "cuda"))
    here, there = (each.score(x[800:], y[800:]) for each in fits)
    assert there == pytest.approx(here, abs=0.03)


def test_estimators_stay_on_the_device():
    x, y, images = torch.randn(300, 12).double(), torch.randn(300, 4).double(), torch.randn(20, 5, 9, 9).double()
    jobs = [
        lambda x, y, _: xnas.RCA(2).fit(x, y).predict(x),
        lambda x, y, _: xnas.DISelector(5).fit(x, y).transform(x),
        lambda x, y, _: xnas.diloss(x, y),
        lambda _, __, images: xnas.DPCA(2).fit(images).transform(images).abs(),
    ]
    for job in jobs:
        found = job(x.cuda(), y.cuda(), images.cuda())
        assert found.is_cuda
        torch.testing.assert_close(found.cpu(), job(x, y, images))
