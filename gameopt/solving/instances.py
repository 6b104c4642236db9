"""From a game, contexts and points as users pass them to one flat batch in one dtype."""

import math

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt.batch import broadcast_batch_shapes
from gameopt.game import Game
from gameopt.openmp import record_batch, record_size
from gameopt.solving.modes import is_autocast_suspended, reject_forward_mode
from gameopt.tensors import ArrayLike, as_tensor


@attrs.frozen(eq=False)
class Instances:
    """A bound game with one batch axis, a point for each row, and the caller's batch shape."""

    game: Game
    x: Tensor
    batch_shape: tuple[int, ...]

    @classmethod
    def from_arguments(
        cls, game: Game, context: ArrayLike | None, x: ArrayLike | None
    ) -> Instances:
        """Bind and broadcast; the points are zeros if `x` is None.

        Dtype and device are the context's, or else those of a tensor or array `x`, or else those
        of the game's least precise data, since Python numbers are stored as float64.
        """
        if not isinstance(game, Game):
            raise TypeError(f"expected a Game, not {type(game).__name__}: see gameopt.make_game")
        if context is not None:
            if isinstance(context, Tensor | np.ndarray):  # Binding may evaluate a network.
                record_batch(as_tensor(context))
            game = game.at(context)
        elif game.needs_context:
            raise ValueError(
                f"this game needs a context of {game.context_dim} numbers: pass context="
                if game.context_dim
                else "this game's data depends on a context: give it a context_dim"
            )
        points = None if x is None else torch.atleast_1d(as_tensor(x))
        if game.context is not None:
            like = game.context
        elif points is not None and isinstance(x, Tensor | np.ndarray):
            like = points
        else:
            like = min(game.tensors, key=_get_precedence, default=_DOUBLE)
        if like.dtype.itemsize < 4 and is_autocast_suspended():
            like = like.float()
        if like.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"games are solved in float32 or float64, not {like.dtype}")
        game, dim = game.to(like), game.dim
        points = like.new_zeros(dim) if points is None else game.pad_initial_point(points.to(like))
        if points.shape[-1] != dim:
            raise ValueError(
                f"a point must have game.dim={dim} coordinates, got shape {tuple(points.shape)}"
            )
        shape = broadcast_batch_shapes(game.batch_shape, tuple(points.shape[:-1]))
        points = points.expand(*shape, dim).reshape(math.prod(shape), dim)
        if game.context is not None and game.context.ndim == 1:
            game = attrs.evolve(game, context=game.context[None])
        game = game.flatten(shape)
        record_batch(points)
        record_size(sum(tensor.numel() for tensor in game.tensors))
        reject_forward_mode(game, points)
        return cls(game, points, shape)

    def prepare_at_points(self) -> Game:
        """Return the detached game, set up and verified for evaluation at `x`."""
        with torch.no_grad():
            return self.game.detach().prepare(self.x).verify(self.x.detach())

    def unflatten(self, rows: Tensor) -> Tensor:
        """Per-instance results in the caller's batch shape."""
        return rows.reshape((*self.batch_shape, *rows.shape[1:]))


_DOUBLE = torch.zeros((), dtype=torch.float64)


def _get_precedence(tensor: Tensor) -> tuple[bool, int]:
    return tensor.is_cpu, tensor.element_size()
