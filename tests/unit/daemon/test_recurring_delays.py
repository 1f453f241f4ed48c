"""Delays that come every few steps or every few hundred, of which a rank measures and samples only some."""

import random

import pytest

from tests.support.recurring import ALL, IN_TURN, Recurring
from tests.support.simulated import diagnose, only_finding, simulate


def assert_explained(delay):
    diagnosis, cost = delay.diagnose()
    assert [(each.ranks, each.phase, each.seconds_per_step) for each in diagnosis.findings] == [
        (delay.culprits, delay.phase, pytest.approx(cost, rel=0.15))
    ]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("who", [1, ALL, IN_TURN])
@pytest.mark.parametrize("ranks", [2, 6])
def test_a_short_delay_among_short_steps_gets_its_whole_cost_and_no_other_rank(ranks, who, seed):
    assert_explained(Recurring(0.035, 0.17, 20, who=who, ranks=ranks, seed=seed))


def test_a_delay_in_the_backward_pass_is_not_taken_for_waiting_in_the_steps_that_were_not_measured():
    assert_explained(Recurring(0.035, 0.1, 10, "backward"))


@pytest.mark.parametrize(
    "delay",
    [
        Recurring(1, 0.7, 3, lasted_seconds=120),
        Recurring(0.3, 0.2, 4, who=ALL, lasted_seconds=60),
        Recurring(0.035, 0.066, 3, who=ALL),
        Recurring(0.035, 0.025, 2, who=ALL, ranks=1),
        Recurring(0.02, 0.03, 2, "forward"),
        Recurring(0.02, 0.022, 4, "forward"),
        Recurring(0.035, 0.052, 6, lasted_seconds=100),
    ],
    ids=repr,
)
def test_a_delay_in_every_few_steps_is_explained(delay):
    assert_explained(delay)


@pytest.mark.parametrize(
    "delay",
    [
        Recurring(0.3, 0.3056, 5, "other", ranks=3, spread=0.3, seed=111945),
        Recurring(1, 1.0983, 5, ranks=3, lasted_seconds=100, spread=0.3, seed=105727),
    ],
    ids=repr,
)
def test_a_delay_that_doubles_only_some_of_its_steps_gets_the_cost_of_all(delay):
    assert_explained(delay)


def test_a_regular_delay_is_not_diluted_by_the_steps_from_before_it_began():
    assert_explained(Recurring(0.3, 0.2528, 5, "forward", ranks=3, seed=201900))


def test_a_slowdown_in_every_other_step_is_priced_by_the_mean_and_not_the_typical_step():
    assert_explained(Recurring(0.02, 0.0304, 2, who=ALL, ranks=8, spread=0.3, seed=919681))


def test_a_few_measured_steps_that_mostly_hit_a_rotating_delay_do_not_set_its_price():
    assert_explained(Recurring(0.02, 0.0382, 3, "other", IN_TURN, lasted_seconds=100, seed=665511))


def test_until_such_a_delay_is_beyond_the_noise_the_job_is_not_called_healthy():
    diagnosis = diagnose(simulate(1, 30, lambda _, step: {"input": 0.09 * (step % 4 == 0)}, scale=10))

    assert diagnosis.verdict == "too_little_data"
    assert "to be sure that getting input takes" in diagnosis.notes[0]


@pytest.mark.parametrize("seed", range(6))
def test_nor_is_it_if_the_few_steps_that_were_measured_happened_to_miss_the_delay(seed):
    assert Recurring(0.02, 0.015, 3, "other", spread=0.3, seed=seed).diagnose()[0].verdict != "healthy"


def test_nor_do_the_many_steps_that_were_measured_before_it_began_clear_the_job():
    diagnosis, _ = Recurring(0.06, 0.036, 4, "other", ranks=3, spread=0.3, seed=863010).diagnose()

    assert diagnosis.notes[0] == "some steps take longer, but too few have been measured to say why"


def test_nor_is_it_if_slow_steps_of_many_causes_add_up():
    def extra(rank, step):
        phase = ["input", "other", "gc", "optimizer"][step // 10 % 4]
        return {phase: 0.14 * (rank == 0 and step % 10 == 0)}

    diagnosis = diagnose(simulate(2, 205, extra, scale=2))

    assert (diagnosis.verdict, diagnosis.findings) == ("too_little_data", [])
    assert "(12%), but no one cause" in diagnosis.notes[0]


def test_frequent_slow_steps_do_not_hide_rare_and_far_longer_ones():
    def extra(rank, step):
        return {"other": 0.26 * (rank == 1 and step % 3 == 1), "input": 3 * (rank == 0 and step % 51 == 0)}

    findings = diagnose(simulate(3, 230, extra, scale=10)).findings

    assert [(each.ranks, each.phase) for each in findings] == [([1], "other"), ([0], "input")]


@pytest.mark.parametrize("gap", [0, 1])
def test_a_rank_that_is_late_for_another_cause_at_the_same_time_is_no_part_of_a_finding(gap):
    def extra(rank, step):
        return {"input": 1.0 * (rank == 0 and step % 20 == 0), "gc": 0.8 * (rank == 2 and step % 60 == gap)}

    findings = diagnose(simulate(4, 250, extra, scale=2)).findings

    assert [(each.ranks, each.phase) for each in findings] == [([0], "input"), ([2], "gc")][: 1 + gap]


def test_stragglers_that_are_late_in_different_steps_each_get_their_own_cost():
    def extra(rank, step):
        return {"input": 0.06 * (rank == 0 and step % 2), "other": 0.05 * (rank == 1 and not step % 2)}

    findings = diagnose(simulate(4, 150, extra, scale=2)).findings

    assert [(each.ranks, each.seconds_per_step) for each in findings] == [
        ([0], pytest.approx(0.06, rel=0.1)),
        ([1], pytest.approx(0.05, rel=0.1)),
    ]


def test_stragglers_that_are_late_in_the_same_steps_share_the_cost_of_repairing_both():
    def extra(rank, _):
        return {"input": 0.05 * (rank == 0), "other": 0.04 * (rank == 1)}

    findings = diagnose(simulate(4, 100, extra, scale=2)).findings

    assert [each.seconds_per_step for each in findings] == [pytest.approx(0.1, rel=0.1)] * 2


@pytest.mark.parametrize("seed", range(3))
def test_a_repaired_straggler_is_not_found_again_by_the_longer_look_that_uneven_steps_get(seed):
    def extra(rank, step):
        uneven = random.Random(f"{seed} {step}").uniform(0, 0.12)
        return {"forward": uneven, "input": 0.015 * (rank == 1 and step < 200)}

    assert diagnose(simulate(4, 260, extra, scale=3, seed=seed)).verdict == "healthy"


@pytest.mark.parametrize("seed", range(3))
def test_a_cause_that_has_ended_is_not_lent_to_later_slow_steps_of_its_length(seed):
    def extra(rank, step):
        late = {0: step > 1300 and step % 25 == seed, 1: step < 1200 and step % 20 == seed}[rank]
        return {"other" if rank else "input": 0.6 * late}

    diagnosis = diagnose(simulate(2, 1800, extra, scale=0.2, seed=seed))

    assert [each.ranks for each in diagnosis.findings] == [[0]]


@pytest.mark.parametrize("seed", range(3))
def test_one_ranks_collections_are_told_from_anothers_delays_of_the_same_length(seed):
    def extra(rank, step):
        return {"gc": 0.5 * (rank == 1 and step % 20 == 0), "input": 0.6 * (rank == 0 and step % 20 == 10)}

    findings = diagnose(simulate(2, 1500, extra, scale=0.2, seed=seed)).findings

    assert [(each.ranks, each.cause, each.seconds_per_step) for each in findings] == [
        ([0], "input", pytest.approx(0.006, rel=0.1)),
        ([1], "gc", pytest.approx(0.005, rel=0.1)),
    ]


def test_a_rank_with_slow_steps_is_not_blamed_for_a_rise_that_all_ranks_have():
    def extra(rank, step):
        return {"input": 0.05, "other": 0.6 * (rank == 1 and step % 8 == 0)} if step > 300 else {}

    findings = diagnose(simulate(3, 500, extra, scale=1.5)).findings

    assert [(each.ranks, each.phase) for each in findings] == [([1], "other"), ([], "input")]


def test_a_stragglers_peers_do_not_pass_their_own_waste_on_to_it():
    def extra(rank, step):
        return {"forward": 0.07 * (rank == 0), "input": 0.14 * (rank == 1 and step % 3 == 0)}

    assert all(each.ranks for each in diagnose(simulate(2, 150, extra, scale=2)).findings)


def test_steady_garbage_collection_does_not_claim_a_delay_that_was_not_measured():
    def extra(rank, step):
        return {"gc": 0.004, "input": 0.2 * (rank == 1 and step % 15 == 0)}

    finding = only_finding(simulate(2, 1500, extra, scale=0.2))

    assert (finding.cause, finding.seconds_per_step) == ("input", pytest.approx(0.04 / 15, rel=0.1))


def test_a_run_of_measured_steps_that_missed_the_delay_does_not_clear_the_job():
    delay = Recurring(0.02, 0.01027, 3, "forward", ranks=3, lasted_seconds=100, spread=0.3, seed=783393)

    assert delay.diagnose()[0].verdict != "healthy"


@pytest.mark.parametrize(
    ("period", "command"), [(30, "capture --job j --ranks 0 --steps 32"), (150, "history --job j")]
)
def test_the_next_command_can_show_a_slow_step_and_a_regular_one_may_be_an_epoch(period, command):
    finding = only_finding(simulate(2, 500, lambda _, step: {"input": 2 * (step % period == 1)}, scale=2))

    assert finding.advice == f"gpuprof-ctl {command}"
    assert f"every {period} steps; if that is an epoch" in finding.evidence[-1]


def test_slow_steps_that_no_capture_can_hold_leave_it_to_the_next_finding():
    def extra(rank, step):
        return {"input": 8 * (step % 150 == 1), "forward": 0.02 * (rank == 2)}

    diagnosis = diagnose(simulate(3, 500, extra, scale=2))

    assert [each.kind for each in diagnosis.findings] == ["spike", "straggler"]
    assert (diagnosis.capture_plan.ranks, diagnosis.capture_plan.steps) == ([0, 2], 10)


def test_a_remedy_ends_the_evidence_and_the_advice_stays_a_command():
    finding = only_finding(simulate(2, 200, lambda *_: {"input": 0.05}, scale=2))

    assert finding.evidence[-1].startswith("give the DataLoader more workers")
    assert finding.advice.startswith("gpuprof-ctl capture ")


@pytest.mark.parametrize(
    "delay",
    [
        Recurring(1, 0.8896, 2, "gc", spread=0.3, seed=135626),
        Recurring(1, 0.9366, 2, who=IN_TURN, ranks=3, lasted_seconds=100, spread=0.3, seed=525619),
        Recurring(0.1, 0.1242, 2, ranks=8, spread=0.3, seed=411180),
    ],
    ids=repr,
)
def test_the_few_steps_that_a_frequent_delay_doubles_are_part_of_its_cost(delay):
    assert_explained(delay)
