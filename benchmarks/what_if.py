"""Another batch and another precision against real runs: python -m benchmarks.what_if

The runs are those of `assorted` in `measurements/`. A trace is given the timing of its own run, as `kerbitat profile`
would record it, and asked about the other runs of its model.
"""

import statistics
import sys
from collections import defaultdict
from typing import NamedTuple

from msgspec import structs

import kerbitat
from benchmarks.harness import Table
from measurements import data

CAMPAIGN = "h100-assorted"
MAX_BATCH_ERROR = 0.1  # in the mean
CLOSE = 0.1
HOST_BOUND = 0.9  # the share of the step that passed before it returned

DOUBLE = "Double the batch"
HALF = "Half the batch"
BATCH_ON_GPU = "Either, where the GPU limits the step"
PRECISION = "Another precision"
PRECISION_ON_GPU = "The same, where the GPU limits the step"
ALONE_ON_GPU = "None, from the trace without its timing: GPU-bound"
ALONE_ON_HOST = "The same, host-bound"
LIMITED_TITLES = (DOUBLE, HALF, BATCH_ON_GPU)
TITLES = (*LIMITED_TITLES, PRECISION, PRECISION_ON_GPU, ALONE_ON_GPU, ALONE_ON_HOST)


class Outcome(NamedTuple):
    error: float
    is_in_range: bool


def outcome_of(prediction, row):
    error = prediction.step_ms / row["step_ms"] - 1
    print(f"{row['workload']:32}{row['step_ms']:7.1f} ms {error:+7.1%}  {prediction.bound}")
    return Outcome(abs(error), prediction.low_ms <= row["step_ms"] <= prediction.high_ms)


def runs_of(rows):
    """The traced run, which has the middle batch in the precision that all three batches share, and the others."""
    precision = statistics.mode(row["precision"] for row in rows)
    traced = sorted((row for row in rows if row["precision"] == precision), key=lambda row: row["batch"])[1]
    return traced, [row for row in rows if row is not traced]


def outcomes_of(rows):
    """Those of one model, each with the title of a row of the table that it counts in."""
    traced, others = runs_of(rows)
    trace = data.read_trace(CAMPAIGN, traced["workload"])
    alone = kerbitat.predict(trace, traced["gpu"])
    yield ALONE_ON_HOST if alone.bound == "host" else ALONE_ON_GPU, outcome_of(alone, traced)

    profile = structs.replace(trace, step_ms=traced["step_ms"], host_ms=traced["host_return_ms"])
    for row in others:
        if row["batch"] == traced["batch"]:
            outcome = outcome_of(kerbitat.predict(profile, row["gpu"], precision=row["precision"]), row)
            yield PRECISION, outcome
            title_on_gpu = PRECISION_ON_GPU
        else:
            outcome = outcome_of(kerbitat.predict(profile, row["gpu"], batch=row["batch"]), row)
            yield HALF if row["batch"] < traced["batch"] else DOUBLE, outcome
            title_on_gpu = BATCH_ON_GPU
        if row["host_return_ms"] < HOST_BOUND * row["step_ms"]:
            yield title_on_gpu, outcome


def add_row(table, title, outcomes):
    errors = [outcome.error for outcome in outcomes]
    mean_error = statistics.mean(errors)
    if title in LIMITED_TITLES:
        mean_and_limit = [table.at_most(mean_error, MAX_BATCH_ERROR, "{:.1%}"), f"{MAX_BATCH_ERROR:.0%}"]
    else:
        mean_and_limit = [f"{mean_error:.1%}", ""]
    close = sum(error <= CLOSE for error in errors)
    in_range = sum(outcome.is_in_range for outcome in outcomes)
    table.add(title, len(errors), *mean_and_limit, f"{max(errors):.1%}", close, in_range)


def main():
    rows = [structs.asdict(step) for step in data.every_step() if step.campaign == CAMPAIGN]
    by_model = defaultdict(list)
    for row in rows:
        arguments = data.builds()[row["workload"]].arguments
        by_model[arguments["name"]].append(row | arguments)
    by_title = defaultdict(list)
    for own in by_model.values():
        for title, outcome in outcomes_of(own):
            by_title[title].append(outcome)

    table = Table("what-ifs", ["Change", "Runs", "Mean error", "Limit", "Worst", f"Within {CLOSE:.0%}", "In range"])
    for title in TITLES:
        if by_title[title]:
            add_row(table, title, by_title[title])
    return table.publish(f"{rows[0]['gpu']}, with PyTorch {rows[0]['torch']}")


if __name__ == "__main__":
    sys.exit(main())
