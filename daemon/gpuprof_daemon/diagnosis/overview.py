"""The figures of `top`: each rank's recent pace and phases."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gpuprof_daemon.diagnosis import hang, standstill
from gpuprof_daemon.diagnosis.result import Diagnosis
from gpuprof_daemon.diagnosis.state import RankState, latest
from gpuprof_protos.formats.vitals import GC, PAUSE_FACTOR, PHASES

_SECONDS, _SAMPLES = 5.0, 10


@dataclass
class RankOverview:
    rank: int
    host: str
    step: int
    state: str
    steps_per_second: float | None
    phase_shares: dict[str, float] | None
    nccl_bytes_per_second: float | None
    findings: list[str]


@dataclass
class JobOverview:
    diagnosis: Diagnosis
    ranks: list[RankOverview]


def overview_of(ranks: Sequence[RankState], diagnosis: Diagnosis) -> JobOverview:
    return JobOverview(diagnosis, [_of_rank(rank, diagnosis) for rank in ranks])


def _of_rank(rank: RankState, diagnosis: Diagnosis) -> RankOverview:
    paused, spans = hang.is_paused(rank), latest(rank.recent_spans, _SECONDS)
    rate = sum(span.steps for span in spans) / sum(span.seconds for span in spans) if spans else None
    moved = sum(span.nccl_bytes for span in spans)
    return RankOverview(
        rank=rank.rank,
        host=rank.about.host,
        step=rank.about.step,
        state=standstill.condition(rank)
        if (paused and rank.about.state != "off") or rank.is_dead
        else rank.about.state,
        steps_per_second=0.0 if paused and rate else rate,
        phase_shares=None if paused else _shares(rank),
        nccl_bytes_per_second=(0.0 if paused else moved / sum(span.seconds for span in spans))
        if moved
        else None,
        findings=[finding.kind for finding in diagnosis.findings if rank.rank in finding.ranks],
    )


def _shares(rank: RankState) -> dict[str, float] | None:
    samples, spans = rank.samples[-_SAMPLES:], latest(rank.recent_spans, _SECONDS)
    if not samples or not spans:
        return None
    # Samples can be far apart, and one long ago that held a checkpoint would outweigh all the others.
    longest = PAUSE_FACTOR * statistics.median(sum(sample.phases) for sample in samples)
    samples = [each for each in samples if sum(each.phases) <= longest or each.step >= spans[0].first_step]
    means = [statistics.fmean(column) for column in zip(*(sample.phases for sample in samples), strict=True)]
    # Collections are rare, so their share comes from the totals and not from the samples.
    collecting = min(1.0, sum(span.gc_seconds for span in spans) / sum(span.seconds for span in spans))
    rest = (sum(means) - means[GC]) or 1.0
    shares = [
        collecting if phase == GC else (1 - collecting) * mean / rest for phase, mean in enumerate(means)
    ]
    return dict(zip(PHASES, shares, strict=True))
