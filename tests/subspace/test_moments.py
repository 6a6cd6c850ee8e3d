import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from xnas.subspace.moments import Moments


@given(st.integers(0, 999), st.lists(st.integers(0, 20), min_size=1, max_size=5), st.sampled_from([3, 300]))
def test_streamed_and_merged_moments_equal_numpy(seed, sizes, features):
    rng = np.random.default_rng(seed)
    sizes = [*sizes, 2]
    x, y = rng.normal(3, 1, (sum(sizes), features)), rng.normal(-2, 1, (sum(sizes), 2))
    streamed, merged = Moments(), Moments()
    for xs, ys in zip(torch.tensor(x).split(sizes), torch.tensor(y).split(sizes), strict=True):
        streamed.update(xs, ys)
        merged.merge(Moments().update(xs, ys))
    for moments in (streamed, merged):
        for centred in (True, False):
            a, b = x - centred * x.mean(0), y - centred * y.mean(0)
            np.testing.assert_allclose(moments.xx(centred), a.T @ a, atol=1e-9)
            np.testing.assert_allclose(moments.xy(centred), a.T @ b, atol=1e-9)
            np.testing.assert_allclose(moments.yy(centred), (b**2).sum(0), atol=1e-9)


def test_a_weight_counts_a_sample_that_many_times():
    x, y = torch.randn(2, 3, 6, 4, dtype=torch.float64)
    times = torch.tensor([0, 1, 2, 0, 0, 3])
    weighted = Moments().update(x, y, times.double())
    repeated = Moments().update(x.repeat_interleave(times, 1), y.repeat_interleave(times, 1))
    torch.testing.assert_close(weighted.xx(), repeated.xx())
    torch.testing.assert_close(weighted.xy(centred=False), repeated.xy(centred=False))


def test_a_large_mean_does_not_cancel_in_float32():
    x = torch.randn(4000, 3) + 1e4
    x[:, 2] = 1234.567
    moments = Moments()
    for batch in x.split(100):
        moments.update(batch)
    np.testing.assert_allclose(moments.xx() / 3999, np.cov(x.double().T), atol=1e-3)
    assert moments.xx()[2, 2] == 0
