"""The default pipeline: a rectified Saab tree, a discriminant hop and a logistic head."""

import math

from torch import Tensor

from xnas.hop.budget import Budget, check_macs
from xnas.hop.choosing import choose
from xnas.hop.design import Design, Limits
from xnas.hop.discriminant import discriminant_hop
from xnas.hop.head import fit_head
from xnas.hop.network import PixelHopNet
from xnas.hop.timing import Deadline
from xnas.hop.training_set import TrainingSet

# Far more kernels than this add time and no accuracy.
_LEAST_KERNELS, _IMAGES_A_KERNEL = 128, 8


def fit_default(
    data: TrainingSet, max_params: int | None, max_macs: int | None, deadline: Deadline | None
) -> tuple[PixelHopNet, list[Tensor]]:
    """The network and its tree's energies."""
    smallest = Design(data.images.shape, data.classes, size=0)
    by_time = max_params is None and (max_macs or deadline)
    params = math.inf if by_time else Budget(max_params, data, smallest.tree()[0]).total
    check_macs(max_macs, smallest.sketch().n_macs)
    limits = Limits(params, max_macs or math.inf, _LEAST_KERNELS + len(data.rows) // _IMAGES_A_KERNEL)
    if deadline is None:
        design = choose(data, smallest, limits)
    else:
        design = deadline.fit(smallest, limits, lambda bound: choose(data, smallest, bound))
    stack, energies = design.grown_tree(data.images, data.fitted)
    if design.kernels:
        stack.hops.append(discriminant_hop(stack, data, design))
    stack.mirrored = design.mirrored
    return fit_head(stack, data, design.features), energies
