"""Save the dry run of each workload that has a measured time: python -m measurements.dry [PATTERN]

Run it after a change to what a dry run records, with the libraries of requirements.txt.
"""

import argparse
import multiprocessing
import re

from msgspec import structs

import kerbitat
from measurements import data
from measurements.packing import write_packed

_PRELOADED = ["torch", "torch._dynamo", "torchvision", "timm", "transformers"]


def _save(workload: str) -> str:
    """Returns a line on how it went."""
    build = data.builds()[workload]
    try:
        job = kerbitat.dry_run(build.builder(), gpus=build.gpus or None)
    except kerbitat.KerbitatError as error:
        return f"{workload} FAILED: {error}"
    profile = next((peer for peer in job.peers if peer.rank == build.rank), job)
    write_packed(data.dry_path(workload), structs.replace(profile, name=workload, host=None, peers=[]))
    return f"{workload}: {len(profile.ops):,} ops"


def save_dry_runs(workloads: list[str]) -> None:
    """Builders set PyTorch's switches, so each has a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with context.Pool(maxtasksperchild=1) as pool:
        for line in pool.imap_unordered(_save, workloads):
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m measurements.dry", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the workloads whose names hold this expression")
    pattern = parser.parse_args().pattern

    measured = {row.workload for row in (*data.every_step(), *data.listed_cases())}
    save_dry_runs([name for name in data.builds() if name in measured and re.search(pattern, name)])


if __name__ == "__main__":
    main()
