import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import correlate
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

import xnas
from xnas.hop.channelwise import by_depthwise, by_patches


def test_the_first_hop_is_dc_then_the_pca_of_what_dc_leaves(digits):
    images = digits[0][:200]
    tree = xnas.SaabTree(1, kernel_size=3, drop_threshold=0).fit(images)
    padded = np.pad(images / 255, [(0, 0), (1, 1), (1, 1)])
    patches = sliding_window_view(padded, (3, 3), (1, 2)).reshape(-1, 9)
    pca = PCA(8).fit(patches - patches.mean(1, keepdims=True))
    kernels = tree.kernels_[0].reshape(9, 9)
    np.testing.assert_allclose(kernels[0], 1 / 3, atol=1e-6)
    np.testing.assert_allclose(np.abs(kernels[1:] @ pca.components_.T), np.eye(8), atol=1e-3)
    assert (kernels.max(1) >= -kernels.min(1)).all()
    variances = (patches @ kernels.T).var(0)
    np.testing.assert_allclose(tree.energies_[0], variances / variances.sum(), rtol=1e-3)


@pytest.mark.parametrize("threshold", [0, 0.05])
def test_the_transform_equals_loops_of_correlation_and_max_pooling(stripes, threshold):
    images, _ = stripes(20, (33, 38, 2))
    tree = xnas.SaabTree(kernel_size=3, threshold=threshold, drop_threshold=threshold / 5).fit(images)
    maps = (images[0].transpose(2, 0, 1) / 255 - float(tree.module_.offset)) * float(tree.module_.gain)
    expected = []
    for kernels, parents in zip(tree.kernels_, tree.parents_, strict=True):
        inputs = [maps] * len(kernels) if parents is None else maps[parents, None]
        full = np.concatenate([correlate(x, w, "valid", "direct") for x, w in zip(inputs, kernels, strict=True)])
        maps = sliding_window_view(full, (2, 2), (1, 2))[:, ::2, ::2].max((3, 4))
        expected.append(maps.ravel())
    assert len(expected) == 3
    np.testing.assert_allclose(tree.transform(images)[0], np.concatenate(expected), atol=1e-4)
    assert tree.n_parameters_ == 2 + sum(kernels.size for kernels in tree.kernels_)


def test_children_share_their_parents_energy_and_only_strong_nodes_split(stripes):
    tree = xnas.SaabTree(2, threshold=0.02, drop_threshold=0).fit(stripes(40, (20, 20))[0])
    first, second = tree.energies_
    assert 0 < (first >= 0.02).sum() < len(first)
    handed_on = np.bincount(tree.parents_[1], second, len(first))
    np.testing.assert_allclose(handed_on, np.where(first >= 0.02, first, 0), rtol=1e-4)


@given(
    families=st.lists(st.integers(0, 4), min_size=1, max_size=5).filter(any),
    size=st.integers(1, 3),
    padding=st.integers(0, 1),
    shape=st.tuples(st.integers(1, 3), st.integers(3, 6), st.integers(3, 6)),
)
def test_both_channelwise_forms_equal_a_dense_convolution(families, size, padding, shape):
    parents = torch.arange(len(families)).repeat_interleave(torch.tensor(families))
    maps, kernels = torch.randn(shape[0], len(families), *shape[1:]), torch.randn(len(parents), 1, size, size)
    dense = kernels * torch.eye(len(families))[parents, :, None, None]
    expected = torch.nn.functional.conv2d(maps, dense, padding=padding)
    torch.testing.assert_close(by_depthwise(maps, kernels, parents, padding), expected)
    torch.testing.assert_close(by_patches(maps, kernels, parents.tolist(), padding), expected)


def test_it_works_in_a_pipeline(digits):
    train, test, labels, truth = digits
    pipeline = make_pipeline(xnas.SaabTree(kernel_size=3), RidgeClassifier()).fit(train, labels)
    assert pipeline.score(test, truth) > 0.95
    assert len(pipeline[0].get_feature_names_out()) == pipeline[1].n_features_in_


@pytest.mark.parametrize("setting", [{"hops": 0}, {"kernel_size": 2.5}, {"threshold": -1}, {"kernel_size": 9}])
def test_bad_settings_are_refused(digits, setting):
    with pytest.raises(xnas.DataError, match=r"must be|too small"):
        xnas.SaabTree(**setting).fit(digits[0])
