"""Using a model without training it: validation, eval, predict and verify."""

from .evaluation import Evaluation, evaluate
from .predicting import Prediction, predict
from .scoring import score
from .verification import verify

__all__ = ["Evaluation", "Prediction", "evaluate", "predict", "score", "verify"]
