"""Faults in jobs that also pause, or whose steps differ in length anyway."""

import random

import pytest

from tests.support.habits import FAULTS, HABITS, Case
from tests.support.simulated import diagnose, only_finding, simulate


def assert_is_explained(case):
    (finding,) = case.diagnose().findings

    assert (finding.ranks, finding.phase) == FAULTS[case.fault][:2]
    assert finding.seconds_per_step == pytest.approx(case.cost, rel=0.15)


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("fault", ["slow network", "slow logging"])
@pytest.mark.parametrize("habit", [habit for habit in HABITS if habit != "sorted batches"])
def test_a_slowdown_of_all_ranks_is_found_whatever_else_the_job_does(habit, fault, scale):
    assert_is_explained(Case((habit,), fault, scale=scale))


@pytest.mark.parametrize("lasted_steps", range(130, 200, 7))
def test_no_checkpoint_clears_a_slowdown_or_puts_it_on_the_rank_that_saves(lasted_steps):
    assert_is_explained(Case(("checkpoints",), "slow logging", lasted_steps=lasted_steps, scale=10))


@pytest.mark.parametrize(
    "case",
    [
        Case(("varied batches", "checkpoints"), "slow network", onset=4000, ranks=2),
        Case(("rollouts",), "download", onset=667, lasted_steps=726, scale=3),
        Case(("two lengths",), "download", 1806, 743, scale=10, seed=253401),
        Case(("unseen batches",), "slow machine", 918, 640, scale=0.4, ranks=2, seed=896080),
    ],
    ids=["forgotten pauses", "a download in a rollout", "long steps in a row", "a rise is no spells"],
)
def test_other_long_steps_leave_the_cost_as_it_is(case):
    assert_is_explained(case)


@pytest.mark.parametrize("seed", range(6))
def test_a_straggler_among_rollouts_is_not_a_slowdown_as_well(seed):
    assert_is_explained(Case(("rollouts",), "slow machine", lasted_steps=600, scale=0.4, seed=seed))


@pytest.mark.parametrize(
    "case",
    [
        Case(("two lengths", "checkpoints"), None, 1856, 698, scale=0.4, ranks=2, seed=953800),
        Case(("two lengths", "evaluations"), None, 2470, 659, scale=0.4, ranks=2, seed=663221),
        Case(("sorted batches",), None, 2998, 323, scale=10, ranks=2, seed=438434),
        *(Case((habit,), None, scale=3) for habit in HABITS),
    ],
    ids=lambda case: ", ".join(case.habits),
)
def test_habits_alone_are_no_finding(case):
    assert case.diagnose().findings == []


@pytest.mark.parametrize(
    ("work", "reason", "evidence"),
    [
        (150, "more_work", "its batches are 1.5 times as large as before"),
        (100, None, "the sizes of its batches do not explain that"),
    ],
)
def test_a_slowdown_says_whether_batches_grew_long_after_the_ledger_forgot_them(work, reason, evidence):
    def extra(_, step):
        return {"work": work, "backward": 0.04} if step > 300 else {"work": 100}

    finding = only_finding(simulate(2, 1000, extra, scale=3))

    assert (finding.kind, finding.reason, finding.evidence[-1]) == ("slowdown", reason, evidence)


def after_two_faults(first, second):
    def extra(rank, step):
        return (first(rank) if step > 400 else {}) | (second if step > 700 else {})

    return diagnose(simulate(3, 1000, extra, scale=3)).findings


@pytest.mark.parametrize(
    ("first", "kind"),
    [(lambda rank: {"forward": 0.02 * (rank == 1)}, "straggler"), (lambda _: {"input": 0.02}, "bottleneck")],
    ids=["straggler", "bottleneck"],
)
def test_a_slowdown_beside_another_finding_is_not_hidden_by_it_and_does_not_count_it_again(first, kind):
    slowdown, other = after_two_faults(first, {"wait": 0.03})

    assert (slowdown.kind, slowdown.phase, other.kind) == ("slowdown", "wait", kind)
    assert slowdown.seconds_per_step == pytest.approx(0.09, rel=0.1)


def test_a_slowdown_gives_each_phase_that_grew():
    (finding,) = after_two_faults(lambda _: {"backward": 0.02}, {"wait": 0.03})

    grown = [line.partition(" grew")[0] for line in finding.evidence]
    assert grown == ["waiting for other ranks", "the backward pass"]


@pytest.mark.parametrize("seed", range(6))
def test_varied_batches_that_grow_are_named_as_the_reason_with_their_step(seed):
    def extra(_, step):
        work = random.Random(f"{seed} {step}").uniform(60, 140) * (1.5 if step > 250 else 1)
        return {"work": work, "forward": 0.001 * work}

    finding = only_finding(simulate(2, 600 + 20 * seed, extra))

    assert (finding.reason, finding.since_step) == ("more_work", pytest.approx(250, abs=30))
