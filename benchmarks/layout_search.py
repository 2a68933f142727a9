"""Whole searches for GPT-3 175B on 512 GPUs and DeepSeek-V3 on 2,048, beside a loop over `estimate`.

Times are CPU time, on one thread.
"""

import os
import resource
import sys
import time
import tomllib
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

from kerbitat import estimate, search
from kerbitat.cluster.job.tables import read_job
from kerbitat.cluster.searching.space import Space
from kerbitat.cluster.step.candidates import Known, candidates_of
from kerbitat.cluster.step.memory import memory_of
from kerbitat.cluster.step.timing import timing_of
from kerbitat.cluster.step.workload import workload_of
from kerbitat.cost.training_runs import fitted

JOBS = Path(__file__).parents[1] / "examples/jobs"
JOB = tomllib.loads((JOBS / "gpt3-175b.toml").read_text())
SPLITS_IN_BATCH = 2500
CALCULON_LAYOUTS_PER_S = 130


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def price_every_layout():
    """A search rules most layouts out early. For a fair rate, this works out the time and memory of each."""
    job = read_job(JOB)
    known = Known.of(job)
    space = Space(job)
    count = 0
    for splits in np.array_split(np.arange(len(space.splits)), len(space.splits) // SPLITS_IN_BATCH):
        candidates = candidates_of(job, space.batch(splits).layouts, known)
        memory_of(candidates)
        count += len(timing_of(workload_of(candidates), fitted()).step_us)
    return count


def main():
    found, search_s = timed(lambda: search(JOB))
    shares = []
    with_experts, experts_s = timed(lambda: search(JOBS / "deepseek-v3.toml", progress=shares.append))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    looped, loop_s = timed(lambda: [estimate(JOB | {"layout": e.layout}) for e in found * 5])
    priced, batch_s = timed(price_every_layout)
    batch_rate, loop_rate = priced / batch_s, len(looped) / loop_s
    for name, ranking in (("GPT-3", found), ("DeepSeek-V3", with_experts)):
        print(f"{name}: {ranking.considered:,} layouts and placements, of which {ranking.fitting:,} fit")
    print(f"Layouts priced in a second: {batch_rate:,.0f} in batches, {loop_rate:,.0f} by a loop over estimate")
    missed = False
    for label, figure, limit, at_most in (
        ("GPT-3, seconds", search_s, 5, True),
        ("DeepSeek-V3, seconds", experts_s, 10, True),
        ("its reports of progress", len(shares), 20, False),
        ("peak memory, GB", peak_gb, 1, True),
        ("rate, over the loop's", batch_rate / loop_rate, 100, False),
        (f"rate, over Calculon's {CALCULON_LAYOUTS_PER_S}", batch_rate / CALCULON_LAYOUTS_PER_S, 100, False),
    ):
        miss = figure > limit if at_most else figure < limit
        print(f"  {label:28} {figure:8.2f}  at {'most' if at_most else 'least'} {limit}{'  MISSED' * miss}")
        missed |= miss
    return missed


if __name__ == "__main__":
    sys.exit(main())
