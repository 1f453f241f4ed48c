"""Findings whose evidence is thin: losses that vary widely, and slow steps that nothing saw."""

import json
import random
import statistics

import pytest

from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.phases.schedule import next_sampled_step
from gpuprof_protos.formats.ledger import ENTRY_RECORDS, ESTIMATED, Pause
from gpuprof_protos.formats.vitals import INPUT, WAIT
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


MEASURED = [next_sampled_step(after, 4) for after in (1100, 1150)]
UNMEASURED = [
    next(step for step in range(after, after + 9) if next_sampled_step(step - 1, 3) != step)
    for after in (950, 1000, 1050)
]


def with_delays(seconds_by_step, phase="input", **more):
    """Three ranks with steps of 20 ms, of which rank 1 is late in some. None takes a stack sample."""

    def extra(rank, step):
        return {phase: 5 * seconds_by_step.get(step, 0) * (rank == 1)} | (more if step in MEASURED else {})

    return simulate(3, 1200, extra, scale=0.2)


def sample_in_input(report, steps):
    """Make a rank's page what it would be if a sample had found it in its loader in these steps."""
    entries = ENTRY_RECORDS.unpack(report.ledger_entries, 1000, ENTRY_RECORDS.layout)
    for index, entry in enumerate(entries):
        if entry.passes == ESTIMATED and entry.step in steps:
            phases = [0.0] * len(entry.phases)
            phases[INPUT] = sum(entry.phases)
            entries[index] = entry._replace(phases=tuple(phases))
    report.ledger_entries = b"".join(map(ENTRY_RECORDS.pack, entries))
    note_samples(report, steps, INPUT)


def note_samples(report, steps, phase):
    sightings = {"sightings": [[step, -1, phase, 0.4] for step in steps]}
    report.ledger_notes_json = json.dumps(json.loads(report.ledger_notes_json) | sightings).encode()


@pytest.fixture(autouse=True)
def in_a_process_group(monkeypatch):
    monkeypatch.setattr(probes, "in_group", True)


def test_a_slow_step_that_nothing_saw_counts_with_the_others_of_its_length():
    steps = [UNMEASURED[-1], *MEASURED]

    (finding,) = diagnose(with_delays(dict.fromkeys(steps, 0.4))).findings

    assert (finding.kind, finding.ranks, finding.cause, finding.slow_steps) == ("spike", [1], "input", steps)


def test_one_of_another_length_is_not_put_down_to_their_rank():
    assert diagnose(with_delays(dict.fromkeys(MEASURED, 0.4) | {UNMEASURED[-1]: 1.0})).findings == []


def test_nor_is_one_in_which_that_rank_was_seen_to_wait():
    reports = with_delays(dict.fromkeys([UNMEASURED[-1], *MEASURED], 0.4))
    note_samples(reports[1], UNMEASURED[-1:], WAIT)

    assert diagnose(reports).findings == []


def test_slow_steps_that_nothing_saw_are_not_taken_for_checkpoints_of_their_length():
    (finding,) = diagnose(
        with_delays(dict.fromkeys(UNMEASURED + MEASURED, 0.4), "other", pause=Pause.CHECKPOINT)
    ).findings

    assert (finding.slow_steps, finding.ranks, finding.cause) == (UNMEASURED, [], "unknown")
    assert finding.summary.endswith("in a way that was not seen")


@pytest.mark.parametrize(("peer_was_sampled", "ranks"), [(False, []), (True, [1])])
def test_a_rank_is_blamed_only_if_another_was_seen_to_wait_for_it(peer_was_sampled, ranks):
    reports = with_delays(dict.fromkeys(UNMEASURED, 0.4))
    sample_in_input(reports[1], UNMEASURED)
    note_samples(reports[0], UNMEASURED * peer_was_sampled, WAIT)

    finding = diagnose(reports).findings[0]

    assert (finding.ranks, finding.cause) == (ranks, "input")
    assert finding.summary.endswith("on rank 1" if ranks else "on at least rank 1")
