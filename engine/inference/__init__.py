"""Using a model without training it: validation, eval, predict, embed and verify."""

from .evaluation import Evaluation, evaluate
from .predicting import Prediction, embed, predict
from .scoring import score
from .verification import verify

__all__ = ["Evaluation", "Prediction", "embed", "evaluate", "predict", "score", "verify"]
