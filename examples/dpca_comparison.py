"""Repeat the XNAS paper's comparison of RCA-DPCA, PCA-DPCA and PCA (its sections 3.3 and 3.4).

Run `python examples/dpca_comparison.py [plot.png]`. The photographs come with scikit-learn.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

import xnas

CHANNELS = 40
KERNEL_LENGTHS = [3, 5, 7, 9, 10, 13]
COMPONENT_COUNTS = [2, 5, 10, 15, 20]


def methods(n_components, kernel_size, **settings):
    """PCA mixes the channels at one position, so it is DPCA with a kernel of one tap."""
    return {
        "RCA-DPCA": xnas.DPCA(n_components, kernel_size, kind="rca", **settings),
        "PCA-DPCA": xnas.DPCA(n_components, kernel_size, kind="pca", **settings),
        "PCA": xnas.DPCA(n_components, (1,) * len(kernel_size), **settings),
    }


def mixed_signals(seed):
    """Randomly correlated channels, each white in time."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(4, 1000, CHANNELS)) @ rng.normal(size=(CHANNELS, CHANNELS))


def mean_ndi(datasets, n_components, length, decoder):
    models = methods(n_components, (length,), decoder=decoder)
    if decoder == "patches":
        del models["PCA"]  # It has no patches to rebuild.
    return {name: np.mean([model.fit(x).ndi_ for x in datasets]) for name, model in models.items()}


def plot_ndi(axis, values, results, label, title):
    for name, style in zip(results[0], ("o-", "s-", "k:"), strict=False):
        axis.plot(values, [result[name] for result in results], style, label=name)
    ratios = [result["RCA-DPCA"] / result["PCA-DPCA"] for result in results]
    for value, result, ratio in zip(values, results, ratios, strict=True):
        axis.annotate(
            f"{ratio:.1f}×",
            (value, result["RCA-DPCA"]),
            (0, 6),
            textcoords="offset points",
            ha="center",
            size=8,
        )
    axis.set(xlabel=label, ylabel="NDI", title=title, ylim=(0, 1.05), xticks=values)
    axis.margins(x=0.1)
    axis.legend(loc="upper left", fontsize="small")
    print(f"{title}; {label} {values}: NDI ratio {np.round(ratios, 2)}")


def compare_on_signals(figure, repeats):
    datasets = [mixed_signals(seed) for seed in range(repeats)]
    figure.suptitle(f"{CHANNELS} randomly mixed channels; labels give the NDI of RCA-DPCA over that of PCA-DPCA")
    for axes, decoder in zip(figure.subplots(1, 4).reshape(2, 2), ("signal", "patches"), strict=True):
        by_length = [mean_ndi(datasets, 10, length, decoder) for length in KERNEL_LENGTHS]
        plot_ndi(axes[0], KERNEL_LENGTHS, by_length, "kernel length", f"Rebuild the {decoder}, 10 components")
        by_count = [mean_ndi(datasets, count, 9, decoder) for count in COMPONENT_COUNTS]
        plot_ndi(axes[1], COMPONENT_COUNTS, by_count, "components", f"Rebuild the {decoder}, length 9")


def colour_crops(half):
    """64 crops from the left (0) or the right (1) halves of the two photographs."""
    parts = [np.array_split(photo, 2, axis=1)[half] for photo in load_sample_images().images]
    return np.concatenate([extract_patches_2d(part, (64, 64), max_patches=32, random_state=0) for part in parts])


def compare_on_photographs(figure):
    train, test = colour_crops(0) / 255, colour_crops(1) / 255
    shown = test.std((1, 2)).sum(1).argmax()
    figure.suptitle("Two eigen-channels of colour crops: mean PSNR on unseen crops, and the two RGB eigen-kernels")
    axes = figure.subplot_mosaic(
        [["original", "a", "a1", "b", "b1", "c", "c1"], ["original", "a", "a2", "b", "b2", "c", "c2"]],
        width_ratios=[3, 3, 1, 3, 1, 3, 1],
    )
    axes["original"].imshow(test[shown])
    axes["original"].set_title("Original")
    for key, (name, model) in zip("abc", methods(2, (3, 3)).items(), strict=True):
        rebuilt = model.fit(train).predict(test).clip(0, 1)
        psnr = -10 * np.log10(((rebuilt - test) ** 2).mean((1, 2, 3))).mean()
        print(f"{name}: {psnr:.1f} dB")
        axes[key].imshow(rebuilt[shown])
        axes[key].set_title(f"{name}, {psnr:.1f} dB")
        for number, kernel in enumerate(model.kernels_, 1):
            axes[f"{key}{number}"].imshow(0.5 + 0.5 * kernel.transpose(1, 2, 0) / abs(kernel).max())
    for axis in axes.values():
        axis.axis("off")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", default="dpca_comparison.png")
    parser.add_argument("--repeats", type=int, default=2, help="random data sets to average; the paper has 10")
    arguments = parser.parse_args()
    figure = plt.figure(figsize=(14, 7.5), layout="constrained")
    top, bottom = figure.subfigures(2, 1)
    compare_on_signals(top, arguments.repeats)
    compare_on_photographs(bottom)
    figure.savefig(arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
