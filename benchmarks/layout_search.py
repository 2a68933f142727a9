"""A whole search for GPT-3 175B on 512 GPUs, beside a loop over `estimate`. Times are CPU time, on one thread."""

import os
import resource
import sys
import time
import tomllib
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from kerbitat import estimate, search
from kerbitat.cluster.job.tables import read_job
from kerbitat.cluster.searching.space import Space
from kerbitat.cluster.step.candidates import candidates_of
from kerbitat.cluster.step.memory import memory_of
from kerbitat.cluster.step.op_times import OpTimes
from kerbitat.cluster.step.timing import timing_of
from kerbitat.cluster.step.workload import workload_of
from kerbitat.cost.training_runs import fitted

JOB = tomllib.loads((Path(__file__).parents[1] / "examples/jobs/gpt3-175b.toml").read_text())
CALCULON_LAYOUTS_PER_S = 130


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def price_every_layout():
    """A search rules most layouts out early. For a fair rate, this works out the time and memory of each."""
    job = read_job(JOB)
    op_times = OpTimes(job.cluster.gpu)
    count = 0
    for batch in Space(job).batches():
        candidates = candidates_of(job, batch.layouts, op_times)
        memory_of(candidates)
        count += len(timing_of(workload_of(candidates), fitted()).step_us)
    return count


def main():
    found, search_s = timed(lambda: search(JOB))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    looped, loop_s = timed(lambda: [estimate(JOB | {"layout": e.layout}) for e in found * 5])
    priced, batch_s = timed(price_every_layout)
    batch_rate, loop_rate = priced / batch_s, len(looped) / loop_s
    print(f"The search: {found.considered:,} layouts and placements, of which {found.fitting:,} fit")
    print(f"Layouts priced in a second: {batch_rate:,.0f} in batches, {loop_rate:,.0f} by a loop over estimate")
    missed = False
    for label, figure, limit, at_most in (
        ("seconds", search_s, 5, True),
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
