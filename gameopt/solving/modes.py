"""Shielding a solve from the modes in which torch may run the caller's code."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gameopt.caching import assume_constant_data
from gameopt.game import Game
from gameopt.openmp import limit_threads

_USE_REVERSE_MODE = "use backward(), torch.autograd.grad or torch.autograd.functional.jacobian"
_suspends_autocast = ContextVar("suspends_autocast", default=False)


def isolate_modes[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Run an entry point eagerly, in full precision, with autograd, and serially while small.

    Inference mode would make derivatives zero, and autocast would round the residual itself.
    """

    def run_isolated(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
                stack.callback(_suspends_autocast.reset, _suspends_autocast.set(True))
            stack.enter_context(assume_constant_data())
            stack.enter_context(limit_threads())
            return function(*arguments, **keywords)

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        # Decorating in advance would import the compiler, which takes seconds.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(run_isolated)(*arguments, **keywords)
        return run_isolated(*arguments, **keywords)

    return run


def is_autocast_suspended() -> bool:
    """Return whether the caller runs under autocast, so that its data may be in half precision."""
    return _suspends_autocast.get()


def reject_forward_mode(game: Game, x: Tensor) -> None:
    """Raise RuntimeError under a transform that would follow the iteration instead of its limit."""
    tensors = [*game.tensors, x, torch.empty(0)]
    if any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors):
        raise RuntimeError(
            f"torch.func transforms cannot pass through a solve: {_USE_REVERSE_MODE}, and pass a "
            "batch of contexts instead of using vmap"
        )
    # `unpack_dual` returns its argument itself outside a dual level.
    if forward_ad.unpack_dual(x).primal is not x and len(x):
        tensors.append(game.operator(game.feasible_set.inner_point(x)))
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise RuntimeError(f"a solve has no forward-mode derivative: {_USE_REVERSE_MODE}")
