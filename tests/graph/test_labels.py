import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from xnas.graph.labels import Cause, Ties


@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([20, 3000]))
def test_ties_are_the_connected_components(seed, rounds, count):
    edges = torch.tensor(np.random.default_rng(seed).integers(1, count + 1, (rounds, 2, count // 3)), dtype=torch.int32)
    ties = Ties()
    labels = ties.new(count)
    for one, other in edges:
        ties.tie(one, other, Cause(""))
    ends = edges.transpose(0, 1).flatten(1).numpy() - 1
    _, component = connected_components(coo_array((np.ones(ends.shape[1]), ends), (count, count)), directed=False)
    lowest = np.unique(component, return_index=True)[1] + 1
    assert ties.find(labels).tolist() == lowest[component].tolist()
