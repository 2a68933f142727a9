"""The 1F1B pipeline schedule, plain and interleaved, pass by pass.

`timing.py` has the same schedule's length in closed form, which is what estimates use.
"""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

MOST_SLOTS = 16384  # a longer schedule only repeats its middle


class Slot(Struct, array_like=True, gc=False):
    stage: int
    micro_batch: int
    chunk: int  # which of the stage's interleaved pieces of the model
    backward: bool
    start_ms: float
    duration_ms: float


class Schedule(Struct, kw_only=True):
    stages: int
    micro_batches: int  # those in `slots`; fewer than the step's if that has very many
    length_ms: float
    slots: list[Slot]  # by stage, then by start


def _order(stage: int, stages: int, micro_batches: int, chunks: int) -> deque[tuple[int, int, bool]]:
    """The (micro-batch, chunk, backward) that a stage runs, in Megatron-LM's order."""
    forward = [
        (micro_batch, chunk, False)
        for first in range(0, micro_batches, stages)
        for chunk in range(chunks)
        for micro_batch in range(first, min(first + stages, micro_batches))
    ]
    backward = [(micro_batch, chunks - 1 - chunk, True) for micro_batch, chunk, _ in forward]
    later = stages - stage - 1
    warm_up = min(len(forward), later if chunks == 1 else 2 * later + (chunks - 1) * stages)
    steady = [one for pair in zip(forward[warm_up:], backward, strict=False) for one in pair]
    return deque(forward[:warm_up] + steady + backward[len(forward) - warm_up :])


def simulate(times_ms: Sequence[tuple[float, float]], micro_batches: int, chunks: int) -> Schedule:
    """`times_ms` has each stage's forward and backward time for a micro-batch, which its chunks share equally."""
    stages = len(times_ms)
    room = max(1, MOST_SLOTS // (2 * chunks * stages))
    micro_batches = min(micro_batches, room // stages * stages or room)  # whole rounds, if there is room for one
    waiting = [_order(stage, stages, micro_batches, chunks) for stage in range(stages)]
    free = [0.0] * stages
    slots: list[list[Slot]] = [[] for _ in range(stages)]
    # A micro-batch passes through every chunk and back. `reached` is how far it has got, and when.
    reached = [(0, 0.0)] * micro_batches
    ready = deque([0])
    while ready:
        stage = ready.popleft()
        while waiting[stage]:
            micro_batch, chunk, backward = waiting[stage][0]
            depth = chunk * stages + stage
            passed, arrival = reached[micro_batch]
            if passed != (2 * chunks * stages - 1 - depth if backward else depth):
                break
            waiting[stage].popleft()
            start, duration = max(free[stage], arrival), times_ms[stage][backward] / chunks
            slots[stage].append(Slot(stage, micro_batch, chunk, backward, start, duration))
            free[stage] = start + duration
            reached[micro_batch] = passed + 1, free[stage]
            ready.append((stage + (-1 if backward else 1)) % stages)
    assert not any(waiting), "the schedule deadlocked"
    flat = [slot for row in slots for slot in row]
    return Schedule(stages=stages, micro_batches=micro_batches, length_ms=max(free), slots=flat)
