"""Training jobs on a cluster: their time, memory and cost, and the best way to split them."""

from kerbitat.cluster.estimating import estimate
from kerbitat.cluster.results import Estimate, Point, Ranking
from kerbitat.cluster.searching.ranking import search
from kerbitat.cluster.sweeps import scaling, sweep
from kerbitat.cluster.transformer.layer import Exchange, Layer, Shard

__all__ = ["Estimate", "Exchange", "Layer", "Point", "Ranking", "Shard", "estimate", "scaling", "search", "sweep"]
