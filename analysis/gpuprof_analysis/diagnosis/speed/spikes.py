"""Group what slow steps lost by its cause, and say what each cause costs in all."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import SpeedFinding
from gpuprof_analysis.diagnosis.speed.slow_steps import Loss
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import COMPILE, MOST_SLOW, Pause
from gpuprof_protos.formats.vitals import GC, WAIT
from gpuprof_protos.grouping import flat, group_by
from gpuprof_protos.text.ranks import name_ranks
from gpuprof_protos.text.units import format_seconds

# Twice can be chance, so a rate is taken from the gaps only from the third time.
TIMES_FOR_A_RATE = 3
# What has not come again after this many of its longest gaps has stopped.
_GAPS_TO_FORGET = 3
# Further back a ledger has kept only the slow steps that happened to be measured.
_MOST_TIMES_FOR_A_RATE = MOST_SLOW // 2
_MOST_NAMED = 6
# Delays with one cause mostly differ by less than this factor.
_SAME_LENGTH = 1.5


def cost_per_step(losses: Sequence[Loss], table: Table, least_steps: float) -> float:
    """Spread the losses over the steps in which they recur.

    A burst of hiccups is spread over `least_steps`, unless it costs enough even then.
    """
    steps, now = sorted({loss.step for loss in losses})[-_MOST_TIMES_FOR_A_RATE:], int(table.steps[-1])
    gaps = [later - earlier for earlier, later in itertools.pairwise(steps)]
    span: float = now - min(ledger.first_step for ledger in table.ledgers)
    if len(steps) >= TIMES_FOR_A_RATE:
        if now - steps[-1] > _GAPS_TO_FORGET * max(gaps):
            return 0.0
        span = max(len(steps) * statistics.fmean(gaps), now - steps[0])
    lost = sum(loss.seconds for loss in losses if loss.step >= steps[0])
    matters = noise.costs_enough(lost / max(least_steps, 1), float(np.median(table.usual_wall)))
    return lost / max(span, 1 if matters and len(steps) >= TIMES_FOR_A_RATE else least_steps, 1)


def by_cause(losses: Sequence[Loss]) -> list[list[Loss]]:
    """Group the losses by whether one rank or all had them, their phase, and their function."""
    groups: list[list[Loss]] = []
    for alike in group_by(
        [loss if loss.is_sure else _like_its_kind(loss, losses) for loss in losses],
        lambda loss: (loss.pause, loss.is_model_work, bool(loss.rows), loss.phase),
    ).values():
        # A short delay often falls between two stack samples.
        usual = Counter(loss.location.function for loss in alike if loss.location).most_common(1)
        unseen = usual[0][0] if usual else ""
        groups += group_by(alike, lambda loss: loss.location.function if loss.location else unseen).values()  # noqa: B023
    return groups


def _like_its_kind(unseen: Loss, losses: Sequence[Loss]) -> Loss:
    """Give a loss that fell between stack samples the cause of the others of its length, if they agree."""
    alike = [
        loss
        for loss in losses
        if loss.is_sure and 1 / _SAME_LENGTH < loss.seconds / max(unseen.seconds, 1e-9) < _SAME_LENGTH
    ]
    causes = {(loss.pause, loss.is_model_work, loss.rows, loss.phase) for loss in alike}
    if len(alike) < TIMES_FOR_A_RATE - 1 or len(causes) > 1:
        return unseen
    usual = alike[0]
    # A rank notes each of these, whether or not it is sampled.
    is_ruled_out = usual.pause == Pause.CHECKPOINT or usual.phase in (GC, COMPILE)
    if unseen.rows:
        fits = unseen.phase == usual.phase and set(unseen.rows) <= set(usual.rows or unseen.rows)
    else:
        fits = unseen.unsampled.issuperset(usual.rows)
    if is_ruled_out or not fits:
        return unseen
    return replace(usual, step=unseen.step, seconds=unseen.seconds, waited=unseen.waited, location=None)


def explain(losses: Sequence[Loss], cost: float, table: Table, step_seconds: float) -> SpeedFinding:
    sure = [loss for loss in losses if loss.is_sure]
    phase, rows = losses[0].phase, sorted(set(flat(loss.rows for loss in sure or losses)))
    ranks, ledger = table.ranks[rows].tolist(), table.ledgers[rows[0] if rows else 0]
    where = (
        "in a way that the phases do not show"
        if phase == WAIT and table.hides_waits
        else f"in {wording.phase_name(phase, ledger)}"
    )
    who = f" on {name_ranks(ranks)}" if ranks else " on every rank" * (len(table.ranks) > 1)
    if not sure:
        where, who = (
            (where, f" on at least {name_ranks(ranks)}") if ranks else ("in a way that was not seen", "")
        )
        rows = ranks = []
    summary = f"slow steps cost {wording.a_step(cost, step_seconds)}, {where}{who}"
    finding = wording.new_finding("spike", ranks, phase, summary, cost)
    if not (sure or losses[0].rows) or (
        phase == WAIT and (table.hides_waits or (table.passes[:, table.steps == losses[-1].step] < 0).any())
    ):
        finding.cause, finding.phase = "unknown", None
    finding.location = next((loss.location for loss in reversed(losses) if loss.location), None)
    finding.rotating, finding.since_step = len(rows) > max(len(loss.rows) for loss in losses), losses[0].step
    finding.slow_steps = [loss.step for loss in losses]
    named = [
        f"{loss.step}"
        + (f" ({name_ranks(table.ranks[list(loss.rows)].tolist())})" if finding.rotating else "")
        for loss in losses[-_MOST_NAMED:]
    ]
    each = format_seconds(statistics.fmean(loss.seconds for loss in losses))
    finding.evidence = [
        f"{len(losses)} steps lost {each} each, on average; the latest are {', '.join(named)}"
    ]
    if losses[-1].built_up:
        finding.evidence.append(
            "that time is lost bit by bit in the steps before, and the others wait in these"
        )
    if rows and not finding.rotating and not table.hides_waits:
        share = (
            cost * sum(loss.waited for loss in losses) / sum(loss.seconds for loss in losses) / step_seconds
        )
        others = np.delete(table.ranks, rows).tolist()
        finding.evidence.append(
            f"waiting in them takes {wording.percent(share)} of the time of {name_ranks(others)}"
        )
    if phase == COMPILE:
        wording.add_recompilation(finding, table.ledgers)
    return finding
