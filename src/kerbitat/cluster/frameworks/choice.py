"""Which framework runs a layout."""

import numpy as np

from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.step.layout_arrays import LayoutArrays
from kerbitat.cluster.step.rows import Mask


def runs_on_torchtitan(job: Job, layouts: LayoutArrays) -> Mask:
    """The other layouts run on Megatron-LM."""
    if job.training.framework is None:
        return layouts.fsdp
    return np.full(layouts.size, job.training.framework == "torchtitan")
