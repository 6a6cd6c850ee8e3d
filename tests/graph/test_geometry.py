import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from xnas.graph.geometry import Geometry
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
