"""Jacobian products of batched functions whose rows are independent, and custom gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gameopt.openmp import is_problem_large, limit_threads, record_size
from gameopt.tensors import LinearMap


def pullback(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, LinearMap]:
    """Return `function(x)` and the map v -> J'v, both detached. v may have extra leading axes."""
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        value = function(leaf)
    return value.detach(), lambda v: compute_vjp(value, leaf, v)


def pushforward(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, LinearMap]:
    """Return `function(x)` and the map v -> Jv, both detached. v may have extra leading axes."""
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        value = function(leaf)
        # J'u is linear in u, so its own pullback is J, and the function runs only once.
        u = torch.zeros_like(value, requires_grad=True)
        transposed = compute_vjp(value, leaf, u, create_graph=True)
    return value.detach(), lambda v: compute_vjp(transposed, u, v)


def as_matrix(linear_map: LinearMap, like: Tensor) -> Tensor:
    """Return the `(batch, m, n)` matrices of a map that acts on tensors shaped like `like`."""
    size = like.shape[-1]
    record_size(size * like.numel())
    identity = torch.eye(size, dtype=like.dtype, device=like.device)
    basis = identity.view(size, *(1,) * (like.ndim - 1), size).expand(size, *like.shape)
    return linear_map(basis).movedim(0, -1)


def compute_vjp(output: Tensor, leaf: Tensor, v: Tensor, create_graph: bool = False) -> Tensor:
    """Return J'v through the retained graph of `output`. v may have extra leading axes."""
    leading_shape = v.shape[: v.ndim - output.ndim]
    product = None
    if output.requires_grad:
        (product,) = torch.autograd.grad(
            output,
            leaf,
            v.flatten(0, len(leading_shape) - 1) if leading_shape else v,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
            is_grads_batched=bool(leading_shape),
        )
    shape = (*leading_shape, *leaf.shape)
    return leaf.new_zeros(shape) if product is None else product.reshape(shape)


def attach(value: Tensor, taped: Tensor, backward: LinearMap) -> Tensor:
    """`value`, whose gradient goes through `backward` to `taped`. Second derivatives raise."""
    return _Attach.apply(taped, value.detach(), backward) if taped.requires_grad else value


def apply_to_gradient(linear_map: LinearMap, gradient: Tensor) -> Tensor:
    """Return `linear_map(gradient)`, even in a vectorised backward pass.

    No map can read the values of a vectorised `gradient`, so its matrix is formed by columns.
    """
    try:
        return linear_map(gradient)
    except RuntimeError:
        if _has_storage(gradient):
            raise
    basis = torch.eye(gradient.shape[-1], dtype=gradient.dtype, device=gradient.device)
    matrix = torch.stack([linear_map(row.expand(gradient.shape).clone()) for row in basis], -2)
    return (gradient.unsqueeze(-2) @ matrix).squeeze(-2)


def _has_storage(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, taped: Tensor, value: Tensor, backward: LinearMap) -> Tensor:
        ctx.save_for_backward(taped)
        ctx.adjoint = limit_threads(is_problem_large())(backward)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with torch.no_grad():
            result = apply_to_gradient(ctx.adjoint, gradient)
        if torch.is_grad_enabled():
            result = _RaiseOnDoubleBackward.apply(result, gradient, *ctx.saved_tensors)
        return result, None, None


class _RaiseOnDoubleBackward(torch.autograd.Function):
    """Unlike `once_differentiable`, this also raises when the incoming gradient is a constant."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *depends_on: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise RuntimeError(
            "an implicit or Jacobian-free gradient has no second derivative; "
            'solve with gradient="unrolled" and a solver written in torch'
        )
