"""A Newton step over many detours at once, by conjugate gradients.

Coordinate steps converge slowly when two detours share a steep link and differ on flat ones.
"""

import numpy as np

from gameopt.compilation import Floats, kernel, should_stop
from gameopt_traffic.kernels import detours as sides
from gameopt_traffic.kernels.costs import COST, FLOW, evaluate_curve, linearize_curve
from gameopt_traffic.kernels.detours import Detours, add_to_sides, compare_sides
from gameopt_traffic.kernels.primitives import inlined
from gameopt_traffic.kernels.routes import Records
from gameopt_traffic.kernels.subspace import Subspace, build_subspace

_UPPER, _LOWER, _GAP, _WEIGHT, _DIRECTION, _AMOUNT = range(6)
"""Columns of the CG state. An amount moves from side 0 to side 1; weights precondition."""


@kernel
def take_newton_cg_step(
    detours: Detours, paths: Records, curves: Floats, tangents: Floats, tol: float, iterations: int
) -> None:
    """Move flow along detours with flow on both sides, and update `tangents`."""
    count = len(detours.first_choice) - 1
    bounds, distances = np.empty((count, 2)), np.empty(count)
    for detour in range(count):
        for side in range(2):
            bounds[detour, side] = sides.get_side_flow(detours, detour, paths, side, np.inf)
        distances[detour] = min(bounds[detour, 0], bounds[detour, 1])
    subspace = build_subspace(detours, distances, tangents)
    free, size, squares = subspace.detours, len(subspace.detours), 0.0
    state = np.zeros((size, 6))
    for row in range(size):
        state[row, _UPPER], state[row, _LOWER] = bounds[free[row], 0], -bounds[free[row], 1]
        state[row, _GAP], state[row, _WEIGHT] = compare_sides(detours, free[row], tangents)
        squares += state[row, _GAP] * state[row, _GAP]
    # Damp detours near a bound: reaching one restarts CG, which costs more in a longer run.
    damping = 50 * iterations * (np.sqrt(squares / size) + tol)
    for row in range(size):
        state[row, _WEIGHT] = 1 / (state[row, _WEIGHT] + damping / distances[free[row]])

    _run_cg(subspace, state, tol, iterations, np.zeros(2 * len(subspace.slopes)), np.zeros(1))
    scratch, removed = np.zeros(len(tangents)), np.zeros(len(tangents))
    for row in range(size):
        add_to_sides(detours.first_link, detours.links, free[row], state[row, _AMOUNT], removed)
    saved = 0.0
    for row in range(size):
        saved += state[row, _AMOUNT] * detours.offsets[free[row]]
    fraction = _find_step_size(curves, tangents, removed, saved)
    for row in range(size):
        amount = fraction * state[row, _AMOUNT]
        moved = sides.transfer_flow(detours, free[row], paths, int(amount < 0), abs(amount))
        add_to_sides(detours.first_link, detours.links, free[row], np.sign(amount) * moved, scratch)
    for link in range(len(tangents)):
        if scratch[link] != 0:
            tangents[link, FLOW] -= scratch[link]
            linearize_curve(curves, tangents, link, tol)


@inlined
def _run_cg(
    subspace: Subspace, state: Floats, tol: float, iterations: int, change: Floats, work: Floats
) -> None:
    """Compute the amounts in `state`. `change` is a zeroed buffer for both sides of each group."""
    _, first_entry, entries, slopes = subspace
    previous = np.inf
    for _ in range(iterations):
        size = max_gap = 0.0
        for row in range(len(state)):
            size += state[row, _GAP] * state[row, _GAP] * state[row, _WEIGHT]
            max_gap = max(max_gap, abs(state[row, _GAP]) * (state[row, _WEIGHT] > 0))
        if not max_gap > tol / 2 or should_stop(work, 100.0 * len(state)):
            return
        beta, descent, limit = size / previous, 0.0, np.inf
        for row in range(len(state)):
            direction = state[row, _WEIGHT] * state[row, _GAP] + beta * state[row, _DIRECTION]
            state[row, _DIRECTION] = direction
            if direction != 0:
                descent += direction * state[row, _GAP]
                bound = state[row, _UPPER + (direction < 0)]
                limit = min(limit, (bound - state[row, _AMOUNT]) / direction)
                for index in range(first_entry[row], first_entry[row + 1]):
                    change[entries[index]] += direction
        curvature = 0.0
        for group in range(len(slopes)):
            removed = change[2 * group] - change[2 * group + 1]
            change[2 * group] = removed * slopes[group]
            change[2 * group + 1] = -change[2 * group]
            curvature += removed * change[2 * group]
        length = min(descent / curvature, limit) if descent > 0 and limit < np.inf else 0.0
        for row in range(len(state)):
            total = 0.0
            for index in range(first_entry[row], first_entry[row + 1]):
                total += change[entries[index]]
            state[row, _GAP] -= length * total
            state[row, _AMOUNT] += length * state[row, _DIRECTION]
            if not state[row, _LOWER] < state[row, _AMOUNT] * (1 + 1e-9) < state[row, _UPPER]:
                state[row, _WEIGHT] = state[row, _DIRECTION] = 0.0
        for index in range(len(change)):
            change[index] = 0.0
        previous = size if 10 * length * curvature > descent > 0 else np.inf


@inlined
def _find_step_size(curves: Floats, tangents: Floats, removed: Floats, saved: float) -> float:
    """Return the fraction of the step that does not overshoot. It saves the fixed cost `saved`."""
    fraction = 1.0
    while fraction > 1e-3:
        before = after = saved
        for link in range(len(removed)):
            if removed[link] != 0:
                flow = tangents[link, FLOW] - fraction * removed[link]
                before += removed[link] * tangents[link, COST]
                after += removed[link] * evaluate_curve(curves, link, flow)[0]
        if after > -0.7 * before:
            return fraction
        fraction /= 2
    return 0.0
