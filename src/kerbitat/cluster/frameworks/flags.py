"""The settings that ask Megatron-LM or torchtitan for a layout.

They cover the layout, the batch and the precision. The model's shape and the data stay in the user's own recipe. For a
layout that `rules.py` refuses, they may not launch, or may ask for another layout.
"""

from kerbitat.cluster.frameworks import megatron, torchtitan
from kerbitat.cluster.frameworks.choice import runs_on_torchtitan
from kerbitat.cluster.job.layout import Layout
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.results import Flags
from kerbitat.cluster.step.layout_arrays import arrays_of


def flags_of(job: Job, layout: Layout) -> Flags:
    on_torchtitan = runs_on_torchtitan(job, arrays_of([layout])).item()
    flags = torchtitan.flags_of(job, layout) if on_torchtitan else megatron.flags_of(job, layout)
    if job.training.recomputed or job.training.unstored or job.model.block:
        flags.notes.append("The job's own layers and marks have no flags.")
    return flags
