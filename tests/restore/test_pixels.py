import numpy as np
import pytest
import torch
from skimage import color, metrics

from xnas.restore import jpeg
from xnas.restore.pixels import as_batch, as_pixels, resized, scores


def matlab_matrix(length, factor):
    """The weights of `imresize`, from its definition."""
    centres, widening = (np.arange(round(length * factor)) + 0.5) / factor - 0.5, min(factor, 1)
    taps = np.arange(-length, 2 * length)
    t = np.abs(centres[:, None] - taps) * widening
    weights = np.where(t <= 1, 1.5 * t**3 - 2.5 * t**2 + 1, np.where(t < 2, -0.5 * t**3 + 2.5 * t**2 - 4 * t + 2, 0))
    mirrored = np.concatenate([np.eye(length)[::-1], np.eye(length), np.eye(length)[::-1]])
    return weights / weights.sum(1, keepdims=True) @ mirrored


@pytest.mark.parametrize("larger", [False, True])
@pytest.mark.parametrize("scale", [2, 3, 4])
def test_resizing_is_matlabs(photo, scale, larger):
    pixels, factor = photo[:36, :48], scale if larger else 1 / scale
    exact = np.einsum("ah,hwc,bw->abc", matlab_matrix(36, factor), pixels, matlab_matrix(48, factor), optimize=True)
    assert np.abs(resized(pixels, scale, larger) - exact.clip(0, 255)).max() < 0.51


@pytest.mark.parametrize("scale", [1, 4])
def test_scores_match_scikit_image(photo, scale):
    pair = [np.roll(photo, 1, 0), photo]
    ours = scores(*pair, scale)
    if scale > 1:
        pair = [color.rgb2ycbcr(each)[4:-4, 4:-4, :1] for each in pair]
    convention = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2, "data_range": 255}
    theirs = metrics.peak_signal_noise_ratio(*pair, data_range=255), metrics.structural_similarity(*pair, **convention)
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_the_stand_in_is_close_to_the_real_codec_and_has_gradients(photo):
    real = jpeg.decoded(jpeg.encoded(photo, qtables=[[30] * 64], subsampling=0))
    x = as_batch(photo).requires_grad_()
    imitated, rate = jpeg.StandIn()(x, torch.tensor(30 / 255))
    assert scores(as_pixels(imitated.detach()), real)[0] > scores(photo, real)[0] + 6
    assert all(torch.autograd.grad(each.sum(), x, retain_graph=True)[0].any() for each in (imitated, rate))


def test_a_flat_file_just_fits_its_size(photo):
    content, step = jpeg.flat_jpeg(photo, 5000)
    assert 4800 < len(content) <= 5000
    assert jpeg.flat_jpeg(photo, 2500)[1] > step
