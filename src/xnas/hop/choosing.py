"""Choose between the designs that a budget affords, by what small copies of them explain of held-out images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from xnas.hop.calibration import calibrate
from xnas.hop.design import KERNEL_SIZE, Design, Limits
from xnas.hop.discriminant import Kernels, Sample
from xnas.hop.network import HopStack, take_columns
from xnas.hop.ridge import Ridge, most_telling, usual_ridge
from xnas.hop.training_set import TrainingSet

_CELLS = (1, 2, 3, 4, 6)
_KERNEL_SAMPLE, _FITTED_SAMPLE, _CHECKED_SAMPLE = 1500, 4000, 1000
# All designs are scaled down by one factor, until none has more kernels or features than this.
_MOST_KERNELS, _MOST_FEATURES = 96, 900
# With fewer features than this, the best of the tree's own may be worth more than a further hop.
FEW_FEATURES = 400
# Beside so many kernels, a tree with both signs and larger patches cost little, and keep the kernels distinct.
_WIDE_FROM, _ROOM_FOR_WIDE = 1024, 20
# A class does not depend on left and right if mirroring raises the held-out loss by less than this factor.
_MIRROR_TOLERANCE = 1.15


def rivals(smallest: Design, limits: Limits) -> list[Design]:
    """For each grid and size of kernel, the widest design. Smaller kernels only pay where time is short."""
    sizes = [KERNEL_SIZE, 2] if limits.macs < float("inf") else [KERNEL_SIZE]
    grids = sorted({min(cells, max(smallest.image_shape[1:])) for cells in _CELLS})

    def widest(size: int) -> list[Design]:
        return [found for cells in grids if (found := replace(smallest, size=size, cells=cells).widest(limits))]

    designs = [design for size in sizes for design in widest(size)]
    return designs + widest(0) if all(design.features < FEW_FEATURES for design in designs) else designs


def choose(data: TrainingSet, smallest: Design, limits: Limits) -> Design:
    designs = rivals(smallest, limits)
    if not len(data.held_out):
        return max(designs, key=lambda design: design.features)
    pilot = _Pilot(data, designs)
    trials = {design: pilot.trial(design) for design in designs}
    best = min(designs, key=lambda design: trials[design].error)
    if trials[best].ignores_mirroring():
        best = replace(best, mirrored=True).widest(limits) or best
    if best.kernels >= _WIDE_FROM and min(smallest.image_shape[1:]) >= _ROOM_FOR_WIDE:
        best = replace(best, size=KERNEL_SIZE + 1, signs=2).widest(limits) or best
    return best


@dataclass
class _Trial:
    error: float
    """The held-out squared error, which is what the features' DI leaves."""
    ignores_mirroring: Callable[[], bool]


class _Pilot:
    def __init__(self, data: TrainingSet, designs: list[Design]) -> None:
        self.data, self.designs = data, designs
        self.fitted, self.checked = data.fitted[:_FITTED_SAMPLE], data.held_out[:_CHECKED_SAMPLE]
        excess = (max(each.kernels / _MOST_KERNELS, each.features / _MOST_FEATURES) for each in designs if each.kernels)
        self.share = 1 / max([1, *excess])
        self._tree, self._samples, self._kernels = cache(self._grown), cache(self._read), cache(self._found)

    def trial(self, design: Design) -> _Trial:
        data, tree = self.data, self._tree(_tree_of(design))
        fitted, checked = self._samples(tree)
        if design.kernels:
            hop = self._kernels(tree, design.size).hop(self._scaled(design))

            def features(sample: Sample) -> Tensor:
                return sample.features(hop)
        else:
            chosen = most_telling(fitted.maps.flatten(1), fitted.targets, design.features)

            def features(sample: Sample) -> Tensor:
                return take_columns(sample.maps.flatten(1), chosen)

        model = Ridge.fit(features(fitted), fitted.targets, usual_ridge(len(self.fitted)))
        scores, labels = model.scores(features(checked)), data.labels_of(self.checked)

        def ignores_mirroring() -> bool:
            maps = data.images.map(lambda images: tree.maps(images.flip(3)), self.checked, tree.batch_size)
            mirrored = model.scores(features(checked._replace(maps=maps)))
            return calibrate(mirrored, labels)[1] < _MIRROR_TOLERANCE * calibrate(scores, labels)[1]

        return _Trial(float((scores - checked.targets).square().sum(1).mean()), ignores_mirroring)

    def _scaled(self, design: Design) -> Design:
        return replace(design, kernels=max(1, round(self.share * design.kernels)))

    def _grown(self, design: Design) -> HopStack:
        return design.grown_tree(self.data.images, self.fitted).stack

    def _read(self, tree: HopStack) -> tuple[Sample, Sample]:
        return Sample.of(tree, self.data, self.fitted), Sample.of(tree, self.data, self.checked)

    def _found(self, tree: HopStack, size: int) -> Kernels:
        widest = self._scaled(max((each for each in self.designs if each.size == size), key=lambda each: each.kernels))
        sample = Sample(*(part[:_KERNEL_SAMPLE] for part in self._samples(tree)[0]))
        kernels = Kernels(sample, widest)
        kernels.add(sample, widest.kernels)
        return kernels


def _tree_of(design: Design) -> Design:
    """Equal for designs that have the same tree."""
    return replace(design, cells=1, size=KERNEL_SIZE, kernels=0, features=1) if design.size else design
