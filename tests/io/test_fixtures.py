"""Files that a released version saved. They must never be written again: every later version loads them as they are."""

from pathlib import Path

import pytest
import timm
import torch
from networks import Attention, Residual, Tokens, conv, head
from safetensors.torch import load_file
from torch import nn

import xnas

FOLDER = Path(__file__).parents[1] / "fixtures"
ORIGINALS = {
    "shrunk": lambda: nn.Sequential(conv(3, 16), conv(16, 16), head(16)),
    "narrowed": lambda: Tokens(Attention(16, 2), 16),
    "grown": lambda: nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3)),
    "pixelhop": lambda: None,
    "restoration": lambda: None,
    "jex": lambda: None,
}
VIT = {"img_size": 64, "patch_size": 8, "embed_dim": 8, "depth": 4, "num_heads": 1, "num_classes": 5}
OF_FORMAT_3 = {
    "resized": lambda: nn.Sequential(conv(3, 16, stride=4), Residual(conv(16, 16), conv(16, 16)), head(16)),
    "int8": lambda: nn.Sequential(conv(3, 16, stride=4), Residual(conv(16, 16)), head(16)),
    "merging": lambda: timm.create_model("vit_tiny_patch16_224", **VIT),
    "positions": lambda: timm.create_model("vit_tiny_patch16_224", **VIT),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_file_of_format_1_gives_the_same_outputs(name):
    recorded = load_file(FOLDER / "v1-outputs.safetensors")
    model = xnas.load(FOLDER / f"v1-{name}.safetensors", ORIGINALS[name]())
    x = recorded[f"{name}.input"]
    # Rounding in the codec's stand-in could tip either way on another processor.
    output = model.mended(model.prepared(x, step := torch.tensor([0.1])), step) if name == "jex" else model(x)
    torch.testing.assert_close(output, recorded[f"{name}.output"], atol=1e-3, rtol=1e-3)


def test_a_file_of_format_2_gives_the_same_outputs():
    recorded = load_file(FOLDER / "v2-outputs.safetensors")
    model = xnas.load(FOLDER / "v2-tokens.safetensors", ORIGINALS["narrowed"]())
    assert "tokens=1" in repr(model)
    torch.testing.assert_close(model(recorded["tokens.input"]), recorded["tokens.output"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", OF_FORMAT_3)
def test_a_file_of_format_3_gives_the_same_outputs(name):
    recorded = load_file(FOLDER / "v3-outputs.safetensors")
    model = xnas.load(FOLDER / f"v3-{name}.safetensors", OF_FORMAT_3[name]()).eval()
    output = model(nn.functional.interpolate(recorded["input"], 64, mode="bicubic"))
    torch.testing.assert_close(output, recorded[name], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "size"), [("pixelhop", (44, 42)), ("subpixel", (11, 11))])
def test_a_network_of_our_own_in_format_3_gives_the_same_outputs(name, size):
    recorded = load_file(FOLDER / "v3-native-outputs.safetensors")
    model = xnas.load(FOLDER / f"v3-{name}.safetensors")
    output = model(nn.functional.interpolate(recorded["input"], size, mode="bicubic"))
    torch.testing.assert_close(output, recorded[name], atol=1e-4, rtol=1e-4)
