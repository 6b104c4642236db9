"""The boundary to users' functions: batching them, and checking that autograd can follow them."""

import functools
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gameopt.autodiff import pushforward
from gameopt.caching import cache_scope
from gameopt.openmp import record_size
from gameopt.sparse_operands import support_sparse_products, to_sparse_operands
from gameopt.tensors import as_tensor, make_probe_weights

type Cost = Callable[[tuple[Tensor, ...], Any], Tensor]
type IndexedCost = Callable[[Tensor, Any, Any], Tensor]

_LINEAR = re.compile(
    r"[ri]?(add|sub)|neg|pos|sum|mean|diff|cumsum|get|clone|flatten|reshape|view|(un)?squeeze|cat"
    r"|stack|split|unbind|t|transpose|roll|flip|expand|to|double|getitem|index_(select|add)|gather"
    r"|scatter_add|select|narrow|unflatten|permute|movedim|contiguous|concat(enate)?|[hv]stack|chunk"
    r"|pad|repeat|tile|diag|diagonal|trace|(expand|view|reshape)_as|split_with_sizes"
)
_MULTILINEAR = re.compile(
    r"[ri]?(mul|matmul)|(add|b|sparse_)?m[mv]|(vec|tensor)?dot|inner|outer|kron|einsum|linear"
)
_READS_VALUES = re.compile(r"item|float|int|index|bool|numpy|array|tolist|equal|allclose")
_IN_PLACE = re.compile(r"[a-z]\w*_|__i(add|sub|mul|\w*div|pow|mod)__|__setitem__")


def call_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, which may change the data of the sets and games that it uses."""
    token = cache_scope.set(None)
    try:
        return function(*arguments)
    finally:
        cache_scope.reset(token)


def map_instances(
    function: Callable[..., Any], *arguments: Tensor | None, copy: bool = True
) -> Tensor:
    """Apply a function written for one instance to each row of its arguments; None stays None.

    Unless `copy` is false it gets copies, so that it may work in place.
    """
    size = next(len(argument) for argument in arguments if argument is not None)

    def evaluate(*row: Tensor | None) -> Tensor:
        return as_tensor(call_function(function, *(copy_arguments(*row) if copy else row)))

    if size == 0:
        placeholders = (None if a is None else a.new_ones(a.shape[1:]) for a in arguments)
        return evaluate(*placeholders)[None][:0]
    if size > 1:
        axes = tuple(None if argument is None else 0 for argument in arguments)
        try:
            return torch.vmap(evaluate, in_dims=axes)(*arguments)
        except RuntimeError:
            pass  # It branches on values or leaves torch. A real fault recurs in the loop.
    rows = ([None if a is None else a[i] for a in arguments] for i in range(size))
    try:
        if size == 1:  # Views cost autograd less than indexing and stacking do.
            return evaluate(*(None if a is None else a.squeeze(0) for a in arguments))[None].clone()
        return torch.stack([evaluate(*row) for row in rows])
    except (RuntimeError, TypeError) as error:
        dtype = next(argument.dtype for argument in arguments if argument is not None)
        if "NoneType" in str(error) and arguments[-1] is None:
            error.add_note("The context d is None, because the game was given no context_dim.")
        elif re.search("dtype|scalar type|numpy", str(error)):
            error.add_note(
                f"gameopt called your function on {dtype} tensors. Matrices and arrays that it "
                f"uses must be such tensors too: torch.as_tensor(A, dtype={dtype})."
            )
        raise


def copy_arguments(*arguments: Tensor | None) -> list[Any]:
    return [None if argument is None else argument.clone() for argument in arguments]


@attrs.define
class CallReport:
    """What one call of a function showed."""

    leaves_autograd: bool = False
    """Whether it read or detached a value. Other instances may then take other branches."""
    degree: float = 0
    """A bound on its degree as a polynomial in its first argument; infinite if it may be none."""
    works_in_place: bool = False
    captures_gradients: bool = False
    """Whether it used a tensor that requires gradients, other than its arguments."""
    uses_sparse: bool = False
    """Whether its arguments met a sparse matrix."""
    eps: float = torch.finfo(torch.float64).eps
    """The machine epsilon of float32 if it used such a tensor, or else that of float64."""

    @property
    def needs_copies(self) -> bool:
        return self.works_in_place or self.leaves_autograd

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` with the support for sparse matrices that it needs."""
        return support_sparse_products(function) if self.uses_sparse else function


def inspect_call(function: Callable[..., Any], *arguments: Tensor | None) -> CallReport:
    """Call `function` on copies of `arguments` that require gradients, and observe it."""
    report = _observe_call(function, arguments, tuple)
    if report.leaves_autograd:  # So does a product with a SciPy matrix, on plain tensors.
        adapted = _observe_call(function, arguments, to_sparse_operands)
        return adapted if adapted.uses_sparse else report
    return report


def _observe_call(
    function: Callable[..., Any], arguments: Any, convert: Callable[[Any], Any]
) -> CallReport:
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        leaves = (None if a is None else a.detach().requires_grad_() for a in arguments)
        inputs = convert(tuple(copy_arguments(*leaves)))
        with _Inspector(inputs) as inspector:
            try:
                results = _find_tensors((function(*inputs),))
                degrees = map(inspector.get_degree, results)
                inspector.report.degree = max([inspector.report.degree, *degrees])
            except Exception:  # A real fault recurs when the function is called for its value.
                inspector.report.leaves_autograd = True
    report = inspector.report
    # Autograd does not notice that NumPy overwrote a tensor which it saved for the backward pass.
    report.leaves_autograd |= any(
        not c.sum().equal(total) for c, total in inspector.checksums.items()
    )
    if report.needs_copies:
        report.degree = math.inf
    return report


@attrs.frozen
class _Operation:
    """What the name of a torch function says about it."""

    name: str
    works_in_place: bool
    reads_values: bool
    reads_shape: bool
    """Whether it reads only the shape of its first argument, as `zeros_like` does."""
    is_linear: bool
    is_multilinear: bool


@functools.cache
def _classify_operation(full_name: str) -> _Operation:
    name, patterns = full_name.strip("_"), (_READS_VALUES, "new_.*|.*_like", _LINEAR, _MULTILINEAR)
    matches = (bool(re.fullmatch(pattern, name)) for pattern in patterns)
    return _Operation(name, bool(_IN_PLACE.fullmatch(full_name)), *matches)


class _Inspector(TorchFunctionMode):
    """Tensors are keyed by `id`, which is faster than their hash, and are kept alive."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.report, self.tensors = CallReport(), list(inputs)
        self.degrees = dict.fromkeys(map(id, inputs), 0.0) | {id(inputs[0]): 1.0}
        self.checksums: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, report, degrees = keywords or {}, self.report, self.degrees
        result = function(*arguments, **keywords)
        inputs, outputs = _find_tensors((*arguments, *keywords.values())), _find_tensors((result,))
        record_size(sum(t.numel() for t in inputs), sum(t.numel() for t in outputs))
        if torch.float32 in [tensor.dtype for tensor in inputs + outputs]:
            report.eps = torch.finfo(torch.float32).eps
        if not (tracked := [t for t in inputs if t.requires_grad or id(t) in degrees]):
            return result
        for tensor in inputs:
            if id(tensor) in degrees:
                continue
            report.captures_gradients |= tensor.requires_grad
            if tensor.layout != torch.strided:
                report.uses_sparse = True
            elif tensor.is_cpu and not tensor.requires_grad and tensor not in self.checksums:
                self.checksums[tensor] = tensor.sum()
        operation = _classify_operation(getattr(function, "__name__", ""))
        report.works_in_place |= (
            operation.works_in_place or "out" in keywords or "inplace" in keywords
        )
        if not outputs:
            report.leaves_autograd |= operation.reads_values
        elif not operation.reads_shape or len(tracked) > (tracked[0] is arguments[0]):
            if any(not t.requires_grad and t.is_floating_point() for t in outputs):
                report.leaves_autograd |= any(t.requires_grad for t in tracked)
            degree = self._compute_degree(operation, arguments, tracked, keywords)
            degrees |= dict.fromkeys(map(id, outputs), degree)
            self.tensors += outputs
            report.degree = max(report.degree, degree)
        return result

    def get_degree(self, tensor: Tensor) -> float:
        """A result that no observed operation made, as of `vmap`, may be any function."""
        if (degree := self.degrees.get(id(tensor))) is not None:
            return degree
        return 0 if tensor.grad_fn is None else math.inf

    def _compute_degree(
        self, operation: _Operation, arguments: Any, tracked: list[Tensor], keywords: Any
    ) -> float:
        name, degrees = operation.name, list(map(self.get_degree, tracked))
        if not any(degrees) or operation.is_linear:
            return max(degrees)
        if operation.is_multilinear:
            return sum(degrees)
        last = 2 if name == "square" else arguments[-1]
        if name in ("pow", "square") and isinstance(last, int | float) and last in (1, 2):
            return last * degrees[0]
        is_constant = not (isinstance(last, Tensor) and self.get_degree(last))
        return (
            degrees[0] if name in ("div", "truediv") and is_constant and not keywords else math.inf
        )


def _find_tensors(values: Any) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _find_tensors(value)
    return tensors


@torch.no_grad()
def find_derivative_errors(
    function: Callable[[Tensor], Tensor], x: Tensor, move: Tensor, slope: Tensor, eps: float
) -> Tensor:
    """Return where central differences contradict `slope`, the derivative at `x` along `move`.

    `function` maps rows to rows, with the relative rounding error `eps`.
    """
    value, errors = function(x), []
    rounding = max(16 * eps, min(eps**0.6, 1e-9)) * (value.abs() + slope.abs())
    is_wrong = torch.ones_like(slope, dtype=torch.bool)
    for length in (eps ** (1 / 3), eps ** (1 / 3) / 5):
        up, down = function(x + length * move), function(x - length * move)
        errors.append((up - down) / (2 * length) - slope)
        # The second difference covers curvature and kinks.
        allowed = 1.1 * (up + down - 2 * value).abs() + 2e-3 * length * slope.abs() + rounding
        is_wrong &= (2 * length * errors[-1].abs() > allowed) & (up != down)
        if not is_wrong.any():
            return is_wrong
    # Truncation and rounding errors depend on the length, and a wrong derivative does not.
    return is_wrong & ((errors[0] - errors[1]).abs() < errors[0].abs() / 5)


@torch.no_grad()
def check_derivative(
    function: Callable[[Tensor], Tensor], x: Tensor, eps: float, name: str
) -> None:
    """Raise ValueError if autograd's derivative of the batched `function` is wrong near `x`."""
    move = (x.abs() + (x.abs() < eps**0.5)) * make_probe_weights(x.shape[-1]).to(x)
    x = x.detach() + 10 * eps ** (1 / 3) * move  # Symmetry often hides the error at `x` itself.
    try:
        slope = pushforward(function, x)[1](move)
    except RuntimeError as error:
        raise make_autograd_error(name) from error
    if find_derivative_errors(function, x, move, slope, eps).any():
        raise make_autograd_error(name)


def make_autograd_error(name: str) -> ValueError:
    return ValueError(
        f"autograd does not give the slope of {name}: write it all in torch (torch.stack and "
        "torch.cos, not torch.tensor, float, detach, NumPy or math)"
    )


def evaluate_checked(function: Callable[[Tensor], Any], rows: Tensor, name: str) -> Tensor:
    """Return `map_instances(function, rows)`. If gradients will flow, check them first."""
    if rows.requires_grad and torch.is_grad_enabled() and len(rows):
        report = inspect_call(function, rows[0])
        function = report.adapt(function)
        if report.leaves_autograd:
            check_derivative(lambda points: map_instances(function, points), rows, report.eps, name)
    return map_instances(function, rows)
