"""The time spent in turn penalties at given link flows."""

import numpy as np
import torch
from scipy.sparse.linalg import lsmr
from torch import Tensor

from gameopt.compilation import Floats
from gameopt.tensors import from_numpy, to_numpy
from gameopt_traffic.flow_set import FlowSet
from gameopt_traffic.kernels.detours import find_costed_detours, to_matrix
from gameopt_traffic.kernels.routes import (
    average_paths,
    get_pair_rows,
    get_shares,
    sum_link_flows,
    sum_offsets,
)
from gameopt_traffic.pair_gaps import match_flows


def compute_turn_time(flows: FlowSet, x: Tensor, cost: Tensor) -> Tensor:
    """Return the total penalty, `(...)`, of the paths of least fixed cost that add up to `x`.

    Those are the paths of an equilibrium. `cost` is a guess of the link costs that make `x` one.
    """
    shape = torch.broadcast_shapes(x.shape[:-1], cost.shape[:-1], flows.batch_shape)
    x, loads = x.expand(*shape, -1), flows.loads.to(x).expand(*shape, len(flows.pairs))
    costs = np.broadcast_to(flows.mask_closed(to_numpy(cost)), x.shape)
    rows = [_linearize(flows, x[row], loads[row], costs[row]) for row in np.ndindex(shape)]
    return torch.stack(rows).reshape(shape) if rows else x.new_zeros(shape)


def _linearize(flows: FlowSet, x: Tensor, loads: Tensor, cost: Floats) -> Tensor:
    """Return one instance's total as a linear function, which is exact on the same paths."""
    (graph, trips), links, penalties = flows.kernel_data, flows.dim, flows.get_turn_penalties()
    routes = match_flows(graph, trips, to_numpy(loads), to_numpy(x), cost)
    path_times = sum_offsets(routes, flows.drop_class_tolls().kernel_data[1])
    detours = find_costed_detours(routes, links, True, path_times)
    # Link values whose sum on each detour is its difference in penalties.
    by_link = lsmr(to_matrix(detours, links).T, detours.offsets, atol=1e-14, btol=1e-14)[0]
    shares = get_shares(routes, cost)
    by_pair = np.bincount(get_pair_rows(routes, trips), shares * path_times, len(loads))
    by_pair -= average_paths(routes, trips, shares, by_link)
    by_turn = from_numpy(sum_link_flows(routes, links + len(penalties))[links:], x)
    penalties = penalties.to(x).nan_to_num(posinf=0)
    total = from_numpy(by_link, x) @ x + from_numpy(by_pair, x) @ loads
    return total + by_turn @ (penalties - penalties.detach())
