"""Brute-force answers in NumPy, for tests to compare against."""

import numpy as np


def random_arrays(seed, samples, *widths):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(samples, width)) for width in widths]


def ridge_weights(x, y, ridge=0.0):
    stacked = np.vstack([x, np.sqrt(ridge) * np.eye(x.shape[1])])
    return np.linalg.lstsq(stacked, np.vstack([y, np.zeros((x.shape[1], y.shape[1]))]))[0]


def residual(y, x):
    return y - x @ ridge_weights(x, y)


def brute_force_di(x, y, ridge=0.0):
    weights = ridge_weights(x, y, ridge)
    return (y**2).sum() - ((y - x @ weights) ** 2).sum() - ridge * (weights**2).sum()
