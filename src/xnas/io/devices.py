"""Devices as users name them."""

import os

import torch

from xnas.errors import DataError


def device_named(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise DataError(f"The device {name!r} cannot be used ({error}). Try 'cpu'.") from error


def usual_device(name: str | None) -> torch.device:
    """The one named, or else a GPU if there is one: under `torchrun`, this process's own."""
    return device_named(name or (f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"))
