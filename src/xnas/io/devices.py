"""Devices as users name them."""

import torch

from xnas.errors import DataError


def device_named(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise DataError(f"The device {name!r} cannot be used ({error}). Try 'cpu'.") from error
