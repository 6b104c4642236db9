"""`classify`: from a game or a network's costs to the players' conditions."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from gameopt.batch import select_by_mask
from gameopt.classification.conditions import (
    Conditions,
    QuadraticModel,
    compute_accuracy,
    estimate_curvatures,
    estimate_row_norms,
    precompute_matrix,
)
from gameopt.classification.leader import check_constrained_leader, check_unconstrained_leader
from gameopt.classification.result import Classification, make_classification
from gameopt.constraint_set import ConstraintSet
from gameopt.dynamics import CostDerivatives, ResponseLinearization
from gameopt.dynamics.derivatives import cat_blocks
from gameopt.dynamics.kernels import DecomposedNormalization, select_differentiable_kernels
from gameopt.game import Game
from gameopt.sets import Reals
from gameopt.solution import OPTIMALITY_CODE, Optimality
from gameopt.solving import BestResponseProblem, Instances, get_action_sets, isolate_modes
from gameopt.tensors import ArrayLike, make_probe_weights
from gameopt.wrapped_game import WrappedGame

_MAX_ROUNDINGS = 3


@isolate_modes
@torch.no_grad()
def classify(
    game: Game, x: ArrayLike, *, context: ArrayLike | None = None, tol: float | None = None
) -> Classification:
    """Test the first- and second-order Nash and Stackelberg conditions at `x`.

    Args:
        game: A game with costs. If it has no leader, player 0 is taken as the leader.
        x, context: Points `(..., dim)` and their contexts `(..., context_dim)`.
        tol: Relative tolerance for stationarity and for zero eigenvalues; by default 3e-6 in
            float64 and 4e-3 in float32.

    Raises:
        ValueError: `game` has no twice differentiable costs, or `tol` is negative.
    """
    instances = Instances.from_arguments(game, context, x)
    game, points = instances.prepare_at_points(), instances.x.detach()
    if not game.has_costs:
        raise ValueError("classify needs every player's cost, as Game.from_costs gives them")
    if game.has_constraint_functions:
        raise ValueError(
            "classify takes only constraints that are sets: judge the point with "
            "solve(game, x0=x, max_steps=0, throw=False)"
        )
    tol = _resolve_tol(tol, points)
    is_optimal = _certify_leader(game, points, tol)
    leader, game = game.leader or 0, game.game if isinstance(game, WrappedGame) else game

    def differentiate(point: Tensor) -> CostDerivatives:
        with DecomposedNormalization():
            derivatives = CostDerivatives.from_game(game, point)
        derivatives.check_twice_differentiable()
        return derivatives

    with select_differentiable_kernels(points.device):
        verdict = _Classifier(differentiate, leader, tol, game).classify_points(points)
    stackelberg, degenerate = verdict.stackelberg | is_optimal, verdict.degenerate & ~is_optimal
    verdict = attrs.evolve(verdict, stackelberg=stackelberg, degenerate=degenerate)
    return _map_fields(instances.unflatten, verdict)


def _certify_leader(game: Game, x: Tensor, tol: float) -> Tensor:
    """Return where a game with its own Stackelberg form certifies `x` as the leader's optimum.

    The follower may be indifferent there, so that derivatives decide nothing.
    """
    if game.leader is None and type(game).led_by is not Game.led_by:
        game = game.led_by(0)
    if game.leader is None or isinstance(game, WrappedGame) or not (judged := game.judge(x, tol)):
        return x.new_zeros(len(x), dtype=torch.bool)
    is_global = (judged.optimality == OPTIMALITY_CODE[Optimality.GLOBAL]) & ~judged.is_improvable
    return torch.from_numpy(is_global).to(x.device) & (game.residual(x) <= tol)


@torch.no_grad()
def classify_parameters(
    differentiate: Callable[[Tensor], CostDerivatives],
    x: Tensor,
    leader: int | None,
    *,
    tol: float | None = None,
) -> Classification:
    """Classify the unconstrained `x`, `(1, dim)`, from Hessian-vector products alone."""
    classifier = _Classifier(differentiate, leader or 0, _resolve_tol(tol, x), None)
    return _map_fields(lambda field: field[0], classifier.classify_points(x))


@attrs.frozen
class _Classifier:
    differentiate: Callable[[Tensor], CostDerivatives]
    """Each call may invalidate the previous result."""
    leader: int
    tol: float
    game: Game | None

    def classify_points(self, x: Tensor) -> Classification:
        """Classify `x`, or else `x` with its negligible entries rounded to zero.

        Zero has no relative error, so only the costs there can tell it from a small unit.
        """
        result, is_negligible = self._analyze_points(x)
        for _ in range(_MAX_ROUNDINGS):
            if not (is_negligible := is_negligible & _is_neither(result)).any():
                break
            x = x.masked_fill(is_negligible, 0)
            rounded, is_negligible = self._analyze_points(x)
            result = select_by_mask(_is_neither(result) & ~_is_neither(rounded), rounded, result)
        return result

    def _analyze_points(self, x: Tensor) -> tuple[Classification, Tensor]:
        """Return the result, and a mask of the entries that may be inexact zeros."""
        game, leader, tol = self.game, self.leader, self.tol
        joint_set = Reals(x.shape[-1]) if game is None else game.feasible_set
        radius = joint_set.get_radius(x)
        derivatives, models = self._build_models(x, joint_set)
        sets = [m.feasible_set for m in models] if game is None else get_action_sets(game)
        own = [self._check_player(x, player, model) for player, model in enumerate(models)]
        leading = None
        if sets and len(sets) > 1:
            models = [attrs.evolve(m, feasible_set=s) for m, s in zip(models, sets, strict=True)]
            if game is None or all(isinstance(part, Reals) for part in sets):
                response = ResponseLinearization(derivatives, leader)
                leading = check_unconstrained_leader(response, models, own, tol)
            else:
                leading = check_constrained_leader(game, leader, models, tol)
        is_inexact = [c.is_near[:, None] & ~c.is_resolved for c in own]
        is_near = [c.is_near for c in own]
        if leading is not None:
            is_inexact[leader] |= leading.is_near[:, None] & ~leading.is_resolved
            is_near[leader] = is_near[leader] | leading.is_near
        is_small = (x != 0) & (x.abs() <= tol * radius) & cat_blocks(is_inexact)
        return make_classification(own, leader, leading), is_small & torch.stack(is_near).all(0)[
            :, None
        ]

    def _build_models(
        self, x: Tensor, joint_set: ConstraintSet
    ) -> tuple[CostDerivatives, list[QuadraticModel]]:
        """Return the derivatives at `x`, and each player's model without its constraints."""
        radius, tol = joint_set.get_radius(x), max(self.tol, torch.finfo(x.dtype).eps)
        offset = compute_accuracy(x.abs(), radius, tol) * make_probe_weights(x.shape[-1]).to(x)
        derivatives = self.differentiate(joint_set.nearest(x + offset))
        players = derivatives.players
        gradients = derivatives.get_own_gradients(players)
        nearby = [
            estimate_curvatures(precompute_matrix(derivatives.make_hessian(k, k, k), g), g)
            for k, g in enumerate(gradients)
        ]
        derivatives, models = self.differentiate(x), []
        for k, action in enumerate(x.split([g.shape[-1] for g in gradients], -1)):
            hessian = precompute_matrix(derivatives.make_hessian(k, k, k), action)
            curvatures = estimate_curvatures(hessian, action)
            # A curvature that changes within the accuracy of x could as well be zero.
            floor = (nearby[k] - curvatures).abs().nan_to_num(0, 0) / tol
            jacobian = derivatives.make_jacobian(k, players)
            terms, slopes = (estimate_row_norms(jacobian, weights) for weights in (x, radius))
            gradient, space = derivatives.get_gradient(k), Reals(action.shape[-1])
            models.append(
                QuadraticModel(space, action, gradient, hessian, curvatures, floor, terms, slopes)
            )
        return derivatives, models

    def _check_player(self, x: Tensor, player: int, model: QuadraticModel) -> Conditions:
        if self.game is None:
            return model.check_conditions(self.tol)
        problem = BestResponseProblem.from_game(self.game, x, player)
        own = slice(None)
        if problem.dim > model.x.shape[-1]:  # Shared constraints need the joint coordinates.
            own, hessian = problem.own, model.hessian
            padding = own.start, problem.dim - own.stop
            fields: dict[str, Any] = {
                name: pad(value, padding)
                for name, value in attrs.asdict(model, recurse=False).items()
                if isinstance(value, Tensor)
            }
            fields |= {"x": x, "hessian": lambda v: pad(hessian(v[..., own]), padding)}
            model = attrs.evolve(model, **fields)
        model = attrs.evolve(model, feasible_set=problem.feasible_set)
        conditions = model.check_conditions(self.tol)
        return attrs.evolve(conditions, is_resolved=conditions.is_resolved[:, own])


def _is_neither(result: Classification) -> Tensor:
    return ~(result.nash | result.stackelberg | result.degenerate)[:, None]


def _map_fields(function: Callable[[Tensor], Tensor], result: Classification) -> Classification:
    return Classification(*map(function, attrs.astuple(result, recurse=False)))


def _resolve_tol(tol: float | None, like: Tensor) -> float:
    if tol is not None and not tol >= 0:
        raise ValueError(f"tol must be at least 0, got {tol}")
    return torch.finfo(like.dtype).eps ** 0.35 if tol is None else tol
