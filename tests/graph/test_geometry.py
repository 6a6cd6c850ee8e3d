import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from xnas.graph.factorized import Factorized
from xnas.graph.geometry import Geometry
from xnas.graph.replay import in_two_steps
from xnas.graph.tape import record
from xnas.io.batches import call


@given(st.data(), st.integers(1, 3), st.booleans(), st.sampled_from([1, 2]), st.booleans())
def test_patches_times_the_matrix_is_the_convolution(data, rank, transposed, groups, same):
    kernel, stride, dilation = (data.draw(st.tuples(*[st.integers(1, most)] * rank)) for most in (3, 2, 2))
    padding = data.draw(st.tuples(*[st.integers(0, 1)] * rank))
    assume(not (same and transposed))
    if same:
        stride, padding = 1, "same"
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(4, 6, kernel, stride, padding, dilation=dilation, groups=groups, bias=False).requires_grad_(False)
    x = torch.randn(2, 4, *(5, 6, 7)[:rank])
    y, tape = layer(x), record(layer, call, x)
    geometry = Geometry.of(tape.ops[-1], tape)
    rows = torch.randperm(y.numel() // 6)[:20]
    matrix = geometry.matrix(layer.weight)
    torch.testing.assert_close(geometry.patches(x, y.shape, rows) @ matrix, geometry.grouped(geometry.rows(y)[rows]))
    assert torch.equal(geometry.weight(matrix), layer.weight)


@given(st.data(), st.sampled_from(["channel", "spatial"]), st.booleans())
def test_two_steps_give_what_the_product_of_the_factors_does(data, kind, bias):
    sizes = (2, 3), (1, 2), (0, 2), (1, 2)
    layer = nn.Conv2d(4, 6, *(data.draw(st.tuples(*[st.integers(*size)] * 2)) for size in sizes), bias=bias)
    pair, x = Factorized(layer.requires_grad_(False), kind, 3), torch.randn(2, 4, 7, 8)
    factors = pair.first.weight.normal_(), pair.second.weight.normal_()
    layer.weight.copy_(pair.weight)
    tape = record(layer, call, x)
    actual = in_two_steps(tape.ops[-1], tape, (x, layer.weight, layer.bias), *factors)
    torch.testing.assert_close(actual, layer(x), atol=1e-4, rtol=1e-4)
