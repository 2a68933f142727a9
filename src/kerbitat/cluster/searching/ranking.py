"""`search`: the fastest layouts of a job that fit."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kerbitat.cluster.estimating import estimate_of
from kerbitat.cluster.job.layout import Layout
from kerbitat.cluster.job.tables import JobLike, read_job
from kerbitat.cluster.layers.whole_model import totals_of
from kerbitat.cluster.results import Ranking
from kerbitat.cluster.searching.space import LayoutBatch, Placements, Space
from kerbitat.cluster.step.candidates import Candidates, Known, candidates_of
from kerbitat.cluster.step.memory import memory_of
from kerbitat.cluster.step.rows import Mask, group_rows
from kerbitat.cluster.step.timing import lower_bound_us, timing_of
from kerbitat.cluster.step.workload import workload_of
from kerbitat.common.wording import GIB, either, shown
from kerbitat.cost.training_runs import fitted
from kerbitat.errors import InputError, LayoutError

_TIE = 1e-9  # chosen: times this close in ratio are equal, and the layout or placement that came first stays ahead


def search(job: JobLike, top: int = 10) -> Ranking:
    """The fastest layouts that fit, each in its best placement. Keys of the job's layout stay fixed, and one that
    holds a list is chosen from it. Raises a KerbitatError, which names the closest, if none fits."""
    if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
        raise InputError(f"top is {shown(top)}. Give a whole number from 1 up.")
    checked_job = read_job(job)
    totals_of(checked_job.model, checked_job.training)  # rejects the names of unknown layers before the long part
    space = Space(checked_job)
    leaders = _Leaders(space, top)
    for batch in space.batches():
        leaders.consider(batch)
    if not leaders.fastest:
        raise LayoutError(_none_fits(leaders))

    ranking = Ranking(estimate_of(checked_job, timed.layout) for timed in leaders.fastest)
    ranking.considered = leaders.considered
    ranking.fitting = leaders.fitting
    return ranking


class _Timed(NamedTuple):
    step_us: float
    layout: Layout


class _Leaders:
    """The best of the layouts so far. One is timed only if it fits, and could still be among them."""

    def __init__(self, space: Space, top: int) -> None:
        self.space = space
        self.top = top
        self.fastest: list[_Timed] = []
        self.smallest = Layout()  # the one that needs the least memory
        self.smallest_bytes = np.inf
        self.considered = 0  # counting each placement
        self.fitting = 0
        self._known = Known.of(space.job)

    def consider(self, batch: LayoutBatch) -> None:
        candidates = candidates_of(self.space.job, batch.layouts, self._known)
        peak_bytes = memory_of(candidates).sum(-1)
        smallest_row = int(peak_bytes.argmin())
        if peak_bytes[smallest_row] < self.smallest_bytes:
            self.smallest = self.space.layout(batch, smallest_row)
            self.smallest_bytes = peak_bytes[smallest_row]

        fits = peak_bytes <= self.space.job.cluster.capacity_bytes
        placements = self.space.placements(batch.layouts)
        self.considered += len(placements.row)
        self.fitting += int(fits[placements.row].sum())

        worth_timing = self._worth_timing(candidates, fits)
        if worth_timing.any():
            self._time(batch, candidates, placements.take(worth_timing[placements.row]))

    def _worth_timing(self, candidates: Candidates, fits: Mask) -> Mask:
        if len(self.fastest) < self.top or not fits.any():
            return fits
        time_to_beat_us = self.fastest[-1].step_us
        worth_timing = np.zeros_like(fits)
        worth_timing[fits] = lower_bound_us(candidates.take(fits), fitted()) <= time_to_beat_us
        return worth_timing

    def _time(self, batch: LayoutBatch, candidates: Candidates, placements: Placements) -> None:
        placed = candidates.take(placements.row)
        placed = replace(placed, layouts=placed.layouts._replace(order=placements.order))
        step_us = timing_of(workload_of(placed), fitted()).step_us

        fastest_first = np.argsort(np.round(np.log(step_us) / _TIE), kind="stable")
        # A layout's best placement is the first that it has in that order.
        best_ranks = np.sort(group_rows(placements.row[fastest_first]).first_row)
        for index in fastest_first[best_ranks[: self.top]]:
            layout = self.space.layout(batch, placements.row[index], placements.order[index])
            self.fastest.append(_Timed(step_us[index], layout))
        self.fastest.sort(key=lambda timed: timed.step_us)
        del self.fastest[self.top :]


def _none_fits(leaders: _Leaders) -> str:
    cluster = leaders.space.job.cluster
    defaults = Layout().as_table(has_experts=True)
    settings = []
    for key, value in leaders.smallest.as_table(has_experts=leaders.space.job.model.experts > 0).items():
        if value != defaults.get(key) and key != "dp_overlap":  # which takes no memory
            settings.append(f"{key}={shown(value)}")
    needed_gib = leaders.smallest_bytes / GIB
    excess_gib = (leaders.smallest_bytes - cluster.capacity_bytes) / GIB
    fixed_keys = leaders.space.fixed
    free_keys = f"free {either(fixed_keys)} in the layout, " if fixed_keys else ""
    return (
        f"No layout fits: none of the {leaders.considered:,} for {cluster.gpus} × {cluster.gpu.name}. The closest "
        f"({', '.join(settings)}) needs {needed_gib:,.1f} GiB on each GPU, {excess_gib:,.1f} GiB too much. "
        f"To make room, {free_keys}use more GPUs or ones with more memory, or shorten the sequence."
    )
