"""Solve games with certified answers, and learn to predict their equilibria.

Names load on first use, so that listing plugins imports neither torch nor numba.
"""

lazy from gameopt import anderson as anderson
lazy from gameopt import archives as archives
lazy from gameopt import autodiff as autodiff
lazy from gameopt import batch as batch
lazy from gameopt import budget as budget
lazy from gameopt import caching as caching
lazy from gameopt import callbacks as callbacks
lazy from gameopt import certificate as certificate
lazy from gameopt import cluster as cluster
lazy from gameopt import compilation as compilation
lazy from gameopt import complementarity as complementarity
lazy from gameopt import constrained as constrained
lazy from gameopt import datasets as datasets
lazy from gameopt import dynamics as dynamics
lazy from gameopt import evaluation as evaluation
lazy from gameopt import files as files
lazy from gameopt import gauss_newton as gauss_newton
lazy from gameopt import gradients as gradients
lazy from gameopt import jacobians as jacobians
lazy from gameopt import linear as linear
lazy from gameopt import linearization as linearization
lazy from gameopt import openmp as openmp
lazy from gameopt import progress as progress
lazy from gameopt import registry as registry
lazy from gameopt import reports as reports
lazy from gameopt import sequential as sequential
lazy from gameopt import sets as sets
lazy from gameopt import settings as settings
lazy from gameopt import sparse as sparse
lazy from gameopt import tables as tables
lazy from gameopt import tensors as tensors
lazy from gameopt import testing as testing
lazy from gameopt import threads as threads
lazy from gameopt import training as training
lazy from gameopt.classification import classify as classify
lazy from gameopt.comparison import compare as compare
lazy from gameopt.constraint_set import ConstraintSet as ConstraintSet
lazy from gameopt.constraint_set import Metric as Metric
lazy from gameopt.estimation import ParameterEstimate as ParameterEstimate
lazy from gameopt.estimation import estimate_parameters as estimate_parameters
lazy from gameopt.evaluation import evaluate as evaluate
lazy from gameopt.factories import load_game as load_game
lazy from gameopt.factories import make_game as make_game
lazy from gameopt.factories import make_learner as make_learner
lazy from gameopt.factories import make_solver as make_solver
lazy from gameopt.game import Game as Game
lazy from gameopt.learner import Learner as Learner
lazy from gameopt.model import Model as Model
lazy from gameopt.model import load_model as load_model
lazy from gameopt.operator import Operator as Operator
lazy from gameopt.optim import GameOptimizer as GameOptimizer
lazy from gameopt.reduction import Reduction as Reduction
lazy from gameopt.reduction import SolveRequest as SolveRequest
lazy from gameopt.registry import hookimpl as hookimpl
lazy from gameopt.solution import Optimality as Optimality
lazy from gameopt.solution import Solution as Solution
lazy from gameopt.solution import SolveError as SolveError
lazy from gameopt.solution import Status as Status
lazy from gameopt.solution import Verdict as Verdict
lazy from gameopt.solver import Solver as Solver
lazy from gameopt.solving import iterate as iterate
lazy from gameopt.solving import regret as regret
lazy from gameopt.solving import solve as solve
lazy from gameopt.wrapped_game import WrappedGame as WrappedGame

# Type checkers read the `as` names, and cannot evaluate a computed `__all__`.
globals()["__all__"] = [name for name in dir() if not name.startswith("_")]
