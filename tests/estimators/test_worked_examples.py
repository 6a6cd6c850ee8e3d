"""The XNAS paper's examples, recomputed. Matrices are written as in the paper, with samples in columns."""

import numpy as np
import pytest
import torch

import xnas
from xnas.subspace.convolutional import stem
from xnas.subspace.extension import residuals
from xnas.subspace.regression import least_squares

X = np.array([[1.0, 0.1, 0, 0, 0], [0, 1.1, 0, 0, 0]]).T
Y = np.array([[1.0, 1, 1, 1, 1], [0, 3, 2, 1, 0]]).T
A = np.array([[0.0, 1, 1, 0, 0], [0, 0, 0, 1, 0]]).T
SIGNALS = np.array(
    [
        [[-8.0, -5, -2, 2, 5, 8], [1, 2, 3, 3, 2, 1]],
        [[4, -7, 3, 1, -6, 5], [2, -3, 5, -4, 3, 1]],
        [[-4, 5, -9, 2, 8, -1], [2, 0, 3, 0, 0, -4]],
    ]
).transpose(0, 2, 1)
PAPER = {"fit_intercept": False}
PAPER_1D = {"kernel_size": (3,), "padding": "valid", **PAPER}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


def error(predicted, wanted=Y):
    return ((predicted - wanted) ** 2).sum()


def regression_matrix(model):
    """Rebuilt from its eigenpairs."""
    return model.components_.T * model.eigenvalues_ @ np.linalg.inv(model.components_.T)


def test_example_1_least_squares():
    full = xnas.RCA(**PAPER).fit(X, Y)
    close([xnas.di(X, Y), full.di_, full.lse_, error(full.predict(X)), full.di_ + full.lse_], [11, 11, 8, 8, 19])
    close(full.coef_, [[1, 0.8181818182], [0, 2.7272727273]])
    close(full.eigenvalues_, [10.1097722286, 0.8902277714])
    close(full.components_, [[0.1211897775, 0.9926293557], [0.9822977677, -0.1873261745]])
    close(regression_matrix(full), [[1.1, 1.1], [1.7181818182, 9.9]])


def test_example_1_one_component():
    model = xnas.RCA(1, **PAPER).fit(X, Y)
    close(model.coef_, [[0.1203716988, 0.9859287174], [0.3253956867, 2.6652191105]])
    close([model.lse_, error(model.predict(X))], 8.8902277714)
    close(xnas.lse_bounds(X, Y, 1), [8.8902277714, 18.1097722286])


def test_example_2_extended_least_squares():
    close(xnas.RCA(**PAPER).fit(A, Y).lse_, 2.5)
    model = xnas.ExtendedLeastSquares(**PAPER).fit(X, Y, A)
    close(model.given_coef_, [[1, 1], [2, 1]])
    close(model.coef_, [[1, -0.0909090909], [0, 0.9090909091]])
    close(model.predict(X, A).T, [[1, 1, 1, 1, 0], [0, 3, 2, 1, 0]])
    close(model.lse_, 1)


def test_example_2_residuals():
    joined, y = torch.tensor(np.hstack([A, X])), torch.tensor(Y)
    left = residuals(joined.T @ joined, joined.T @ y, given=2)
    close((X - A @ left.x_on_given.numpy()).T, [[1, 0.05, -0.05, 0, 0], [0, 0.55, -0.55, 0, 0]])
    close(left.y_on_given.T, [[1, 1], [2.5, 1]])
    close((Y - A @ left.y_on_given.numpy()).T, [[1, 0, 0, 0, 1], [0, 0.5, -0.5, 0, 0]])


def test_example_2_epca():
    close(xnas.EPCA(**PAPER).fit(X, A=A).eigenvalues_, [1.0124246851, 0.5975753149])
    model = xnas.EPCA(1, **PAPER).fit(X, Y, A)
    close(model.components_, [[0.9910109467, 0.1337808043]])
    close(
        model.predict(X, A).T,
        [[0.970050129, 1.1205256741, 0.8794743259, 1, 0], [0.1205256741, 2.5149749355, 2.4850250645, 1, 0]],
    )
    close(model.lse_, 1.5149749355)


def test_example_2_erca():
    full = xnas.ERCA(**PAPER).fit(X, Y, A)
    close(full.eigenvalues_, [1, 0.5])
    close(regression_matrix(full), [[1, 0], [-0.0454545455, 0.5]])
    model = xnas.ERCA(1, **PAPER).fit(X, Y, A)
    close(model.components_, [[0.9958932065, -0.090535746]])
    close(model.transform(X).T, [[0.9958932065, 0, 0, 0, 0]])
    close(model.decoder_, [[1.0041237288], [0]])
    close(model.coef_, [[1, -0.0909090909], [0, 0]])
    close(model.predict(X, A).T, [[1, 1, 1, 1, 0], [0, 2.5, 2.5, 1, 0]])
    close(model.lse_, 1.5)
    close(xnas.lse_bounds(X, Y, 1, A), [1.5, 2])


def test_example_2_erca_as_printed_is_rca_of_the_residual_target():
    left = Y - xnas.RCA(**PAPER).fit(A, Y).predict(A)
    printed = xnas.RCA(**PAPER).fit(X, left)
    close(printed.eigenvalues_, [1, 0.25])
    close(regression_matrix(printed), [[1, 0], [-0.0681818182, 0.25]])
    close(xnas.lse_bounds(X, left, 1), [1.5, 2.25])


def test_example_3_pca():
    pca = xnas.RCA(**PAPER).fit(X)
    close(pca.eigenvalues_, [1.2586606875, 0.9613393125])
    close(pca.components_[0], [0.4045535848, 0.9145142957])
    close([19 - xnas.di(column[:, None], Y) for column in pca.transform(X).T], [9.4975968757, 17.5024031243])


def test_example_4_is_a_cross_correlation():
    item = stem(torch.arange(1.0, 7).view(1, 6, 1), (3,)).reshape(4, 3)
    close(item.T, [[1, 2, 3, 4], [2, 3, 4, 5], [3, 4, 5, 6]])
    close(item @ torch.tensor([2.0, 4, 6]), [28, 40, 52, 64])
    close(item @ torch.tensor([6.0, 4, 2]), [20, 32, 44, 56])


def test_example_6_stem_and_the_printed_kernel():
    patches = stem(torch.tensor(SIGNALS), (3,)).reshape(12, 6).numpy()
    expected = [
        [-8, -5, -2, 2, 4, -7, 3, 1, -4, 5, -9, 2],
        [-5, -2, 2, 5, -7, 3, 1, -6, 5, -9, 2, 8],
        [-2, 2, 5, 8, 3, 1, -6, 5, -9, 2, 8, -1],
        [1, 2, 3, 3, 2, -3, 5, -4, 2, 0, 3, 0],
        [2, 3, 3, 2, -3, 5, -4, 3, 0, 3, 0, 0],
        [3, 3, 2, 1, 5, -4, 3, 1, 3, 0, 0, -4],
    ]
    close(patches.T, expected)
    printed = np.array([-0.9981, -0.0621, 0.2609, 0.0685, 0.2049, -0.1182])
    channels = (patches @ printed).reshape(3, 4)
    close(channels[0], [7.8972, 6.0336, 3.7603, 0.2776])
    close(channels[1:], [[-3.8437, 8.3531, -5.4535, 0.9015], [1.1162, -3.2951, 11.1514, -2.2811]])
    close(xnas.di(channels.reshape(12, 1), patches[:, [0, 3]]), 269.2250833424)
    found = xnas.KernelLeastSquares(**PAPER_1D).fit(SIGNALS, channels).coef_
    close(found.ravel(), printed)
    close(np.linalg.norm(found), 1.0624388594)


EXAMPLE_6 = {
    "first tap": (
        xnas.DRCA(**PAPER_1D),
        SIGNALS[:, :4],
        [298.8093507279, 89.1906492721],
        [0.9980676021, 0, 0, -0.0621374416, 0, 0],
        [
            [-8.0466782583, -5.1146128936, -2.1825475289, 1.8097228795],
            [3.8679955253, -6.80006089, 2.6835155985, 1.2466173683],
            [-4.1165452915, 4.9903380105, -9.1690207435, 1.9961352042],
        ],
        0.7701271926,
    ),
    "centre tap": (
        xnas.DPCA(**PAPER_1D),
        None,
        [327.7230779326, 93.2769220674],
        [0, 0.9984567111, 0, 0, -0.0555355396, 0],
        [
            [-5.1033546344, -2.1635200408, 1.8303068034, 4.8812124761],
            [-6.8225903586, 2.7176924353, 1.2205988693, -6.157346885],
            [4.9922835553, -9.1527170182, 1.9969134221, 7.9876536884],
        ],
        0.778439615,
    ),
    "top two rows": (
        xnas.DRCA(**PAPER_1D),
        np.stack([SIGNALS[:, :4, 0], SIGNALS[:, 1:5, 0]], -1),
        [377.1471190387, 247.8528809613],
        [-0.6227782091, 0.7823984294, 0, 0, 0, 0],
        [
            [1.0702335259, 1.5490941868, 2.8103532769, 2.6664357286],
            [-7.9679018419, 6.7066427518, -1.0859361979, -5.3171687853],
            [6.4031049832, -10.1554769098, 7.1698007406, 5.0136310167],
        ],
        0.6034353905,
    ),
    "whole patch": (
        xnas.DPCA(kind="pca", **PAPER_1D),
        None,
        [403.9358789669, 372.6353283381, 238.1767240771, 156.1552119239, 40.2031477382, 14.8937089558],
        [-0.3585271622, 0.8086094547, -0.4219000148, 0.0740589182, -0.0440605356, -0.1793971767],
        [
            [-0.8832836294, -1.1906384285, -0.0440260458, -0.0945486625],
            [-8.9767613166, 4.788727759, 2.2727732602, -7.9274984209],
            [8.8841823621, -10.0461025403, 1.6909400056, 6.891310035],
        ],
        0.3294746158,
    ),
}


@pytest.mark.parametrize("target", EXAMPLE_6)
def test_example_6_eigen_kernels(target):
    model, y, eigenvalues, kernel, channels, ndi = EXAMPLE_6[target]
    close(model.fit(SIGNALS, y).eigenvalues_, eigenvalues)
    model.set_params(n_components=1).fit(SIGNALS, y)
    close(model.kernels_.ravel(), kernel)
    close(model.transform(SIGNALS)[..., 0], channels)
    close(model.encoder_ndi_ if y is None else model.ndi_, ndi)


def test_erca_wins_where_the_printed_erca_does_not():
    x, a, y = np.array([[1.0, 0, 3], [0, 1, 0]]).T, np.array([[0.0, 0, 1]]).T, np.array([2.0, 1, 0])
    on_a = xnas.RCA(**PAPER).fit(a, y)
    close(on_a.lse_, 5)
    printed, exact = xnas.RCA(**PAPER).fit(x, y - on_a.predict(a)), xnas.ERCA(**PAPER).fit(x, y, a)
    close([*printed.eigenvalues_, *printed.components_[0], printed.lse_], [1.4, 0.1961161351, 0.9805806757, 3.6])
    close(xnas.ExtendedLeastSquares(**PAPER).fit(printed.transform(x), y, a).lse_, 3.1153846154)
    close([*exact.eigenvalues_, *exact.components_[0]], [5, 0.894427191, 0.4472135955])
    close([exact.lse_, error(exact.predict(x, a), y)], 0)
    close(xnas.lse_bounds(x, y, 1, a), [0, 5])


@pytest.mark.parametrize(
    ("ridge", "di", "rows", "blocks", "mask_derivative"),
    [
        (0.0, 18, [5, 2, 1, 0.5024875622], [7, 1.5], [0, 0, 0, 0]),
        (
            0.1,
            17.1730927957,
            [5.195410284, 1.8181818182, 0.9097455005, 0.6284999478],
            [7.0135921022, 1.545387168],
            [0.8833606449, 0.3305785124, 0.1653010042, 0.1720019312],
        ),
    ],
)
def test_diloss(ridge, di, rows, blocks, mask_derivative):
    x = np.hstack([A, X])
    close(xnas.di(x, Y, ridge), di)
    close(xnas.diloss(x, Y, ridge), rows)
    close(xnas.diloss(x, Y, ridge, groups=[0, 0, 1, 1]), blocks)
    # The slope of DI in a column's scale is 2ρ‖H_j‖², which is no stand-in for DiLOSS.
    weights = least_squares(torch.tensor(x.T @ x), torch.tensor(x.T @ Y), ridge)
    close(2 * ridge * weights.square().sum(1), mask_derivative)
