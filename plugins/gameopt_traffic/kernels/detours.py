"""Detours: the links by which two paths of a pair differ.

Many pairs share a detour. It is stored once, identified by the difference of the paths' keys.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray
from scipy.sparse import csc_array

from gameopt.compilation import Floats, kernel
from gameopt_traffic.kernels.costs import COST, SLOPE
from gameopt_traffic.kernels.primitives import Indices, ensure_capacity, inlined
from gameopt_traffic.kernels.routes import Records, Routes, get_max_tree_size


class Detours(NamedTuple):
    """Detour k has the sides 2k and 2k + 1."""

    first_link: Indices  # Offset of each side in `links`.
    links: Indices
    first_choice: Indices  # Offset of each detour in `choices`.
    choices: Indices  # Two paths of one pair that use side 0 and side 1, `(count, 2)`.
    offsets: Floats  # The fixed cost of side 0 minus that of side 1, from class tolls and turns.


def to_matrix(detours: Detours, link_count: int) -> csc_array:
    """Return a column for each detour, with 1 on the links of side 0 and -1 on those of side 1."""
    lengths = np.diff(detours.first_link).astype(np.intp)
    signs = np.resize([1.0, -1.0], len(lengths)).repeat(lengths)
    entries = signs, detours.links[: len(signs)], detours.first_link[::2]
    return csc_array(entries, (link_count, len(lengths) // 2))


@inlined
def sum_sides(first_link: Indices, links: Indices, detour: int, values: Floats) -> float:
    """Return the sum of link `values` on side 0 minus that on side 1."""
    total = 0.0
    for index in range(first_link[2 * detour], first_link[2 * detour + 1]):
        total += values[links[index]]
    for index in range(first_link[2 * detour + 1], first_link[2 * detour + 2]):
        total -= values[links[index]]
    return total


@inlined
def add_to_sides(
    first_link: Indices, links: Indices, detour: int, amount: float, values: Floats
) -> None:
    """Add `amount` to the link `values` on side 0, and subtract it on side 1."""
    for index in range(first_link[2 * detour], first_link[2 * detour + 1]):
        values[links[index]] += amount
    for index in range(first_link[2 * detour + 1], first_link[2 * detour + 2]):
        values[links[index]] -= amount


@inlined
def compare_sides(detours: Detours, detour: int, tangents: Floats) -> tuple[float, float]:
    """Return the cost of side 0 minus that of side 1, or 0 within rounding, and the total slope."""
    middle, gap = detours.first_link[2 * detour + 1], detours.offsets[detour]
    slope, size = 0.0, abs(gap)
    for index in range(detours.first_link[2 * detour], detours.first_link[2 * detour + 2]):
        cost = tangents[detours.links[index], COST]
        gap += cost if index < middle else -cost
        size += cost
        slope += tangents[detours.links[index], SLOPE]
    return 0.0 if abs(gap) < 2e-16 * size else gap, slope


@inlined
def get_side_flow(detours: Detours, detour: int, paths: Records, side: int, limit: float) -> float:
    """Return the flow on `side` that can move to the other side, at most `limit`."""
    total = 0.0
    for choice in range(detours.first_choice[detour], detours.first_choice[detour + 1]):
        total += paths[detours.choices[choice, side]]["flow"]
        if total >= limit:
            return limit
    return total


@inlined
def transfer_flow(detours: Detours, detour: int, paths: Records, side: int, amount: float) -> float:
    """Move up to `amount` from `side`, one path after another, and return the amount moved."""
    remaining = amount
    for choice in range(detours.first_choice[detour], detours.first_choice[detour + 1]):
        source = paths[detours.choices[choice, side]]
        moved = min(remaining, source["flow"])
        source["flow"] -= moved
        paths[detours.choices[choice, 1 - side]]["flow"] += moved
        remaining -= moved
        if remaining <= 0:
            break
    return amount - remaining


@register_jitable
def find_detours(routes: Routes, links: int, used_only: bool) -> Detours:
    """Call `find_costed_detours` without fixed costs."""
    return find_costed_detours(routes, links, used_only, np.empty(0))


@kernel
def find_costed_detours(routes: Routes, links: int, used_only: bool, fixed: Floats) -> Detours:
    """Find the detours between each pair's path of largest flow and its other paths.

    With `used_only`, skip empty paths; without, also compare the newest path with each used one.
    `fixed` is empty or holds each path's fixed cost, whose difference also identifies a detour.
    """
    paths = routes.paths
    rows = _list_choices(routes, used_only)
    count = len(rows) // 3
    size = 16
    while size < 2 * count:
        size *= 2
    table, keys = np.zeros(size, np.uint32), np.empty(count + 1, np.int64)
    first_link = np.zeros(2 * count + 1, np.uint32)
    first_choice = np.zeros(count + 2, np.uint32)
    sides, balance = np.empty(8 * count, np.uint32), np.zeros(links, np.int32)
    longest = get_max_tree_size(routes)
    visited = np.empty((2, longest), np.uint32)
    detours, offsets = 0, np.zeros(count + 1)
    for choice in range(count):
        one, other, first_step = rows[3 * choice], rows[3 * choice + 1], rows[3 * choice + 2]
        key = paths[one]["key"] - paths[other]["key"]
        if key < 0:
            one, other, key = other, one, -key
        slot = key & (size - 1)
        offset = fixed[one] - fixed[other] if len(fixed) else 0.0
        rounding = 1e-15 * (abs(fixed[one]) + abs(fixed[other])) if len(fixed) else 0.0
        while table[slot] and (
            keys[table[slot]] != key or abs(offsets[table[slot]] - offset) > rounding
        ):
            slot = (slot + 1) & (size - 1)
        if not table[slot]:
            used = np.intp(first_link[2 * detours])
            sides = ensure_capacity(sides, used, used + 2 * longest)
            ends = paths[one]["last"], paths[other]["last"]
            bounds = first_link[2 * detours :]
            _write_sides(routes.steps[first_step:], ends, visited, balance, sides, bounds)
            detours += 1
            table[slot], keys[detours] = detours, key
            offsets[detours] = offset if abs(offset) > rounding else 0.0
        rows[3 * choice], rows[3 * choice + 1], rows[3 * choice + 2] = one, other, table[slot]
        first_choice[table[slot] + 1] += 1
    for detour in range(detours):
        first_choice[detour + 2] += first_choice[detour + 1]
    choices = np.empty((count, 2), np.uint32)
    for choice in range(count):
        detour = rows[3 * choice + 2]
        slot = first_choice[detour]
        choices[slot, 0], choices[slot, 1] = rows[3 * choice], rows[3 * choice + 1]
        first_choice[detour] += 1
    first_link, first_choice = first_link[: 2 * detours + 1], first_choice[: detours + 1]
    return Detours(first_link, sides, first_choice, choices, offsets[1 : detours + 1])


@kernel
def _list_choices(routes: Routes, used_only: bool) -> Indices:
    """Return flattened triples of two paths and the first step of their origin."""
    paths = routes.paths
    rows = np.empty(6 * len(paths), np.uint32)
    count = start = first_step = 0
    for origin in range(len(routes.sizes)):
        end = start + routes.sizes[origin, 1]
        while start < end:
            stop, main = start + 1, start
            while stop < end and paths[stop]["pair"] == paths[start]["pair"]:
                if paths[stop]["flow"] > paths[main]["flow"]:
                    main = stop
                stop += 1
            for path in range(start, stop):
                if path != main and paths[path if used_only else main]["flow"] > 0:
                    rows[count], rows[count + 1], rows[count + 2] = main, path, first_step
                    count += 3
                    is_used, newest = paths[path]["flow"] > 0, stop - 1
                    if not used_only and is_used and newest not in (path, main):
                        rows[count], rows[count + 1], rows[count + 2] = newest, path, first_step
                        count += 3
            start = stop
        first_step += routes.sizes[origin, 0]
    return rows[:count]


@inlined
def _write_sides(
    steps: Records,
    ends: tuple[int, int],
    visited: Indices,
    balance: NDArray[np.int32],
    sides: Indices,
    bounds: Indices,
) -> None:
    """Append the links that only one of two paths uses, from `bounds[0]`; set the next bounds."""
    one, other = ends
    ones = others = 0
    while one != other:
        if one > other:
            visited[0, ones], one = steps[one]["link"], steps[one]["parent"]
            if visited[0, ones] < len(balance):
                balance[visited[0, ones]] += 1
                ones += 1
        else:
            visited[1, others], other = steps[other]["link"], steps[other]["parent"]
            if visited[1, others] < len(balance):
                balance[visited[1, others]] -= 1
                others += 1
    used = np.intp(bounds[0])
    for side in range(2):
        sign = 1 - 2 * side
        for index in range(others if side else ones):
            link = visited[side, index]
            is_unique = balance[link] * sign > 0
            sides[used] = link
            balance[link] -= sign * is_unique
            used += is_unique
        bounds[side + 1] = used
