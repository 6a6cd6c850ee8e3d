"""What a shrunk model came from, so that `learn` can go on as if it had made the cut itself."""

from dataclasses import replace
from weakref import WeakKeyDictionary, ref

from torch import nn

from xnas.io.card import card_of, set_card

# Weak at both ends: whoever drops the dense model wants its memory back.
_DENSE: WeakKeyDictionary[nn.Module, ref[nn.Module]] = WeakKeyDictionary()


def note_ancestor(small: nn.Module, dense: nn.Module, share: float) -> None:
    """`small` has this share of the MACs of `dense`."""
    set_card(small, replace(card_of(small), share=share * card_of(dense).share))
    _DENSE[small] = ref(dense if (older := ancestor_of(dense)) is None else older)


def ancestor_of(small: nn.Module) -> nn.Module | None:
    return _DENSE[small]() if small in _DENSE else None
