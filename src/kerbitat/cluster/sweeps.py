"""`sweep` and `scaling`: a job on other kinds and numbers of GPUs."""

from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any

from msgspec import structs

from kerbitat.cluster.estimating import estimate_of
from kerbitat.cluster.job.layout_rules import first_problem, read_layout
from kerbitat.cluster.job.tables import JobLike, read_job, tables_of
from kerbitat.cluster.results import Point
from kerbitat.cluster.searching.ranking import search
from kerbitat.cluster.step.memory import HEADROOM
from kerbitat.common.keys import MOST_GPUS
from kerbitat.common.wording import shown
from kerbitat.display import Results
from kerbitat.errors import InputError, LayoutError
from kerbitat.gpus import find, price_table

_KEYS_OF_THE_GPU = ("link", "nvlink_", "nccl_logs", "usd_")  # how the keys start that do not hold for another kind
_MOST_DOUBLINGS = 4  # chosen


def sweep(
    job: JobLike,
    gpus: Iterable[str] | None = None,
    counts: Iterable[int] | None = None,
    prices: Mapping[str, float] | None = None,
    headroom: float = HEADROOM,
    progress: Callable[[float], None] | None = None,
) -> list[Point]:
    """The best layout for each kind and number of GPUs, which are the job's own where not given.

    `prices` has dollars an hour by GPU. Where no layout fits, the point has the reason instead of an estimate.
    `headroom` and `progress` are as in `search`.
    """
    tables = tables_of(job)
    names = _choices(gpus)
    numbers = _choices(counts)
    for name in names:
        if not isinstance(name, str | None):
            raise InputError(f"gpus holds {shown(name)}. Give names there, and numbers of GPUs as counts.")
    # All are made first, so that an unknown name is found before any search.
    jobs = [on_cluster(tables, name, number, prices) for name, number in product(names, numbers)]
    points: Results[Point] = Results()

    def report(share: float) -> None:
        if progress:
            progress((len(points) + share) / len(jobs))

    for moved in jobs:
        points.append(_best_point(moved, headroom, report))
    return points


def _choices(given: object) -> list[Any]:
    """From one value or many. None stands for the job's own."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return list(given) or [None]


def _best_point(tables: dict[str, Any], headroom: float, progress: Callable[[float], None]) -> Point:
    try:
        best = search(tables, 1, headroom, progress)[0]
    except LayoutError as error:
        cluster = tables["cluster"]
        return Point(gpu=cluster["gpu"], gpus=int(cluster["gpus"]), estimate=None, reason=str(error))
    return Point(gpu=best.gpu, gpus=best.gpus, estimate=best)


def scaling(job: JobLike) -> list[Point]:
    """The job's own layout and global batch, with `dp` halved or doubled up to four times wherever that is valid."""
    tables = tables_of(job)
    layout = read_layout(read_job(tables))
    degrees = set()
    for doublings in range(_MOST_DOUBLINGS + 1):
        degrees.add(layout.dp * 2**doublings)
        degrees.add(max(1, layout.dp // 2**doublings))

    points = []
    for dp in sorted(degrees):
        gpus = dp * layout.gpus_per_pipeline
        if gpus > MOST_GPUS:
            break
        scaled_job = read_job(on_cluster(tables, None, gpus))
        scaled_layout = structs.replace(layout, dp=dp)
        if first_problem(scaled_job, scaled_layout) is None:
            scaled = estimate_of(scaled_job, scaled_layout)
            points.append(Point(gpu=scaled.gpu, gpus=gpus, estimate=scaled))
    return points


def on_cluster(
    job: JobLike, gpu: str | None, gpus: int | None, prices: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """The job's tables, moved to another kind or number of GPUs; None keeps its own.

    Another number frees `dp`. Another kind drops what the job says of its own: links, logs and price.
    """
    tables = tables_of(job)
    cluster = tables["cluster"]
    own_gpu = cluster.get("gpu", gpu) if isinstance(cluster, Mapping) else None
    if not isinstance(own_gpu, str):
        return tables  # reading the job will say what is wrong with it

    cluster = cluster_of_kind(cluster, gpu or own_gpu, prices)
    layout = tables.get("layout")
    if gpus is not None and gpus != cluster.get("gpus"):
        cluster["gpus"] = gpus
        if isinstance(layout, Mapping):
            layout = {key: value for key, value in layout.items() if key != "dp"}

    return tables | {"cluster": cluster, "layout": layout}


def cluster_of_kind(cluster: Mapping[str, Any], gpu: str, prices: Mapping[str, float] | None) -> dict[str, Any]:
    """A [cluster] table for that kind of GPU."""
    name = find(gpu).name
    is_own = name == find(cluster.get("gpu", gpu)).name
    moved = {key: value for key, value in cluster.items() if is_own or not str(key).startswith(_KEYS_OF_THE_GPU)}
    price = price_table(prices).get(name)
    own_price = {"usd_per_gpu_hour": price.usd_per_hour} if price and not price.indicative else {}
    return moved | {"gpu": name} | own_price
