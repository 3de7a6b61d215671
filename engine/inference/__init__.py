"""Using a model without training it: validation, eval, predict, embed and verify."""

from .evaluation import Evaluation, evaluate, evaluating
from .inputs import Inputs
from .predicting import Prediction
from .predictor import Predictor
from .scoring import score
from .settings import Request
from .verification import verify

__all__ = ["Evaluation", "Inputs", "Prediction", "Predictor", "Request", "evaluate", "evaluating", "score", "verify"]
