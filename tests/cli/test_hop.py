import json

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import xnas
from xnas.cli import app

DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.images * 15).astype(np.uint8), DIGITS.target


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    return json.loads(CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False).stdout)


@pytest.mark.parametrize("images", [IMAGES, DIGITS.images], ids=["uint8", "float"])
def test_an_npz_file_gives_what_python_gives(images):
    train, test = (images[:500], LABELS[:500] + 3), (images[500:700], LABELS[500:700] + 3)
    np.savez("digits.npz", x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
    result = run("hop digits.npz --max-params 1500 -o hop.safetensors --device cpu")
    model = xnas.PixelHopClassifier(1500).fit(*train)
    assert (result["params"], result["top1"]) == (
        model.n_parameters_,
        pytest.approx(100 * model.score(*test)),
    )
    assert run("evaluate hop.safetensors --data digits.npz")["top1"] == pytest.approx(result["top1"])
    Image.fromarray(test[0][0].astype(np.uint8)).save("one.png")
    [prediction] = run("predict hop.safetensors one.png")["predictions"]
    assert prediction["probability"] == pytest.approx(model.predict_proba(test[0][:1]).max(), abs=1e-4)


def test_class_folders_of_mixed_sizes_from_fit_to_pictures(tmp_path):
    for index in np.flatnonzero(LABELS < 2)[:80]:
        folder = tmp_path / "data" / ("train" if index < 250 else "val") / ("zero", "[b]one")[LABELS[index]]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[index]).resize((16 + index % 5, 20)).save(folder / f"{index}.png")
    result = run("hop data --size 12x10 --max-params 400 -o hop.safetensors --pictures shown")
    assert result["classes"] == ["[b]one", "zero"]
    assert run("evaluate hop.safetensors --data data/val")["top1"] == pytest.approx(result["top1"])
    assert result["top1"] > 90
    assert {path.stem for path in (tmp_path / "shown").iterdir()} == {"tree", "kernels", "decision", "size"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("hop missing", "no file or folder"),
        ("hop digits.npz -o digits.npz", "also an input"),
        ("hop digits.npz -o missing/hop.safetensors", "Cannot write"),
        ("hop digits.npz --size 16", "keep their size"),
        ("hop digits.npz --max-params 5", "at least 29"),
    ],
)
def test_mistakes_get_a_clear_error(command, message):
    np.savez("digits.npz", x=IMAGES[:50], y=LABELS[:50])
    with pytest.raises(xnas.XnasError, match=message):
        run(command)
