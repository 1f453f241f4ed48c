"""Compare the job with its own past."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuprof_daemon.diagnosis.result import LiveFinding
from gpuprof_daemon.diagnosis.state import Captured, RankState
from gpuprof_daemon.diagnosis.straggler import WINDOW_SECONDS, most_grown
from gpuprof_daemon.diagnosis.wording import name_and_cause, percent
from gpuprof_protos.ranks import name_ranks
from gpuprof_protos.units import format_seconds
from gpuprof_protos.vitals import INPUT, PHASES, WAIT, Span

_SLOWER, _BEYOND_DOUBT = 1.12, 1.3
_SHORT_PAST_SECONDS = 3.5
_LEAST_GROWTH_SECONDS = 0.001
_FEWEST_STEPS = 10
# Longer than the stragglers' window, which usually has the better evidence.
_FEWEST_SECONDS = WINDOW_SECONDS + 1
_MOST_RANKS_READ = 16


@dataclass
class Change:
    first_step: int
    before: float
    after: float

    def __str__(self) -> str:
        return (
            f"steps have taken {format_seconds(self.after)} since about step {self.first_step}, "
            f"and took {format_seconds(self.before)} before"
        )


def has_a_past(rank: RankState, captured: Captured) -> bool:
    return sum(span.steps for span in captured.leave_out(rank.spans)) >= _FEWEST_STEPS


def find_change(peers: Sequence[RankState], captured: Captured) -> Change | None:
    """The peers move together, so any one's step times are those of all."""
    spans = captured.leave_out(peers[0].spans)
    change = _find_rise(spans)
    if change and not _is_jitter(change, spans):
        return change
    # Waits jitter far more than work does, and can hide a rise that each rank's own time shows plainly.
    rises = [_find_rise(_with_steady_waits(captured.leave_out(rank.spans))) for rank in _some(peers, 4)]
    if not (found := [rise for rise in rises if rise]) or len(found) < len(rises):
        return None
    first_step = statistics.median_low(rise.first_step for rise in found)
    before, after = (_quantile(half, 0.5) for half in _split(spans, first_step))
    growth = min(rise.after - rise.before for rise in found)
    return Change(first_step, before, after) if before and after - before > growth / 4 else None


def _is_jitter(change: Change, spans: list[Span]) -> bool:
    """A crowded machine makes small rises of its own, and a short past may have been a lucky one."""
    before, after = _split(spans, change.first_step)
    cost = change.after - change.before
    past_seconds = sum(span.seconds for span in before)
    is_doubtful = past_seconds < _SHORT_PAST_SECONDS or _delay(after) - _delay(before) > cost / 8
    return is_doubtful and change.after < _BEYOND_DOUBT * change.before


def _with_steady_waits(spans: list[Span]) -> list[Span]:
    """As if each step had taken its own time, as last sampled, and the usual wait."""
    wait = _quantile([span for span in spans if span.sampled_steps], 0.25, _phase_getter(WAIT))
    steadied, seconds = [], 0.0
    for span in spans:
        if seconds := sum(span.phases) - span.phases[WAIT] + wait if span.sampled_steps else seconds:
            steadied.append(span._replace(typical_seconds=seconds, seconds=seconds * span.steps))
    return steadied


def _some(peers: Sequence[RankState], most: int) -> Sequence[RankState]:
    return peers[:: math.ceil(len(peers) / most)]


def _find_rise(spans: list[Span]) -> Change | None:
    recent = next((spans[-count:] for count in range(1, len(spans)) if _is_enough(spans[-count:])), None)
    if recent is None:
        return None
    level = _quantile(recent, 0.5)
    earlier_level = _quantile(spans[: -len(recent)], 0.1)
    start = _start_of_run_above(spans, max(math.sqrt(level * earlier_level), level / _SLOWER))
    before, after = spans[:start], spans[start:]
    if sum(span.steps for span in before) < _FEWEST_STEPS or not _is_enough(after):
        return None
    usual = _quantile(before, 0.5)
    grew = (
        level > max(_SLOWER * usual, usual + _LEAST_GROWTH_SECONDS)
        and _quantile(recent, 0.2) > _quantile(before, 0.8)
        # The median alone would flip where long and short steps alternate.
        and _quantile(recent, 0.5, _mean) > _SLOWER * _quantile(before, 0.5, _mean)
    )
    return Change(after[0].first_step, usual, level) if grew else None


def explain(change: Change, peers: Sequence[RankState], captured: Captured) -> LiveFinding:
    cost = change.after - change.before
    summary = f"the job is {percent(cost / change.before)} slower: {change}"
    finding = LiveFinding("slowdown", [], "unknown", summary, [], "", cost, since_step=change.first_step)
    some = _some(peers, _MOST_RANKS_READ)
    halves = [_split(captured.leave_out(rank.spans), change.first_step) for rank in some]
    delay = statistics.median(_delay(after) - _delay(before) for before, after in halves)
    sampled = [[[span for span in half if span.sampled_steps] for half in pair] for pair in halves]
    by_rank = {
        rank.rank: (_phases(before), _phases(after))
        for rank, (before, after) in zip(some, sampled, strict=True)
        if before and after
    }
    if not (pairs := list(by_rank.values())):
        finding.evidence = ["no phases were sampled both before and after"]
        return finding
    before, after = (
        [statistics.median(each) for each in zip(*side, strict=True)] for side in zip(*pairs, strict=True)
    )
    growth = [new - old for old, new in zip(before, after, strict=True)]
    phase = max(range(len(PHASES)), key=growth.__getitem__)
    if culprit := _straggler_behind(change, by_rank):
        return culprit
    name, finding.cause = name_and_cause(phase, uses_data_loader=after[INPUT] > 0)
    finding.phase = PHASES[phase]
    finding.evidence = [f"{name} grew from {format_seconds(before[phase])} to {format_seconds(after[phase])}"]
    if delay > cost / 2 or (phase == WAIT and delay > cost / 4):
        finding.cause = "cpu"
        finding.evidence.insert(0, f"ranks spend {format_seconds(delay)} more a step waiting for a CPU")
    return finding


def _straggler_behind(
    change: Change, by_rank: dict[int, tuple[list[float], list[float]]]
) -> LiveFinding | None:
    """Some ranks' own work grew, and the others only wait longer. This needs no two to do the same work."""
    cost = change.after - change.before
    growth = {rank: [new - old for old, new in zip(*pair, strict=True)] for rank, pair in by_rank.items()}
    ranks = [rank for rank, grown in growth.items() if sum(grown) - grown[WAIT] > cost / 2 > grown[WAIT]]
    waiting = [rank for rank, grown in growth.items() if grown[WAIT] > cost / 2]
    if not ranks or len(waiting) < len(ranks):
        return None
    before, after = by_rank[ranks[0]]
    phase = most_grown(after, before)
    name, cause = name_and_cause(phase, uses_data_loader=after[INPUT] > 0)
    summary = f"{name_ranks(ranks)} became slow in {name}, which costs {format_seconds(cost)} a step"
    evidence = [
        f"there, {name} grew from {format_seconds(before[phase])} to {format_seconds(after[phase])}",
        str(change),
    ]
    finding = LiveFinding("straggler", ranks, cause, summary, evidence, "", cost, PHASES[phase])
    finding.since_step, finding.healthy_peer = change.first_step, waiting[0]
    return finding


def _is_enough(spans: Sequence[Span]) -> bool:
    """Pauses do not count towards the time."""
    seconds = sum(span.steps * span.typical_seconds for span in spans if span.steps > 1 or len(spans) > 8)
    return seconds >= _FEWEST_SECONDS and sum(span.steps for span in spans) >= _FEWEST_STEPS


def _start_of_run_above(spans: Sequence[Span], threshold: float) -> int:
    """The split after which steps above the threshold most outnumber those below."""
    balance, best, start = 0, 0, len(spans)
    for index in reversed(range(len(spans))):
        balance += spans[index].steps if spans[index].typical_seconds > threshold else -spans[index].steps
        if balance > best:
            best, start = balance, index
    return start


def _mean(span: Span) -> float:
    return span.seconds / span.steps


def _quantile(
    spans: Sequence[Span], share: float, value: Callable[[Span], float] = lambda span: span.typical_seconds
) -> float:
    """Over steps, so that a pause weighs as one step."""
    remaining = share * sum(span.steps for span in spans)
    for span in sorted(spans, key=value):
        if (remaining := remaining - span.steps) <= 0:
            return value(span)
    return 0.0


def _split(spans: list[Span], first_step: int) -> tuple[list[Span], list[Span]]:
    before = [span for span in spans if span.first_step + span.steps <= first_step]
    return before, [span for span in spans if span.first_step >= first_step][-12:]


def _delay(spans: list[Span]) -> float:
    return _quantile(spans, 0.5, lambda span: span.cpu_delay_seconds / span.steps)


def _phases(spans: list[Span]) -> list[float]:
    return [_quantile(spans, 0.5, _phase_getter(phase)) for phase in range(len(PHASES))]


def _phase_getter(phase: int) -> Callable[[Span], float]:
    return lambda span: span.phases[phase]
