"""The shares of maximum entropy that give an equilibrium's link flows (Bar-Gera 2006).

They divide a pair's demand among its paths in proportion to the product of one weight for each
link. The log-weights minimise the dual function, whose gradient is the error of the link flows.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from gameopt.compilation import Floats
from gameopt_traffic.choices import Choices

_TOLERANCE = 1e-12  # On each link's relative flow error.
_MAX_ITERATIONS = 300
_MIN_DAMPING = 1e-14


def maximize_entropy(choices: Choices, symbol_flow: Floats, link_flow: Floats) -> Floats:
    """Return each alternative's share of its choice, by a damped Newton method on the dual.

    Args:
        choices: The choices.
        symbol_flow: The flow of each symbol outside of any choice.
        link_flow: The total flow that each link must have.

    Raises:
        RuntimeError: The iteration did not converge.
    """
    links = np.flatnonzero(choices.incidence.sum(0)[: len(link_flow)])
    incidence, owner = choices.incidence[:, links], choices.owner
    target, demand = link_flow[links] - symbol_flow[links], symbol_flow[choices.arc_count :]
    scale, damping = link_flow[links] + 1e-3 * link_flow.max(), 1e-2
    values, totals = choices.compute_log_sums(np.zeros(len(owner)))
    for _ in range(_MAX_ITERATIONS):
        log_shares = values - totals[owner]
        flow = choices.load_alternatives(shares := np.exp(log_shares), symbol_flow)
        gradient = flow @ incidence - target
        if (error := abs(gradient / scale).max(initial=0)) <= _TOLERANCE:
            # A share whose limit is 0 has decreased only until its flow was within the tolerance.
            shares[(flow < 100 * _TOLERANCE * link_flow.max()) & (shares < 1e-4)] = 0
            return shares / np.bincount(owner, shares)[owner]
        hessian = _compute_hessian(choices, incidence, shares, flow)
        while damping < np.inf:
            system = (hessian + sparse.diags_array(damping * scale)).tocsc()
            step = splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(-gradient)
            values, totals = choices.compute_log_sums(log_shares + incidence @ step)
            rounding = 1e-15 * (scale @ (1 + abs(step)))
            if demand @ totals - target @ step <= 0.1 * (gradient @ step) + rounding:
                break
            damping *= 30
        damping = max(damping / 10, _MIN_DAMPING)
    raise RuntimeError(
        f"the proportional split has a relative link flow error of {error:.1e} after "
        f"{_MAX_ITERATIONS} iterations: solve with a smaller tol"
    )


def _compute_hessian(
    choices: Choices, incidence: sparse.csr_array, shares: Floats, flow: Floats
) -> sparse.csr_array:
    """Return the sum over the choices of their flow times the covariance of their link counts."""
    average = sparse.csr_array((shares, (choices.owner, np.arange(len(shares)))))
    counts = term = incidence
    for _ in range(choices.depth - 1):
        term = choices.nesting @ (average @ term)
        counts = counts + term
    deviations = counts - (average @ counts)[choices.owner]
    return deviations.T @ (sparse.diags_array(flow) @ deviations)
