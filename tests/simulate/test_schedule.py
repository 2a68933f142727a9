import numpy as np
import pytest

from kerbitat.simulate.engine import QUEUE_LAUNCHES, Schedule, Wait, covered_us, simulate


def random_schedule(seed, count):
    rng = np.random.default_rng(seed)
    issue_us = np.cumsum(rng.exponential(5, count))
    some = sorted({*rng.integers(1, count, 4).tolist()})
    schedule = Schedule(
        issue_us=issue_us,
        host_us=issue_us[-1] + 3,
        gap_us=np.zeros(count),
        stream=np.repeat(rng.integers(3, size=count // 10), 10),
        lane=np.zeros(count, int),
        slots=np.ones(count),
        after={item: [int(rng.integers(item))] for item in rng.integers(1, count, 20).tolist()},
        waits=[Wait(item, issue_us[item - 1], [int(rng.integers(item))]) for item in some[: seed % 3]],
    )
    return schedule, rng.exponential([1, 5, 60], (count, 3))


def one_by_one(schedule, occupied_us, host_scale):
    ends, free, held = [], {}, 0.0
    for item, stream in enumerate(schedule.stream):
        for wait in (wait for wait in schedule.waits if wait.before == item):
            held = max(held, ends[wait.items[0]] - wait.at_us * host_scale)
        if item >= QUEUE_LAUNCHES:
            held = max(held, ends[item - QUEUE_LAUNCHES] - schedule.issue_us[item] * host_scale)
        awaited = [ends[other] for other in schedule.after.get(item, ())]
        free[stream] = max(schedule.issue_us[item] * host_scale + held, free.get(stream, 0), *awaited)
        free[stream] += occupied_us[item]
        ends.append(free[stream])
    return ends, max(*ends, schedule.host_us * host_scale + held)


@pytest.mark.parametrize("seed", range(12))
def test_the_simulation_in_arrays_equals_one_kernel_at_a_time(seed):
    schedule, occupied_us = random_schedule(seed, 3000 if seed % 2 else 50)
    scales = np.array([2.0, 1.0, 0.5])
    outcome = simulate(schedule, occupied_us, scales)
    for case, scale in enumerate(scales):
        ends, step_us = one_by_one(schedule, occupied_us[:, case], scale)
        assert outcome.end_us[:, case] == pytest.approx(ends)
        assert outcome.step_us[case] == pytest.approx(step_us)


def test_a_step_returns_before_the_sync_that_times_it():
    zero = np.zeros(1, int)
    schedule = Schedule(np.array([10.0]), 17.0, zero, zero, zero, zero, waits=[Wait(1, 12.0, [0], closing=True)])
    outcome = simulate(schedule, np.array([[100.0]]), np.ones(1))
    assert (outcome.return_us[0], outcome.step_us[0]) == (12, 115)


def test_overlapping_intervals_are_covered_once():
    assert covered_us(np.array([[0.0], [2], [10]]), np.array([[5.0], [3], [11]])) == [6]
