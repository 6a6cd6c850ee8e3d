import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import xnas


@pytest.fixture(scope="session")
def digits():
    """Training images, test images, training labels and test labels; the images are 8×8 uint8."""
    data = load_digits()
    return train_test_split((data.images * 15).astype(np.uint8), data.target, train_size=800, random_state=0)


@pytest.fixture(scope="session", params=["default", "paper"])
def fitted(request, digits):
    return xnas.PixelHopClassifier(5000, method=request.param).fit(digits[0], digits[2])


@pytest.fixture(scope="session")
def stripes():
    """Makes noisy gratings of random phase, whose direction is their class. No linear model can read them."""

    def make(count, shape, classes=2, seed=0):
        random = np.random.default_rng(seed)
        labels = np.arange(count) % classes
        angles = (np.pi * labels / classes)[:, None, None]
        rows, columns = np.indices(shape[:2])
        waves = np.sin(1.2 * (rows * np.cos(angles) + columns * np.sin(angles)) + random.uniform(0, 7, angles.shape))
        waves = waves[..., None] if len(shape) == 3 else waves
        return (128 + 80 * waves + random.uniform(-40, 40, (count, *shape))).astype(np.uint8), labels

    return make
