from itertools import pairwise

import numpy as np
import pytest
import torch
from networks import SITUATIONS, conv, head, settled
from promise import macs, outputs, shrink, state
from torch import nn
from torch.nn import functional

import xnas
from xnas.graph.tape import leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")

# These have only heads, grouped layers, reused layers or channels under a LayerNorm between their ends.
CANNOT_GROW = {"fused_attention", "as_many_heads_as_their_width", "repeated_key_heads", "native_key_heads"}


def grow(model, data, **options):
    return xnas.grow(model, data, progress=False, **options)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def mlp(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize("name", sorted(SITUATIONS.keys() - CANNOT_GROW))
def test_without_targets_a_grown_model_computes_the_same(name, tmp_path):
    build, shape = SITUATIONS[name]
    x = torch.randn(32, *shape)
    model = settled(build(), x)
    before, grown = state(model), grow(model, x, params=1.6).model
    assert size(model) < size(grown) <= 1.6 * size(model)
    torch.testing.assert_close(outputs(grown, x), outputs(model, x), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(state(model), before, rtol=0, atol=0)
    xnas.save(grown, tmp_path / "grown")
    loaded = xnas.load(tmp_path / "grown", model=build())
    torch.testing.assert_close(outputs(loaded, x), outputs(grown, x))
    sum(y.sum() for y in leaves(loaded.train()(x))).backward()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("samples", [3, 40, 600])
def test_growing_never_raises_the_loss_even_on_noise(seed, samples):
    torch.manual_seed(seed)
    x, labels = torch.randn(samples, 3, 6, 6), torch.randint(5, (samples,))
    model = settled(nn.Sequential(conv(3, 4), conv(4, 6), head(6)), x)
    grown = grow(model, (x, labels), macs=3).model
    assert macs(model, x) < macs(grown, x) <= 3 * macs(model, x)
    before, after = (functional.cross_entropy(outputs(each, x)[0], labels) for each in (model, grown))
    assert after <= before + 1e-5


def blind_to_one_direction():
    """A network that fits all of the target but a direction that it does not read."""
    x = torch.randn(2000, 12)
    model = mlp(12, 6, 1)
    model[0].weight.data[:, -2:] = 0
    return model, x, model(x).detach() + (x[:, -2:-1] - x[:, -1:])


def test_new_units_find_the_direction_that_the_model_misses():
    model, x, y = blind_to_one_direction()
    grown = grow(model, (x, y), params="113").model
    new = functional.normalize(grown[0].weight[grown[0].weight[:, -1] != 0]).detach()
    np.testing.assert_allclose(sorted(new[:, -2] - new[:, -1]), [-(2**0.5), 2**0.5], atol=0.1)
    assert functional.mse_loss(grown(x), y) < 0.2 * functional.mse_loss(model(x), y)


def test_a_costly_model_takes_one_step_on_a_part_of_the_data():
    model, x, y = blind_to_one_direction()
    grown = grow(model, (x, y), params="113", settings=xnas.Settings(light_growth_macs=0)).model
    assert functional.mse_loss(grown(x), y) < 0.4 * functional.mse_loss(model(x), y)


def test_the_users_own_loss_is_the_one_that_falls():
    model, x, y = blind_to_one_direction()

    def opposite(output, target):
        return functional.mse_loss(output, -target)

    assert opposite(grow(model, (x, y), params=1.5, loss=opposite).model(x), y) < 0.5 * opposite(model(x), y)


def test_the_budget_goes_to_the_layer_that_gains():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.useless, self.useful = mlp(6, 4, 1), mlp(6, 4, 1)

        def forward(self, x):
            return self.useless(x[:, :6]) + self.useful(x[:, 6:])

    model, x = Two(), torch.randn(2000, 12)
    model.useful[0].weight.data[:, -1] = 0
    grown = grow(model, (x, model(x).detach() + x[:, -1:]), params="82").model
    assert (grown.useless[0].out_features, grown.useful[0].out_features) == (4, 6)


@pytest.mark.parametrize(("relay", "layers"), [("next", 2), ("top", 6)])
def test_a_relay_carries_a_lost_input_upwards_unchanged(relay, layers):
    model, x = mlp(8, 4, 4, 4, 1), torch.randn(2000, 8)
    model[0].weight.data[:, -1] = 0
    grown = grow(model, (x, model(x).detach() + x[:, -1:]), params=1.5, relay=relay).model
    correlations = np.corrcoef(x[:, -1], grown[:layers](x).detach().T + 1e-6 * torch.randn(2000))[0, 1:]
    assert abs(correlations).max() > 0.95


def test_a_grown_model_can_be_shrunk_and_exported(tmp_path):
    model, x, y = blind_to_one_direction()
    grown = grow(model, (x, y), params=2).model
    xnas.export(grown, x, tmp_path / "grown.onnx")
    small = shrink(grown, x, params=0.7).model
    xnas.save(small, tmp_path / "small")
    torch.testing.assert_close(xnas.load(tmp_path / "small", model=mlp(12, 6, 1))(x), small(x))


def test_what_cannot_be_grown_says_why():
    model, x, y = blind_to_one_direction()
    with pytest.raises(xnas.BudgetError, match="above 1"):
        grow(model, (x, y), params=0.5)
    with pytest.raises(xnas.BudgetError, match="no room"):
        grow(model, (x, y), params=1.01)
    with pytest.raises(xnas.DataError, match="loss fails"):
        grow(model, (x, torch.full((2000,), 7)), params=2)
    with pytest.raises(xnas.ModelError, match="norm across channels"):
        grow(nn.Sequential(model[0], nn.LayerNorm(6), *model[1:]), (x, y), params=2)
