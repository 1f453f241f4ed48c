"""Set a job beside its own past: since which step it has been slower, and what grew."""

import itertools
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import Floats, Ledger, SpeedFinding
from gpuprof_protos.formats.ledger import SLOW_FACTOR
from gpuprof_protos.formats.vitals import FORWARD, INPUT, OTHER, PHASES, WAIT, Span
from gpuprof_protos.text.ranks import name_ranks
from gpuprof_protos.text.units import format_seconds

# A past is a few separate looks at the job, so that its spread is known, and so is the time since.
FEWEST_SPANS = 4
# Ranks that wait for each other have the same step times, and a few of them show what grew.
_RANKS_ASKED = 16


@dataclass(frozen=True)
class Rise:
    first_step: int
    before: float
    after: float
    lasted_seconds: float
    fills_window: bool

    @property
    def cost(self) -> float:
        return self.after - self.before

    def __str__(self) -> str:
        return (
            f"steps have taken {format_seconds(self.after)} since about step {self.first_step}, "
            f"and took {format_seconds(self.before)} before"
        )


def find_rise(spans: Sequence[Span], window_steps: int, *, has_slow_steps: bool = False) -> Rise | None:
    """A rise of the latest steps above the slow end of the job's earlier ones.

    Slow steps that have a finding of their own are in the mean step, but are no part of the rise.
    """
    counts = list(itertools.accumulate(span.steps for span in reversed(spans)))
    start = len(spans) - 1 - int(np.searchsorted(counts, window_steps / 2))
    if start < FEWEST_SPANS:
        return None
    level = quantile(spans[start:], 0.5)
    start = _onset(spans, quantile(spans[:start], 0.1), level)
    start = _onset(spans, quantile(spans[:start], 0.5), level) if start else 0
    before, after = spans[:start], spans[start:]
    if len(before) < FEWEST_SPANS or not after:
        return None
    recent = after[-max(1 + int(np.searchsorted(counts, window_steps)), FEWEST_SPANS) :]
    # The median alone would flip where long and short steps alternate, and the mean would follow pauses.
    for pace in (_typical, _mean):
        series = np.minimum(list(map(pace, recent)), SLOW_FACTOR * level) - min(
            quantile(before, 0.8, pace), SLOW_FACTOR * quantile(before, 0.5)
        )
        if not noise.Noise().is_real(series, level):
            return None
    steps, lasted = sum(span.steps for span in after), sum(span.seconds for span in after)
    fills_window = steps >= window_steps and len(after) >= FEWEST_SPANS
    # Where long and short steps alternate, the typical one can be above every mean, or below.
    highest = max(map(_mean, recent))
    now = min(quantile(recent, 0.5), highest)
    rise = Rise(after[0].first_step, quantile(before, 0.5), now, lasted, fills_window)
    # A few long spans that were a little slow can outweigh the short ones of a far larger rise.
    if (newest := min(*map(_typical, after[-2:]), highest)) - rise.after > max(
        rise.cost, noise.LEAST_SHARE * newest
    ):
        start = max(_onset(spans, rise.after, newest), start)
        lasted = sum(span.seconds for span in spans[start:])
        return Rise(spans[start].first_step, quantile(spans[:start], 0.5), newest, lasted, fills_window=False)
    # Spans get shorter when the pace changes, so most of them can be slow before most steps are.
    if not noise.costs_enough(rise.cost, rise.after):
        return None
    # What lifted the mean above the typical step before, such as logging, may still do so.
    lowest = min(map(_mean, recent[1:] or recent)) - max(quantile(before, 0.5, _mean) - rise.before, 0.0)
    return rise if has_slow_steps else replace(rise, after=max(rise.after, lowest))


def _onset(spans: Sequence[Span], usual: float, level: float) -> int:
    """The split with the least squares, if steps took one of these times before it and the other after."""
    middle = max((usual + level) / 2, level * (1 - 2 * noise.LEAST_SHARE))
    reach = max(level - middle, 0.0)
    gains = [span.steps * min(max(span.typical_seconds - middle, -reach), reach) for span in spans]
    return int(np.argmin([0.0, *itertools.accumulate(gains)]))


def explain(
    rise: Rise, ledgers: Sequence[Ledger], subject: str, wasted: Collection[str | None]
) -> SpeedFinding:
    """A finding that says what grew. `wasted` has the phases in which all ranks are known to lose time."""
    few = ledgers[:: 1 + len(ledgers) // _RANKS_ASKED]
    summary = f"{subject} is {wording.percent(rise.cost / rise.before)} slower: {rise}"
    if not (grown := _growth(rise, few)):
        finding = SpeedFinding(
            "slowdown", [], "unknown", summary, [], "", rise.cost, since_step=rise.first_step
        )
        finding.evidence = ["no phases were measured both before and after"]
        return finding
    before, after = (np.median(side, axis=0) for side in zip(*grown.values(), strict=True))
    # The phases of a span include its slow steps, so what the usual steps have shown comes first.
    growth = (after - before)[: len(PHASES)]
    known = np.array([name in wasted for name in PHASES]) & (growth > rise.cost / 2)
    phase = int((growth * known if known.any() else growth).argmax())
    if phase == WAIT and len(few) < len(ledgers):  # They may wait for one of the rest.
        grown = _growth(rise, ledgers)
    if not known.any() and (culprit := _ranks_behind(rise, grown, ledgers[0])):
        return culprit
    finding = wording.new_finding("slowdown", [], phase, summary, rise.cost)
    finding.since_step, finding.healthy_peer = rise.first_step, ledgers[0].rank
    finding.evidence = [_grew(wording.phase_name(phase, ledgers[0]), before[phase], after[phase])]
    # A rank that waits is not runnable, so what the others lack shows in its waits.
    if (delay := float(after[-1] - before[-1])) > rise.cost / (4 if phase == WAIT else 2):
        finding.cause = "cpu"
        finding.evidence.insert(0, f"ranks spend {format_seconds(delay)} more a step waiting for a CPU")
    # Where the forward pass has no mark, as in a server, it also holds all the code outside the model.
    elif phase in (INPUT, OTHER) or (phase == FORWARD and not (ledgers[0].marks_forward and after[OTHER])):
        seen_in, notes = INPUT if phase == INPUT else OTHER, ledgers[0].notes
        lines = wording.lines_seen(ledgers[0], seen_in, exactly=True)
        wording.point_at(finding, lines, notes.sampled_seconds * rise.cost / rise.after / 3)
        if finding.location and seen_in == OTHER:
            finding.cause, finding.phase = "unknown", PHASES[OTHER]
    return finding


def own_growth(rise: Rise, ledger: Ledger) -> float | None:
    """By how much the rank's time outside its waits grew with the rise, if that was measured."""
    for before, after in _growth(rise, [ledger]).values():
        return float(np.delete((after - before)[: len(PHASES)], WAIT).sum())
    return None


def _growth(rise: Rise, ledgers: Sequence[Ledger]) -> dict[int, tuple[Floats, Floats]]:
    """Each rank's usual phases, and then its delay for a CPU, before the rise and now."""
    grown = {}
    for ledger in ledgers:
        spans = [span for span in ledger.history() if span.sampled_steps]
        before = [span for span in spans if span.first_step + span.steps <= rise.first_step]
        after = [span for span in spans if span.first_step >= rise.first_step][-12:]
        if before and after:
            grown[ledger.rank] = _usual(before), _usual(after)
    return grown


def _usual(spans: Sequence[Span]) -> Floats:
    rows = [(*span.phases, span.cpu_delay_seconds / span.steps) for span in spans]
    return np.asarray(np.median(rows, axis=0))


def _ranks_behind(rise: Rise, grown: dict[int, tuple[Floats, Floats]], ledger: Ledger) -> SpeedFinding | None:
    """Name the ranks whose own work grew while the others only wait longer. They need no peers for this."""
    growth = {rank: (after - before)[: len(PHASES)] for rank, (before, after) in grown.items()}
    ranks = [rank for rank, each in growth.items() if each.sum() - each[WAIT] > rise.cost / 2 > each[WAIT]]
    waiting = [rank for rank, each in growth.items() if each[WAIT] > rise.cost / 2]
    if not ranks or len(waiting) < len(ranks):
        return None
    phase = max((phase for phase in range(len(PHASES)) if phase != WAIT), key=growth[ranks[0]].__getitem__)
    name, (before, after) = wording.phase_name(phase, ledger), grown[ranks[0]]
    summary = (
        f"{name_ranks(ranks)} became slow in {name}, which costs {wording.a_step(rise.cost, rise.after)}"
    )
    finding = wording.new_finding("straggler", ranks, phase, summary, rise.cost)
    finding.evidence = [f"there, {_grew(name, before[phase], after[phase])}", str(rise)]
    finding.since_step, finding.healthy_peer = rise.first_step, waiting[0]
    if after[-1] - before[-1] > rise.cost / 2:
        finding.cause = "cpu"
    return finding


def _grew(name: str, before: float, after: float) -> str:
    return f"{name} grew from {format_seconds(float(before))} to {format_seconds(float(after))}"


def _typical(span: Span) -> float:
    return span.typical_seconds


def _mean(span: Span) -> float:
    return span.seconds / span.steps


def quantile(spans: Sequence[Span], share: float, pace: Callable[[Span], float] = _typical) -> float:
    """A quantile over steps, not spans, so that a pause weighs as one step."""
    remaining = share * sum(span.steps for span in spans)
    for span in sorted(spans, key=pace):
        if (remaining := remaining - span.steps) <= 0:
            return pace(span)
    return statistics.fmean(map(pace, spans))
