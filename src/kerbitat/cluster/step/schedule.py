"""The 1F1B pipeline schedule, plain and interleaved, simulated pass by pass.

The model is cut into p × v pieces, and stage i of p holds the pieces i, i + p, i + 2p and so on: its v chunks. A stage
first runs some forward passes, then one forward and one backward in turn, and at last the backward passes that remain.

    warm-up = p - i - 1                     forward passes, if v = 1
    warm-up = 2 (p - i - 1) + (v - 1) p     if v > 1

If each stage takes t for both passes of a micro-batch, m of them take (m + (p - 1) / v) × t. Estimates use such a
closed form, in `timing.py`; this module is for drawing the schedule.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

MOST_SLOTS = 16384  # chosen; a longer schedule only repeats its middle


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


class _Pass(NamedTuple):
    micro_batch: int
    chunk: int
    backward: bool


def simulate(times_ms: Sequence[tuple[float, float]], micro_batches: int, chunks: int) -> Schedule:
    """`times_ms` has each stage's forward and backward time for a micro-batch, which its chunks share equally."""
    stages = len(times_ms)
    passes_each = 2 * chunks * stages  # a micro-batch goes through every piece of the model, and back
    micro_batches = min(micro_batches, _most_micro_batches(passes_each, stages))

    # For each stage:
    waiting = [_order(stage, stages, micro_batches, chunks) for stage in range(stages)]
    free_at_ms = [0.0] * stages
    # For each micro-batch:
    passes_done = [0] * micro_batches
    ready_at_ms = [0.0] * micro_batches

    slots = []
    stages_to_try = deque([0])
    while stages_to_try:
        stage = stages_to_try.popleft()
        forward_ms, backward_ms = times_ms[stage]
        while waiting[stage]:
            micro_batch, chunk, backward = waiting[stage][0]
            piece = chunk * stages + stage
            passes_before = passes_each - 1 - piece if backward else piece
            if passes_done[micro_batch] != passes_before:
                break
            waiting[stage].popleft()
            start_ms = max(free_at_ms[stage], ready_at_ms[micro_batch])
            duration_ms = (backward_ms if backward else forward_ms) / chunks
            slots.append(Slot(stage, micro_batch, chunk, backward, start_ms, duration_ms))
            free_at_ms[stage] = start_ms + duration_ms
            ready_at_ms[micro_batch] = start_ms + duration_ms
            passes_done[micro_batch] += 1
            receiver = stage - 1 if backward else stage + 1
            stages_to_try.append(receiver % stages)
    assert not any(waiting), "the schedule deadlocked"
    slots.sort(key=lambda slot: slot.stage)
    return Schedule(stages=stages, micro_batches=micro_batches, length_ms=max(free_at_ms), slots=slots)


def _most_micro_batches(passes_each: int, stages: int) -> int:
    """Those that fit in MOST_SLOTS: whole rounds of one for each stage, if there is room for a round."""
    room = max(1, MOST_SLOTS // passes_each)
    if room < stages:
        return room
    return room - room % stages


def _order(stage: int, stages: int, micro_batches: int, chunks: int) -> deque[_Pass]:
    """The passes that a stage runs, in Megatron-LM's order: a round of micro-batches takes one chunk at a time."""
    forward = []
    backward = []
    for round_start in range(0, micro_batches, stages):
        round_end = min(round_start + stages, micro_batches)
        for chunk in range(chunks):
            for micro_batch in range(round_start, round_end):
                forward.append(_Pass(micro_batch, chunk, backward=False))
                backward.append(_Pass(micro_batch, chunks - 1 - chunk, backward=True))

    later_stages = stages - stage - 1
    warm_up = later_stages if chunks == 1 else 2 * later_stages + (chunks - 1) * stages
    order = deque(forward[:warm_up])
    steady = forward[warm_up:]
    for one_forward, one_backward in zip(steady, backward, strict=False):
        order += (one_forward, one_backward)
    order += backward[len(steady) :]
    return order
