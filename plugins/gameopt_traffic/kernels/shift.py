"""Flow shifts between known paths, until both sides of each detour cost the same."""

import numpy as np

from gameopt.compilation import Floats, kernel, should_stop
from gameopt_traffic.kernels.conjugate import take_newton_cg_step
from gameopt_traffic.kernels.costs import COST, FLOW, RADIUS, SLOPE, linearize_curve
from gameopt_traffic.kernels.detours import Detours, compare_sides, get_side_flow, transfer_flow
from gameopt_traffic.kernels.primitives import inlined
from gameopt_traffic.kernels.routes import Records

_CYCLES, _SWEEPS = 3, 4


@kernel
def shift_flows(
    detours: Detours, paths: Records, curves: Floats, flow: Floats, tol: float, iterations: int
) -> Floats:
    """Reduce each detour's cost gap below `tol` by updating `paths`; return the new link flows.

    A cycle balances every detour in turn, then repeats those that moved. Between cycles, a Newton
    step of `iterations` conjugate-gradient iterations moves all detours together.
    """
    tangents = np.empty((len(flow), 4))
    for link in range(len(flow)):
        tangents[link, FLOW] = flow[link]
        linearize_curve(curves, tangents, link, tol)
    count = len(detours.first_choice) - 1
    moved, work = np.empty(count, np.uint32), np.zeros(1)
    for cycle in range(_CYCLES):
        if cycle and iterations:
            take_newton_cg_step(detours, paths, curves, tangents, tol, iterations)
        moved_count = 0
        for sweep in range(_SWEEPS):
            if should_stop(work, 20.0 * detours.first_link[2 * count]):
                return tangents[:, FLOW].copy()
            for index in range(moved_count if sweep else count):
                detour = moved[index] if sweep else np.uint32(index)
                if _balance_detour(detours, detour, paths, curves, tangents, tol) and not sweep:
                    moved[moved_count] = detour
                    moved_count += 1
        if not moved_count:
            break
    return tangents[:, FLOW].copy()


@inlined
def _balance_detour(
    detours: Detours, detour: int, paths: Records, curves: Floats, tangents: Floats, tol: float
) -> bool:
    """Take a Newton step towards the cheaper side, and return whether any flow moved."""
    gap, slope = compare_sides(detours, detour, tangents)
    if not abs(gap) > tol:
        return False
    source, direction, gap = int(gap < 0), np.sign(gap), abs(gap)
    amount = change = get_side_flow(detours, detour, paths, source, gap / slope)
    if amount == 0:
        return False
    middle = detours.first_link[2 * detour + 1]
    for _ in range(1000):
        remaining = direction * detours.offsets[detour]
        for index in range(detours.first_link[2 * detour], detours.first_link[2 * detour + 2]):
            link, sign = detours.links[index], direction if index < middle else -direction
            tangents[link, FLOW] -= sign * change
            tangents[link, COST] -= sign * change * tangents[link, SLOPE]
            tangents[link, RADIUS] -= abs(change)
            if tangents[link, RADIUS] < 0:
                linearize_curve(curves, tangents, link, tol)
            remaining += sign * tangents[link, COST]
        if remaining > -0.5 * gap - tol:
            break
        amount, change = amount / 2, -amount / 2  # A steep curve made it overshoot.
    transfer_flow(detours, detour, paths, source, amount)
    return True
