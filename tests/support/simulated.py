"""Vitals of ranks that do not exist, made by the agent's own history, schedule and ledger."""

import itertools
import json
import math
import random
import statistics
from functools import partial
from unittest import mock

from gpuprof_agent.runtime import gc_clock
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry import step_samples
from gpuprof_agent.telemetry.attention import Attention
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.phases.schedule import affordable_level, next_sampled_step
from gpuprof_agent.telemetry.signal import Training
from gpuprof_agent.telemetry.signals.ledger import Ledger
from gpuprof_agent.telemetry.span_log import SpanLog
from gpuprof_daemon.diagnosis import job
from gpuprof_protos.formats.ledger import Entry
from gpuprof_protos.formats.page import Draft
from gpuprof_protos.formats.vitals import BACKWARD, GC, PHASES, SAMPLE_RECORDS, WAIT, Sample, Span, Vitals
from gpuprof_protos.v1 import node_pb2 as pb

USUAL = {"input": 0.002, "forward": 0.035, "backward": 0.053, "wait": 0.005, "optimizer": 0.005}
NOW = 1e9


def simulate(
    ranks=4,
    steps=400,
    extra=lambda rank, step: {},
    vitals=lambda rank: {},
    cpu_delay=lambda rank, step: 0,
    scale=1,
    jitter=0.03,
    seed=0,
    stack_samples=True,
):
    """A data-parallel job. `extra` gives the seconds that a rank adds to each phase of a step.

    It can also give the step's `work`, `passes`, `pause` and `compile_seconds`. All times are multiplied by
    `scale`.
    """
    noise, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        extras = [extra(rank, step) for rank in range(ranks)]
        own = [
            [
                scale * (USUAL.get(name, 0) * noise.uniform(1 - jitter, 1 + jitter) + more.get(name, 0))
                for name in PHASES
            ]
            for more in extras
        ]
        longest = max(map(sum, own))
        for phases in own:
            phases[WAIT] += longest - sum(phases)
        rows.append(list(zip(own, extras, strict=True)))
    reports = []
    for rank in range(ranks):
        stacks = _Stacks(random.Random(f"{seed} {rank}"), stack_samples)
        with (
            mock.patch.multiple(probes, installed=True, in_group=ranks > 1),
            mock.patch.object(gc_clock, "total_ns", [0]),
        ):
            draft = _record([row[rank] for row in rows], partial(cpu_delay, rank), stacks)
        reports.append(report(rank, ranks, draft.samples, draft.spans, steps, **vitals(rank)))
        reports[-1].ledger_entries = draft.entries
        reports[-1].ledger_notes_json = json.dumps(draft.notes, default=vars).encode()
    return reports


class _Stacks:
    """Stack samples at the agent's rate, with a phase but no line."""

    def __init__(self, choices, is_on):
        self._choices, self.by_step = choices, step_samples.StepSamples()
        self._since_last = self._until_next = choices.random() if is_on else math.inf

    def take(self, step, phases, gap):
        for phase, ended in enumerate(itertools.accumulate(phases)):
            while self._until_next < ended:
                # DDP waits inside the backward pass.
                seen = step_samples.Sample("", BACKWARD if phase == WAIT else phase, self._since_last)
                self.by_step.add(step, seen, self._until_next)
                self._since_last = min(gap * self._choices.uniform(0.5, 1.5), self._choices.uniform(0.9, 1.1))
                self._until_next += self._since_last
        self._until_next -= sum(phases)


def _record(rows, cpu_delay, stacks):
    lengths = [sum(phases) for phases, _ in rows]
    clock = NOW - sum(lengths)
    steps = Steps(memoryview(bytearray(40)).cast("q"), lambda: round((clock - NOW + 1e6) * 1e9))
    attention = Attention(steps)
    ledger, history, samples = Ledger(Training(steps, None, attention, None)), SpanLog(), []
    draft, first, level, compiled = Draft(), 1, affordable_level(lengths[0]), {}
    since_beat = beats = typical = 0
    for number, (phases, more) in enumerate(rows, start=1):
        clock += sum(phases)
        gc_clock.total_ns[0] += round(1e9 * phases[GC])
        steps.boundary()
        stacks.take(number, phases, attention.sample_seconds)
        compiled[number] = more.get("compile_seconds", 0)
        if "pause" in more:
            draft.pauses[number] = more["pause"]
        if next_sampled_step(number - 1, level) == number:
            samples.append(SAMPLE_RECORDS.pack(Sample(number, clock, tuple(phases))))
            draft.measured.append(
                Entry(number, more.get("work", 0), more.get("passes", 1), 0, 0, tuple(phases))
            )
        if (since_beat := since_beat + sum(phases)) < 1 and number < len(rows):
            continue
        since_beat, beats = 0, beats + 1
        attention.follow_pace(typical)
        is_due = attention.is_close or beats >= 5 or number == len(rows)
        if (ledger.has_details(typical) and not is_due and attention.affords_page()) or is_due:
            waiting, beats, typical = lengths[first - 1 : number], 0, steps.typical_seconds()
            collected = sum(each[GC] for each, _ in rows[first - 1 : number])
            times = (sum(waiting), statistics.median(waiting), collected, cpu_delay(number) * len(waiting))
            columns = zip(*(entry.phases for entry in draft.measured), strict=True)
            means = tuple(map(statistics.fmean, columns)) or (0,) * len(PHASES)
            history.add(Span(first, len(waiting), len(draft.measured), clock, *times, 0, 0, means))
            draft.vitals.phases_on, draft.typical_seconds = True, typical
            draft.compile_seconds, draft.lines_of = compiled, stacks.by_step.lines_of
            stacks.by_step.usual_seconds = typical
            ledger.fill(last := draft)
            mean = statistics.fmean(lengths[max(0, number - 128) : number])
            level = affordable_level(mean, steady=not attention.measures_closely)
            draft, first = Draft(), number + 1
    last.samples, last.spans = b"".join(samples[-64:]), history.pack()
    return last


def report(rank, ranks, samples=b"", spans=b"", step=50, *, quiet=0.0, silent=0.0, process="alive", **vitals):
    """`quiet` and `silent` are the seconds since its last step and its last heartbeat."""
    about = {"job_id": "j", "rank": rank, "world_size": ranks, "host": "h", "step": step, "state": "running"}
    pace = {"step_seconds": 0.1, "last_step_at": NOW - quiet} if step else {}
    return pb.RankVitals(
        rank=pb.Rank(**about, **pace, has_process_group=True),
        read_at=NOW,
        started_at=NOW - quiet,
        heartbeat_at=NOW - silent,
        process=process,
        local_size=ranks,
        vitals_json=json.dumps(Vitals(**{"phases_on": True, "work": "w/0"} | vitals), default=vars).encode(),
        samples=samples,
        spans=spans,
    )


def diagnose(reports):
    return job.diagnose(job.by_job(reports)["j"])


def only_finding(reports):
    (finding,) = diagnose(reports).findings
    return finding
