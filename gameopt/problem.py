"""The mathematical core of a game: an operator F on a convex set."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import attrs
import torch
from torch import Tensor

from gameopt.autodiff import as_matrix, pullback
from gameopt.batch import VECTOR, Batched, as_data
from gameopt.constraint_set import ConstraintSet
from gameopt.tensors import ArrayLike, as_tensor, get_block_indices

if TYPE_CHECKING:
    overridable_property = property
else:

    class overridable_property:
        """Like `property`, which however would hide the field of a subclass without slots."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self.compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, game: Any, owner: type) -> Any:
            return self if game is None else self.compute(game)


@attrs.frozen(eq=False, slots=False)
class VariationalInequality(Batched, ABC):
    """Find x in C with <F(x), y - x> >= 0 for every y in C. This is the base class of `Game`.

    It holds what the certificate and the gradients need, so that they lie below `Game`.
    """

    context: Tensor = attrs.field(
        default=None, converter=as_data, metadata=VECTOR, kw_only=True, repr=False
    )

    @property
    @abstractmethod
    def feasible_set(self) -> ConstraintSet:
        """The set C of joint actions."""

    @abstractmethod
    def operator(self, x: Tensor) -> Tensor:
        """Return F(x), `(batch, dim)`: each player's gradient in its own action, concatenated."""

    def evaluate_at_points(self, points: Tensor) -> Tensor:
        """Return F at several points of each instance, `(count, batch, dim)`."""
        return torch.stack([self.operator(point) for point in points])

    def costs(self, x: Tensor) -> Tensor:
        """Return each player's cost, `(batch, players)`."""
        raise NotImplementedError("this game is given by its operator alone")

    def compute_deviation_costs(self, x: Tensor, actions: Tensor) -> Tensor:
        """Return each player's cost if it alone moves from `x` to its part of `actions`."""
        players = get_block_indices(self.action_sizes).to(x.device)
        points = (torch.where(players == k, actions, x) for k in range(len(self.action_sizes)))
        return torch.stack([self.costs(point)[:, k] for k, point in enumerate(points)], -1)

    @property
    def is_affine(self) -> bool:
        """Whether F is known to be affine in x, so that its Jacobian is constant."""
        return False

    @property
    def has_quadratic_costs(self) -> bool:
        """Whether the costs are known to be quadratic in the whole joint action."""
        return False

    def get_affine_data(self) -> tuple[Any, Tensor] | None:
        """Return the dense or sparse M and the q of F(x) = M x + q, if the game holds them."""
        return None

    @property
    def has_exact_affine_data(self) -> bool:
        """Whether `get_affine_data` defines F, and is not a detached measurement of `operator`."""
        return True

    @property
    def has_costs(self) -> bool:
        return type(self).costs is not VariationalInequality.costs

    @property
    def dim(self) -> int:
        return self.feasible_set.dim

    @overridable_property
    def action_sizes(self) -> tuple[int, ...]:
        """The number of coordinates of each player."""
        return self.feasible_set.blocks

    @overridable_property
    def context_dim(self) -> int:
        return 0

    @property
    def needs_context(self) -> bool:
        return super().needs_context or (self.context_dim > 0 and self.context is None)

    @property
    def context_names(self) -> tuple[str, ...]:
        """The names by which labelled input is matched to the context; empty if it has none."""
        return ()

    def at(self, context: ArrayLike) -> Self:
        context = _select_by_name(context, self.context_names)
        d = torch.atleast_1d(as_tensor(context))
        # Data that was a function of the first context cannot be evaluated again.
        if self.context is not None and d is not self.context:
            raise ValueError("this game is bound to a context already: pass the unbound game")
        if d.shape[-1] != self.context_dim:
            raise ValueError(
                f"the context has {d.shape[-1]} numbers along its last axis, "
                f"but this game's context_dim is {self.context_dim}"
            )
        return attrs.evolve(super().at(d), context=d)

    def jacobian(self, x: Tensor) -> Tensor:
        """Return dF/dx, `(batch, dim, dim)`, detached."""
        return as_matrix(pullback(self.operator, x)[1], x).mT


def _select_by_name(values: Any, names: tuple[str, ...]) -> Any:
    """Order a Series, or a DataFrame's columns, by `names` if it has any of them."""
    axis = values.axes[-1] if hasattr(values, "iloc") else ()
    labels = {str(label).strip().casefold(): label for label in axis}
    if len(missing := [name for name in names if name.casefold() not in labels]) == len(names):
        return values
    if missing:
        raise ValueError(f"the context has no value for {missing[0]!r}")
    return values[[labels[name.casefold()] for name in names]]
