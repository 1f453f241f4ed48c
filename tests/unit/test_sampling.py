"""Which steps are split into phases, and what is estimated from them."""

import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_agent.phases.sample_log import SampleLog
from gpuprof_agent.phases.schedule import STEADY_LEVEL, Schedule, next_sampled_step
from gpuprof_protos.vitals import Sample


def levels_for(durations, **options):
    schedule = Schedule(**options)
    return [
        schedule.level_after([seconds], statistics.median(durations[max(0, index - 31) : index + 1]))
        for index, seconds in enumerate(durations)
    ]


def noisy(seconds, count, spread=0.03):
    noise = random.Random(count)
    return [seconds * noise.lognormvariate(0, spread) for _ in range(count)]


@pytest.mark.parametrize("spread", [0.01, 0.1, 0.2])
@pytest.mark.parametrize("seconds", [0.001, 0.05, 0.1, 0.4, 30])
def test_few_steps_are_sampled_in_the_long_run_even_if_they_are_uneven_and_pause(seconds, spread):
    durations = noisy(seconds, 10_000, spread)
    durations[::500] = [60] * 20

    assert statistics.fmean(2**-level for level in levels_for(durations)) < 1 / 12


@pytest.mark.parametrize("factor", [0.8, 1.2, 5])
def test_sampling_is_dense_at_the_start_and_for_a_while_after_a_change(factor):
    levels = levels_for(noisy(2, 200) + noisy(2 * factor, 200))

    assert set(levels[:30]) == set(levels[208:230]) == {0}
    assert set(levels[40:200]) == set(levels[250:]) == {STEADY_LEVEL}


def test_a_slow_drift_counts_as_a_change():
    assert 0 in levels_for([2 * 1.0002**step for step in range(500)])[100:]


def test_it_can_be_kept_dense():
    assert set(levels_for(noisy(2, 200), always_dense=True)) == {0}


@given(st.integers(0, 10**12), st.integers(1, 12))
def test_ranks_at_different_rates_share_samples(after, level):
    step = next_sampled_step(after, level)

    assert after < step <= after + 2 ** (level + 1)
    assert next_sampled_step(step - 1, level - 1) == step


def test_samples_hit_every_phase_of_a_cycle():
    steps = [0]
    for _ in range(800):
        steps.append(next_sampled_step(steps[-1], 3))

    for cycle in (2, 3, 8, 10):
        shares = [sum(step % cycle == place for step in steps) * cycle / 800 for place in range(cycle)]
        assert min(shares) > 0.7


def test_totals_grow_between_samples_and_count_a_pause_once():
    log = SampleLog()
    log.add(Sample(1, 0, (0.25, 0.75, 0, 0, 0, 0, 0)), 1)
    log.estimate_until(20)
    assert log.totals[:2] == [5, 15]

    log.add(Sample(21, 0, (0, 0, 0, 0, 0, 0, 100)), 1)
    log.estimate_until(31)
    assert log.totals[-1] == 100 + 10 * 2 / 2
