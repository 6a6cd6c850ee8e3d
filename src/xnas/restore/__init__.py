"""Tiny networks for super-resolution, denoising, low light and JPEG, trained by `xnas.learn`."""

from xnas.restore.applying import apply
from xnas.restore.evaluating import evaluate
from xnas.restore.restorer import Restorer
from xnas.restore.training import train

__all__ = ["Restorer", "apply", "evaluate", "train"]
