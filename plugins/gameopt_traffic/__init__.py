"""Traffic equilibria on road networks."""

lazy from gameopt_traffic.analysis import get_class_flows as get_class_flows
lazy from gameopt_traffic.analysis import paths as paths
lazy from gameopt_traffic.analysis import price_of_anarchy as price_of_anarchy
lazy from gameopt_traffic.analysis import select_link as select_link
lazy from gameopt_traffic.analysis import select_scenario as select_scenario
lazy from gameopt_traffic.analysis import travel_times as travel_times
lazy from gameopt_traffic.classes import UserClass as UserClass
lazy from gameopt_traffic.counts.demand import estimate_demand as estimate_demand
lazy from gameopt_traffic.curves import PowerCurves as PowerCurves
lazy from gameopt_traffic.delays import BPR as BPR
lazy from gameopt_traffic.delays import Conical as Conical
lazy from gameopt_traffic.delays import Delay as Delay
lazy from gameopt_traffic.delays import Polynomial as Polynomial
lazy from gameopt_traffic.flow_set import FlowSet as FlowSet
lazy from gameopt_traffic.game import TrafficGame as TrafficGame
lazy from gameopt_traffic.ids import RowError as RowError
lazy from gameopt_traffic.network import Network as Network
lazy from gameopt_traffic.pairs import Pairs as Pairs
lazy from gameopt_traffic.sensitivity import FlowResponse as FlowResponse
lazy from gameopt_traffic.skims import write_skims as write_skims
lazy from gameopt_traffic.solver import PathSolver as PathSolver
lazy from gameopt_traffic.tolls import toll_design as toll_design

# Type checkers read the `as` names, and cannot evaluate a computed `__all__`.
globals()["__all__"] = [name for name in dir() if not name.startswith("_")]
