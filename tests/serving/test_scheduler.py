"""The scheduler against queueing theory, with steps of a made-up length."""

import numpy as np
import pytest

from kerbitat.serving.scheduler import Batch, Load, Rules, simulate

STEP_US = 1000.0
ROOMY = Rules(batched_tokens=10**6, batch=10**6, kv_tokens=1e12)


def same_time(*_):
    return STEP_US


def poisson_us(count, mean_gap_us):
    return np.cumsum(np.random.default_rng(0).exponential(mean_gap_us, count)).tolist()


def first_us(schedule):
    return np.array(schedule.ends_us)[schedule.first_run] - schedule.arrivals_us


def stay_us(schedule):
    return np.array(schedule.ends_us)[schedule.last_run] - schedule.arrivals_us


def batches(schedule):
    return [Batch(*one) for one in schedule.batches]


@pytest.mark.parametrize("utilisation", [0.3, 0.6, 0.8])
@pytest.mark.parametrize("outputs", [[10], [2, 18]])
def test_one_at_a_time_waits_as_pollaczek_and_khinchine_say(utilisation, outputs):
    count = 30_000
    drawn = np.random.default_rng(1).choice(outputs, count)
    service_us = STEP_US * drawn
    gap_us = service_us.mean() / utilisation
    load = Load([5] * count, drawn.tolist(), poisson_us(count, gap_us))
    schedule = simulate(load, ROOMY._replace(batch=1), same_time)
    wait_us = (service_us**2).mean() / gap_us / (2 * (1 - utilisation))
    assert first_us(schedule).mean() - STEP_US == pytest.approx(wait_us, rel=0.1)


def test_with_room_for_all_a_request_waits_half_a_step():
    count = 5000
    schedule = simulate(Load([5] * count, [100] * count, poisson_us(count, 5 * STEP_US)), ROOMY, same_time)
    assert first_us(schedule).mean() == pytest.approx(1.5 * STEP_US, rel=0.02)


def test_littles_law_gives_the_mean_batch():
    count, outputs, gap_us = 5000, 100, 5 * STEP_US
    schedule = simulate(Load([5] * count, [outputs] * count, poisson_us(count, gap_us)), ROOMY, same_time)
    at_work = np.average([one.decodes + one.prompts for one in batches(schedule)], weights=schedule.repeats)
    assert at_work == pytest.approx(outputs * STEP_US / gap_us, rel=0.03)


@pytest.mark.parametrize("batch", [4, 64])
def test_littles_law_holds_at_a_fixed_concurrency(batch):
    count, concurrency = 3000, 16
    load = Load([50] * count, np.random.default_rng(0).integers(5, 50, count).tolist(), [0.0] * concurrency)
    schedule = simulate(load, ROOMY._replace(batch=batch, batched_tokens=128), same_time)
    assert count / schedule.ends_us[-1] * stay_us(schedule).mean() == pytest.approx(concurrency, rel=0.01)


def test_a_long_prompt_is_cut_to_the_budget():
    schedule = simulate(Load([250], [1], [0.0]), ROOMY._replace(batched_tokens=100), same_time)
    assert [one.prompt_tokens for one in batches(schedule)] == [100, 100, 50]
    assert sum(one.pairs for one in batches(schedule)) == 250**2 / 2


def test_a_shared_prefix_is_attended_to_but_not_computed():
    schedule = simulate(Load([1000], [2], [0.0]), ROOMY._replace(prefix_tokens=900), same_time)
    prefill, decode = batches(schedule)
    assert (prefill.prompt_tokens, prefill.pairs, decode.context) == (100, 100 * 950, 1001)


@pytest.mark.parametrize(("mixes", "decodes"), [(True, 1), (False, 0)])
def test_only_some_engines_decode_beside_a_prompt(mixes, decodes):
    schedule = simulate(Load([10, 10], [50, 2], [0.0, 5.5 * STEP_US]), ROOMY._replace(mixes=mixes), same_time)
    assert [one.decodes for one in batches(schedule) if one.prompts] == [0, decodes]


def test_a_full_cache_preempts_unless_room_was_reserved():
    load = Load([100] * 8, [400] * 8, [0.0] * 8)
    tight = ROOMY._replace(kv_tokens=2000)
    hopeful = simulate(load, tight, same_time)
    careful = simulate(load, tight._replace(reserved_output_share=1.0), same_time)
    assert hopeful.preemptions > 0
    assert sum(one.prompt_tokens for one in batches(hopeful)) > 800
    assert careful.preemptions == 0
    assert max(one.decodes for one in batches(careful)) == 4


@pytest.mark.parametrize("seed", range(20))
def test_every_token_is_made_once_and_within_the_rules(seed):
    random = np.random.default_rng(seed)
    inputs, outputs = random.integers(1, 300, (2, 60)).tolist()
    rules = Rules(
        batched_tokens=int(random.integers(32, 512)),
        batch=int(random.integers(1, 32)),
        kv_tokens=float(random.integers(600, 4000)),
        mixes=bool(seed % 2),
        fills_budget=bool(seed % 3),
    )
    schedule = simulate(Load(inputs, outputs, poisson_us(60, 20 * STEP_US)), rules, same_time)
    steps = batches(schedule)
    decoded = np.dot([one.decodes for one in steps], schedule.repeats)
    assert decoded + len(inputs) + schedule.preemptions == sum(outputs)
    assert max(one.decodes + one.prompt_tokens for one in steps) <= rules.batched_tokens
    assert max(one.decodes + one.prompts for one in steps) <= rules.batch
    assert max(one.context for one in steps) <= rules.kv_tokens
    assert first_us(schedule).min() >= STEP_US - 1e-6
