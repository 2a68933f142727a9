"""Training jobs on a cluster: their time, memory and cost, and the best way to split them.

The API is in `estimating.py`, `searching/ranking.py` and `sweeps.py`, and what it returns in `results.py`. Below it:

    layers/        the model's layers as ops on one GPU
    job/           a job's file and tables, its hardware, and the rules for layouts
    step/          the time and memory of one step, for many layouts at once
    frameworks/    a layout as the settings of Megatron-LM or torchtitan, and what each refuses
    searching/     every valid layout, and the fastest that fit

No folder imports from one that comes after it in this list.
"""

from kerbitat.cluster.estimating import estimate
from kerbitat.cluster.layers.layer import Exchange, Layer, Shard
from kerbitat.cluster.results import Estimate, Point, Ranking
from kerbitat.cluster.searching.ranking import search
from kerbitat.cluster.sweeps import scaling, sweep

__all__ = ["Estimate", "Exchange", "Layer", "Point", "Ranking", "Shard", "estimate", "scaling", "search", "sweep"]
