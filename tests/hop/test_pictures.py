from io import BytesIO

import numpy as np

import xnas
from xnas.hop import pictures


def test_the_evidence_lies_where_the_classes_differ(stripes):
    patches, labels = stripes(200, (7, 7))
    images = np.random.default_rng(0).integers(100, 156, (200, 24, 30), np.uint8)
    images[:, 3:10, 20:27] = patches
    model = xnas.PixelHopClassifier(800).fit(images, np.array([r"$\nonsense$", "$^^$"])[labels])
    for image in images[:2]:
        regions = model.explain(image)
        row, column = np.unravel_index(regions.argmax(), (24, 30))
        assert 3 <= row < 10 and 20 <= column < 27
        assert regions.max() > 2 * np.abs(regions[16:, :12]).max()
    figure = pictures.decision(model, images[0])
    # Read as mathematics, this name would not draw.
    figure.savefig(BytesIO())
    assert figure.axes[0].get_title().startswith(r"$\nonsense$")


def test_the_tree_joins_every_node_to_its_parent_and_every_hop_shows_its_kernels(stripes):
    tree = xnas.SaabTree(2, threshold=0.02).fit(stripes(20, (20, 20, 3))[0])
    *_, edges, _ = pictures.energy_tree(tree).axes[0].collections
    heights = np.array(edges.get_segments())[:, :, 1]
    np.testing.assert_allclose(heights.T, [tree.energies_[0][tree.parents_[1]], tree.energies_[1]])
    first, _ = (axes.images[0].get_array() for axes in pictures.kernels(tree).axes)
    kernel = tree.kernels_[0][1].transpose(1, 2, 0)
    np.testing.assert_allclose((first[:5, 6:11] - 0.5) / 0.4, kernel / np.abs(kernel).max(), atol=1e-6)


def test_accuracy_against_size_plots_real_fits_and_skips_impossible_ones(fitted, digits):
    train, test, labels, truth = digits
    figure = pictures.accuracy_against_size(fitted, (train, labels), (test, truth), [5, 200])
    small, large = figure.axes[0].lines[0].get_xydata()
    assert large.tolist() == [fitted.n_parameters_, 100 * fitted.score(test, truth)]
    assert small[0] <= 200 and small[1] < large[1]
