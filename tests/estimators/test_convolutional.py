import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from torch.utils._python_dispatch import TorchDispatchMode

import xnas

KERNELS = [(3,), (4,), (3, 3), (2, 3), (1, 1)]


def maps(kernel, channels, seed=0):
    """Correlated along the first position axis, and off centre."""
    size = (30,) if len(kernel) == 1 else (11, 12)
    return np.random.default_rng(seed).normal(size=(5, *size, channels)).cumsum(1) + 3


def patches(x, kernel):
    windows = sliding_window_view(x, kernel, axis=tuple(range(1, len(kernel) + 1)))
    return windows.reshape(-1, x.shape[-1] * np.prod(kernel))


def crop(x, kernel):
    spans = [slice((k - 1) // 2, length - k // 2) for k, length in zip(kernel, x.shape[1:], strict=False)]
    return x[(slice(None), *spans)]


def rows(x):
    return x.reshape(-1, x.shape[-1])


def run(layer, *inputs):
    with torch.no_grad():
        return layer(*(torch.tensor(x).movedim(-1, 1) for x in inputs)).movedim(1, -1).numpy()


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_is_its_tabular_twin_on_the_patch_matrix(kernel):
    x, y, a = maps(kernel, 3), maps(kernel, 4, 1), maps(kernel, 2, 2)
    px, py, pa = patches(x, kernel), rows(crop(y, kernel)), patches(a, kernel)
    settings = {"kernel_size": kernel, "padding": "valid", "ridge": 0.5}
    pairs = [
        (xnas.DRCA(2, **settings).fit(x, y), xnas.RCA(2, ridge=0.5).fit(px, py)),
        (xnas.KernelLeastSquares(**settings).fit(x, crop(y, kernel)), xnas.RCA(ridge=0.5).fit(px, py)),
    ]
    for ours, twin in pairs:
        assert_allclose(rows(ours.predict(x)), twin.predict(px))
        assert ours.score(x, y) == pytest.approx(twin.score(px, py))
    for ours, target in [
        (xnas.EDRCA(2, **settings), py),
        (xnas.EDPCA(2, **settings), rows(crop(x, kernel))),
        (xnas.EDPCA(2, kind="pca", **settings), px),
    ]:
        twin = xnas.ERCA(2, ridge=0.5).fit(px, target, pa)
        assert_allclose(rows(ours.fit_transform(x, y, a)), twin.transform(px, pa), atol=1e-9)
        assert_allclose(rows(ours.predict(x, a)), twin.predict(px, pa))
        assert ours.kernels_.shape == (2, 3, *kernel)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("decoder", ["signal", "patches"])
@pytest.mark.parametrize(("kind", "refine"), [("rca", 0), ("pca", 0), ("rca", 2)])
def test_dpcas_decoder_is_least_squares_on_patches_of_the_components(kernel, decoder, kind, refine):
    x = maps(kernel, 3)
    model = xnas.DPCA(2, kernel, kind=kind, decoder=decoder, refine=refine, padding="valid").fit(x)
    codes, inner = model.transform(x), crop(x, kernel)
    target = rows(crop(inner, kernel)) if decoder == "signal" else patches(inner, kernel)
    expected = LinearRegression().fit(patches(codes, kernel), target).predict(patches(codes, kernel))
    assert_allclose(rows(model.inverse_transform(codes)), expected, atol=1e-7)
    ndi = 1 - ((target - expected) ** 2).sum() / ((target - target.mean(0)) ** 2).sum()
    assert (model.ndi_, model.score(x)) == pytest.approx((ndi, ndi))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_layers_compute_what_the_estimators_do(kernel, padding):
    x, y, a = maps(kernel, 3), maps(kernel, 4, 1), maps(kernel, 2, 2)
    settings = {"kernel_size": kernel, "padding": padding}
    for model in (xnas.DPCA(2, kind="pca", **settings).fit(x), xnas.DRCA(2, **settings).fit(x, y)):
        assert_allclose(run(model.to_conv()[0], x), model.transform(x), atol=1e-9)
        assert_allclose(run(model.to_conv(), x), model.predict(x), atol=1e-9)
    model = xnas.KernelLeastSquares(**settings).fit(x, y)
    assert_allclose(run(model.to_conv(), x), model.predict(x), atol=1e-9)
    assert (model.predict(x).shape == y.shape) == (padding == "same" or kernel == (1, 1))
    for model in (xnas.EDPCA(2, **settings).fit(x, A=a), xnas.EDRCA(2, **settings).fit(x, y, a)):
        assert_allclose(run(model.to_conv().encoder, x), model.transform(x), atol=1e-9)
        assert_allclose(run(model.to_conv(), x, a), model.predict(x, a), atol=1e-9)


def test_rca_type_kernels_are_channel_pca_at_the_centre_tap():
    x = maps((3, 3), 3)
    expected = np.zeros((2, 3, 3, 3))
    expected[:, :, 1, 1] = xnas.RCA(2).fit(rows(crop(x, (3, 3)))).components_
    assert_allclose(xnas.DPCA(2).fit(x).kernels_, expected, atol=1e-9)


def test_refinement_never_hurts_and_finds_delayed_copies():
    source, noise = np.random.default_rng(0).normal(size=(2, 20, 200, 3))
    x = np.stack([np.roll(source[..., 0], delay, 1) for delay in (-1, 0, 1)], -1) + 0.5 * noise
    ndi = [xnas.DPCA(1, (3,), refine=rounds).fit(x).ndi_ for rounds in (0, 1, 3, 30)]
    assert ndi == sorted(ndi)
    # One component can hold the source and a third of the noise.
    assert ndi[0] < 0.7
    assert ndi[-1] == pytest.approx((3 + 0.25) / (3 + 0.75), abs=0.01)


def test_grey_images_constant_channels_and_a_large_mean():
    grey = maps((3, 3), 1)[..., 0]
    assert_allclose(xnas.DPCA().fit(grey).predict(grey), grey, atol=1e-8)
    x = (np.stack([grey, grey, 0 * grey], -1) + 1e4).astype("float32")
    model = xnas.DPCA(2, refine=2).fit(x)
    assert model.ndi_ == pytest.approx(1)
    assert_allclose(model.predict(x), x, rtol=1e-7)
    assert_allclose(xnas.DPCA(1, refine=2).fit(np.ones((2, 6, 6), "uint8")).predict(grey), 1)


def test_one_label_for_a_whole_image_teaches_every_patch():
    labels = np.array(["b", "a", "b", "c", "a"])
    x = maps((3, 3), 2) + 50 * np.stack([labels == "a", labels == "b"], -1)[:, None, None]
    model = xnas.DRCA().fit(x, labels)
    assert_allclose(model.eigenvalues_, xnas.RCA().fit(patches(x, (3, 3)), labels.repeat(90)).eigenvalues_)
    assert model.predict(x).tolist() == labels.tolist()
    assert model.score(x, labels) == 1


class LargestAllocation(TorchDispatchMode):
    def __init__(self, source):
        super().__init__()
        self.source, self.bytes = source.untyped_storage().data_ptr(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != self.source:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("shape", [(100, 32, 32, 3), (1, 320, 320, 3)])
def test_the_patch_matrix_is_never_held(shape):
    x = torch.randn(shape)
    with LargestAllocation(x) as largest:
        model = xnas.DPCA(2, kind="pca").fit(x)
    assert 1e5 < largest.bytes < 2.2e6  # The patch matrix would take 20 MB.
    assert_allclose(model.eigenvalues_, xnas.RCA(2).fit(patches(x.numpy(), (3, 3))).eigenvalues_, rtol=1e-6)
