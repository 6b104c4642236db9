"""Trainable models of F for any constraint set."""

from gameopt_learners.operators.cocoercive import Cocoercive
from gameopt_learners.operators.monotone import Monotone
from gameopt_learners.operators.paper import FullyConnected, Residual

__all__ = ["Cocoercive", "FullyConnected", "Monotone", "Residual"]
