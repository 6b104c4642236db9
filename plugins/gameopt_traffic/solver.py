"""The path solver."""

from typing import cast

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gameopt import Game, Solver
from gameopt.batch import replace_rows, take_rows
from gameopt.compilation import Floats
from gameopt.gradients import attach
from gameopt.openmp import get_thread_count
from gameopt.tensors import from_numpy
from gameopt.threads import is_stop_requested
from gameopt_traffic.approximation import solve_by_linearization
from gameopt_traffic.assignment import Assignment, solve_power_curves
from gameopt_traffic.curves import PowerCurves
from gameopt_traffic.delay_domain import extend_costs, find_flow_limits
from gameopt_traffic.delays import LinkFunction
from gameopt_traffic.kernels.rounds import MAX_STALL
from gameopt_traffic.limit_prices import PricedAssignment, update_prices
from gameopt_traffic.limited_set import LimitedFlowSet, remove_limits
from gameopt_traffic.problem import AssignmentProblem

_CHUNK_BYTES, _CHUNK_INSTANCES = 2**26, 1024


@attrs.frozen
class PathSolver(Solver[Assignment]):
    """Gradient projection over paths (Jayakrishnan et al. 1994), for traffic games.

    A step adds each pair's shortest path and equilibrates the known paths. The state is a set of
    paths, so the solver uses `warm_start` and ignores `x0`.
    """

    solves = ()
    differentiable = False
    max_steps = 1000
    patience = MAX_STALL
    advice = (
        "raise max_steps or tol, and check that the delay function is finite, non-negative and "
        "non-decreasing up to the flows that the demand needs, that every pair has a path of "
        "finite cost and that no cycle has a negative one"
    )

    def refusal(self, game: Game) -> str | None:
        return None if isinstance(game, AssignmentProblem) else "it solves traffic games only"

    def needs_feasible_start(self, game: Game) -> bool:
        # Testing flow limits for feasibility costs a solve, so only failed instances are tested.
        return not isinstance(game.feasible_set, LimitedFlowSet)

    def init(self, game: Game, x: Tensor) -> Assignment:
        return _add_limits(game, x, Assignment.empty(AssignmentProblem.require(game).pairs, len(x)))

    def resume(self, game: Game, x: Tensor, state: Assignment) -> Assignment:
        if state.fingerprint != AssignmentProblem.require(game).pairs.fingerprint:
            return self.init(game, x)
        paths = state.fingerprint, state.routes, state.flow, np.ones(len(x)), np.zeros(len(x))
        return _add_limits(game, x, Assignment(*paths), getattr(state, "prices", 0.0))

    def step(self, game: Game, state: Assignment) -> Assignment:
        return self.advance(game, state, 0.0, 1)[0]

    def advance(
        self, game: Game, state: Assignment, tol: float, budget: int
    ) -> tuple[Assignment, NDArray[np.int64]]:
        game = AssignmentProblem.require(game)
        if (has_limits := isinstance(state, PricedAssignment)) and game.delay.is_builtin:
            game = game.to(torch.zeros((), dtype=torch.float64))  # Penalties amplify rounding.
        flows, costs = remove_limits(game.feasible_set), game.make_cost_function()
        if isinstance(costs, PowerCurves) and not has_limits:
            return solve_power_curves(flows, costs, state, tol, budget)

        def equilibrate(costs: LinkFunction) -> tuple[Assignment, NDArray[np.int64]]:
            if isinstance(state, PricedAssignment):
                return update_prices(flows, costs, game.tolls, state, tol, budget)
            return solve_by_linearization(flows, costs, game.tolls, state, tol, budget)

        result, rounds = equilibrate(costs)
        flow = self.point(game, result)
        is_invalid, limits = game.find_invalid_links(flow), torch.full_like(flow, torch.inf)
        # Solve again with the delay restricted to its valid flows, until no new limit is exceeded.
        while (is_invalid & (flow <= limits)).any() and not is_stop_requested():
            times, max_flow = game.make_time_function(), game.flows.loads.sum(-1, keepdim=True)
            found = find_flow_limits(times, torch.where(is_invalid, flow, max_flow))
            if not (found < limits).any():
                break
            limits = limits.minimum(found)
            result, rounds = equilibrate(extend_costs(costs, times, limits))
            is_invalid = game.find_invalid_links(flow := self.point(game, result))
        has_failed = (is_invalid | (flow > limits)).any(-1).numpy(force=True)
        has_failed &= (result.gap <= tol) | (not has_limits)  # Prices may still move the flows.
        return attrs.evolve(result, gap=np.where(has_failed, np.nan, result.gap)), rounds

    def point(self, game: Game, state: Assignment) -> Tensor:
        return from_numpy(state.flow.copy(), AssignmentProblem.require(game).tolls)

    def residual(self, game: Game, state: Assignment) -> Tensor:
        return from_numpy(state.gap, AssignmentProblem.require(game).tolls)

    def extract_solution(self, game: Game, state: Assignment) -> tuple[Tensor, Tensor] | None:
        if not isinstance(state, PricedAssignment):
            return None
        x, flows = self.point(game, state), cast(LimitedFlowSet, game.feasible_set)
        joint = torch.cat([x, from_numpy(state.prices, x)], -1)
        # One failed instance in the graph would spread NaN to the data that the instances share.
        if torch.is_grad_enabled() and len(rows := np.flatnonzero(state.gap < np.inf)):
            rule = game.select(rows).sensitivity(x[rows], take_rows(state, rows))
            joint = replace_rows(joint, rows, attach(joint[rows], rule.taped, rule.implicit))
        x, prices = joint.chunk(2, -1)
        return x.clone(), prices[:, flows.limited_links]

    def chunk_size(self, game: Game) -> int:
        pairs = AssignmentProblem.require(game).pairs
        graph, trips = pairs.kernel_data
        steps = min(len(trips.origin) * len(graph.first_up), 10 * len(pairs))
        instance_bytes = 8 * steps + 32 * len(pairs) + 100 * game.dim
        return max(4 * get_thread_count(), min(_CHUNK_INSTANCES, _CHUNK_BYTES // instance_bytes))


def _add_limits(game: Game, x: Tensor, state: Assignment, prices: Floats | float = 0) -> Assignment:
    """Return `state` with the flow limits of `game`, if any, and failed where they are invalid."""
    if not isinstance(flows := game.feasible_set, LimitedFlowSet):
        return state
    state = attrs.evolve(state, gap=np.where(flows.is_invalid(x).numpy(force=True), np.nan, 1.0))
    return PricedAssignment.from_assignment(state, flows.get_limit_rows(len(x)), prices)
