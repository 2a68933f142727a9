"""Keep what `measurements.record` has written: python -m measurements.add FOLDER CAMPAIGN

A campaign is what one machine has recorded at one time, such as h100-modern. It replaces any of that name.
"""

import argparse
from pathlib import Path

import msgspec
from msgspec import structs

import kerbitat
from kerbitat.files import write_atomically
from measurements import data
from measurements.packing import write_packed


def _kept(step: data.Step, folder: Path) -> data.Step:
    trace = kerbitat.load(folder / f"{step.workload}.json")
    has_fake_collectives = data.builds()[step.workload].gpus > 0  # which copy on the GPU, and launch for that
    if not data.is_held_out(step.workload) and not has_fake_collectives:
        step.trace_path.parent.mkdir(exist_ok=True)
        write_packed(step.trace_path, trace)
    return structs.replace(step, kernels=trace.kernel_count, kernel_sum_ms=round(trace.kernel_sum_ms, 4))


def add(folder: Path, campaign: str) -> None:
    recorded = data.read_rows(folder / "times.jsonl", data.Step)
    added = [_kept(structs.replace(step, campaign=campaign), folder) for step in recorded]
    others = [step for step in data.every_step() if step.campaign != campaign]
    write_atomically(data.STEPS, msgspec.json.Encoder().encode_lines([*others, *added]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m measurements.add", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("campaign")
    options = parser.parse_args()
    add(options.folder, options.campaign)


if __name__ == "__main__":
    main()
