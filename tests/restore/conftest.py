import pytest
from PIL import Image
from sklearn.datasets import load_sample_images


@pytest.fixture(scope="session")
def photo():
    return load_sample_images().images[0][100:260, 150:340].copy()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Pieces of scikit-learn's two photographs, each also as a dark copy."""
    root = tmp_path_factory.mktemp("photos")
    pieces = [image[top : top + 128, 200:360] for image in load_sample_images().images for top in (60, 170, 280)]
    for name, gain in (("high", 1), ("low", 0.15)):
        (root / name).mkdir()
        for index, pixels in enumerate(pieces):
            Image.fromarray((pixels * gain).astype("uint8")).save(root / name / f"{index}.png")
    return root
