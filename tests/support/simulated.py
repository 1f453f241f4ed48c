"""Vitals of ranks that do not exist, made by the agent's own history and sampling."""

import json
import random
import statistics
from functools import partial

from gpuprof_agent.history import History
from gpuprof_daemon.diagnosis import job
from gpuprof_protos.v1 import node_pb2 as pb
from gpuprof_protos.vitals import GC, MOST_SAMPLES, PHASES, WAIT, Sample, Span, Vitals

USUAL = {"input": 0.01, "forward": 0.03, "backward": 0.05, "wait": 0.005, "optimizer": 0.005}
NOW = 1e9


def simulate(
    ranks=4, steps=400, extra=lambda rank, step: {}, vitals=lambda rank: {}, cpu_delay=lambda rank, step: 0
):
    """A data-parallel job. `extra` gives the seconds that a rank adds to each phase of a step."""
    noise, rows = random.Random(0), []
    for step in range(1, steps + 1):
        own = [
            [
                USUAL.get(name, 0) * noise.uniform(0.97, 1.03) + extra(rank, step).get(name, 0)
                for name in PHASES
            ]
            for rank in range(ranks)
        ]
        longest = max(map(sum, own))
        for phases in own:
            phases[WAIT] += longest - sum(phases)
        rows.append(own)
    return [
        report(
            rank,
            ranks,
            *_record([row[rank] for row in rows], partial(cpu_delay, rank)),
            steps,
            **vitals(rank),
        )
        for rank in range(ranks)
    ]


def _record(steps, cpu_delay):
    history, samples, waiting = History(), [], []
    clock = NOW - sum(map(sum, steps))
    for number, phases in enumerate(steps, start=1):
        clock += sum(phases)
        waiting.append(phases)
        if number % 7 == 0:
            samples.append(Sample(number, clock, tuple(phases)))
        if sum(lengths := list(map(sum, waiting))) >= 1:
            times = (sum(lengths), statistics.median(lengths), sum(each[GC] for each in waiting))
            first_step, count = number - len(waiting) + 1, len(waiting)
            history.add(
                Span(first_step, count, 1, clock, *times, cpu_delay(number) * count, 0, 0, tuple(phases))
            )
            waiting = []
    return b"".join(sample.pack() for sample in samples[-MOST_SAMPLES:]), history.pack()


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
        vitals_json=json.dumps(Vitals(**{"phases_on": True, "work": "w"} | vitals), default=vars).encode(),
        samples=samples,
        spans=spans,
    )


def diagnose(reports):
    return job.diagnose(job.by_job(reports)["j"])
