"""Time the estimators beside scikit-learn, on one thread.

Run `python benchmarks/estimators.py DATA [--only rca|selector|dpca]`. DATA holds `mnist.npz` and
`cifar10.npz`, each with `x_train`, `y_train`, `x_test` and `y_test`. Memory is read from Linux's /proc.
"""

import argparse
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import load_diabetes, load_digits, load_linnerud
from sklearn.decomposition import PCA
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import xnas


def best_seconds(call, patience=1.0):
    """The quickest of as many runs as start within `patience` seconds."""
    times = []
    while sum(times) < patience:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def one_hot(x, labels):
    return x.reshape(len(x), -1).astype(float), np.eye(10)[labels.ravel()]


def race(name, ours, peer, x, y):
    """Fit both, and print the first cells of their row."""
    mine, theirs = (best_seconds(partial(model.fit, x, y)) for model in (ours, peer))
    size, times = f"{len(x):,} × {x.shape[1]:,}", f"{mine * 1e3:,.2f} ms | {theirs * 1e3:,.2f} ms"
    print(f"| {name}, {size} | {times} | {theirs / mine:,.1f}× ", end="")


def held_out_error(selector, ridge, x, x_test, y, y_test):
    predicted = Ridge(ridge).fit(selector.transform(x), y).predict(selector.transform(x_test))
    return mean_squared_error(y_test, predicted)


def compare_rca(data):
    print("| Data | RCA | PLSRegression | Speed-up | Training MSE | PLS's |")
    mnist, cifar = np.load(data / "mnist.npz"), np.load(data / "cifar10.npz")
    for name, rank, (x, y) in [
        ("Linnerud", 2, load_linnerud(return_X_y=True)),
        ("Diabetes", 1, load_diabetes(return_X_y=True)),
        ("Digits", 5, one_hot(*load_digits(return_X_y=True))),
        ("MNIST", 9, one_hot(mnist["x_train"][:30_000], mnist["y_train"][:30_000])),
        ("CIFAR-10", 9, one_hot(cifar["x_test"][:300], cifar["y_test"][:300])),
    ]:
        # Without scaling PLS is quicker, and works in the units in which the error is measured.
        models = xnas.RCA(rank), PLSRegression(rank, scale=False)
        race(f"{name}, rank {rank}", *models, x, y)
        ours, peer = (mean_squared_error(y, model.predict(x)) for model in models)
        print(f"| {ours:.4g} | {peer:.4g} |", flush=True)


def compare_selectors(data):
    print("| Data | DISelector | SequentialFeatureSelector | Speed-up | Held-out MSE | The peer's |")
    mnist = np.load(data / "mnist.npz")
    pooled = mnist["x_train"][:10_000].reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255
    # A quarter of a small data set is a noisy test, so its error is a mean over many splits.
    for name, count, ridge, splits, (x, y) in [
        ("Diabetes", 5, 0.01, 30, load_diabetes(return_X_y=True)),
        ("MNIST at half size", 8, 1.0, 1, one_hot(pooled, mnist["y_train"][:10_000])),
    ]:
        peer = SequentialFeatureSelector(Ridge(ridge), n_features_to_select=count, scoring="neg_mean_squared_error")
        models, errors = (xnas.DISelector(count, ridge=ridge), peer), []
        for seed in range(splits):
            split = train_test_split(x, y, random_state=seed)
            if seed == 0:
                race(f"{name}, {count} picks", *models, *split[::2])
            else:
                models = [model.fit(*split[::2]) for model in models]
            errors.append([held_out_error(model, ridge, *split) for model in models])
        ours, theirs = np.transpose(errors)
        spread = f" (difference ± {np.std(ours - theirs, ddof=1) / splits**0.5:.2g})" if splits > 1 else ""
        print(f"| {ours.mean():.4g} | {theirs.mean():.4g}{spread} |", flush=True)


def fit_dpca(images):
    xnas.DPCA(2, 3, kind="pca").fit(images)


def fit_pca_on_patches(images):
    PCA(2).fit(sliding_window_view(images.astype("float32"), (3, 3), axis=(1, 2)).reshape(-1, 27))


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(fit, images):
    """Seconds, and the peak memory beyond the images and the libraries."""
    use_one_thread()
    fit(images[:1])
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak again from what is resident now.
    before, start = resident_mib("VmRSS"), time.perf_counter()
    fit(images)
    return f"{time.perf_counter() - start:.2f} s, {resident_mib('VmHWM') - before:,.0f} MiB"


def compare_memory(data):
    print("| CIFAR-10 images | DPCA | PCA on the patch matrix |")
    images = np.load(data / "cifar10.npz")["x_test"]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for count in (1_000, 10_000):
            cells = [pool.submit(measure, fit, images[:count]).result() for fit in (fit_dpca, fit_pca_on_patches)]
            print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


def use_one_thread():
    torch.set_num_threads(1)
    threadpool_limits(1)


def main():
    parts = {"rca": compare_rca, "selector": compare_selectors, "dpca": compare_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    use_one_thread()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.data)


if __name__ == "__main__":
    main()
