"""Jobs that are slower for many steps on end, recover, and then do it again."""

import json
import random

import pytest

from gpuprof_protos.formats.vitals import INPUT
from tests.support.recurring import IN_TURN, Recurring
from tests.support.simulated import diagnose, only_finding, simulate


def with_spells(length, period, seconds, steps, *, who=1, phase="input", scale=2, **more):
    def extra(rank, step):
        return {phase: seconds * (who in (rank, None) and step > period and step % period < length)}

    return simulate(3, steps, extra, scale=scale, **more)


@pytest.mark.parametrize("scale", [1, 2, 10])
@pytest.mark.parametrize(("length", "period", "seconds"), [(8, 80, 0.3), (6, 30, 0.3), (16, 80, 0.06)])
@pytest.mark.parametrize("offset", [5, 22, 29], ids=["in one", "soon after", "later"])
def test_spells_get_their_rank_and_their_whole_cost_at_any_moment(length, period, seconds, offset, scale):
    finding = only_finding(with_spells(length, period, seconds, 8 * period + offset, scale=scale))

    assert (finding.kind, finding.ranks, finding.cause) == ("spike", [1], "input")
    assert finding.seconds_per_step == pytest.approx(scale * seconds * length / period, rel=0.15)


def test_spells_that_all_ranks_have_blame_none_and_are_not_taken_for_epochs():
    finding = only_finding(with_spells(8, 80, 0.3, 370, who=None))

    assert (finding.ranks, finding.slow_steps) == ([], [160, 240, 320])
    assert [line.partition(" lost")[0] for line in finding.evidence] == ["spells of about 8 steps"]


def test_spells_that_only_the_history_remembers_keep_the_job_from_being_called_healthy():
    diagnosis = diagnose(with_spells(150, 600, 0.05, 2990))

    assert (diagnosis.verdict, diagnosis.findings) == ("too_little_data", [])
    assert diagnosis.notes[0].startswith("spells of slower steps cost 2")


def test_spells_without_a_cpu_blame_no_rank():
    def cpu_delay(rank, step):
        return 0.1 * (rank == 1 and step % 80 < 30)

    diagnosis = diagnose(with_spells(30, 80, 0.05, 710, phase="forward", cpu_delay=cpu_delay))

    assert diagnosis.findings == []
    assert diagnosis.notes[0].endswith("ranks wait for a CPU in them")


@pytest.mark.parametrize(("times", "steps"), [(1, 300), (5, 1200)], ids=["once", "long ago"])
def test_a_job_that_has_recovered_is_healthy(times, steps):
    def extra(rank, step):
        return {"input": 0.3 * (rank == 1 and 0 < step // 80 <= times and step % 80 < 20)}

    assert diagnose(simulate(3, steps, extra, scale=2)).verdict == "healthy"


def test_a_spell_that_does_not_end_is_a_steady_fault():
    def extra(rank, step):
        return {"input": 0.06 * (rank == 1 and (step % 80 < 16 or step > 480))}

    finding = only_finding(simulate(3, 560, extra, scale=2))

    assert (finding.kind, finding.seconds_per_step) == ("straggler", pytest.approx(0.12, rel=0.1))


@pytest.mark.parametrize(("length", "period", "seconds"), [(8, 80, 0.3), (40, 160, 0.06)])
def test_earlier_spells_do_not_hide_a_slowdown_that_has_outlasted_them(length, period, seconds):
    def extra(rank, step):
        return {
            "input": seconds * (rank == 1 and step % period < length),
            "wait": 0.04 * (step > 7.5 * period),
        }

    findings = diagnose(simulate(3, 9 * period - 5, extra, scale=2)).findings

    (slowdown,) = (each for each in findings if each.kind == "slowdown")
    assert (slowdown.phase, slowdown.seconds_per_step) == ("wait", pytest.approx(0.08, rel=0.15))


def test_a_spell_in_progress_is_not_reported_again_as_a_slowdown():
    assert only_finding(with_spells(40, 400, 0.3, 1638, who=None, phase="wait", scale=3)).kind == "spike"


def test_spells_get_the_function_that_the_usual_samples_found_in_their_phase():
    reports = with_spells(16, 80, 0.06, 700)
    notes = {"locations": ["read (/job/a.py:7)"], "sightings": [[0, 0, INPUT, 2]], "sampled_seconds": 20}
    reports[1].ledger_notes_json = json.dumps(json.loads(reports[1].ledger_notes_json) | notes).encode()

    assert only_finding(reports).location.function == "read"


def test_batches_that_are_sorted_by_length_make_no_spells():
    def extra(_, step):
        length = 200 - 2 * (step % 50)
        return {"work": length, "forward": 0.002 * (length - 100)}

    diagnosis = diagnose(simulate(3, 690, extra, scale=2))

    assert (diagnosis.verdict, diagnosis.notes) == ("healthy", [])


@pytest.mark.parametrize("seed", range(8))
def test_a_delay_that_sampling_happens_to_hit_again_and_again_makes_no_spells(seed):
    period = random.Random(seed).choice([2, 3])
    diagnosis, _ = Recurring(0.02, 0.04, period, "other", IN_TURN, lasted_seconds=100, seed=seed).diagnose()

    assert not [line for each in diagnosis.findings for line in each.evidence if "spells" in line]
