import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xnas.subspace.elimination import Elimination
from xnas.subspace.regression import discriminant_information, least_squares, rca, spectrum

# The XNAS paper's Examples 1 and 2, with samples in rows.
X = torch.tensor([[1.0, 0.1, 0, 0, 0], [0, 1.1, 0, 0, 0]], dtype=torch.float64).T
A = torch.tensor([[0.0, 1, 1, 0, 0], [0, 0, 0, 1, 0]], dtype=torch.float64).T
Y = torch.tensor([[1.0, 1, 1, 1, 1], [0, 3, 2, 1, 0]], dtype=torch.float64).T


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


def problem(seed, samples, features, targets):
    rng = np.random.default_rng(seed)
    return torch.tensor(rng.normal(size=(samples, features))), torch.tensor(rng.normal(size=(samples, targets)))


def brute_force_di(x, y, ridge):
    stacked = np.vstack([x, np.sqrt(ridge) * np.eye(x.shape[1])])
    padded = np.vstack([y, np.zeros((x.shape[1], y.shape[1]))])
    return (padded**2).sum() - ((padded - stacked @ np.linalg.lstsq(stacked, padded)[0]) ** 2).sum()


def elimination(x, y, ridge, block):
    inverse = torch.linalg.inv(x.T @ x + ridge * torch.eye(x.shape[1], dtype=x.dtype))
    return Elimination(inverse, inverse @ x.T @ y, block)


def test_the_papers_first_example():
    close(discriminant_information(X.T @ X, X.T @ Y), 11)
    close(least_squares(X.T @ X, X.T @ Y).T, [[1, 0.8181818182], [0, 2.7272727273]])
    close(rca(X.T @ X, X.T @ Y, 2).eigenvalues, [10.1097722286, 0.8902277714])
    _, encoder, decoder = rca(X.T @ X, X.T @ Y, 1)
    close((encoder @ decoder).T, [[0.1203716988, 0.9859287174], [0.3253956867, 2.6652191105]])
    close((Y - X @ encoder @ decoder).square().sum(), 8.8902277714)


@pytest.mark.parametrize(
    ("ridge", "di", "rows", "blocks"),
    [
        (0.0, 18, [5, 2, 1, 0.5024875622], [7, 1.5]),
        (
            0.1,
            17.1730927957,
            [5.195410284, 1.8181818182, 0.9097455005, 0.6284999478],
            [7.0135921022, 1.545387168],
        ),
    ],
)
def test_worked_diloss(ridge, di, rows, blocks):
    x = torch.cat([A, X], 1)
    close(discriminant_information(x.T @ x, x.T @ Y, ridge), di)
    close(elimination(x, Y, ridge, 1).losses(), rows)
    close(elimination(x, Y, ridge, 2).losses(), blocks)


@given(st.integers(0, 999), st.integers(2, 12), st.integers(2, 8), st.sampled_from([0.0, 0.5]))
def test_di_equals_brute_force_with_dead_and_duplicate_columns(seed, samples, features, ridge):
    x, y = problem(seed, samples, features, 3)
    x = torch.cat([x, x[:, :1], 0 * x[:, :1]], 1)
    di = discriminant_information(x.T @ x, x.T @ y, ridge)
    np.testing.assert_allclose(di, brute_force_di(x, y, ridge), rtol=1e-6)


@given(st.integers(0, 999), st.integers(2, 7), st.integers(2, 7), st.integers(1, 2))
def test_rca_is_the_truncated_svd_of_the_fitted_values(seed, features, targets, rank):
    x, y = problem(seed, 20, features, targets)
    u, s, vt = np.linalg.svd(x.numpy() @ np.linalg.lstsq(x.numpy(), y.numpy())[0], full_matrices=False)
    eigenvalues, encoder, decoder = rca(x.T @ x, x.T @ y, rank)
    close(x @ encoder @ decoder, u[:, :rank] * s[:rank] @ vt[:rank])
    close(eigenvalues, s[:rank] ** 2)
    close(spectrum(x.T), np.linalg.svd(x, compute_uv=False) ** 2)


@given(st.integers(0, 999), st.integers(1, 3), st.permutations(range(5)))
def test_deleting_blocks_equals_fitting_again_without_them(seed, block, order):
    x, y = problem(seed, 30, 5 * block, 2)

    def di_without(gone):
        return brute_force_di(x[:, [c for c in range(5 * block) if c // block not in gone]], y, 0.1)

    state, gone = elimination(x, y, 0.1, block), order[:2]
    costs = state.delete(torch.tensor(gone))
    close(costs, [di_without([]) - di_without(gone[:1]), di_without(gone[:1]) - di_without(gone)])
    close(state.losses(), [di_without(gone) - di_without([*gone, g]) for g in sorted(order[2:])])
