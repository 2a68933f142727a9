"""Reads the output of NVIDIA's nccl-tests: old and new columns, several tests in a file, and launchers' prefixes."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from kerbitat.errors import InputError
from kerbitat.files import PathLike
from kerbitat.gpus.reading import read_text
from kerbitat.record.links import LinkTest

# What mpirun --tag-output, srun --label and log collectors put first, and a terminal's colours.
_NOISE = re.compile(
    r"^(?:\s*(?:\[[^\]\n]{0,80}\](?:<std\w{3}>)?:?|\d{1,6}:(?=\s)|\d{4}-\d\d-\d\dT\S{1,40}))+|\x1b\[[\d;]*m"
)
_TITLE = re.compile(r"#\s*Collective test starting:\s*(\w+?)_perf")
_RANK = re.compile(r"#\s*Rank\s+(\d{1,7})\s+(?:Group\s+(\d{1,7})\s+)?Pid\s+\d+\s+on\s+(\S+)(?:.*\]\s*(.{1,80}))?")
_ROW = re.compile(r"\d{1,18}\s+\d{1,18}\s+[a-z]\w*\s")
_COLLECTIVES = {
    **{name: name for name in ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")},
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
}


class _Row(NamedTuple):
    nbytes: int
    time_us: float
    bus_ratio: float  # bus bandwidth over algorithm bandwidth
    reduces: bool
    rooted: bool
    out_of_place_only: bool


@dataclass
class _Test:
    title: str | None = None
    hosts: dict[int, str] = field(default_factory=dict)  # of the first group's ranks
    device: str = ""
    header: list[str] = field(default_factory=list)
    rows: list[_Row] = field(default_factory=list)


def read_nccl_tests(path: PathLike, collective: str | None = None, gpus: int | None = None) -> list[LinkTest]:
    """`collective` and `gpus` stand in for what an older or a trimmed log does not say."""
    tests = [_Test()]
    for number, raw in enumerate(read_text(path, "a log of nccl-tests").split("\n"), 1):
        line = _NOISE.sub("", raw).strip()
        title, rank, words = _TITLE.match(line), _RANK.match(line), line.lstrip("#").split()
        is_header = words[:2] == ["size", "count"]
        if (title or rank or is_header) and tests[-1].rows:
            tests.append(_Test())
        test = tests[-1]
        if title:
            tests[-1] = _Test(title[1])
        elif rank and not int(rank[2] or 0):
            test.hosts[int(rank[1])] = rank[3]
            test.device = rank[4] or ""
        elif is_header:
            test.header = words
        elif test.header and _ROW.match(line) and (row := _row(words, test.header, f"{path}, line {number}")):
            test.rows.append(row)
    runs = [_run(test, path, collective, gpus) for test in tests if test.rows and test.title in (None, *_COLLECTIVES)]
    if not runs:
        raise InputError(
            f"{path} holds no results of nccl-tests. Give the whole output of a test such as all_reduce_perf."
        )
    return runs


def _row(words: list[str], header: list[str], where: str) -> _Row | None:
    """None for a row of no bytes, or one that other output has cut short."""
    if "time" not in header:
        raise InputError(f"{where}: the results have no time column. Run the test without --report_cputime.")
    rest = words[3:]
    operator = rest.pop(0) if "redop" in header and rest[0].isalpha() else ""
    root = rest.pop(0) if "root" in header and rest else "-1"
    if len(rest) < 8:
        return None
    try:
        time_us, algorithm, bus = map(float, rest[:3])
    except ValueError:
        return None
    if not int(words[0]):
        return None
    if not 0 < time_us < 1e12 or not math.isfinite(algorithm + bus):
        raise InputError(f"{where}: {rest[0][:20]} is not a time that a collective takes. Run the test again.")
    # The tests with no in-place form print N/A for its errors; in old versions, alltoall left `redop` blank.
    alone = (rest[3] != "N/A" and rest[7] == "N/A") or ("redop" in header and not operator)
    ratio = bus / algorithm if algorithm > 0 else 0.0
    return _Row(int(words[0]), time_us, ratio, operator not in ("", "none"), root != "-1", alone)


def _run(test: _Test, path: PathLike, collective: str | None, gpus: int | None) -> LinkTest:
    largest = max(test.rows)
    name = _COLLECTIVES.get(test.title or "") or collective or _recognised(largest, "redop" in test.header)
    if name is None:
        raise InputError(
            f"{path} does not say which collective it timed. In the job, give it as a table: "
            '{ path = "...", collective = "all_gather" }.'
        )
    count = len(test.hosts) or gpus or _ranks(name, largest.bus_ratio)
    if count is None:
        raise InputError(
            f'{path} does not list its GPUs. In the job, give it as a table: {{ path = "...", gpus = 16 }}.'
        )
    if count < 2:
        raise InputError(f"{path} timed one GPU, which sends nothing. Run the test on two or more.")
    times = defaultdict(list)
    for row in sorted(test.rows):
        times[float(row.nbytes)].append(row.time_us)
    per_node = max(Counter(test.hosts.values()).values(), default=None)
    return LinkTest(name, count, per_node, tuple(times), tuple(map(median, times.values())), test.device)


def _recognised(row: _Row, has_operator: bool) -> str | None:
    """Only recent versions name the test, but each collective leaves its own marks in the columns."""
    if row.rooted:
        return "reduce" if row.reduces else "broadcast"
    if row.bus_ratio > 1.2:
        return "all_reduce"
    if not row.bus_ratio:
        return None
    if row.out_of_place_only:
        return "send_recv" if row.bus_ratio == 1 else "all_to_all"
    if row.bus_ratio == 1:
        return None  # an all-reduce of two GPUs, or a send
    return "reduce_scatter" if row.reduces else None if has_operator else "all_gather"


def _ranks(collective: str, bus_ratio: float) -> int | None:
    """The ratio is (n - 1) / n, or twice that for an all-reduce. Two decimals cannot tell large counts apart."""
    share = bus_ratio / 2 if collective == "all_reduce" else bus_ratio
    count = 1 / (1 - share) if 0.45 < share < 0.97 else 0.0
    return round(count) if count and abs(count - round(count)) < 0.1 else None
