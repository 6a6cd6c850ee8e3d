"""`SaabTree`: the unsupervised half of PixelHop++, as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from xnas.errors import DataError
from xnas.estimators.inputs import check_non_negative, check_whole
from xnas.hop.images import Images
from xnas.hop.network import HopStack, count_parameters
from xnas.hop.tree import grow_tree, max_pooling_layouts

_MAX_TAPS = 4096
_MAX_KERNELS = 4096


class HopEstimator(BaseEstimator):
    """An estimator that takes images and fits hops to them."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _describe(self, stack: HopStack, energies: list[Tensor]) -> None:
        self.energies_ = [energy.cpu().numpy() for energy in energies]
        self.kernels_ = [hop.kernels().detach().cpu().numpy() for hop in stack.hops]
        self.parents_ = [None if hop.parents is None else np.array(hop.parents) for hop in stack.hops]


class SaabTree(ClassNamePrefixFeaturesOutMixin, TransformerMixin, HopEstimator):
    """A Saab transform of all colours, then channel-wise Saab transforms of its strong responses.

    Every hop is followed by 2×2 max pooling. Images are `(N, H, W)` or `(N, H, W, C)`, and those with a side
    under 32 are padded for the first hop. The kernels come from at most 2,000 of the images.

    Parameters
    ----------
    hops : the most hops. The tree ends sooner if the maps get too small or nothing is left to split.
    kernel_size : the side of every kernel.
    threshold : T. A node with at least this share of the energy is split by the next hop.
    drop_threshold : a node with less than this share is left out. A hop keeps at most 4,096 nodes.
    device : where PyTorch computes.
    random_state : picks the images that the kernels come from.

    Attributes
    ----------
    kernels_ : for each hop, `(kernels, channels, size, size)`. After the first hop `channels` is 1.
    parents_ : for each hop, the node of the hop before that each kernel reads; None for the first.
    energies_ : for each hop, each node's share of the images' energy.
    module_ : the transform as an `nn.Module` on float `(N, C, H, W)` images.
    n_parameters_ : the floats that it stores.
    """

    def __init__(
        self,
        hops: int = 3,
        *,
        kernel_size: int = 5,
        threshold: float = 1e-3,
        drop_threshold: float = 1e-4,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.hops = hops
        self.kernel_size = kernel_size
        self.threshold = threshold
        self.drop_threshold = drop_threshold
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        check_whole("hops", self.hops, 1)
        check_whole("kernel_size", self.kernel_size, 2)
        check_non_negative("threshold", self.threshold)
        check_non_negative("drop_threshold", self.drop_threshold)
        images = Images(X, self.device)
        layouts = max_pooling_layouts(images.shape, int(self.kernel_size), self.hops)
        if (taps := images.shape[0] * self.kernel_size**2) > _MAX_TAPS:
            raise DataError(f"Kernels of {taps:,} taps pass the limit of {_MAX_TAPS:,}. Lower kernel_size.")
        rows = check_random_state(self.random_state).permutation(len(images))
        widths = [_MAX_KERNELS] * len(layouts)
        stack, energies = grow_tree(images, rows, layouts, widths, self.threshold, self.drop_threshold)
        self.module_, self.n_parameters_ = stack.eval(), count_parameters(stack)
        self._n_features_out = stack.n_features
        self._describe(stack, energies)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """`(N, features)`: the pooled response maps, hop by hop, node by node and row by row."""
        check_is_fitted(self)
        return Images.for_model(X, self.module_).map_all(self.module_, self.module_.batch_size)
