"""The command-line flags that ask Megatron-LM, or torchtitan for FSDP, for a layout.

They cover the layout, the batch and the precision. The model's shape and the data stay in the user's own recipe.
"""

from kerbitat.cluster.frameworks import megatron, torchtitan
from kerbitat.cluster.job.layout import Layout
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.results import Flags


def flags_of(job: Job, layout: Layout) -> Flags:
    flags = torchtitan.flags_of(job, layout) if layout.fsdp else megatron.flags_of(job, layout)
    if layout.tp_rows > 1:
        flags.notes.append(f"{flags.framework} has no 2D tensor parallelism: these flags ask for 1D.")
    if job.training.recomputed or job.training.unstored or job.model.block:
        flags.notes.append("The job's own layers and marks have no flags.")
    return flags
