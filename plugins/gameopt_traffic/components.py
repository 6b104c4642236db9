"""The components that the traffic plugin registers."""

from gameopt import hookimpl
from gameopt.registry import Examples
from gameopt_traffic.downloads import get_targets
lazy from gameopt_traffic.flow_set import FlowSet
lazy from gameopt_traffic.network import Network


@hookimpl
def gameopt_components() -> dict[str, dict[str, str]]:
    return {
        "game": {"city": "gameopt_traffic.city:make_city", **get_targets()},
        "constructor": {
            "learned-traffic": "gameopt_traffic.game:TrafficGame.from_model",
            "rescaled-prior": "gameopt_traffic.counts.demand:rescale_prior",
        },
        "set": {
            "flows": "gameopt_traffic.flow_set:FlowSet",
            "limited-flows": "gameopt_traffic.limited_set:LimitedFlowSet",
        },
        "solver": {"paths": "gameopt_traffic.solver:PathSolver"},
        "part": {
            "flow-limit": "gameopt_traffic.limited_set:FlowLimit",
            "network": "gameopt_traffic.network:Network",
            "pairs": "gameopt_traffic.pairs:Pairs",
        },
        "reader": {
            ".tntp": "gameopt_traffic.readers.tntp:load",
            "/link.csv": "gameopt_traffic.readers.gmns.reader:load",
            **dict.fromkeys((".csv", ".tsv", ".xlsx"), "gameopt_traffic.readers.link_table:load"),
        },
        "operator": {
            "link-costs": "gameopt_traffic.learning.operators:LinkCosts",
            "link-costs-and-demand": "gameopt_traffic.learning.operators:LinkCostsAndDemand",
            "calibrated-network": "gameopt_traffic.counts.operator:CalibratedNetwork",
        },
        "demo": {"city": "gameopt_traffic.demo:run"},
    }


@hookimpl
def gameopt_examples() -> Examples:
    braess = Network([1, 1, 2, 2, 3], [2, 3, 3, 4, 4], free_flow_time=[1, 4, 1, 4, 1], capacity=3)
    flows = FlowSet.from_trips(braess, [1, 2], [4, 4], [6.0, 1.0])
    operators = gameopt_components()["operator"]
    return {
        "game": {name: [] for name in get_targets()},  # Building one may download it.
        "set": {
            "flows": [{"pairs": flows.pairs, "demand": flows.demand}],
            "limited-flows": [],
        },
        "operator": {name: [{"check": {"feasible_set": flows}}] for name in operators},
    }
