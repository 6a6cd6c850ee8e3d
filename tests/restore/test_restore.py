import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageCms
from torch import nn

import xnas
from xnas.restore import Restorer, jpeg, tiles
from xnas.restore.pixels import as_batch, as_pixels


def lively(task, **options):
    """A new network does nothing, which would hide seams."""
    model = Restorer(task, 8, 2, **options).eval()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.07)
    return model


@pytest.mark.parametrize(
    ("task", "options", "gain"),
    [
        ("sr", {"scale": 2}, 0.3),
        ("sr", {"scale": 2, "network": "srresnet"}, 0.3),
        ("sr", {"start": "large"}, 0.05),
        ("sr", {"network": "lapsrn", "start": "large"}, 0.05),
        ("denoise", {}, 3),
        ("lowlight", {}, 3),
        ("jpeg", {}, 0.2),
    ],
)
def test_a_short_training_beats_the_plain_remedy(photos, task, options, gain, tmp_path):
    data = photos if task == "lowlight" else photos / "high"
    result = xnas.restore.train(task, data, params="6K", epochs=0.4, progress=False, **options)
    assert 3000 < sum(weight.numel() for weight in result.model.parameters()) <= 6000
    assert len(result.report.steps) == (task == "jpeg" or "start" in options)
    xnas.save(result.model, tmp_path / "net.safetensors")
    quality = xnas.restore.evaluate(xnas.load(tmp_path / "net.safetensors"), data, progress=False)
    assert quality.images == 6
    assert quality.psnr > next(iter(quality.baselines.values()))["psnr"] + gain


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("sr", {}),
        ("sr", {"scale": 3}),
        ("sr", {"network": "lapsrn"}),
        ("sr", {"network": "subpixel", "scale": 3}),
        ("denoise", {}),
        ("lowlight", {}),
    ],
)
def test_tiles_leave_no_seams(photo, task, options, monkeypatch):
    model, pixels = lively(task, **options), photo[:101, :133]
    monkeypatch.setattr(tiles, "TILE", 32)
    whole = as_pixels(model(as_batch(pixels)).detach())
    differences = np.abs(np.concatenate(list(tiles.restored(model, pixels))) - whole.astype(int))
    assert differences.max() <= 1
    assert differences.mean() < 1e-3


def test_apply_turns_upright_and_keeps_transparency_and_profile(photo, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    clear = np.dstack([photo, np.full(photo.shape[:2], 255, np.uint8)])
    clear[:40, :, 3] = 0
    (exif := Image.Exif())[0x0112] = 6
    (tmp_path / "in").mkdir()
    Image.fromarray(np.rot90(clear)).save(tmp_path / "in/a.png", exif=exif, icc_profile=profile)
    Image.fromarray(photo).save(tmp_path / "in/a.bmp")
    plain, turned = map(Image.open, xnas.restore.apply(lively("sr", scale=2), tmp_path / "in", tmp_path / "out", False))
    assert (plain.mode, turned.mode, turned.info["icc_profile"]) == ("RGB", "RGBA", profile)
    np.testing.assert_array_equal(np.array(turned)[..., :3], plain)
    assert np.array(turned)[:78, :, 3].max() == 0
    assert np.array(turned)[82:, :, 3].min() == 255


@pytest.mark.parametrize(("task", "name"), [("denoise", "a.png"), ("jpeg", "a.jpg")])
def test_apply_never_overwrites_an_input(photo, task, name, tmp_path):
    Image.fromarray(photo).save(tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(xnas.XnasError, match="another folder"):
        xnas.restore.apply(lively(task), tmp_path, tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(("task", "name"), [("denoise", "a.png"), ("jpeg", "a.jpg")])
def test_apply_replaces_only_its_own_result_from_the_same_image(photo, task, name, tmp_path):
    model, source, album = lively(task), tmp_path / "a.bmp", tmp_path / "album"
    album.mkdir()
    Image.fromarray(photo[:40, :40]).save(source)
    Image.fromarray(photo).save(album / name)
    before = (album / name).read_bytes()
    with pytest.raises(xnas.XnasError, match="already exists"):
        xnas.restore.apply(model, source, album, False)
    assert [path.read_bytes() for path in album.iterdir()] == [before]
    assert xnas.restore.apply(model, source, album, False, overwrite=True) == xnas.restore.apply(model, source, album)
    Image.fromarray(photo[40:80, :40]).save(source)
    with pytest.raises(xnas.XnasError, match="already exists"):
        xnas.restore.apply(model, source, album, False)


def test_the_file_in_between_is_an_ordinary_jpeg_that_is_enough_to_restore_from(photo, tmp_path):
    Image.fromarray(photo).save(tmp_path / "a.png")
    model = lively("jpeg", ratio=15)
    [first] = xnas.restore.apply(model, tmp_path / "a.png", tmp_path / "sent", progress=False)
    sent = tmp_path / "sent/a.jpg"
    assert 0.95 < sent.stat().st_size * 15 / photo.size <= 1
    assert jpeg.decoded(sent.read_bytes()).shape == photo.shape
    [second] = xnas.restore.apply(model, sent, tmp_path / "received", progress=False)
    np.testing.assert_array_equal(Image.open(first), Image.open(second))


@pytest.mark.parametrize("task", ["sr", "denoise"])
def test_the_export_takes_any_size(photo, task, tmp_path):
    model, x = lively(task), as_batch(photo[:37, :50])
    xnas.export(model, torch.rand(1, 3, 64, 64), tmp_path / "net.onnx")
    [actual] = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": x.numpy()})
    np.testing.assert_allclose(actual, model(x).detach(), atol=1e-4)


def test_shrinking_the_users_own_network_reports_psnr(photo):
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2)
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=1), nn.Hardtanh(0, 1))
    model[2].weight.data *= 20
    x = as_batch(photo[:16, :16]).expand(20, -1, -1, -1)
    # Of copies, the held-out sample is known.
    result = xnas.shrink(model, x, macs=0.5, progress=False, settings=xnas.Settings(screen=False))
    expected = -10 * (result.model(x) - model(x)).square().mean().log10()
    assert result.report.fidelity.psnr == pytest.approx(expected.item(), abs=0.01)
    assert "PSNR against the original" in str(result.report)


def test_mistakes_are_named(photos, tmp_path):
    for task, data, options, message in [
        ("lowlight", photos / "high", {}, "`low` and `high`"),
        ("sr", photos, {"scale": 5}, "scale must be"),
        ("sr", photos, {"params": 50}, "smallest network"),
        ("sr", photos, {"minutes": -1}, "minutes must be"),
    ]:
        with pytest.raises(xnas.XnasError, match=message):
            xnas.restore.train(task, data, progress=False, **options)
