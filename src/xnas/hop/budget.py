"""How a limit on the stored floats is shared between the kernels and the head."""

from collections.abc import Sequence

from xnas.errors import BudgetError
from xnas.hop.hops import Layout
from xnas.hop.training_set import TrainingSet

# The offset and the gain of the pixels.
_NORMALISATION = 2


class Budget:
    """At most `max_params` floats for a tree with these layouts and a head. None picks a size."""

    def __init__(self, max_params: int | None, data: TrainingSet, layouts: Sequence[Layout]) -> None:
        self.feature_cost = data.classes - 1
        self.kernel_costs = [layout.size**2 for layout in layouts]
        self.kernel_costs[0] *= data.images.shape[0]
        # One kernel in each hop, one feature and the intercepts.
        self.smallest = _NORMALISATION + sum(self.kernel_costs) + 2 * self.feature_cost
        self.total = self.smallest + 15_000 + 4000 * self.feature_cost if max_params is None else max_params
        if self.total < self.smallest:
            raise BudgetError(
                f"max_params={max_params:,} is too small for any model of these images and "
                f"{data.classes} classes. Raise it to at least {self.smallest:,}.",
                self.smallest,
            )

    def widths(self, share: float, most: int) -> list[int]:
        """How many kernels each hop may have, if together they may take this share of the budget."""
        each = share * (self.total - self.smallest) / len(self.kernel_costs)
        return [min(most, 1 + int(each // cost)) for cost in self.kernel_costs]

    def features(self, spent: int) -> int:
        """How many features the head can weigh, once the hops have taken `spent`."""
        return (self.total - spent) // self.feature_cost - 1


def check_macs(max_macs: int | None, least: int) -> None:
    if max_macs is not None and max_macs < least:
        raise BudgetError(
            f"max_macs={max_macs:,} is too small for any model of these images. Raise it to at least {least:,}, "
            "or make the images smaller.",
            least,
        )
