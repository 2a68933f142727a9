"""The best layouts of a job."""

from dataclasses import dataclass, field, replace

import numpy as np

from kerbitat.cluster.common import keys
from kerbitat.cluster.estimating import estimate_of
from kerbitat.cluster.job.layout import Layout
from kerbitat.cluster.job.tables import JobLike, read_job
from kerbitat.cluster.results import Ranking
from kerbitat.cluster.searching.space import Space
from kerbitat.cluster.step.candidates import batch_of, distinct
from kerbitat.cluster.step.memory import memory_of
from kerbitat.cluster.step.op_times import OpPrices
from kerbitat.cluster.step.timing import fitted, floor_us, timing_of
from kerbitat.cluster.step.workload import loads_of
from kerbitat.cluster.transformer.whole_model import totals
from kerbitat.errors import InputError, LayoutError

_TIE = 1e-9  # times this close are equal, and the layout or placement that came first stays ahead


@dataclass
class _Tally:
    best: list[tuple[float, Layout]] = field(default_factory=list)
    smallest: tuple[float, Layout] = (np.inf, Layout())
    considered: int = 0
    fitting: int = 0


def search(job: JobLike, top: int = 10) -> Ranking:
    """The fastest layouts that fit, each in its best placement. Keys of the job's layout stay fixed, and one that
    holds a list is chosen from it. Raises a KerbitatError, which names the closest, if none fits."""
    if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
        raise InputError(f"top is {keys.shown(top)}. Give a whole number from 1 up.")
    checked = read_job(job)
    totals(checked)  # refuses the names of unknown layers before the long part
    space = Space(checked)
    tally = _tally(space, top)
    if not tally.best:
        raise LayoutError(_none_fits(space, tally))
    ranking = Ranking(estimate_of(checked, layout) for _, layout in tally.best)
    ranking.considered, ranking.fitting = tally.considered, tally.fitting
    return ranking


def _tally(space: Space, top: int) -> _Tally:
    """A layout is timed only if it fits, and could still be among the best."""
    job, tally, prices = space.job, _Tally(), OpPrices(space.job.cluster.gpu)
    for layouts, split in space.batches():
        batch = batch_of(job, layouts, prices)
        peak = memory_of(batch).sum(-1)
        if peak[least := int(peak.argmin())] < tally.smallest[0]:
            tally.smallest = peak[least], space.layout(layouts, least, split[least])
        rows, orders = space.placements(layouts)
        fits = peak[rows] <= job.cluster.capacity_bytes
        tally.considered, tally.fitting = tally.considered + len(rows), tally.fitting + int(fits.sum())
        hopeful = peak <= job.cluster.capacity_bytes
        if hopeful.any() and len(tally.best) == top:
            hopeful[hopeful.copy()] = floor_us(batch.take(hopeful), fitted()) <= tally.best[-1][0]
        hopeful = hopeful[rows]
        if not hopeful.any():
            continue
        rows, placed = rows[hopeful], batch.take(rows[hopeful])
        placed = replace(placed, layouts=placed.layouts._replace(order=orders[hopeful]))
        step_us = timing_of(loads_of(placed), fitted()).step_us
        ranked = np.argsort(np.round(np.log(step_us) / _TIE), kind="stable")
        chosen = ranked[np.sort(distinct(rows[ranked])[0])[:top]].tolist()
        tally.best += [(step_us[i], space.layout(placed.layouts, i, split[rows[i]])) for i in chosen]
        tally.best = sorted(tally.best, key=lambda found: found[0])[:top]
    return tally


def _none_fits(space: Space, tally: _Tally) -> str:
    cluster, (peak, layout) = space.job.cluster, tally.smallest
    plain, short = Layout().as_table(), peak - cluster.capacity_bytes
    closest = ", ".join(
        f"{k}={keys.shown(v)}" for k, v in layout.as_table().items() if v != plain.get(k) and k != "dp_overlap"
    )
    freed = f"free {keys.either(space.fixed)} in the layout, " if space.fixed else ""
    return (
        f"No layout fits: none of the {tally.considered:,} for {cluster.gpus} × {cluster.gpu.name}. The closest "
        f"({closest}) needs {peak / 2**30:,.1f} GiB on each GPU, {short / 2**30:,.1f} GiB too much. "
        f"To make room, {freed}use more GPUs or ones with more memory, or shorten the sequence."
    )
