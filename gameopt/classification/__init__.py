"""Classification of points as differential Nash or Stackelberg equilibria."""

from gameopt.classification.classifier import classify as classify
from gameopt.classification.classifier import classify_parameters as classify_parameters
from gameopt.classification.result import Classification as Classification
