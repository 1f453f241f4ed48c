"""Findings whose evidence is thin: new faults, losses that vary widely, and slow steps that nothing saw."""

import json
import random
import statistics

import numpy as np
import pytest

from gpuprof_agent.telemetry.phases.schedule import next_sampled_step
from gpuprof_analysis.diagnosis.speed import noise
from gpuprof_analysis.diagnosis.speed.engine import account_for
from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Ledger
from gpuprof_protos.formats.ledger import ENTRY_RECORDS, ESTIMATED, SYNC, Notes, Pause, Sighting
from gpuprof_protos.formats.vitals import FORWARD, INPUT, OTHER, WAIT
from tests.support.simulated import diagnose, only_finding, simulate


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


MEASURED = [next_sampled_step(after, 6) for after in (1023, 1087)]
UNMEASURED = [
    next(step for step in range(after, after + 9) if next_sampled_step(step - 1, 3) != step)
    for after in (680, 850, 1010)
]


def with_delays(seconds_by_step, phase="input", **more):
    """Three ranks with steps of 20 ms, of which rank 1 is late in some. None takes a stack sample."""

    def extra(rank, step):
        return {phase: 5 * seconds_by_step.get(step, 0) * (rank == 1)} | (more if step in MEASURED else {})

    return simulate(3, 1200, extra, scale=0.2, stack_samples=False)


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


@pytest.mark.parametrize("fault", [{"work": 160, "forward": 0.06}, {"work": 100, "input": 0.03}])
def test_the_first_word_on_a_rank_that_is_late_in_every_step_has_its_whole_cost(fault):
    def after(steps):
        return diagnose(
            simulate(
                3,
                200 + steps,
                lambda rank, step: fault if rank == 1 and step > 200 else {"work": 100},
                scale=2,
            )
        )

    (first,) = next(filter(None, (after(steps).findings for steps in range(4, 60, 2))))

    assert first.summary.startswith("rank 1 is slow")
    assert first.seconds_per_step == pytest.approx(2 * (fault.get("forward") or fault["input"]), rel=0.15)


@pytest.mark.parametrize(
    ("losses", "is_new"),
    [([0] * 50 + [50] * 10, True), ([5, 0, 7, 1] * 6 + [21, 13, 28] * 15, True), ([0, 50, 50] * 20, False)],
    ids=["under a fifth of the window", "among jitter", "often"],
)
def test_a_loss_that_has_just_begun_is_told_from_one_that_comes_and_goes(losses, is_new):
    assert noise.is_new(np.array(losses)) == is_new


def test_the_jobs_own_python_is_not_priced_by_stack_samples_from_before_it_slowed():
    def after(steps):
        (report,) = simulate(
            1,
            200 + steps,
            lambda _, step: {"forward": 0.02 * (step > 200)},
            lambda _: {"work": "w/"},
            scale=3,
        )
        share = min(steps / 60, 1) / 6
        notes = {"locations": ["log (/job/a.py:7)"], "sightings": [[0, 0, OTHER, 20 * share]]}
        notes |= {"sampled_seconds": 20, "samples": 200}
        report.ledger_notes_json = json.dumps(json.loads(report.ledger_notes_json) | notes).encode()
        return diagnose([report]).findings

    (first,) = next(filter(None, map(after, range(10, 60))))

    assert (first.location.function, first.seconds_per_step) == ("log", pytest.approx(0.06, rel=0.15))


@pytest.mark.parametrize(("line_in_torch", "cost"), [(0, 0.15), (1, 0.045)], ids=["the same", "another"])
def test_own_python_is_priced_with_the_short_calls_that_its_line_makes(line_in_torch, cost):
    (report,) = simulate(1, 200, lambda *_: {"other": 0.05}, scale=3)
    notes = {"locations": ["log (/job/a.py:7)", "loss (/job/a.py:9)"], "sampled_seconds": 20, "samples": 200}
    notes["sightings"] = [[0, 0, OTHER, 2], [0, line_in_torch, FORWARD, 4]]
    report.ledger_notes_json = json.dumps(json.loads(report.ledger_notes_json) | notes).encode()

    assert only_finding([report]).seconds_per_step == pytest.approx(cost, rel=0.1)


@pytest.mark.parametrize(("samples", "verdict"), [(15, "too_little_data"), (40, "problem")])
def test_own_python_is_not_cleared_by_dropping_its_samples_and_its_calls_help_to_name_it(samples, verdict):
    (report,) = simulate(1, 200, lambda *_: {"other": 0.05}, scale=3)
    notes = {"locations": ["log (/job/a.py:7)"], "sampled_seconds": 20, "samples": samples}
    notes["sightings"] = [[0, 0, OTHER, 2.2], [0, 0, FORWARD, 4.4]]
    report.ledger_notes_json = json.dumps(json.loads(report.ledger_notes_json) | notes).encode()

    assert diagnose([report]).verdict == verdict


def test_own_python_that_a_measured_phase_prices_stays_a_finding_while_the_pace_wavers():
    (report,) = simulate(1, 200, lambda _, step: {"other": 0.04, "backward": 0.03 * (step > 193)}, scale=3)
    notes = {"locations": ["log (/job/a.py:7)"], "sightings": [[0, 0, OTHER, 5]]}
    notes |= {"sampled_seconds": 20, "samples": 100}
    report.ledger_notes_json = json.dumps(json.loads(report.ledger_notes_json) | notes).encode()

    (finding,) = diagnose([report]).findings

    assert (finding.location.function, finding.seconds_per_step) == ("log", pytest.approx(0.12, rel=0.05))


def test_hiccups_in_a_job_that_has_just_slowed_are_no_spike():
    def extra(_, step):
        return {"other": 0.07 * (step > 300) + 0.05 * (step in (305, 320, 333))}

    assert "spike" not in [each.kind for each in diagnose(simulate(2, 345, extra)).findings]


def test_slow_steps_that_all_ranks_have_add_nothing_to_a_new_stragglers_cost():
    def extra(rank, step):
        return {"backward": 0.4 * (step % 5 == 0), "input": 0.09 * (rank == 0 and step > 300)}

    (finding,) = diagnose(simulate(2, 390, extra)).findings

    assert finding.seconds_per_step == pytest.approx(0.09, rel=0.05)


def test_a_delay_just_before_an_evaluation_is_not_part_of_it():
    def extra(rank, step):
        evaluation = {"other": 2, "pause": Pause.EVALUATION} if step == 101 else {}
        return evaluation | {"input": 2 * (rank == 1 and step in (100, 120, 140))}

    assert [each.slow_steps for each in diagnose(simulate(2, 145, extra)).findings] == [[100, 120, 140]]


def test_a_server_that_slows_gets_its_function_although_it_has_no_optimizer():
    (report,) = simulate(
        1, 400, lambda _, step: {"forward": 0.08 * (step > 250)}, vitals=lambda _: {"work": ""}
    )
    notes = {"locations": ["log (/job/serve.py:7)"], "sightings": [[0, 0, OTHER, 8]], "sampled_seconds": 20}
    report.ledger_notes_json = json.dumps(json.loads(report.ledger_notes_json) | notes).encode()

    (finding,) = diagnose([report]).findings

    assert (finding.kind, finding.location.function) == ("slowdown", "log")


@pytest.mark.parametrize(("samples", "function"), [(7, "decode"), (2, None)])
def test_a_new_stragglers_function_is_named_while_most_samples_are_from_before(samples, function):
    reports = simulate(2, 225, lambda rank, step: {"input": 0.08 * (rank == 1 and step > 200)}, scale=4)
    notes = {"locations": ["decode (/job/a.py:7)"], "sightings": [[0, 0, INPUT, samples / 5]]}
    notes |= {"sampled_seconds": 20, "samples": 100}
    reports[1].ledger_notes_json = json.dumps(json.loads(reports[1].ledger_notes_json) | notes).encode()

    location = only_finding(reports).location

    assert (location and location.function) == function


@pytest.mark.parametrize(("sync_seconds", "is_blamed"), [(8, True), (1, False)])
def test_a_sync_is_said_to_expose_slow_input_only_if_the_host_waits_long_in_it(sync_seconds, is_blamed):
    times, nothing = np.zeros((40, COLUMNS)), np.zeros(40)
    times[:, INPUT], times[:, FORWARD] = 0.12, 0.15
    sightings = [Sighting(0, 0, SYNC, sync_seconds)]
    notes = Notes(locations=["log (/job/a.py:7)"], sightings=sightings, sampled_seconds=20, samples=100)
    ledger = Ledger(0, np.arange(40), times, nothing, nothing, nothing.astype(int), on_gpu=True, notes=notes)

    (finding,) = account_for([ledger], coupled=False).findings

    assert any("cannot hide" in line for line in finding.evidence) == is_blamed


@pytest.mark.parametrize("late_ranks", [[1], [0, 1]], ids=["one rank", "all ranks"])
@pytest.mark.parametrize("stray_step", [100, 140, 180])
def test_a_sample_that_caught_one_slow_steps_usual_work_does_not_decide_the_line(late_ranks, stray_step):
    slow_steps = range(100, 181, 20)
    reports = simulate(
        2, 190, lambda rank, step: {"other": 0.6 * (rank in late_ranks and step in slow_steps)}
    )
    notes = {"locations": ["main (/job/a.py:7)", "main (/job/a.py:9)"]}
    notes["sightings"] = [[step, int(step == stray_step), OTHER, 0.6] for step in slow_steps]
    for rank in late_ranks:
        reports[rank].ledger_notes_json = json.dumps(notes).encode()

    assert only_finding(reports).location.line == 7
