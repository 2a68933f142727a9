"""Serving a language model: its latency, throughput, memory and cost, and the best GPUs and layout for it.

    job ─► Deployment ─► StepWork ─► StepTimer ─► scheduler ─► ServingEstimate ─► search
           (memory)      (op costs)  (constants)  (requests)

The API is in `estimating.py` and `searching.py`, and what it returns in `results.py`.
"""

from kerbitat.serving.estimating import estimate_serving
from kerbitat.serving.results import ServingEstimate, ServingRanking
from kerbitat.serving.searching import search_serving

__all__ = ["ServingEstimate", "ServingRanking", "estimate_serving", "search_serving"]
