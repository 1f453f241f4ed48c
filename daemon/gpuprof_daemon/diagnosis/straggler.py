"""Find the ranks that the others wait for.

All ranks of a data-parallel job take the same time for a step. What differs is a rank's own time: the
step less its waits. A rank is late by as much as its own time exceeds the median rank's on that step.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpuprof_daemon.diagnosis.result import LiveFinding
from gpuprof_daemon.diagnosis.state import Captured, RankState
from gpuprof_daemon.diagnosis.wording import name_and_cause, percent
from gpuprof_protos.ranks import name_ranks
from gpuprof_protos.units import format_seconds
from gpuprof_protos.vitals import GC, INPUT, PHASES, WAIT, Span

WINDOW_SECONDS = 8.0
FEWEST_SAMPLES = 6
_WINDOW_SAMPLES = 12
_WARM_UP_STEPS = 5
_LATE_SHARE_OF_STEP, _LATE_SECONDS = 0.10, 0.002
# Shares of the sampled steps. Checkpoints and evaluations stay below the lower one.
_NEARLY_ALWAYS, _OFTEN = 0.75, 0.4
_LEAST_COST = 0.08
_TOO_UNLIKELY = 0.005
_GC_SHARE, _FEWEST_COLLECTIONS = 0.10, 3

Phases = tuple[float, ...]


@dataclass
class _Step:
    seconds: float
    phases: dict[int, Phases]
    lateness: dict[int, float]
    late: list[int]

    @property
    def worst(self) -> int:
        return max(self.late, key=self.lateness.__getitem__)

    def worst_phase(self) -> int:
        return most_grown(self.phases[self.worst], self.usual())

    def usual(self) -> list[float]:
        """Each phase as the ranks that were not late had it."""
        punctual = [self.phases[rank] for rank in self.phases.keys() - self.late] or list(
            self.phases.values()
        )
        return [statistics.median_low(column) for column in zip(*punctual[:32], strict=True)]


@dataclass
class Comparison:
    sampled_steps: int
    findings: list[LiveFinding]
    note: str = ""
    is_settled: bool = True
    """False while ranks have been late for too few steps to say which."""


def compare(peers: Sequence[RankState], captured: Captured) -> Comparison:
    steps = _recent_steps(peers, captured)
    if len(steps) < FEWEST_SAMPLES:
        return Comparison(len(steps), [])
    spans = {rank.rank: _recent_spans(rank, captured) for rank in peers}
    if not (culprits := _nearly_always_late(steps)) and len(peers) > 2:
        # If most ranks are slow, so is the median one.
        against_fastest = [_judge(step.phases, 0.1, 2 * _LATE_SHARE_OF_STEP) for step in steps]
        if len(most := _nearly_always_late(against_fastest)) > len(peers) / 2:
            culprits, steps = most, against_fastest
    if culprits:
        return _found(culprits, steps, spans)
    if not (late_steps := _late_for_one_reason(steps)):
        return Comparison(len(steps), _collects_garbage(spans, steps), is_settled=not _has_just_begun(steps))
    counts = Counter(step.worst for step in late_steps)
    ((most_often, count),) = counts.most_common(1)
    is_mostly_one = count >= _NEARLY_ALWAYS * len(late_steps)
    if is_mostly_one and _chance_in_rotation(count, len(late_steps), len(peers)) < _TOO_UNLIKELY:
        return _found([most_often], steps, spans)
    if is_mostly_one and _has_just_begun(steps):  # A few more samples will tell.
        return Comparison(len(steps), [], is_settled=False)
    if count >= 0.8 * len(late_steps):
        return _found([most_often], steps, spans)
    finding = _explain(sorted(counts), steps, late_steps, rotates=True)
    return _allow_for_cpus(finding, spans, steps, late_steps)


def _found(culprits: list[int], steps: list[_Step], spans: dict[int, list[Span]]) -> Comparison:
    late_steps = [step for step in steps if not set(culprits).isdisjoint(step.late)]
    return _allow_for_cpus(_explain(culprits, steps, late_steps, rotates=False), spans, steps, late_steps)


def _has_just_begun(steps: list[_Step]) -> bool:
    newest, oldest = steps[: len(steps) // 3], steps[-(len(steps) // 4) :]
    return sum(not step.late for step in newest) <= 1 and sum(bool(step.late) for step in oldest) <= 1


def _chance_in_rotation(count: int, steps: int, ranks: int) -> float:
    """That some rank is the late one so often, if each step's is drawn by lot."""
    ways = sum(math.comb(steps, hits) * (ranks - 1) ** (steps - hits) for hits in range(count, steps + 1))
    return float(ranks * ways / ranks**steps)


def _nearly_always_late(steps: list[_Step]) -> list[int]:
    counts = Counter(rank for step in steps for rank in step.late)
    return sorted(rank for rank, count in counts.items() if count >= _NEARLY_ALWAYS * len(steps))


def _recent_steps(peers: Sequence[RankState], captured: Captured) -> list[_Step]:
    by_step: dict[int, dict[int, Phases]] = defaultdict(dict)
    ages = {}
    for rank in peers:
        for sample in rank.samples:
            by_step[sample.step][rank.rank] = sample.phases
            ages[sample.step] = rank.age(sample.ended_at)
    # In a large job some rank always has yet to publish its newest sample.
    quorum = len(peers) - len(peers) // 10
    shared = [number for number, phases in by_step.items() if len(phases) >= quorum]
    shared = [number for number in shared if number > _WARM_UP_STEPS and not captured.touches(number)]
    shared.sort(key=ages.__getitem__)
    fresh = sum(ages[number] <= ages[shared[0]] + WINDOW_SECONDS for number in shared)
    return [_judge(by_step[number]) for number in shared[: max(fresh, _WINDOW_SAMPLES)]]


def _judge(phases: dict[int, Phases], quantile: float = 0.5, share: float = _LATE_SHARE_OF_STEP) -> _Step:
    seconds = statistics.median_low(map(sum, phases.values()))
    own = {rank: sum(split) - split[WAIT] for rank, split in phases.items()}
    # Where waits cannot be seen, they hide in the other ranks' own time. They never hide in these two.
    idle = {rank: split[INPUT] + split[GC] for rank, split in phases.items()}
    usual_own, usual_idle = (sorted(each.values())[int(quantile * (len(each) - 1))] for each in (own, idle))
    lateness = {rank: own[rank] - usual_own for rank in phases}
    limit = max(share * seconds, _LATE_SECONDS)
    if max(lateness.values()) <= limit:
        lateness = {rank: idle[rank] - usual_idle for rank in phases}
    return _Step(seconds, phases, lateness, [rank for rank, late in lateness.items() if late > limit])


def _late_for_one_reason(steps: list[_Step]) -> list[_Step]:
    """Noise makes ranks late in any phase, and a fault that has just begun fills only the newer half."""
    reasons = [step.worst_phase() if step.late else None for step in steps]
    counts = Counter(reason for reason in reasons if reason is not None)
    if not counts:
        return []
    ((phase, count),) = counts.most_common(1)
    halves = (reasons[: len(steps) // 2], reasons[len(steps) // 2 :])
    if count < max(_OFTEN * len(steps), FEWEST_SAMPLES - 1) or min(half.count(phase) for half in halves) < 2:
        return []
    late_steps = [step for step, reason in zip(steps, reasons, strict=True) if reason == phase]
    lateness = statistics.median(step.lateness[step.worst] / step.seconds for step in late_steps)
    return late_steps if lateness * count / len(steps) >= _LEAST_COST else []


def _recent_spans(rank: RankState, captured: Captured) -> list[Span]:
    spans = captured.leave_out(rank.recent_spans)[-_WINDOW_SAMPLES:]
    return [span for span in spans if span.first_step > _WARM_UP_STEPS]


def _per_step(spans: list[Span], field: str) -> float:
    steps = sum(span.steps for span in spans)
    return float(sum(getattr(span, field) for span in spans) / steps) if steps else 0.0


def _explain(ranks: list[int], steps: list[_Step], late_steps: list[_Step], *, rotates: bool) -> LiveFinding:
    chosen = set(ranks)
    worst = [max(chosen.intersection(step.late), key=step.lateness.__getitem__) for step in late_steps]
    theirs = _medians([step.phases[rank] for step, rank in zip(late_steps, worst, strict=True)])
    usual = _medians([step.usual() for step in late_steps])
    phase = most_grown(theirs, usual)
    name, cause = name_and_cause(phase, uses_data_loader=theirs[INPUT] > 0)
    lateness = statistics.median(step.lateness[rank] for step, rank in zip(late_steps, worst, strict=True))
    cost = lateness * len(late_steps) / len(steps)
    share = percent(min(1.0, cost / statistics.fmean(step.seconds for step in steps)))
    who = "a different rank is slow from step to step," if rotates else _is(ranks) + " slow"
    evidence = [
        f"{name}: {format_seconds(theirs[phase])} on a late rank, "
        f"{format_seconds(usual[phase])} on the others",
        f"waiting for other ranks: {format_seconds(theirs[WAIT])} on a late rank, "
        f"{format_seconds(usual[WAIT])} on the others",
        f"{name_ranks(ranks)}: late on {len(late_steps)} of the last {len(steps)} sampled steps",
    ]
    summary = f"{who} in {name}, which costs {format_seconds(cost)} a step ({share})"
    return LiveFinding("straggler", ranks, cause, summary, evidence, "", cost, PHASES[phase], rotates)


def _allow_for_cpus(
    finding: LiveFinding, spans: dict[int, list[Span]], steps: list[_Step], late_steps: list[_Step]
) -> Comparison:
    """A rank that waits for a CPU is late in whichever phase it happens to be."""
    delays = {rank: _per_step(recent, "cpu_delay_seconds") for rank, recent in spans.items()}
    theirs = statistics.median(delays[rank] for rank in finding.ranks)
    others = [delay for rank, delay in delays.items() if rank not in finding.ranks]
    cost = finding.seconds_per_step or 0.0
    # The cost of rotation is the worst rank's on each step, which is a few times the mean.
    if theirs * (1.5 if others and len(late_steps) >= _NEARLY_ALWAYS * len(steps) else 3) < cost:
        return Comparison(len(steps), [finding])
    waited = f"{format_seconds(theirs)} a step waiting for a CPU"
    if len(others) > len(finding.ranks) and statistics.median(others) < theirs / 8:
        finding.cause, finding.summary = "cpu", f"{_is(finding.ranks)} slow, and spends {waited}"
        return Comparison(len(steps), [finding])
    return Comparison(
        len(steps), [], f"ranks spend {waited}, which hides differences between them up to that size"
    )


def _collects_garbage(spans: dict[int, list[Span]], steps: list[_Step]) -> list[LiveFinding]:
    """Rare, long collections fall between the samples, but are in the totals."""
    shares = {}
    for rank, recent in spans.items():
        long_ones = [span for span in recent if span.gc_seconds > 0.02 * span.seconds]
        if len(long_ones) >= _FEWEST_COLLECTIONS:
            shares[rank] = sum(span.gc_seconds for span in recent) / sum(span.seconds for span in recent)
    together = statistics.median(
        min(split[GC] for split in step.phases.values()) / step.seconds for step in steps
    )
    if not shares or together > _GC_SHARE / 2 or sum(shares.values()) < _GC_SHARE:
        return []
    ranks = sorted(rank for rank, share in shares.items() if share > max(shares.values()) / 3)
    most = max(ranks, key=shares.__getitem__)
    cost = _per_step(spans[most], "gc_seconds")
    rotates = len(ranks) > len(spans) / 2
    # Ranks that collect at once cost no more than one, and the totals cannot tell whether they do.
    if rotates and shares[most] < _GC_SHARE / 2:
        return []
    summary = (
        f"{_is(ranks)} held up by garbage collection now and then, "
        f"which costs at least {format_seconds(cost)} a step ({percent(shares[most])})"
    )
    evidence = [f"rank {rank} spends {percent(shares[rank])} of its time collecting" for rank in ranks[:4]]
    return [LiveFinding("straggler", ranks, "gc", summary, evidence, "", cost, PHASES[GC], rotates)]


def most_grown(theirs: Sequence[float], usual: Sequence[float]) -> int:
    """Of a rank's own phases."""
    return max(set(range(len(PHASES))) - {WAIT}, key=lambda phase: theirs[phase] - usual[phase])


def _medians(rows: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def _is(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"
