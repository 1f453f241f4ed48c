"""Rare slow steps, evaluations and skipped steps, on simulated vitals."""

import pytest

from gpuprof_protos.formats.ledger import Pause
from tests.support.simulated import USUAL, diagnose, only_finding, simulate


@pytest.mark.parametrize(("period", "seconds"), [(50, 1.5), (16, 1.2), (700, 20)])
def test_rare_slow_steps_are_named_by_their_third_time_at_their_total_cost(period, seconds):
    def extra(rank, step):
        return {"input": seconds * (step > 300 and step % period == 0 and rank == step // period % 2)}

    third = (300 // period + 3) * period
    finding = only_finding(simulate(3, third + 15, extra))

    assert (finding.kind, finding.ranks, finding.cause) == ("spike", [0, 1], "input")
    assert str(third) in finding.evidence[0]
    assert only_finding(simulate(3, third + 7 * period, extra)).seconds_per_step == pytest.approx(
        seconds / period, rel=0.15
    )


def test_slow_steps_that_all_ranks_have_blame_none_and_those_that_have_stopped_are_forgotten():
    def extra(rank, step):
        return {"input": 1.0 * (step % 30 == 0 and step < 300)}

    assert (only_finding(simulate(2, 290, extra)).kind, only_finding(simulate(2, 290, extra)).ranks) == (
        "spike",
        [],
    )
    assert diagnose(simulate(2, 450, extra)).verdict == "healthy"


def test_evaluations_show_their_share_and_do_not_clear_a_finding():
    def extra(rank, step):
        slow = {"backward": 0.04 * (rank == 1)}
        return slow | ({"forward": 3.5, "pause": Pause.EVALUATION} if step % 50 == 0 else {})

    for steps in (299, 300, 301, 305):
        diagnosis = diagnose(simulate(2, steps, extra))

        assert [finding.ranks for finding in diagnosis.findings] == [[1]]
        assert diagnosis.pause_shares == {"evaluation": pytest.approx(1 / 3, rel=0.1)}
        assert diagnosis.mean_step_seconds == pytest.approx(0.21, rel=0.05)


@pytest.mark.parametrize("scale", [0.2, 1, 2])
def test_a_skipped_optimizer_step_is_no_slow_step(scale):
    doubled = {name: 1.1 * seconds for name, seconds in USUAL.items()} | {"passes": 2}
    reports = simulate(steps=1000, extra=lambda _, step: doubled if step % 9 == 0 else {}, scale=scale)

    assert diagnose(reports).verdict == "healthy"


@pytest.mark.parametrize("scale", [0.4, 1, 2])
def test_more_passes_excuse_only_the_time_that_they_take(scale):
    def extra(rank, step):
        """A GAN trains its generator in every third step, and rank 0 draws its samples in some of those."""
        return {
            "forward": 0.05 * (step % 3 == 0),
            "passes": 1 + (step % 3 == 0),
            "other": 2 * (rank == 0 and step % 60 == 0),
        }

    finding = only_finding(simulate(2, 900, extra, scale=scale))

    assert (finding.kind, finding.ranks) == ("spike", [0])
    assert finding.seconds_per_step == pytest.approx(2 * scale / 60, rel=0.1)


@pytest.mark.parametrize("scale", [0.15, 0.25, 1])
def test_a_long_task_that_all_ranks_have_costs_only_what_one_takes_longer_for_it(scale):
    def extra(rank, step):
        return {"other": (16 + 32 * rank) * 0.1 * (step % 16 == 0)}

    diagnosis = diagnose(simulate(2, 1500, extra, scale=scale))

    assert [(each.ranks, each.seconds_per_step) for each in diagnosis.findings] == [
        ([1], pytest.approx(0.2 * scale, rel=0.1)),
        ([], pytest.approx(0.1 * scale, rel=0.1)),
    ]
    assert not diagnosis.notes


def test_an_evaluations_samples_do_not_make_the_model_of_a_stall_that_has_none():
    def extra(_, step):
        return {"forward": 15, "pause": Pause.EVALUATION} if step == 50 else {"other": 0.2 * (step % 8 == 0)}

    diagnosis = diagnose(simulate(2, 600, extra, scale=1.5))

    assert [each.seconds_per_step for each in diagnosis.findings] == [pytest.approx(0.3 / 8, rel=0.1)]
