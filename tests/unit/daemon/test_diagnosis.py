"""The speed engine, on simulated vitals. Real jobs are in integration/daemon/test_diagnose.py."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_protos.formats.ledger import ENTRY_RECORDS, Entry, Notes, Pause
from tests.support.simulated import diagnose, only_finding, report, simulate


@pytest.mark.parametrize(
    ("phase", "cause"),
    [
        ("input", "input"),
        ("forward", "compute"),
        ("backward", "compute"),
        ("optimizer", "compute"),
        ("gc", "gc"),
    ],
)
def test_a_fixed_straggler_is_named_with_its_phase_cost_and_onset(phase, cause):
    finding = only_finding(simulate(extra=lambda rank, step: {phase: 0.02 * (rank == 2 and step >= 250)}))

    assert (finding.kind, finding.ranks, finding.cause, finding.phase) == ("straggler", [2], cause, phase)
    assert finding.seconds_per_step == pytest.approx(0.02, rel=0.15)
    assert finding.since_step == pytest.approx(250, abs=10)
    assert finding.advice.startswith("gpuprof-ctl capture --job j --ranks 0,2 ")


def test_two_stragglers_of_two_and_of_four_ranks():
    assert only_finding(simulate(2, extra=lambda rank, _: {"input": 0.05 * rank})).ranks == [1]
    assert only_finding(simulate(4, extra=lambda rank, _: {"input": 0.05 * (rank > 1)})).ranks == [2, 3]
    assert only_finding(simulate(3, extra=lambda rank, _: {"input": 0.05 * (rank > 0)})).ranks == [1, 2]


@pytest.mark.parametrize("steps", [450, 3000])
def test_a_stragglers_cost_leaves_out_the_waiting_that_its_repair_would_bring_back(steps):
    def extra(rank, step):
        # Each rank is last in one half of a step, so they wait for each other unless one is far behind.
        return {"forward": 0.03 * (rank == 1)} if step > 300 else {"wait": 0.007}

    finding = only_finding(simulate(2, steps, extra, scale=2))

    assert finding.seconds_per_step == pytest.approx(2 * (0.03 - 0.007), rel=0.05)


def test_a_past_with_another_trouble_does_not_lower_a_stragglers_cost():
    def extra(rank, step):
        return {"forward": 0.05 * (rank == 1)} if step > 300 else {"wait": 0.025}

    assert only_finding(simulate(2, 450, extra, scale=2)).seconds_per_step == pytest.approx(0.1, rel=0.05)


def test_a_rotating_straggler_is_told_from_a_fixed_one():
    finding = only_finding(simulate(extra=lambda rank, step: {"forward": 0.03 * (step % 4 == rank)}))

    assert (finding.kind, finding.rotating, finding.ranks) == ("straggler", True, [0, 1, 2, 3])


def test_collections_that_fall_between_the_samples_are_found():
    finding = only_finding(simulate(extra=lambda rank, step: {"gc": 0.5 * (rank == 1 and step % 21 == 1)}))

    assert (finding.ranks, finding.cause) == ([1], "gc")


def test_only_ranks_that_do_the_same_work_are_compared():
    def last_stage_is_longer(rank, step):
        return {"forward": 0.05 * (rank == 3) + 0.05 * (rank > 1)}

    stages = simulate(extra=last_stage_is_longer, vitals=lambda rank: {"work": f"stage {rank // 2}"})

    assert only_finding(stages).ranks == [3]


@pytest.mark.parametrize("stages", [4, 40])
def test_a_stage_that_becomes_slow_is_named_although_it_has_no_peer(stages):
    def slows(rank, step):
        return {"backward": 0.04 * (rank == 3 and step > 250)}

    finding = only_finding(simulate(stages, extra=slows, vitals=lambda rank: {"work": f"stage {rank}"}))

    assert (finding.kind, finding.ranks, finding.phase) == ("straggler", [3], "backward")


def test_a_rank_that_waits_for_a_cpu_is_not_blamed_on_its_code():
    def late(rank, step):
        return {"forward": 0.03 * (rank == 1)}

    assert only_finding(simulate(extra=late, cpu_delay=lambda rank, _: 0.03 * (rank == 1))).cause == "cpu"
    crowded = diagnose(simulate(extra=late, cpu_delay=lambda rank, _: 0.02 + 0.03 * (rank == 1)))
    assert (crowded.verdict, crowded.findings) == ("too_little_data", [])
    assert "waiting for a CPU" in crowded.notes[0]


def test_a_task_that_only_one_rank_has_is_the_cause_even_if_that_rank_lacks_a_cpu_for_it():
    reports = simulate(
        extra=lambda rank, _: {"gc": 0.09 * (rank == 1)}, cpu_delay=lambda rank, _: 0.05 * (rank == 1)
    )

    assert only_finding(reports).cause == "gc"


def test_a_difference_that_crowding_could_explain_is_neither_a_finding_nor_healthy():
    diagnosis = diagnose(
        simulate(extra=lambda rank, _: {"forward": 0.012 * (rank == 1)}, cpu_delay=lambda *_: 0.02)
    )

    assert (diagnosis.verdict, diagnosis.findings) == ("too_little_data", [])


def test_among_crowded_ranks_a_steady_straggler_is_named_and_rotation_only_once_steps_slow():
    def crowded(extra):
        return simulate(extra=extra, cpu_delay=lambda rank, _: 0.03)

    def rotates_from(onset):
        return crowded(
            lambda rank, step: {"forward": 0.04 * (step > onset and random.Random(step).randrange(4) == rank)}
        )

    assert only_finding(crowded(lambda rank, _: {"backward": 0.03 * (rank == 1)})).ranks == [1]
    assert diagnose(rotates_from(0)).findings == []
    assert only_finding(rotates_from(250)).rotating


def test_among_crowded_ranks_the_costliest_is_named_at_its_true_cost_even_if_a_sample_is_missing():
    def finding_with(extra):
        reports = simulate(12, 200, lambda rank, _: extra.get(rank, {}), cpu_delay=lambda *_: 0.02)
        reports[5].ledger_entries = reports[5].ledger_entries[
            : -len(ENTRY_RECORDS.pack(Entry(1, 0, 0, 0, 0, (0,) * 7)))
        ]
        return only_finding(reports)

    assert finding_with({1: {"input": 0.08}, 5: {"backward": 0.2}}).ranks == [5]
    offset = finding_with({5: {"input": 0.05, "backward": -0.03}})
    assert (offset.ranks, offset.seconds_per_step) == ([5], pytest.approx(0.02, rel=0.15))


def test_a_slower_network_is_not_blamed_on_a_rank_that_was_always_a_little_late():
    def extra(rank, step):
        return {"forward": 0.03 * (rank == 2), "wait": 0.04 * (step > 400)}

    slowdown, straggler = diagnose(simulate(4, 600, extra, cpu_delay=lambda *_: 0.025)).findings

    assert (slowdown.cause, slowdown.ranks) == ("communication", [])
    assert (straggler.ranks, straggler.since_step) == ([2], None)


def test_a_rotating_straggler_is_not_blamed_on_a_network_that_was_always_slow():
    def extra(rank, step):
        return {"forward": 0.03 * (step > 200 and random.Random(step).randrange(4) == rank), "wait": 0.03}

    assert only_finding(simulate(extra=extra, cpu_delay=lambda *_: 0.02)).rotating


def test_noise_before_a_small_slowdown_does_not_move_its_onset():
    def extra(_, step):
        return {"wait": 0.008 * (step > 60) + 0.007 * (250 < step < 300), "input": 0.018 * (step >= 300)}

    assert only_finding(simulate(2, 450, extra)).since_step == pytest.approx(300, abs=10)


def test_a_rank_that_has_only_just_become_late_is_not_called_healthy():
    reports = simulate(2, 320, lambda rank, step: {"forward": 0.05 * (step > 300 and rank == 1)})

    assert diagnose(reports).verdict == "too_little_data"


@pytest.mark.parametrize(("phase", "cause"), [("input", "input"), ("wait", "communication"), ("gc", "gc")])
@pytest.mark.parametrize(("steps", "onset"), [(400, 300), (6000, 1000)])
def test_a_slowdown_keeps_its_step_and_phase_however_old(phase, cause, steps, onset):
    finding = only_finding(simulate(2, steps, lambda _, step: {phase: 0.02 * (step >= onset)}))

    assert (finding.kind, finding.cause, finding.ranks) == ("slowdown", cause, [])
    assert finding.since_step == pytest.approx(onset, abs=10)


def test_a_small_slowdown_from_waiting_for_a_cpu_is_reported_once_it_has_lasted():
    def crowded_until(steps):
        def delay(_, step):
            return 0.03 * (step > 100)

        return simulate(2, steps, lambda rank, step: {"forward": delay(rank, step)}, cpu_delay=delay)

    assert diagnose(crowded_until(300)).verdict == "too_little_data"
    assert only_finding(crowded_until(700)).cause == "cpu"


@pytest.mark.parametrize("seed", range(12))
def test_the_first_word_on_a_rotating_straggler_is_that_it_rotates(seed):
    def rotates(rank, step):
        return {"forward": 0.025 * (step > 100 and random.Random(f"{seed} {step}").randrange(3) == rank)}

    answers = (diagnose(simulate(3, steps, rotates)).findings for steps in range(126, 260, 7))

    assert [finding.rotating for finding in next(filter(None, answers))] == [True]


@pytest.mark.parametrize(
    "extra",
    [
        lambda rank, step: {},
        lambda rank, step: {"forward": 0.5 * (step < 30)},
        lambda rank, step: {"other": 2.0 * (rank == 0), "pause": Pause.CHECKPOINT} if step % 35 == 0 else {},
        lambda rank, step: {"input": 0.1 * (150 < step < 250)},
        lambda rank, step: {"forward": 0.1 * (step % 2)},
    ],
    ids=["steady", "warm-up", "checkpoints", "a slowdown that has passed", "long and short steps"],
)
def test_a_healthy_job_has_no_finding(extra):
    assert diagnose(simulate(extra=extra)).verdict == "healthy"


def named_at(steps, extra):
    findings = diagnose(simulate(4, steps, extra, scale=10)).findings
    return ["rotating" if finding.rotating else finding.ranks for finding in findings]


@pytest.mark.parametrize("seed", range(4))
def test_a_change_is_not_explained_before_samples_of_it_have_come(seed):
    def rotates(rank, step):
        return {"forward": 0.016 * (step > 100 and random.Random(f"{seed} {step}").randrange(4) == rank)}

    assert next(filter(None, (named_at(steps, rotates) for steps in range(105, 140)))) == ["rotating"]


def test_our_own_capture_is_no_finding():
    def profiled(rank, step):
        return {"forward": 0.05 * (rank == 1 and step > 200)}

    ours = simulate(extra=profiled, vitals=lambda rank: {"captured_steps": [(199, 2**62)] * (rank == 1)})

    assert diagnose(ours).findings == []
    assert diagnose(simulate(extra=profiled)).findings


def test_a_window_whose_agent_failed_does_not_hide_all_later_steps():
    def slow(rank, step):
        return {"forward": 0.05 * (rank == 1 and step > 200)}

    reports = simulate(extra=slow, vitals=lambda rank: {"captured_steps": [(99, 2**62)] * (rank == 3)})
    reports[3].rank.error = "planted"

    assert [finding.ranks for finding in diagnose(reports).findings] == [[1]]


@pytest.mark.parametrize(
    ("reports", "reason"),
    [
        (simulate(steps=8), "too few steps"),
        (simulate(steps=15), "measured steps"),
        (simulate(vitals=lambda rank: {"phases_on": False}), "phases are off"),
        (simulate(vitals=lambda rank: {"hides_waits": True}), "--nccl timing"),
        (simulate()[:2], "only 2 of 4 ranks"),
    ],
)
def test_too_little_data_is_not_healthy(reports, reason):
    diagnosis = diagnose(reports)

    assert diagnosis.verdict == "too_little_data"
    assert reason in diagnosis.notes[0]


@pytest.mark.parametrize("too_old", [False, True])
def test_the_plugin_is_advised_only_where_nccl_can_load_it(too_old):
    reports = simulate(vitals=lambda rank: {"hides_waits": True, "nccl_is_too_old": too_old})

    assert ("--nccl" in " ".join(diagnose(reports).notes)) != too_old


@given(st.binary(max_size=600), st.binary(max_size=900), st.binary(max_size=20), st.booleans())
def test_garbage_in_a_page_still_gives_an_answer(samples, spans, vitals, has_ledger):
    reports = [report(rank, 2, samples, spans) for rank in range(2)]
    reports[1].vitals_json = vitals
    for each in reports * has_ledger:
        each.ledger_entries, each.ledger_notes_json = spans, json.dumps(Notes(), default=vars).encode()

    assert diagnose(reports).verdict in ("healthy", "too_little_data", "problem")


def without(signal, reports):
    for each in reports:
        each.rank.failed_signals[signal] = "planted"
    return reports


def test_a_failed_signal_costs_only_the_findings_that_need_it():
    def slow():
        return simulate(extra=lambda rank, _: {"input": 0.05 * (rank == 2)})

    assert only_finding(without("hangs", slow())).ranks == [2]
    for signal, reports in (("step_times", slow()), ("gpu_memory", simulate())):
        diagnosis = diagnose(without(signal, reports))
        assert (diagnosis.verdict, diagnosis.findings) == ("too_little_data", [])
        assert f"the {signal} signal has failed in ranks 0-3" in diagnosis.notes[0]


@pytest.mark.parametrize(("scale", "steps_to_name"), [(0.2, 750), (1, 140), (10, 20), (100, 20)])
def test_a_steady_fault_is_named_in_15_seconds_or_20_steps_and_forgotten_as_soon(scale, steps_to_name):
    onset, end = 100, 100 + 2 * steps_to_name

    def verdict_after(steps):
        diagnosis = diagnose(
            simulate(
                3,
                steps,
                lambda rank, step: {"input": 0.02 * (rank == 1 and onset < step <= end)},
                scale=scale,
            )
        )
        return diagnosis.verdict, [finding.ranks for finding in diagnosis.findings]

    assert verdict_after(onset) == verdict_after(end + steps_to_name) == ("healthy", [])
    assert verdict_after(onset + steps_to_name) == verdict_after(end) == ("problem", [[1]])


def test_a_straggler_that_moves_at_the_same_cost_is_followed():
    def moves(rank, step):
        return {"input": 0.05 * (rank == 1 + (step > 320))}

    assert (named_at(320, moves), named_at(340, moves)) == ([[1]], [[2]])


@pytest.mark.parametrize("ranks", [1, 2, 4, 32])
@pytest.mark.parametrize("scale", [1, 10])
def test_jitter_is_no_finding(ranks, scale):
    assert not any(
        diagnose(simulate(ranks, 60 + 9 * seed, scale=scale, jitter=0.1, seed=seed)).findings
        for seed in range(8)
    )


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("phase", ["input", "gc"])
def test_waste_that_all_ranks_share_is_a_bottleneck(ranks, phase):
    finding = only_finding(simulate(ranks, extra=lambda *_: {phase: 0.03}))

    assert (finding.kind, finding.ranks, finding.cause) == ("bottleneck", [], phase)
    assert finding.seconds_per_step == pytest.approx(0.03, rel=0.15)


@pytest.mark.parametrize("period", [1, 20])
def test_recompilation_is_not_taken_for_the_garbage_that_it_collects(period):
    def extra(rank, step):
        compiles = step % period == 0 and (rank + step // period) % 5 > 0
        return {"forward": 0.3, "gc": 0.4, "compile_seconds": 0.7} if compiles else {}

    assert {finding.reason for finding in diagnose(simulate(2, 200, extra)).findings} == {"recompilation"}


def test_the_first_releases_agent_is_judged_by_its_samples_and_what_it_cannot_show_is_said():
    reports = simulate(extra=lambda rank, _: {"input": 0.05 * (rank == 2)})
    for each in reports:
        each.ledger_entries = each.ledger_notes_json = b""

    diagnosis = diagnose(reports)

    assert [finding.ranks for finding in diagnosis.findings] == [[2]]
    assert "older" in diagnosis.notes[0]
