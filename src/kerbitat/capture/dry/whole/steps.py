"""Cuts a script's history into steps, and tells validation and generation from the rest of each."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

from kerbitat.capture.dry.cutting import Ranges
from kerbitat.capture.dry.history import Draw, History, Pass
from kerbitat.capture.loading import Loader
from kerbitat.capture.script_steps import PATIENCE


class Validation(NamedTuple):
    ops: range
    draws: list[Draw]


@dataclass(eq=False)
class Step:
    ops: range
    passes: list[Pass]  # without those of validation and generation
    draws: list[Draw]
    validations: list[Validation] = field(default_factory=list)
    generations: list[range] = field(default_factory=list)

    @property
    def own_ops(self) -> Ranges:
        """What is left without its validations and generations."""
        apart = sorted([*(one.ops for one in self.validations), *self.generations], key=lambda ops: ops.start)
        edges = [self.ops.start, *(edge for ops in apart for edge in (ops.start, ops.stop)), self.ops.stop]
        return tuple(range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop)


def optimizer_step_ends(history: History) -> list[int]:
    """A step is one of the busiest optimizer. Of those that take turns, as in a GAN, the last ends it."""
    counts = Counter(step.optimizer for step in history.optimizer_steps)
    wanted = max(counts.values())
    draws = max(Counter(draw.loader for draw in history.draws).values(), default=0)
    if 1 < draws < wanted - 1 and any(abs(count - draws) <= 1 for count in counts.values()):
        wanted = draws  # Another steps several times on each batch.
    last = [optimizer for optimizer, count in counts.items() if abs(count - wanted) <= 1 and 2 * count > wanted][-1]
    return sorted({step.end_op for step in history.optimizer_steps if step.optimizer == last})


def module_step_ends(passes: Sequence[Pass]) -> list[int]:
    """A step is one call of the busiest model, or one round of the models that are called along with it."""
    counts = Counter(one.model for one in passes)
    busiest, most = counts.most_common(1)[0]
    if most == 1:
        return [passes[-1].end_op]
    rounds: dict[int, dict[int, int]] = {model: {} for model in counts}  # by calls of the busiest so far: the last end
    calls = 0
    for one in passes:
        calls += one.model == busiest
        rounds[one.model][calls] = one.end_op

    def keeps_up(model: int) -> bool:
        gaps = [later - earlier for earlier, later in pairwise([0, *rounds[model], most])]
        return len(rounds[model]) > 1 and max(gaps) <= PATIENCE

    members = [model for model in counts if keeps_up(model)]
    fewest = min(len(rounds[model]) for model in members)
    rarest = [model for model in members if len(rounds[model]) <= fewest + 1]
    return list(rounds[rarest[-1]].values())


def steps_between(history: History, begin: int, ends: Sequence[int]) -> list[Step]:
    pass_starts = [one.first_op for one in history.passes]
    draw_positions = [draw.position for draw in history.draws]
    steps = []
    for start, stop in pairwise([begin, *ends]):
        passes = history.passes[bisect_left(pass_starts, start) : bisect_left(pass_starts, stop)]
        draws = history.draws[bisect_left(draw_positions, start) : bisect_left(draw_positions, stop)]
        steps.append(Step(range(start, stop), passes, draws))
    return steps


class Sorter:
    """Takes validation and generation out of training steps. Both are passes whose results reach no loss."""

    def __init__(self, history: History, grad_was_on: bytearray) -> None:
        self._history, self._grad_was_on = history, grad_was_on
        self._draw_positions = [draw.position for draw in history.draws]
        feeding = (self._draw_before(one) for one in history.passes if one.has_grad and history.teaches(one))
        counts = Counter(draw.loader for draw in feeding if draw)
        # A step right after validation may seem to be fed by its loader, if the training batch was fetched ahead.
        self.training_loaders: set[Loader] = {one for one, count in counts.items() if 2 * count > max(counts.values())}

    def sort(self, steps: list[Step]) -> None:
        trained = [step for step in steps if any(map(self._history.teaches, step.passes))]
        idle_runs = {id(step): self._idle_runs(step) for step in trained}
        is_routine = len(trained) > 1 and all(idle_runs[id(step)] for step in trained[1:])
        for step in trained:
            for passes, room in idle_runs[id(step)]:
                self._take_out(step, passes, room, is_routine)

    def sort_tail(self, tail: Step) -> None:
        """After the last step, only passes over a held-out loader are a validation."""
        for loader, passes in groupby(list(tail.passes), partial(self._loader_behind, tail)):
            if loader is not None and loader not in self.training_loaders:
                fed = list(passes)
                draws = [draw for draw in tail.draws if draw.loader is loader and draw.position < fed[-1].end_op]
                tail.validations.append(Validation(range(fed[0].first_op, fed[-1].end_op), draws))

    def _loader_behind(self, step: Step, one: Pass) -> Loader | None:
        draw = self._draw_before(one)
        return draw.loader if draw and draw.position >= step.ops.start else None

    def _draw_before(self, one: Pass) -> Draw | None:
        index = bisect_left(self._draw_positions, one.first_op + 1) - 1
        return self._history.draws[index] if index >= 0 else None

    def _idle_runs(self, step: Step) -> list[tuple[list[Pass], range]]:
        """Each run of passes that teach nothing, with the ops between the passes on either side of it."""
        groups = [(teaches, list(passes)) for teaches, passes in groupby(step.passes, self._history.teaches)]
        runs = []
        for index, (teaches, passes) in enumerate(groups):
            if not teaches:
                start = groups[index - 1][1][-1].end_op if index else step.ops.start
                stop = groups[index + 1][1][0].first_op if index + 1 < len(groups) else step.ops.stop
                runs.append((passes, range(start, stop)))
        return runs

    def _take_out(self, step: Step, passes: list[Pass], room: range, is_routine: bool) -> None:
        ops = self._extent(passes, room)
        fed_by = self._loader_behind(step, passes[0])
        is_held_out = fed_by is not None and fed_by not in self.training_loaders
        is_training_mode = all(one.is_training for one in passes)
        runs_trained_model = any(one.trainable in self._history.optimized for one in passes)
        generates = any(one.continues for one in passes)
        if generates and not is_held_out and (is_training_mode or fed_by is not None or not runs_trained_model):
            step.generations.append(ops)
        elif is_held_out or (runs_trained_model and not (is_routine and is_training_mode)):
            draws = [one for one in step.draws if one.loader not in self.training_loaders]
            step.validations.append(Validation(ops, [one for one in draws if room.start <= one.position <= room.stop]))
            step.draws = [one for one in step.draws if one not in step.validations[-1].draws]
        else:
            return  # a second model, or an agent that acts in every step
        step.passes = [one for one in step.passes if one.first_op not in ops]

    def _extent(self, passes: list[Pass], room: range) -> range:
        """The passes, and the ops around them that are in the same `no_grad` block."""
        start, stop = passes[0].first_op, passes[-1].end_op
        if not passes[0].has_grad:
            start = max(room.start, self._grad_was_on.rfind(1, room.start, start) + 1)
        if not passes[-1].has_grad:
            following = self._grad_was_on.find(1, stop, room.stop)
            stop = room.stop if following < 0 else following
        return range(start, stop)
