"""Pipelines: the replay of a schedule, and real timelines whose cause and gain were published."""

import gzip
import json
import re

import numpy as np
import pytest

from gpuprof_analysis.diagnosis.speed.engine import account_for
from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Ledger
from gpuprof_protos.formats.ledger import Notes
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, OPTIMIZER, WAIT
from tests.support import needs

STAGES = 4
PHASES = {"forward-compute": FORWARD, "backward-compute": BACKWARD, "optimizer": OPTIMIZER, "gc": GC}


def ledger(rank, times, microbatches, model=None):
    count, stage = len(times), rank % STAGES
    same = (np.zeros(count), np.full(count, microbatches), np.zeros(count, int))
    notes = Notes(upstream=rank - 1 if stage else None)
    return Ledger(rank, np.arange(count), times, *same, model or f"stage {stage}", notes=notes)


def stages(stage_seconds, microbatches, models=None):
    """Each stage takes these seconds for a microbatch, a third of it in the forward pass."""
    step = sum(stage_seconds[:STAGES]) + (microbatches - 1) * max(stage_seconds)
    ledgers = []
    for rank, seconds in enumerate(stage_seconds):
        times = np.zeros((20, COLUMNS))
        times[:, [FORWARD, BACKWARD]] = seconds * microbatches / 3, 2 * seconds * microbatches / 3
        times[:, WAIT] = step - times.sum(1)
        ledgers.append(ledger(rank, times, microbatches, models and models[rank]))
    return ledgers


def pipeline(stage_seconds, microbatches, models=None, *, forwards_first=False):
    ledgers = stages(stage_seconds, microbatches, models)
    ledgers[-1].notes.receives_all_first = forwards_first
    return account_for(ledgers, coupled=True)


def test_the_schedules_own_bubble_is_no_finding():
    account = pipeline([0.1] * 4, 4)

    assert (account.findings, account.unseen) == ([], [])
    assert "leaves 43% of a step idle" in account.remarks[0]


def test_a_heavy_last_stage_costs_what_balancing_gains_and_nothing_with_one_microbatch():
    (finding,) = pipeline([0.1, 0.1, 0.1, 0.3] * 2, 8).findings

    assert (finding.ranks, finding.reason) == ([3, 7], "pipeline_stage")
    assert finding.seconds_per_step == pytest.approx((0.6 + 7 * 0.3) - 11 * 0.15)
    assert pipeline([0.1, 0.1, 0.1, 0.3], 1).findings == []


def test_a_slow_rank_is_told_from_a_heavy_stage_by_its_replica_or_by_stages_like_it():
    for account in (pipeline([0.1] * 7 + [0.2], 8), pipeline([0.1, 0.1, 0.1, 0.2], 8, "aaaa")):
        (finding,) = account.findings

        assert (finding.ranks[0] % STAGES, len(finding.ranks), finding.reason) == (3, 1, None)
        assert finding.seconds_per_step == pytest.approx(0.8)


def test_a_slow_rank_among_stages_like_it_is_also_told_what_balancing_would_gain():
    (finding,) = pipeline([0.1, 0.1, 0.1, 0.2], 8, "aaaa").findings

    # Four stages of 0.125 s take 11 times that, and the step takes 1.9 s now.
    assert "balancing the stages would gain 525 ms a step (28%)" in finding.evidence[-1]


def test_a_heavy_first_stage_costs_more_where_all_forward_passes_come_first():
    (gpipe,), (interleaved,) = (
        pipeline([0.3, 0.1, 0.1, 0.1], 8, forwards_first=each).findings for each in (True, False)
    )

    assert gpipe.seconds_per_step == pytest.approx((0.6 + 7 * 0.3) - 11 * 0.15)
    assert interleaved.seconds_per_step == pytest.approx(8 * 0.3 - 11 * 0.15)


def real_ledgers(name):
    events = json.loads(
        gzip.decompress(needs.shared_file(f"data/stragglers/timeline-{name}.json.gz").read_bytes())
    )
    stages = {
        (event["pid"], event["tid"]): int(re.match(r"PP rank (\d+)", event["args"]["name"])[1])
        for event in events
        if event["name"] == "thread_name"
    }
    slices = [event for event in events if event["ph"] == "X"]
    steps = {step: row for row, step in enumerate(sorted({event["args"]["step"] for event in slices}))}
    times = np.zeros((STAGES * (1 + max(event["pid"] for event in slices)), len(steps), COLUMNS))
    starts, ends = np.full(len(steps), np.inf), np.zeros(len(steps))
    for event in slices:
        rank, row = STAGES * event["pid"] + stages[event["pid"], event["tid"]], steps[event["args"]["step"]]
        starts[row], ends[row] = min(starts[row], event["ts"]), max(ends[row], event["ts"] + event["dur"])
        if event["name"] in PHASES:
            times[rank, row, PHASES[event["name"]]] += event["dur"] / 1e6
    times[..., WAIT] = (ends - starts) / 1e6 - times.sum(-1)
    microbatches = 1 + max(event["args"]["mb_id"] for event in slices)
    return [ledger(rank, each, microbatches) for rank, each in enumerate(times)]


@pytest.mark.parametrize(
    ("name", "ranks", "reason", "measured", "without"),
    [("ST", [3, 7], "pipeline_stage", 2.17, 1.84), ("AR", [0], None, 46.34, 23.48)],
)
def test_real_stragglers_and_their_published_gains(name, ranks, reason, measured, without):
    account = account_for(real_ledgers(name), coupled=True, one_look=True)

    finding = account.findings[0]
    assert (finding.ranks, finding.reason) == (ranks, reason)
    assert account.mean_step_seconds == pytest.approx(measured, rel=0.05)
    assert account.mean_step_seconds - finding.seconds_per_step == pytest.approx(without, rel=0.05)


@pytest.mark.parametrize(("last_stage", "blamed"), [(0.045, [[3]]), (0.033, [])])
def test_in_a_recording_a_stage_is_heavy_if_its_own_excess_is_beyond_the_scheduler(last_stage, blamed):
    ledgers = stages([0.03, 0.03, 0.03, last_stage], 4)
    for each in ledgers:
        each.doubt = 0.1 * each.times[0].sum()

    assert [each.ranks for each in account_for(ledgers, coupled=True, one_look=True).findings] == blamed
