import json
import runpy
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from xnas.cli import main

# Tells red, green and blue images apart, with each channel repeated so that there is something to remove.
CODE = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 24, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 3))
"""
OWN = "net.py:build --weights net.pt"


@pytest.fixture
def xnas(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(CODE)
    (tmp_path / "classes.txt").write_text("red\n[bold]green\nblue\n")
    copies = torch.eye(3).repeat(8, 1)
    weights = {
        "0.weight": copies[..., None, None],
        "0.bias": torch.full((24,), 3.0),
        "4.weight": copies.T,
        "4.bias": torch.zeros(3),
    }
    assert runpy.run_path("net.py")["build"]().load_state_dict(weights)
    torch.save({"state_dict": {f"module.{key}": value for key, value in weights.items()}}, "net.pt")
    noise = np.random.default_rng(0).integers(0, 90, (2, 20, 8, 8, 3), dtype=np.uint8)
    for name, colour, images in zip(("red", "blue"), (0, 2), noise, strict=True):
        (tmp_path / "images" / name).mkdir(parents=True)
        images[..., colour] += 160
        for index, pixels in enumerate(images):
            Image.fromarray(pixels).save(f"images/{name}/{index}.png")

    def run(command, fails=False):
        monkeypatch.setattr(sys, "argv", ["xnas", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert bool(stop.value.code) == fails, printed.err
        return printed.err if fails else json.loads(printed.out) if "--json" in command else printed.out

    return run


def test_the_whole_job_on_the_users_own_model(xnas, tmp_path):
    table = xnas(f"shrink {OWN} --data images --classes classes.txt --macs 0.5 -o small.safetensors")
    assert all(row in table for row in ("MACs", "Parameters", "Latency", "Agreement"))
    small = "small.safetensors --model net.py:build"
    assert xnas(f"evaluate {small} --data images --json")["top1"] == 100
    assert xnas(f"predict {small} images/blue/0.png --json")["predictions"][0]["class"] == "blue"
    assert "[bold]green" in xnas(f"predict {small} images/blue/0.png --top 3")
    assert xnas(f"export {small} -o small.onnx --json")["input_size"] == [3, 8, 8]
    assert (tmp_path / "small.onnx").exists()
    layers = xnas(f"inspect {OWN} --data images --json")["layers"]
    assert layers[0]["label_di"] > 0.9


def test_one_command_gives_a_file_to_deploy(xnas):
    printed = xnas(f"shrink {OWN} --data images --max-drop 20 -o small.onnx")
    assert "times as fast in ONNX Runtime" in printed.splitlines()[0]
    colours = np.eye(3, dtype=np.float32)[[0, 2], :, None, None].repeat(8, 2).repeat(8, 3)
    [scores] = onnxruntime.InferenceSession("small.onnx").run(None, {"input": 3 * colours - 1})
    assert scores.argmax(1).tolist() == [0, 2]


def test_a_result_that_cannot_be_exported_is_saved(xnas, tmp_path):
    (tmp_path / "branching.py").write_text(
        CODE.replace("nn.Conv2d", "Branching")
        + "class Branching(nn.Conv2d):\n    def forward(self, x):\n"
        + "        return super().forward(x if x.sum() > -1e9 else -x)\n"
    )
    (tmp_path / "small.safetensors").write_text("mine")
    message = xnas("shrink branching.py:build --weights net.pt --data images --macs 1.0 -o small.onnx", fails=True)
    assert "small-1.safetensors" in message
    assert (tmp_path / "small.safetensors").read_text() == "mine"
    assert (
        xnas("evaluate small-1.safetensors --model branching.py:build --data images --classes classes.txt --json")[
            "top1"
        ]
        == 100
    )


def test_a_fine_tuned_timm_model_needs_only_its_weights(xnas):
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), "tuned.pt")
    report = xnas("shrink timm/test_resnet --weights tuned.pt --size 32 --data images --params 0.5 -o small.st --json")
    assert report["after"]["params"] <= 0.5 * report["before"]["params"]
    assert xnas("evaluate small.st --data images --json")["images"] == 40


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"evaluate {OWN} --data images", "ambiguous"),
        (f"evaluate {OWN} --data empty", "holds no images"),
        (f"evaluate {OWN} --data broken --classes classes.txt", "bad.jpg cannot be read"),
        (f"evaluate {OWN} --data images --size big", "`--size` takes"),
        ("evaluate timm/resnet51 --data images", "Did you mean"),
        ("evaluate timm/test_resnet --weights net.pt --data images", "unexpected (0.bias"),
        ("evaluate net.py:build --weights classes.txt --data images", "classes.txt"),
        ("evaluate net.py:missing --data images", "missing"),
        ("evaluate net.pt --data images", "not a safetensors file"),
        (f"shrink {OWN} --data images --macs 0.0001 -o small.st", "smallest that can be reached"),
        (f"shrink {OWN} --data images --macs 0.5 -o nowhere/small.st", "Cannot write"),
        (f"shrink {OWN} --data images --macs 0.5 -o net.pt", "also an input"),
    ],
)
def test_mistakes_get_a_message(xnas, tmp_path, command, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken/red").mkdir(parents=True)
    (tmp_path / "broken/red/bad.jpg").write_bytes(b"not an image")
    assert message in xnas(command, fails=True)


def test_the_demo(xnas):
    report = xnas("demo --json")
    assert report["after"]["macs"] < 0.5 * report["before"]["macs"]
    assert all(model["top1"] > 95 for model in report["models"].values())


def test_help_does_not_import_pytorch():
    code = "import sys, xnas.cli; xnas.cli.app(['--help'], standalone_mode=False); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_several_budgets_and_reports(xnas, tmp_path):
    results = xnas(f"shrink {OWN} --data images --macs 0.7,0.4 -o small.st --report shrunk.html --json")["results"]
    assert [each["output"] for each in results] == ["small-0.7.st", "small-0.4.st"]
    assert results[0]["after"]["macs"] > results[1]["after"]["macs"]
    xnas(f"inspect {OWN} --data images --report inspected.html")
    xnas("hop images --max-params 2000 --report hop.html")
    for name, part in (("shrunk", "Cost against accuracy"), ("inspected", "DI by layer"), ("hop", "energy tree")):
        assert part in (tmp_path / f"{name}.html").read_text()


def test_learn(xnas, tmp_path):
    command = f"learn {OWN} --data images --classes classes.txt --macs 0.5 --epochs 2 -o small.st"
    report = xnas(f"{command} --val images --report learnt.html --json")
    assert report["after"]["macs"] <= report["before"]["macs"] / 2
    assert xnas("evaluate small.st --model net.py:build --data images --json")["top1"] == report["score"] == 100
    assert "Structural steps" in (tmp_path / "learnt.html").read_text()
    assert "NaN" in xnas(f"{command} --epochs 12 --lr 1e30", fails=True)
    assert {path.name for path in tmp_path.glob("*small*")} == {"small.st", "small-last-good.st"}


def test_learn_takes_a_teacher(xnas, tmp_path):
    command = f"learn {OWN} --data images --classes classes.txt --steps 0 --epochs 1 -o out.st"
    (tmp_path / "other.py").write_text("from torch import nn\ndef build():\n    return nn.Conv2d(3, 5, 1)\n")
    assert xnas(f"{command} --teacher net.py:build --teacher-weights net.pt --json")["score"] == 100
    assert "teacher must" in xnas(f"{command} --teacher other.py:build", fails=True)
    assert "needs `--teacher`" in xnas(f"{command} --teacher-weights net.pt", fails=True)


def test_restoration_from_training_to_photographs(xnas, tmp_path):
    (tmp_path / "photos").mkdir()
    for index, photo in enumerate(load_sample_images().images):
        Image.fromarray(photo[:90, 200:300]).save(f"photos/{index}.jpg")
    xnas("restore train sr --scale 2 --data photos --minutes 0.02 --params 2K -o sr.st --report sr.html")
    quality = xnas("evaluate sr.st --data photos --json")
    assert quality["psnr"] > quality["baselines"]["bicubic"]["psnr"] - 1
    assert (tmp_path / "sr-comparison.png").exists()
    assert Image.open(xnas("restore apply sr.st photos/0.jpg -o large --json")["outputs"][0]).size == (200, 180)
    assert xnas("shrink sr.st --data photos --params 0.7 -o less.st --json")["fidelity"]["psnr"] > 25
    assert "would replace" in xnas("restore apply less.st large -o large", fails=True)


def test_the_users_own_restoration_network_is_scored_by_the_same_convention(xnas, tmp_path):
    (tmp_path / "up.py").write_text("import torch\nbuild = lambda: torch.nn.Upsample(scale_factor=4, mode='nearest')")
    Image.fromarray(load_sample_images().images[1]).save("photo.png")
    quality = xnas("evaluate up.py:build --data photo.png --json")
    assert 0.5 < quality["baselines"]["bicubic"]["psnr"] - quality["psnr"] < 4
