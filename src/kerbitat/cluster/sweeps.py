"""A job on other kinds and numbers of GPUs."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from kerbitat.cluster.common import keys
from kerbitat.cluster.estimating import estimate_of
from kerbitat.cluster.job.layout import problem, read_layout
from kerbitat.cluster.job.tables import JobLike, read_job, tables_of
from kerbitat.cluster.results import Point
from kerbitat.cluster.searching.ranking import search
from kerbitat.display import Results
from kerbitat.errors import InputError, LayoutError
from kerbitat.gpus import find, price_table

_OF_THE_GPU = ("link", "nvlink_", "nccl_logs", "usd_")  # how the keys start that do not hold for another kind


def on_cluster(
    job: JobLike, gpu: str | None, gpus: int | None, prices: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Another number of GPUs frees `dp`. Another kind drops what the job says of its own: links, logs and price."""
    tables = tables_of(job)
    cluster, layout = tables["cluster"], tables.get("layout")
    if not isinstance(cluster, Mapping) or not isinstance(own := cluster.get("gpu", gpu), str):
        return tables  # reading the job will say what is wrong with it
    name = find(gpu or own).name
    if name != find(own).name:
        cluster = {key: value for key, value in cluster.items() if not str(key).startswith(_OF_THE_GPU)}
    changes: dict[str, Any] = {"gpu": name}
    if gpus is not None and gpus != cluster.get("gpus"):
        changes["gpus"] = gpus
        if isinstance(layout, Mapping):
            layout = {key: value for key, value in layout.items() if key != "dp"}
    if (price := price_table(prices).get(name)) and not price.indicative:
        changes["usd_per_gpu_hour"] = price.usd_per_hour
    return tables | {"cluster": {**cluster, **changes}, "layout": layout}


def sweep(
    job: JobLike,
    gpus: Iterable[str] | None = None,
    counts: Iterable[int] | None = None,
    prices: Mapping[str, float] | None = None,
) -> list[Point]:
    """The best layout for each kind and number of GPUs, which are the job's own where not given.

    `prices` has dollars an hour by GPU. Where no layout fits, the point has the reason instead of an estimate.
    """
    tables = tables_of(job)
    names, numbers = _listed(gpus), _listed(counts)
    if strays := [name for name in names if not isinstance(name, str | None)]:
        raise InputError(f"gpus holds {keys.shown(strays[0])}. Give names there, and numbers of GPUs as counts.")
    jobs = [on_cluster(tables, name, count, prices) for name in names for count in numbers]
    points = Results[Point]()
    for other in jobs:
        try:
            best = search(other, top=1)[0]
            points.append(Point(gpu=best.gpu, gpus=best.gpus, estimate=best))
        except LayoutError as refusal:
            cluster = other["cluster"]
            points.append(Point(gpu=cluster["gpu"], gpus=int(cluster["gpus"]), estimate=None, reason=str(refusal)))
    return points


def _listed(given: object) -> list[Any]:
    return (list(given) or [None]) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def scaling(job: JobLike) -> list[Point]:
    """The job's own layout and global batch, with `dp` halved or doubled up to four times wherever that is valid."""
    tables = tables_of(job)
    layout, points = read_layout(read_job(tables)), []
    for dp in sorted({layout.dp * 2**step // 16 for step in range(9)} - {0}):
        if (gpus := dp * layout.tp * layout.cp * layout.pp) > keys.MOST_GPUS:
            break
        other, scaled = read_job(on_cluster(tables, None, gpus)), structs.replace(layout, dp=dp)
        if problem(other, scaled) is None:
            points.append(Point(gpu=other.cluster.gpu.name, gpus=gpus, estimate=estimate_of(other, scaled)))
    return points
