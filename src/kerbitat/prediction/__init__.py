"""The answers: what a step comes to on each GPU, why, and which GPU to take."""

from kerbitat.prediction.choosing import choose
from kerbitat.prediction.comparison import compare
from kerbitat.prediction.predicting import predict, predict_all
from kerbitat.prediction.results import Breakdown, Choice, Comparison, Prediction, Timeline

__all__ = ["Breakdown", "Choice", "Comparison", "Prediction", "Timeline", "choose", "compare", "predict", "predict_all"]
