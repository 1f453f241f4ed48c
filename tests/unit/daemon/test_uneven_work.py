"""More work, or a slower machine? On simulated vitals."""

import random
import re

import pytest

from tests.support.simulated import diagnose, only_finding, simulate


def tokens(rank, step):
    return random.Random(f"{rank} {step}").choice([32, 64, 128, 256, 384])


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("ranks", [2, 4, 16])
def test_uneven_batches_blame_no_machine(ranks, power):
    def seconds(rank, step):
        return 0.2 * (tokens(rank, step) / 384) ** power

    finding = only_finding(simulate(ranks, 200, lambda *at: {"work": tokens(*at), "forward": seconds(*at)}))

    by_step = [[seconds(rank, step) for rank in range(ranks)] for step in range(160, 201)]
    assert (finding.reason, finding.rotating) == ("more_work", True)
    assert finding.seconds_per_step == pytest.approx(
        sum(max(each) - sum(each) / ranks for each in by_step) / 41, rel=0.15
    )


@pytest.mark.parametrize("upload_seconds", [0, 3])
def test_uneven_batches_also_cost_what_a_frozen_model_outside_ddp_takes_for_them(upload_seconds):
    def extra(rank, step):
        seconds, upload = 0.1 * tokens(rank, step) / 384, upload_seconds * (rank == 0 and step == 100)
        return {"work": tokens(rank, step), "forward": seconds, "other": seconds + upload}

    finding = only_finding(simulate(2, 200, extra))

    gaps = [abs(tokens(0, step) - tokens(1, step)) for step in range(11, 201)]
    assert finding.reason == "more_work"
    assert finding.seconds_per_step == pytest.approx(0.2 / 384 * sum(gaps) / 2 / len(gaps), rel=0.15)


@pytest.mark.parametrize("varies", [False, True])
def test_a_rank_with_larger_batches_is_told_from_one_on_a_slower_machine(varies):
    def finding_with(size, slowness):
        def extra(rank, step):
            work = (100 + varies * tokens(0, step) / 8) * (size if rank == 2 else 1)
            return {"work": work, "forward": 0.001 * work * (slowness if rank == 2 else 1)}

        finding = only_finding(simulate(extra=extra))
        return finding.ranks, finding.reason

    assert finding_with(1.5, 1) == ([2], "more_work")
    assert finding_with(1, 1.5) == ([2], "slower_machine")


def test_batches_that_grow_on_one_rank_while_the_whole_job_speeds_up_blame_no_machine():
    def extra(rank, step):
        work = 130 if rank == 1 and step > 280 else 100
        return {"work": work, "forward": 0.001 * work + 0.03 * (step <= 280)}

    assert only_finding(simulate(extra=extra)).reason == "more_work"


def test_a_slow_machine_is_found_among_uneven_batches_and_neither_is_claimed_without_shapes():
    def extra(rank, step):
        return {"work": tokens(rank, step), "forward": 0.0003 * tokens(rank, step) + 0.06 * (rank == 1)}

    findings = diagnose(simulate(extra=extra)).findings

    assert {finding.reason: finding.rotating or finding.ranks for finding in findings} == {
        "slower_machine": [1],
        "more_work": True,
    }
    assert only_finding(simulate(extra=lambda rank, _: {"forward": 0.05 * (rank == 1)})).reason is None


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_shard_of_long_samples_is_named_although_lengths_vary_too_little_to_fit_time_well(ranks, seed):
    def extra(rank, step):
        chance = random.Random(f"{seed} {rank} {step}")
        work = (200 if rank == 1 else 100) + chance.uniform(-5, 5)
        return {"work": work, "forward": 0.002 * work * chance.uniform(0.85, 1.15)}

    finding = only_finding(simulate(ranks, 60, extra, seed=seed))

    assert (finding.ranks, finding.reason) == ([1], "more_work")
    # Level ranks would still wait for the unluckiest of them.
    cost = 0.2 - 0.03 * (ranks - 1) / (ranks + 1)
    assert finding.seconds_per_step == pytest.approx(cost, rel=0.15)
    gain = float(re.search(r"evening them out would gain ([\d.]+) ms", finding.evidence[-1])[1])
    assert gain == pytest.approx(1000 * cost * (ranks - 1) / ranks, rel=0.15)


def test_larger_batches_do_not_excuse_a_slow_machine_where_time_is_seen_not_to_follow_size():
    def extra(rank, step):
        return {"work": tokens(rank, step) + 100 * (rank == 1), "forward": 0.1 + 0.05 * (rank == 1)}

    assert only_finding(simulate(extra=extra)).reason == "slower_machine"
