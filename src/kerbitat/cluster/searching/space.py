"""Every valid layout of a job, in batches."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from msgspec import structs

from kerbitat.cluster.job import layout as rules
from kerbitat.cluster.job.layout import CP_MODES, ORDERS, RECOMPUTE, Layout
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.step.candidates import Layouts, distinct, split_of
from kerbitat.cluster.transformer.description import divisors
from kerbitat.cost.costs import Ints
from kerbitat.errors import InputError, LayoutError

MOST_SPLITS = 2_000_000  # of the degrees and the batch; each has up to 36 sets of options, and its placements
_SPLITS_IN_BATCH = 2500
# Of orders that place GPUs alike, the first is taken. This puts the two that Megatron-LM has flags for first.
_BY_PREFERENCE = sorted(ORDERS, key=lambda order: "tp-cp" not in order)

_Rule = Callable[[Job, Layout], str | None]


class Space:
    """A key of the job's layout is fixed, or chosen from the list that it holds."""

    def __init__(self, job: Job) -> None:
        self.job, self.fixed = job, {}
        for key, given in rules.given_keys(job).items():
            values = given if isinstance(given, list | tuple) and given else [given]
            self.fixed[key] = list(dict.fromkeys(rules.checked(key, value) for value in values))
        self._refusals: dict[int, str] = {}  # the first by each rule
        self.splits = self._splits()
        if not self.splits:
            reason = self._refusals[max(self._refusals)]
            raise LayoutError(f"No layout of {job.cluster.gpus} GPUs is valid for this job. In the closest, {reason}")

    def _choices(self, key: str, free: Sequence[Any]) -> Sequence[Any]:
        return self.fixed.get(key, free)

    def _splits(self) -> list[Layout]:
        """Sets the keys a few at a time, and drops a layout as soon as a rule refuses it."""
        job, gpus = self.job, self.job.cluster.gpus
        layers, batch = job.model.layers, job.training.global_batch
        steps: tuple[tuple[_Rule | None, Callable[[Layout], dict[str, Any]]], ...] = (
            (rules.tensor_problem, lambda x: {"tp": divisors(gpus), "tp_rows": [1]}),
            (rules.context_problem, lambda x: {"cp": divisors(max(1, gpus // x.tp)), "cp_mode": CP_MODES}),
            (None, lambda x: {"pp": divisors(max(1, gpus // (x.tp * x.cp)))}),
            (rules.count_problem, lambda x: {"dp": [max(1, gpus // (x.tp * x.cp * x.pp))]}),
            (rules.expert_problem, lambda x: {"ep": divisors(job.model.experts or 1)}),
            (
                rules.pipeline_problem,
                lambda x: {
                    "interleave": rules.interleaves(layers, x.pp),
                    "first_stage_layers": [None],
                    "last_stage_layers": [None],
                },
            ),
            (rules.batch_problem, lambda x: {"micro_batch": divisors(max(1, batch // x.dp))}),
            (rules.sequence_problem, lambda x: {"sequence_parallel": [False, True]}),
        )
        found = [Layout()]
        for depth, (rule, free) in enumerate(steps):
            # The last step nearly doubles them, which is counted in early so that a refusal comes quickly.
            planned = sum(prod(len(self._choices(*item)) for item in free(x).items()) for x in found)
            if planned * (1 if free is steps[-1][1] else 2) > MOST_SPLITS:
                raise InputError(
                    f"This job splits in more than {MOST_SPLITS:,} ways. "
                    "Fix some keys of its layout, such as cp or micro_batch."
                )
            grown = (y for x in found for y in self._grown(x, free(x)))
            found = [y for y in grown if rule is None or self._passes(depth, rule(job, y))]
        # Those that share their layers go into one batch. Those with few tokens, the easiest to rule out, go last.
        return sorted(found, key=lambda x: (x.cp / x.micro_batch, x.tp, x.cp))

    def _grown(self, x: Layout, free: dict[str, Any]) -> Iterator[Layout]:
        choices = {key: self._choices(key, values) for key, values in free.items()}
        for values in product(*choices.values()):
            y = structs.replace(x, **dict(zip(choices, values, strict=True)))
            idle = {"cp_mode": y.cp == 1, "sequence_parallel": y.tp == 1 or y.tp_rows > 1}
            if not any(idle.get(key) and getattr(y, key) != tried[0] for key, tried in choices.items()):
                yield y

    def _passes(self, depth: int, problem: str | None) -> bool:
        if problem:
            self._refusals.setdefault(depth, problem)
        return problem is None

    def batches(self) -> Iterator[tuple[Layouts, Ints]]:
        """Layouts in their first placement, and the index of each one's split."""
        choices = (
            self._choices("tp_overlap", [False, True]),
            self._choices("dp_overlap", [True]),
            self._choices("zero", range(4)),
            [RECOMPUTE.index(way) for way in self._choices("recompute", RECOMPUTE)],
            [ORDERS.index(self._choices("order", ORDERS)[0])],
        )
        options = np.array(list(product(*choices)), dtype=np.int64).T
        for start in range(0, len(self.splits), _SPLITS_IN_BATCH):
            some = self.splits[start : start + _SPLITS_IN_BATCH]
            splits = np.array([(*split_of(self.job, x), x.sequence_parallel) for x in some], dtype=np.int64).T
            x = Layouts(*np.repeat(splits, options.shape[1], axis=1), *np.tile(options, len(some)))
            if "tp_overlap" in self.fixed and "dp_overlap" not in self.fixed:
                x = x._replace(dp_overlap=rules.overlaps_by_default(x))
            # An option that would change nothing is tried with its first value only.
            overlappable = (x.tp > 1) & ((x.sequence_parallel > 0) | (x.tp_rows > 1))
            new = (overlappable | (x.tp_overlap == choices[0][0])) & ((x.dp * x.cp > 1) | (x.zero == choices[2][0]))
            if "zero" not in self.fixed:
                new &= (x.pp == 1) | (x.zero < 2)
            yield x.take(new), start + np.repeat(np.arange(len(some)), options.shape[1])[new]

    def placements(self, x: Layouts) -> tuple[Ints, Ints]:
        """For each distinct way to place each layout on domains: the layout's row, and an order that gives it."""
        orders = np.array([ORDERS.index(order) for order in self._choices("order", _BY_PREFERENCE)])
        firsts, degrees = distinct(x.tp, x.cp, x.dp, x.pp)
        every = x.take(np.repeat(firsts, len(orders)))._replace(order=np.tile(orders, len(firsts)))
        inside = every.in_domain(self.job.cluster.per_domain)
        new = np.zeros(len(every.dp), dtype=bool)
        new[distinct(every.tp, every.cp, every.dp, *(inside[axis] for axis in rules.AXES))[0]] = True
        rows, order = np.nonzero(new.reshape(len(firsts), len(orders))[degrees])
        return rows, orders[order]

    def layout(self, x: Layouts, row: int, split: int) -> Layout:
        return structs.replace(
            self.splits[split],
            tp_overlap=bool(x.tp_overlap[row]),
            dp_overlap=bool(x.dp_overlap[row]),
            zero=int(x.zero[row]),
            recompute=RECOMPUTE[x.recompute[row]],
            order=ORDERS[x.order[row]],
        )
