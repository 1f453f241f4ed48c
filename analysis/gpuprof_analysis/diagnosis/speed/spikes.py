"""Group what slow steps lost by its cause, and say what each cause costs in all."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import SpeedFinding
from gpuprof_analysis.diagnosis.speed.losses import Loss
from gpuprof_analysis.diagnosis.speed.spells import TIMES_FOR_A_RATE
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import COMPILE, MOST_SLOW
from gpuprof_protos.formats.vitals import GC, INPUT, WAIT
from gpuprof_protos.grouping import flat, group_by
from gpuprof_protos.text.frames import Location
from gpuprof_protos.text.ranks import name_ranks
from gpuprof_protos.text.units import format_seconds

# What has not come again after this many of its longest gaps has stopped.
_GAPS_TO_FORGET = 3
# Further back a ledger has dropped the shorter of a cause's slow steps.
MOST_TIMES_FOR_A_RATE = MOST_SLOW // 2
_MOST_NAMED = 6
# The scheduler can take one step's share many times over, but seldom does so again and again in one place.
_LONGEST_HICCUP = 8


def cost_per_step(losses: Sequence[Loss], table: Table, least_steps: float) -> float:
    """Spread the losses over the steps in which they recur.

    A burst of hiccups is spread over `least_steps`, unless it costs enough even then.
    """
    steps, now = _without_gaps(sorted({loss.step for loss in losses}), table), int(table.steps[-1])
    gaps = [later - earlier for earlier, later in itertools.pairwise(steps)]
    span: float = now - min(ledger.first_step for ledger in table.ledgers)
    if len(steps) >= TIMES_FOR_A_RATE:
        if now - steps[-1] > _GAPS_TO_FORGET * max(gaps):
            return 0.0
        # The next spell may have begun, but counts only once it has ended.
        span = max(len(steps) * statistics.fmean(gaps), now - steps[0] - (losses[-1].steps - 1))
    lost = sum(loss.seconds for loss in losses if loss.step >= steps[0])
    lately = sum(loss.seconds for loss in losses if loss.step >= min(steps[0], now - least_steps))
    matters = noise.costs_enough(lately / max(least_steps, 1), float(np.median(table.usual_wall)))
    return lost / max(span, 1 if matters and len(steps) >= TIMES_FOR_A_RATE else least_steps, 1)


def _without_gaps(steps: list[int], table: Table) -> list[int]:
    """The latest of these, since when the ledger has kept them all.

    Of older ones it has only those that were measured, or that another delay made longer than the rest.
    """
    steps = steps[-MOST_TIMES_FOR_A_RATE:]
    if len(steps) <= TIMES_FOR_A_RATE:
        return steps
    at, gaps = np.searchsorted(table.steps, steps), np.diff(steps, append=steps[-1])
    walls = table.times[0, at].sum(-1)
    is_left_over = (gaps > _GAPS_TO_FORGET * np.median(gaps)) & (
        walls > np.median(walls + table.usual_wall[0])
    )
    first = max(int(table.shared[at].argmin()), int(is_left_over.argmin()))
    return steps[first:] if len(steps) - first > TIMES_FOR_A_RATE else steps


def doubt_of(losses: Sequence[Loss], doubt: float) -> float:
    """What scheduling could account for of their cost, if it could for `doubt` seconds of any step."""
    recurs = len(losses) >= TIMES_FOR_A_RATE
    is_beyond = statistics.median(loss.seconds for loss in losses) > _LONGEST_HICCUP * doubt
    return 0.0 if recurs and is_beyond else doubt


def by_cause(losses: Sequence[Loss]) -> list[list[Loss]]:
    """Group the losses by whether one rank or all had them, their phase, and their function."""
    groups: list[list[Loss]] = []
    for alike in group_by(
        losses, lambda loss: (loss.pause, loss.is_model_work, bool(loss.rows), loss.phase)
    ).values():
        # A short delay often falls between two stack samples.
        usual = Counter(loss.location.function for loss in alike if loss.location).most_common(1)
        unseen = usual[0][0] if usual else ""
        groups += group_by(alike, lambda loss: loss.location.function if loss.location else unseen).values()  # noqa: B023
    return groups


def explain(losses: Sequence[Loss], cost: float, table: Table, step_seconds: float) -> SpeedFinding:
    sure = [loss for loss in losses if loss.is_sure]
    phase, rows = losses[0].phase, sorted(set(flat(loss.rows for loss in sure or losses)))
    summary = f"slow steps cost {wording.a_step(cost, step_seconds)}, {_where(losses, rows, table)}"
    finding = wording.new_finding("spike", table.ranks[rows] if sure else [], phase, summary, cost)
    if not (sure or rows) or (phase == WAIT and table.hides_waits):
        finding.cause, finding.phase = "unknown", None
    finding.location = _busiest_line(losses, rows, table) or _function_at_edges(losses, table)
    finding.rotating = len(finding.ranks) > max((len(loss.rows) for loss in sure), default=0)
    if finding.ranks:
        finding.healthy_peer = next(iter(np.delete(table.ranks, rows).tolist()), None)
    finding.since_step, finding.slow_steps = losses[0].step, [loss.step for loss in losses]
    finding.evidence = list(_evidence(losses, table, name_each=finding.rotating))
    if finding.ranks and not finding.rotating and not table.hides_waits:
        waited = cost * sum(loss.waited for loss in losses) / sum(loss.seconds for loss in losses)
        others = name_ranks(np.delete(table.ranks, rows).tolist())
        finding.evidence.append(
            f"waiting in them takes {wording.percent(waited / step_seconds)} of the time of {others}"
        )
    if phase == GC and not finding.location:
        finding.advice = wording.FREEZE_THE_HEAP
    if phase == COMPILE:
        wording.add_recompilation(finding, table.ledgers)
    return finding


def has_known_cause(losses: Sequence[Loss]) -> bool:
    """Whether enough of them were seen to stand for the rest. One can be chance."""
    return sum(loss.is_sure for loss in losses) >= min(2, len(losses))


def _where(losses: Sequence[Loss], rows: list[int], table: Table) -> str:
    if not rows and not any(loss.is_sure for loss in losses):
        return "in a way that was not seen"
    phase = losses[0].phase
    where = (
        "in a way that the phases do not show"
        if phase == WAIT and table.hides_waits
        else f"in {wording.phase_name(phase, table.ledgers[rows[0] if rows else 0])}"
    )
    if not rows:
        return where + " on every rank" * (len(table.ranks) > 1)
    return (
        f"{where} on {'' if has_known_cause(losses) else 'at least '}{name_ranks(table.ranks[rows].tolist())}"
    )


def _busiest_line(losses: Sequence[Loss], rows: list[int], table: Table) -> Location | None:
    """Of their lines, the one seen for longest in them all. One step's sample may have found usual work."""
    steps, seen = [loss.step for loss in losses], Counter[Location | None]()
    for row in rows or range(len(table.ledgers)):
        seen.update(wording.lines_seen(table.ledgers[row], losses[0].phase, steps))
    named = (loss.location for loss in reversed(losses) if loss.location)
    return max(named, key=seen.__getitem__, default=None)


def _function_at_edges(losses: Sequence[Loss], table: Table) -> Location | None:
    """A sample at a slow step's edge may have found usual work, but hardly in the same function each time."""
    seen = Counter[Location | None]()
    for loss in losses:
        ledger = table.ledgers[loss.rows[0] if loss.rows else 0]
        seen.update(wording.lines_seen(ledger, loss.phase, [loss.step], exactly=True).keys())
    found = wording.by_function(seen)
    return found[0][0] if found and found[0][1] > max(1, seen.total() / 2) else None


def _evidence(losses: Sequence[Loss], table: Table, *, name_each: bool) -> Iterator[str]:
    named = [
        f"{loss.step} ({name_ranks(table.ranks[list(loss.rows)].tolist())})"
        if name_each and loss.is_sure
        else str(loss.step)
        for loss in losses[-_MOST_NAMED:]
    ]
    each = format_seconds(statistics.fmean(loss.seconds for loss in losses))
    if (length := statistics.median_low(loss.steps for loss in losses[-TIMES_FOR_A_RATE:])) > 1:
        each = format_seconds(statistics.fmean(loss.seconds for loss in losses if loss.steps > 1))
        yield f"spells of about {length} steps lost {each} each; the latest began at {', '.join(named)}"
    elif len(losses) > 1:
        yield f"{len(losses)} steps lost {each} each, on average; the latest are {', '.join(named)}"
    else:
        yield f"step {named[0]} lost {each}"
    if 0 < len(sure := [loss.step for loss in losses if loss.is_sure]) < len(losses):
        yield f"that cause was seen in {len(sure)} of them, last in step {sure[-1]}; the rest are as long"
    gaps = {later.step - earlier.step for earlier, later in itertools.pairwise(losses[-_MOST_NAMED:])}
    is_regular = len(gaps) == length == 1 and len(losses) >= TIMES_FOR_A_RATE
    if is_regular and losses[0].phase == INPUT and not losses[0].rows:
        yield f"they come every {min(gaps)} steps; if that is an epoch, try persistent_workers=True"
    if losses[-1].built_up:
        yield "that time is lost bit by bit in the steps before, and the others wait in these"
