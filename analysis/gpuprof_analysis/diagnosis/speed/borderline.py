"""Give one price to a delay that doubles only some of its steps, and so is in both slow and usual ones."""

import statistics
from collections.abc import Sequence

from gpuprof_analysis.diagnosis.speed import wording
from gpuprof_analysis.diagnosis.speed.ledger import SpeedFinding
from gpuprof_analysis.diagnosis.speed.losses import Loss
from gpuprof_analysis.diagnosis.speed.noise import LEAST_SHARE, costs_enough
from gpuprof_analysis.diagnosis.speed.spikes import MOST_TIMES_FOR_A_RATE
from gpuprof_analysis.diagnosis.speed.window import Window
from gpuprof_protos.formats.ledger import SLOW_FACTOR
from gpuprof_protos.grouping import flat

# Any other cause can go by several names, according to what stack samples saw of it.
_MEASURED_CAUSES = ("input", "gc")


def whole_cost(losses: Sequence[Loss], cost: float, window: Window, findings: list[SpeedFinding]) -> float:
    """The cost of these slow steps with the lesser delays of their cause.

    If the usual steps have made a finding of that cause, it gets the whole cost, and none is left.
    """
    ranks, cause = window.table.ranks[_rows_of(losses)].tolist(), wording.CAUSES[losses[0].phase]
    steady = [each for each in findings if each.kind != "spike" and bool(each.ranks) == bool(ranks)]
    if not any(each.cause == cause or {each.cause, cause}.isdisjoint(_MEASURED_CAUSES) for each in steady):
        # Lesser delays pass no test of noise, so they only add to what is a finding without them.
        return cost + _in_usual_steps(losses, window) if costs_enough(cost, window.step_seconds) else cost
    seconds = statistics.fmean(loss.seconds for loss in losses)
    is_borderline = seconds < SLOW_FACTOR * window.usual_seconds
    for found in (each for each in steady if each.cause == cause):
        if is_borderline and set(ranks) <= set(found.ranks):
            # They may be too few for a rate of their own, but come as often as they did in the window.
            since, last = int(window.steps[0]), int(window.table.steps[-1])
            cost = max(cost, sum(loss.seconds for loss in losses if loss.step >= since) / (last - since + 1))
        elif ranks != found.ranks or not costs_enough(cost, window.step_seconds):
            continue
        usual = found.seconds_per_step or 0
        # Hiccups add less, and would only clutter the answer.
        if (added := cost - usual * cost / seconds) > LEAST_SHARE * usual:
            found.seconds_per_step, more = usual + added, wording.a_step(added, window.step_seconds)
            # A straggler's last line is its verdict, which stays last.
            at = len(found.evidence) - (found.kind == "straggler")
            found.evidence.insert(at, f"for the same cause, slow steps lose another {more}")
        return 0.0
    return cost


def _in_usual_steps(losses: Sequence[Loss], window: Window) -> float:
    losses, table, usual = losses[-MOST_TIMES_FOR_A_RATE:], window.table, window.usual
    rows, phase = _rows_of(losses), losses[0].phase
    if not table.visible[phase] or not len(usual := usual[table.steps[usual] >= losses[0].step]):
        return 0.0
    delays = table.times[:, usual, phase] - table.usual[:, phase, None]
    delays = delays[rows].max(0) if rows else delays.min(0)
    is_same_cause = delays > min(loss.seconds for loss in losses) / 2
    usual_share = 1 - len(losses) / max(int(table.steps[-1]) - losses[0].step + 1, len(losses))
    return float((delays * is_same_cause).mean()) * usual_share


def _rows_of(losses: Sequence[Loss]) -> list[int]:
    return sorted(set(flat(loss.rows for loss in losses)))
