"""Refusing transfers that would spoil a model, or part it from its optimizer.

The rehearsal in `move.py` makes these checks before anything has moved. A *spot* is one value in
the batch, with its path and rules. A parameter is *trained* if an optimizer in the batch holds it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from transferable._devices.tensors import has_arrived, is_castable, target_without
from transferable._dispatch.form import Target
from transferable._dispatch.search import search
from transferable._inspect.survey import Spot, Survey
from transferable._messages.errors import LeftBehindError, TransferableError, at
from transferable._rules.rules import Rules


def is_training_state(cls: type) -> bool:
    """Whether `cls` is an optimizer, or a scheduler, which holds one."""
    return issubclass(cls, Optimizer | LRScheduler)


def check_own_cast(obj: object, dtype: Any) -> None:
    """Refuse a module whose own `.to` would cast between complex and real.

    An override ends in `nn.Module.to`, which casts both alike and so drops imaginary parts.
    """
    for tensor in (*obj.parameters(), *obj.buffers()) if isinstance(obj, nn.Module) else ():
        is_inexact = tensor.is_complex() or tensor.is_floating_point()
        if is_inexact and not is_castable(tensor.dtype, dtype):
            raise LeftBehindError(
                f"{type(obj).__qualname__} has its own .to, which would cast a {tensor.dtype} "
                f"tensor to {dtype}. Cast it by a method such as .half(), and mark it Keep.DTYPE."
            )


def check_optimizers(batch: object, target: Target, rules: Rules, *, copies: bool) -> None:
    """Refuse to change a parameter so that an optimizer in the batch could no longer train it."""
    survey = Survey(ignores=lambda tensor: not tensor.requires_grad, searches_state=False)
    spots = survey.spots(batch, rules)
    optimizers = _optimizers_among(spots)
    trained = {id(p) for each in optimizers for g in each.param_groups for p in g["params"]}
    with_state = {id(p) for each in optimizers for p, state in each.state.items() if state}
    for spot in spots:
        goal = target_without(target, spot.rules.flags)
        if id(spot.value) in trained:
            _check_bare_parameter(spot, goal, copies=copies)
        if isinstance(spot.value, nn.Module):
            parameters = [p for p in spot.value.parameters() if id(p) in trained]
            _check_move_of_module(spot, goal.device, parameters)
            _check_cast_of_module(spot, goal.dtype, [p for p in parameters if id(p) in with_state])


def _optimizers_among(spots: list[Spot]) -> list[Optimizer]:
    """The optimizers in a batch, with those that only a scheduler or another optimizer holds."""
    holders = [spot.value for spot in spots if is_training_state(spot.plan.cls)]
    return search(holders, besides=(Optimizer,)).others


def _check_bare_parameter(spot: Spot, target: Target, *, copies: bool) -> None:
    """Refuse to change a trained parameter outside a module, since that makes a new tensor."""
    if copies or not has_arrived(target, spot.value):
        raise _refusal(
            spot,
            "this parameter would become a new tensor, and the optimizer would go on training "
            "the old one. Hold it in a module, such as a ParameterList.",
        )


def _check_move_of_module(
    spot: Spot, device: torch.device | None, trained: list[nn.Parameter]
) -> None:
    """Refuse a move in which torch would replace the module's `trained` parameters, as to XLA."""
    if device and any(
        _gets_new_parameters(source, device) for source in {p.device for p in trained}
    ):
        raise _refusal(
            spot,
            f"on {device}, torch gives a module new parameters, and the optimizer would go on "
            "training the old ones. Move the module first, and then make the optimizer.",
        )


def _check_cast_of_module(
    spot: Spot, dtype: torch.dtype | None, with_state: list[nn.Parameter]
) -> None:
    """Refuse to cast parameters for which an optimizer has state, such as Adam's moments."""
    if not all(has_arrived(Target(None, dtype), parameter) for parameter in with_state):
        raise _refusal(
            spot,
            "the optimizer's state would not be cast with these parameters. Cast the module "
            "alone, and then call optimizer.load_state_dict(optimizer.state_dict()).",
        )


def _gets_new_parameters(source: torch.device, device: torch.device) -> bool:
    """Whether torch replaces the parameters of a module in this move. Only trying can tell."""
    old: Tensor = nn.Parameter(torch.empty(0, device=source))
    return nn.ParameterList([old]).to(device)[0] is not old


def _refusal(spot: Spot, message: str) -> TransferableError:
    return at(spot.path, LeftBehindError(message))
