"""All paths of one origin in a subgraph, as a dominator tree.

The paths to a node all pass its immediate dominator. So the node is one step from there: by an arc,
or by a choice among alternatives, which are sequences of arcs and of earlier choices. Arcs and
choices are both called symbols; the choices are numbered after the arcs.
"""

import numpy as np
from numpy.typing import NDArray

from gameopt.compilation import Floats, kernel
from gameopt_traffic.kernels.hierarchy import Graph, Metric, fill_distances
from gameopt_traffic.kernels.primitives import Indices

type Integers = NDArray[np.intp]

END_OF_ALTERNATIVE, END_OF_CHOICE = -1, -2
_UNVISITED, _UNREACHABLE = -1, -2


@kernel
def fill_block_distances(
    graph: Graph, metric: Metric, origins: Indices, distance: Floats, reached: NDArray[np.bool_]
) -> None:
    """Call `fill_distances`, which has no Python wrapper."""
    fill_distances(graph, metric, origins, distance, reached)


@kernel
def build_dominator_tree(
    graph: Graph,
    is_included: NDArray[np.bool_],
    component: NDArray[np.int32],
    origin: int,
    destinations: Indices,
    budget: int,
) -> tuple[Integers, Integers, Integers, Integers, bool]:
    """Return the steps' parents and symbols, each node's step, the choices, and success.

    The choices are one array of symbols and end markers. Within a strongly connected `component`,
    the paths without a repeated node are enumerated; that fails after `budget` arcs.
    """
    parents, symbols, choices, ends = [0], [0], [0][:0], [0][:0]
    node_step, is_on_path = np.full(len(component), _UNVISITED), np.zeros(len(component), np.bool_)
    cursors = np.empty(len(component), np.intp)  # The backward path, as indices of `links_in`.
    node_step[origin], next_symbol = 0, len(is_included)
    pending = [np.intp(node) for node in destinations]
    while pending and budget >= 0:
        target, pending_count, step_count = pending[-1], len(pending), len(parents)
        if node_step[target] != _UNVISITED:
            pending.pop()
            continue
        ends.clear()
        node, depth, cursors[0] = target, 0, graph.first_in[target]
        while depth >= 0 and budget >= 0:
            is_on_path[node] = cursors[depth] < graph.first_in[node + 1]
            if not is_on_path[node]:
                depth -= 1
                if depth >= 0:
                    node = np.intp(graph.head[graph.links_in[cursors[depth] - 1]])
                continue
            arc = graph.links_in[cursors[depth]]
            cursors[depth] += 1
            tail = np.intp(graph.tail[arc])
            if not is_included[arc] or is_on_path[tail]:
                continue
            budget -= depth
            if component[tail] == component[target]:
                node, depth = tail, depth + 1
                cursors[depth] = graph.first_in[node]
            elif node_step[tail] == _UNVISITED:
                pending.append(tail)
            elif node_step[tail] != _UNREACHABLE:
                for level in range(depth, -1, -1):
                    parents.append(node_step[tail] if level == depth else len(parents) - 1)
                    symbols.append(int(np.intp(graph.links_in[cursors[level] - 1])))
                ends.append(len(parents) - 1)
        is_ready = len(pending) == pending_count  # Otherwise `target` is visited again later.
        if is_ready and len(ends) <= 1:
            node_step[target] = ends[0] if ends else _UNREACHABLE
            continue
        dominator = _append_choice(parents, symbols, ends, choices) if is_ready else 0
        while len(parents) > step_count:
            parents.pop()
            symbols.pop()
        if is_ready:
            parents.append(dominator)
            symbols.append(next_symbol)
            node_step[target], next_symbol = step_count, next_symbol + 1
    return np.array(parents), np.array(symbols), node_step, np.array(choices), budget >= 0


@kernel
def _append_choice(
    parents: list[int], symbols: list[int], ends: list[int], choices: list[int]
) -> int:
    """Return the common ancestor of `ends`, and append the symbols up to it, in reverse order."""
    ancestor = ends[0]
    for step in ends:
        while step != ancestor:
            step, ancestor = parents[max(step, ancestor)], min(step, ancestor)
    for step in ends:
        while step != ancestor:
            choices.append(symbols[step])
            step = parents[step]
        choices.append(END_OF_ALTERNATIVE)
    choices.append(END_OF_CHOICE)
    return ancestor
