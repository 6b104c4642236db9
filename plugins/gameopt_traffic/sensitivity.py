"""Derivatives of equilibrium flows in link costs and demand.

The columns of Z span the detours between used paths, and D holds the slopes of the link costs. Used
paths keep equal costs, so a change dt of the costs moves the flows by dx = -Z (Z'DZ)^+ Z' dt.
Under flow limits, dt includes the change of prices that keeps the binding flows fixed.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt import Solution, linear
from gameopt.compilation import Floats
from gameopt.gradients import Sensitivity
from gameopt.tensors import from_numpy, get_default_tol, to_numpy
from gameopt.threads import run_in_parallel
from gameopt_traffic.approximation import LinearizedCosts
from gameopt_traffic.assignment import Assignment
from gameopt_traffic.binding_limits import BindingLimits
from gameopt_traffic.class_gradients import split_flow_change
from gameopt_traffic.kernels.detours import find_detours
from gameopt_traffic.kernels.echelon import EchelonBasis
from gameopt_traffic.kernels.response import Factors, apply_inverse, factorize, find_basis
from gameopt_traffic.kernels.routes import average_paths, get_pair_rows, get_shares, sum_link_flows
from gameopt_traffic.limit_prices import PricedAssignment, estimate_slopes
from gameopt_traffic.limited_problem import add_prices, scatter_prices
from gameopt_traffic.limited_set import LimitedFlowSet
from gameopt_traffic.problem import AssignmentProblem
from gameopt_traffic.rows import map_rows
from gameopt_traffic.solver import PathSolver

_MAX_FACTORIZATION_COST = 10**10
"""The bound on detours times rank squared above which an instance uses conjugate gradients."""


@attrs.frozen(eq=False, slots=False)
class FlowResponse:
    """The derivative of a batch of equilibria in the link costs. Build it with `of`.

    Its maps record no gradient. Non-unique flows, as on detours of constant cost, are held fixed.
    `game` has no flow limits: their `prices`, `(batch, links)`, are included in its tolls.
    """

    game: AssignmentProblem
    x: Tensor
    assignment: Assignment
    prices: Tensor

    @classmethod
    def of(cls, solution: Solution) -> FlowResponse:
        """Build the derivative at `solution`; raise `ValueError` unless it is of a traffic game."""
        game = AssignmentProblem.require(solution.game)
        return cls.at(game, solution.x.reshape(-1, game.dim), solution.state, solution.multipliers)

    @classmethod
    def at(
        cls, game: AssignmentProblem, x: Tensor, state: Any, multipliers: Tensor | None = None
    ) -> FlowResponse:
        """Build the derivative at `x`, solving again unless `state` holds the paths."""
        if isinstance(state, PricedAssignment):
            prices = from_numpy(state.prices, x)
        else:
            multipliers = game.multipliers(x) if multipliers is None else multipliers
            prices = scatter_prices(game, multipliers)
        game, solver = add_prices(game.detach(), prices), PathSolver()
        if not isinstance(state, Assignment):
            with torch.no_grad():
                start = solver.init(game, x)
                state, _ = solver.advance(game, start, get_default_tol(x.dtype), solver.max_steps)
        return cls(game, x.detach(), state, prices)

    def __call__(self, change: Tensor) -> Tensor:
        """Map a change of link costs to the change of flows, both `(..., batch, links)`."""
        return -self.binding.multiply(self.binding.offset_costs(change))

    def project(self, change: Tensor) -> Tensor:
        """Project a change of flows `(..., batch, links)` onto the span of Z."""
        return self._unit_binding.multiply(self._unit_binding.offset_costs(change))

    @functools.cached_property
    def binding(self) -> BindingLimits:
        return self._bind_limits(self._slope_factors, self._weights)

    @functools.cached_property
    def _unit_binding(self) -> BindingLimits:
        factors = Factors.join([factors for factors, _ in self._bases])
        return self._bind_limits(factors, np.ones(self.x.shape))

    def _bind_limits(self, factors: Factors, weights: Floats) -> BindingLimits:
        bases = [basis for _, basis in self._bases]
        multiply = functools.partial(_multiply_by_inverse, factors, bases, weights)
        binding_weights = torch.from_numpy(weights).to(self.x.device) * (self.prices > 0)
        return BindingLimits.factorize(multiply, binding_weights)

    @functools.cached_property
    def _weights(self) -> Floats:
        """Return D, raised on the binding links so that no detour through one has a slope of 0."""
        tangent, flow = self.tangent, to_numpy(self.x)
        if not (is_binding := to_numpy(self.prices) > 0).any():
            return tangent.slopes
        penalties = estimate_slopes(self.game.flows, flow, tangent.cost, flow)
        return tangent.slopes + np.where(is_binding, penalties, 0)

    @property
    def slopes(self) -> Tensor:
        """Return D, `(batch, links)`."""
        return from_numpy(self.tangent.slopes, self.x)

    @functools.cached_property
    def tangent(self) -> LinearizedCosts:
        self.game.check_slopes(self.x)
        with torch.no_grad():
            costs = self.game.make_cost_function()
        return LinearizedCosts.from_function(costs, self.x)

    def load(self, demand: Tensor) -> Tensor:
        """Return the link flows of `demand`, `(batch, pairs)`, under the current path shares."""
        amounts, trips, shares = to_numpy(demand), self.game.pairs.kernel_data[1], self._shares

        def load_row(row: int) -> Floats:
            routes = self.assignment.routes[row]
            flow = shares[row] * amounts[row, get_pair_rows(routes, trips)]
            return sum_link_flows(routes.with_flows(flow), self.game.dim)

        flows = from_numpy(np.array(self._map(load_row)), self.x)
        return self.binding.reroute_flows(flows) if self.prices.any() else flows

    def average_paths(self, values: Tensor) -> Tensor:
        """Apply the transpose of `load`: average the path sums of link `values` for each pair."""
        values = self.binding.offset_costs(values) if self.prices.any() else values
        amounts, trips, shares = to_numpy(values), self.game.pairs.kernel_data[1], self._shares
        routes = self.assignment.routes
        means = self._map(lambda row: average_paths(routes[row], trips, shares[row], amounts[row]))
        return from_numpy(np.array(means), self.x)

    @functools.cached_property
    def _shares(self) -> list[Floats]:
        return list(map(get_shares, self.assignment.routes, self.tangent.cost, strict=True))

    @functools.cached_property
    def _bases(self) -> list[tuple[Factors, EchelonBasis | None]]:
        """Return each instance's basis of Z; its factors are empty if it has an echelon basis."""
        links, slopes = self.game.dim, self._weights

        def find_row_basis(row: int) -> tuple[Factors, EchelonBasis | None]:
            detours = find_detours(self.assignment.routes[row], links, True)
            count = len(detours.first_choice) - 1
            if count * min(count, links) ** 2 <= _MAX_FACTORIZATION_COST:
                return find_basis(detours, links), None
            empty = find_basis(detours, links, among=np.zeros(count, bool))
            return empty, EchelonBasis.from_detours(detours, slopes[row])

        return self._map(find_row_basis)

    @functools.cached_property
    def _slope_factors(self) -> Factors:
        bases, slopes = self._bases, self._weights

        def factorize_row(row: int) -> Factors:
            sizes, first_link, links, _ = bases[row][0]
            return factorize(first_link, links, np.arange(sizes[0, 0]), slopes[row], 1e-13)

        return Factors.join(self._map(factorize_row))

    def _map[Result](self, compute: Callable[[int], Result]) -> list[Result]:
        return map_rows(compute, range(len(self.x)), grain=16)


def _multiply_by_inverse(
    factors: Factors, bases: list[EchelonBasis | None], weights: Floats, vectors: Tensor
) -> Tensor:
    """Return Z (Z'WZ)^+ Z' times `vectors`, which broadcast to `(..., batch, links)`."""
    shape = torch.broadcast_shapes(vectors.shape, weights.shape)
    rows = to_numpy(vectors.expand(shape)).reshape(-1, *weights.shape)
    products = np.zeros_like(rows)
    run_in_parallel(lambda *span: apply_inverse(*span, factors, rows, products), len(weights), 16)
    for row, basis in enumerate(bases):
        if basis is not None:
            for vector, product in zip(rows[:, row], products[:, row], strict=True):
                product[:] = basis.apply_inverse(weights[row], vector)
    return from_numpy(products.reshape(shape), vectors)


def compute_sensitivity(game: AssignmentProblem, x: Tensor, state: Any) -> Sensitivity:
    """Build the gradient rules, which reach the data through the link costs and the demand.

    The gradient in the flows that `implicit` takes may be followed by that in the links' prices.
    """
    response, cost = FlowResponse.at(game, x, state), game.operator(x)
    # The tangent is evaluated now, since the data or a delay's variables may change later.
    tangent, flows, loads = response.tangent, game.flows, game.flows.loads
    weights = None if flows.values_of_time is None else 1 / flows.values_of_time
    optional = {"loads": loads, "weights": weights, "penalties": flows.turn_penalties}
    optional |= {"limits": flows.stack_limits()} if isinstance(flows, LimitedFlowSet) else {}
    tracked = {name: t for name, t in optional.items() if t is not None and t.requires_grad}
    trips, turn_count = flows.pairs.kernel_data[1], len(game.network.turns[2])

    def append_others(by_cost: Tensor, by_flow: Callable[[], Tensor]) -> Tensor:
        parts = {"loads": response.average_paths(by_flow())} if "loads" in tracked else {}
        if "limits" in tracked:
            parts["limits"] = response.binding.solve(response.binding.multiply(by_flow()))
        if tracked.keys() & {"weights", "penalties"}:
            rows = zip(response.assignment.routes, to_numpy(by_cost), strict=True)
            by_arc = np.array([split_flow_change(routes, trips, row) for routes, row in rows])
            by_link, by_turn = np.split(by_arc, [game.dim], -1)
            parts["weights"] = from_numpy(by_link @ game.network.toll, x)
            parts["penalties"] = from_numpy(by_turn[..., :turn_count].sum(1), x)
        return torch.cat([by_cost, *(parts[name] for name in tracked)], -1)

    def implicit(gradient: Tensor) -> Tensor:
        gradient, by_price = gradient[:, : game.dim], gradient[:, game.dim :]
        by_cost = response(gradient)
        if by_price.any():
            by_cost -= response.binding.multiply(response.binding.solve(by_price))
        if not tangent.coupled.any():
            return append_others(by_cost, lambda: gradient + response.slopes * by_cost)

        # `response` covers the Jacobian's diagonal; the off-diagonal part is iterated.
        def system(u: Tensor) -> Tensor:
            return u - response(tangent.transposed(u) - response.slopes * u)

        by_cost = linear.solve(system, by_cost).get_or_raise("the implicit gradient")
        return append_others(by_cost, lambda: gradient + tangent.transposed(by_cost))

    def jacobian_free(gradient: Tensor) -> Tensor:
        free = response.project(gradient)
        step = ((x * x).sum(-1) / (x * cost).abs().sum(-1)).nan_to_num(1, 1).unsqueeze(-1)
        return append_others(-step * free, lambda: gradient - free)

    tracked |= {"loads": loads.expand(len(x), len(game.pairs))} if "loads" in tracked else {}
    inputs = torch.cat([cost, *(tensor.expand(len(x), -1) for tensor in tracked.values())], -1)
    return Sensitivity(inputs, implicit, jacobian_free)
