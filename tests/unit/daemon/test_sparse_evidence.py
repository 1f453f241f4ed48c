"""Findings whose evidence is thin: losses that vary widely, and slow steps that nothing saw."""

import random
import statistics

import pytest

from gpuprof_agent.telemetry.phases.schedule import next_sampled_step
from tests.support.simulated import diagnose, simulate


def with_uneven_batches(seed, steps):
    """The diagnosis and the true cost, where batches are equal for 100 steps and then differ for so many."""

    def work(rank, step):
        return 100 * random.Random(f"{seed} {rank} {step}").uniform(0.2, 1.8) if step > 100 else 100

    def extra(rank, step):
        return {"work": work(rank, step), "forward": 0.002 * work(rank, step)}

    gains = [2 * 0.002 * abs(work(0, step) - work(1, step)) / 2 for step in range(101, 101 + steps)]
    return diagnose(simulate(2, 100 + steps, extra, scale=2)), statistics.fmean(gains)


@pytest.mark.parametrize("seed", range(12))
def test_uneven_batches_are_judged_and_priced_over_all_the_steps_since_they_began(seed):
    diagnosis, cost = with_uneven_batches(seed, 100)

    assert [(each.reason, each.seconds_per_step) for each in diagnosis.findings] == [
        ("more_work", pytest.approx(cost, rel=0.07))
    ]


def test_a_job_whose_batches_have_just_become_uneven_is_never_called_healthy():
    assert "healthy" not in {with_uneven_batches(seed, 20)[0].verdict for seed in range(30)}


def with_delays(unmeasured_delay):
    """Steps of 20 ms, where rank 1 loses 0.4 s in two that are measured, and more in one that is not."""
    measured = [next_sampled_step(after, 4) for after in (1100, 1150)]
    hidden = next(step for step in range(1050, 1060) if next_sampled_step(step - 1, 3) != step)
    delays = dict.fromkeys(measured, 2.0) | {hidden: unmeasured_delay / 0.2}
    reports = simulate(3, 1200, lambda rank, step: {"input": delays.get(step, 0) * (rank == 1)}, scale=0.2)
    return diagnose(reports).findings, [hidden, *measured]


def test_a_slow_step_that_nothing_saw_counts_with_the_others_of_its_length():
    (finding,), steps = with_delays(0.4)

    assert (finding.kind, finding.ranks, finding.cause, finding.slow_steps) == ("spike", [1], "input", steps)


def test_one_of_another_length_is_not_put_down_to_their_rank():
    assert with_delays(1.0)[0] == []
