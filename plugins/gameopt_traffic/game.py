"""The traffic game: an assignment problem with constructors, gradients and reports."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from torch import Tensor, nn
lazy from matplotlib.figure import Figure

from gameopt import Solution
from gameopt.batch import BatchedFunction, Data
from gameopt.gradients import Sensitivity
from gameopt.tensors import as_tensor
from gameopt_traffic.checks import check_range
from gameopt_traffic.classes import UserClass, merge_classes
from gameopt_traffic.contexts import with_contexts
from gameopt_traffic.delays import BPR, Learned
from gameopt_traffic.flow_set import FlowSet
from gameopt_traffic.limited_problem import (
    compute_limited_regret,
    compute_limited_residual,
    find_multipliers,
)
from gameopt_traffic.limited_set import LimitedFlowSet
from gameopt_traffic.network import Network
from gameopt_traffic.pairs import Pairs
from gameopt_traffic.problem import AssignmentProblem
lazy from gameopt_traffic.analysis import summarize_solution
lazy from gameopt_traffic.flow_map import plot_solution
lazy from gameopt_traffic.sensitivity import compute_sensitivity
lazy from gameopt_traffic.writers import write_flows


@attrs.frozen(eq=False, repr=False)
class TrafficGame(AssignmentProblem):
    """The link flows at which no driver has a cheaper path (Wardrop 1952). Build it with `of`."""

    @classmethod
    def of(
        cls,
        network: Network,
        origins: Any,
        destinations: Any,
        demand: Data,
        *,
        toll_weight: float = 0.0,
        distance_weight: float = 0.0,
    ) -> TrafficGame:
        """Build the game of `demand[k]` trips from `origins[k]` to `destinations[k]` on `network`.

        Args:
            origins, destinations: Node ids, of shape `(pairs,)`.
            demand: Shape `(..., pairs)`, or a function of the context.
            toll_weight, distance_weight: The cost per unit of `network.toll` and `network.length`.

        Raises:
            ValueError: A node is unknown, or a demand or weight is negative or not finite.
        """
        check_range("toll_weight", as_tensor(toll_weight))
        flows = FlowSet(Pairs(network, origins, destinations), demand).validate()
        return cls._from_flows(flows, toll_weight, distance_weight)

    @classmethod
    def from_classes(
        cls, network: Network, classes: Sequence[UserClass], *, distance_weight: float = 0.0
    ) -> TrafficGame:
        """Build the game of several `classes`. Its flows are in passenger-car equivalents.

        A class's link cost is the time plus `network.toll` / its `value_of_time`. The pairs, and so
        `demand`, are those of each class in turn.

        Raises:
            ValueError: As in `of`, or two classes have one name, or a banned link is unknown.
        """
        return cls._from_flows(merge_classes(network, classes), 0.0, distance_weight)

    @classmethod
    def _from_flows(cls, flows: FlowSet, toll_weight: float, distance_weight: float) -> TrafficGame:
        check_range("distance_weight", as_tensor(distance_weight))
        network = flows.network
        fixed = toll_weight * network.toll + distance_weight * network.length
        nominal = network.free_flow_time, network.capacity
        return cls(flows, *nominal, fixed, np.zeros(len(network)), BPR(network.b, network.power))

    @classmethod
    def from_model(cls, flows: FlowSet, model: nn.Module, context_dim: int) -> TrafficGame:
        """Build the game of costs `model(x, d)` and, if defined, `model.demand(d, pairs, base)`."""
        if callable(demand := getattr(model, "demand", None)):
            function = BatchedFunction(functools.partial(_predict_demand, flows, demand))
            flows = attrs.evolve(flows, demand=function)
        network, zeros = flows.network, np.zeros(flows.dim)
        nominal = network.free_flow_time, network.capacity
        return cls(flows, *nominal, zeros, zeros, Learned(model), context_dim)

    def residual(self, x: Tensor) -> Tensor:
        if isinstance(self.flows, LimitedFlowSet):
            return compute_limited_residual(self, self.flows, x)
        return super().residual(x)

    def regret(self, x: Tensor) -> Tensor:
        if isinstance(self.flows, LimitedFlowSet):
            return compute_limited_regret(self, self.flows, x)
        return super().regret(x)

    def multipliers(self, x: Tensor) -> Tensor:
        return find_multipliers(self, x)

    def sensitivity(self, x: Tensor, state: Any) -> Sensitivity:
        return compute_sensitivity(self, x, state)

    def contextual(self) -> TrafficGame:
        return self if self.context_dim else with_contexts(self, "smooth")

    def summary(self, solution: Solution) -> dict[str, float]:
        return summarize_solution(solution)

    def write(self, solution: Solution, path: Path) -> None:
        write_flows(solution, path)

    def plot(self, solution: Solution) -> Figure:
        return plot_solution(solution)


def _predict_demand(flows: FlowSet, demand: Callable[..., Tensor], d: Tensor) -> Tensor:
    return demand(d, flows.pairs, flows.at(d).demand.to(d))
