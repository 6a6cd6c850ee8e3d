"""Copies of a model that leave the original alone."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.utils import parametrize

from xnas.errors import ModelError
from xnas.graph.tape import named_tensors


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, from inside DDP, DataParallel or `torch.compile`."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def clone(model: nn.Module, *, share: bool = False, dtype: torch.dtype | None = None) -> nn.Module:
    """A deep copy, with floats in `dtype`. With `share`, its parameters read the original's memory."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    model = unwrapped(model)
    copies: dict[int, Any] = {}
    for module in model.modules():
        # Plain attributes are here because deepcopy refuses computed ones, as the older weight_norm leaves.
        for value in [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]:
            if isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = _copy_tensor(value, share, dtype)
    try:
        for module in reversed(list(model.modules())):
            if unwrapped(module) is not module:
                copies[id(module)] = copy.deepcopy(unwrapped(module), copies)
        duplicate = copy.deepcopy(model, copies)
    except Exception as error:
        raise ModelError(f"The model cannot be copied ({error}). Remove the attribute that stops it.") from error
    for module in duplicate.modules():
        if parametrize.is_parametrized(module):
            # A parametrisation lives in a class made for one module, which removing it would damage for both.
            shared = type(module)
            module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
    return duplicate


def _copy_tensor(tensor: Tensor, share: bool, dtype: torch.dtype | None) -> Tensor:
    is_parameter = isinstance(tensor, nn.Parameter)
    wanted = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
    data = tensor.detach().to(wanted, copy=not (share and is_parameter) or tensor.is_inference())
    return nn.Parameter(data, tensor.requires_grad) if is_parameter else data


def match_original(model: nn.Module, original: nn.Module) -> None:
    """Give each module the mode and each tensor the precision of its nearest counterpart in the original."""
    modules, tensors = dict(original.named_modules()), named_tensors(original)

    def counterpart(name: str) -> nn.Module:
        return modules[name] if name in modules else counterpart(name.rpartition(".")[0])

    for name, module in model.named_modules():
        module.training = counterpart(name).training
        for attribute, value in vars(module).items():
            like = vars(counterpart(name)).get(attribute)
            if isinstance(value, Tensor) and isinstance(like, Tensor):
                value.data = value.to(like.dtype)
    for name, tensor in named_tensors(model).items():
        like = tensors[name] if name in tensors else next(counterpart(name).parameters())
        tensor.data = tensor.to(like.dtype)
