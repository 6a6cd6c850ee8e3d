import pytest
import torch
from torch import nn

from xnas.graph.attention import UnpackedAttention
from xnas.graph.factorized import Factorized


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("kdim", [None, 6])
def test_unpacked_attention_equals_pytorchs(batch_first, need_weights, kdim):
    packed = nn.MultiheadAttention(8, 2, batch_first=batch_first, kdim=kdim, vdim=kdim).eval()
    nn.init.normal_(packed.in_proj_bias)
    query, key = torch.randn(3, 4, 8), torch.randn(3, 5, kdim or 8)
    unbatched = query[0], key[0], key[0]
    if not batch_first:
        query, key = query.transpose(0, 1), key.transpose(0, 1)
    padding = torch.arange(5) > torch.tensor([[4], [2], [3]])
    for masks in (
        {},
        {"attn_mask": torch.randn(6, 4, 5)},
        {"attn_mask": torch.ones(4, 5).triu(1) > 0, "key_padding_mask": padding},
    ):
        expected, actual = (
            each(query, key, key, need_weights=need_weights, **masks) for each in (packed, UnpackedAttention(packed))
        )
        torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(UnpackedAttention(packed)(*unbatched), packed(*unbatched))


@pytest.mark.parametrize(
    ("layer", "kind"),
    [
        (nn.Linear(9, 5), "channel"),
        (nn.Conv2d(4, 6, 3, 2, 1), "channel"),
        (nn.ConvTranspose2d(4, 6, 3, 2), "channel"),
        (nn.Conv2d(4, 6, (3, 5), (2, 1), (1, 2), (1, 2), padding_mode="reflect"), "spatial"),
        (nn.Conv2d(4, 6, 3, padding="same"), "spatial"),
    ],
)
def test_factors_do_what_their_product_does(layer, kind):
    pair, x = Factorized(layer, kind, 3), torch.randn(2, 4, 9, 9)
    for factor in (pair.first, pair.second):
        nn.init.normal_(factor.weight)
    expected = torch.func.functional_call(layer, {"weight": pair.weight}, x)
    torch.testing.assert_close(pair(x), expected, atol=1e-4, rtol=1e-4)
    assert getattr(pair, "stride", None) == getattr(layer, "stride", None)
