"""Which steps are split into phases, and what is estimated from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_agent.steps.chores import Chores
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.phases.sampler import Sampler
from gpuprof_agent.telemetry.phases.schedule import affordable_level, next_sampled_step
from gpuprof_agent.telemetry.phases.totals import PhaseTotals
from gpuprof_protos.formats.vitals import PHASES, Sample, Span


@pytest.mark.parametrize("seconds", [1e-4, 0.003, 0.02, 0.06, 0.1, 2, 600])
@pytest.mark.parametrize(("marks", "events"), [(8, 0), (400, 400)])
def test_measuring_keeps_to_its_share_of_the_time(seconds, marks, events):
    cost = 160e-6 + 4e-6 * marks + 10e-6 * events

    assert cost / 2 ** affordable_level(seconds, marks, events, steady=True) <= 0.0014 * seconds


@given(st.floats(1e-4, 0.1))
def test_a_steady_job_of_short_steps_still_has_one_measured_every_two_seconds(seconds):
    level = affordable_level(seconds, 9, steady=True)

    assert seconds * 2**level <= 2
    assert level == 0 or level >= affordable_level(seconds, 9)


@pytest.mark.parametrize("setting", ["1", "dense"])
def test_every_step_is_measured_once_steps_are_long_enough_on_average(monkeypatch, setting):
    monkeypatch.setenv("GPUPROF_PHASES", setting)
    monkeypatch.setattr(probes, "installed", True)
    monkeypatch.setattr(probes, "timeline", None)
    now, sampled = [0], set()
    steps = Steps(memoryview(bytearray(64)).cast("q"), lambda: now[0])
    sampler = Sampler(steps, Chores(steps), lambda: False)

    for milliseconds in [10] * 256 + ([10] * 15 + [1600]) * 12:
        now[0] += milliseconds * 10**6
        steps.boundary()
        sampler.follow_step_time()
        sampled.update(timeline.step for timeline in sampler.finished)

    assert len(sampled.intersection(range(128, 256))) == 8
    assert sampled.issuperset(range(400, 448))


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


def test_totals_add_up_to_the_time_that_passed_and_split_pauses_apart_from_other_steps():
    totals = PhaseTotals()

    def grown_by(durations, gc_seconds=0, **sampled):
        before = list(totals.seconds)
        span = Span(1, len(durations), 0, 0, sum(durations), 1, gc_seconds, 0, 0, 0, ())
        samples = [Sample(1, 0, tuple(sampled.get(name, 0) for name in PHASES))] if sampled else []
        totals.add(span, durations, samples, 1)
        return {
            name: new - old
            for name, old, new in zip(PHASES, before, totals.seconds, strict=True)
            if new > old
        }

    assert grown_by([1] * 4, forward=0.25, backward=0.75) == {"forward": 1, "backward": 3}
    assert grown_by([20]) == {"other": 20}
    assert grown_by([20], input=20) == grown_by([20]) == {"input": 20}
    assert grown_by([1] * 8) == {"forward": 2, "backward": 6}
    assert grown_by([20], gc_seconds=19) == {"input": 1, "gc": 19}
