"""Find the steps that were far slower than usual, and what they cost in all."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats, Ints, Ledger, SpeedFinding
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import COMPILE, SLOW_FACTOR, Pause
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, INPUT, OTHER, WAIT
from gpuprof_protos.grouping import flat, group_by
from gpuprof_protos.text.frames import Location
from gpuprof_protos.text.ranks import name_ranks
from gpuprof_protos.text.units import format_seconds

# One delay can reach other ranks a step or two later. A longer run of slow steps is a change of pace.
_LONGEST_RUN = 4
# More frequent ones are part of the usual step, and are compared rank by rank there.
_RAREST_SHARE = 0.25
# Twice can be chance, so a rate is taken from the gaps only from the third time.
TIMES_FOR_A_RATE = 3
# What has not come again after this many of its longest gaps has stopped.
_GAPS_TO_FORGET = 3
_MOST_NAMED = 6
# Delays with one cause mostly differ by less than this factor.
_SAME_LENGTH = 1.5


@dataclass(frozen=True)
class Loss:
    """Time that one slow step lost for one cause."""

    step: int
    seconds: float
    phase: int
    rows: tuple[int, ...] = ()
    """The ranks that the others waited for. There are none if all lost it."""
    location: Location | None = None
    pause: Pause = Pause.NONE
    waited: float = 0.0
    """The most that a rank waited meanwhile."""
    is_model_work: bool = False
    """All ranks ran the model for longer, as in a rollout. That is what the job is for."""
    is_unseen: bool = False
    """The step was not measured, and no stack sample tells where its time went."""
    built_up: bool = False
    """The ranks fell behind in the steps before, in which nobody had to wait for them."""


def find_losses(table: Table) -> tuple[list[Loss], Flags]:
    """What slow steps lost, and which of the table's steps those are."""
    walls, usual = table.times.sum(-1), table.usual_wall[:, None]
    by_work = table.seconds_for_work.max(0)
    # A step that holds the passes of two, as when GradScaler skips one, is two steps.
    joined = table.passes > np.median(table.passes[:, table.shared], axis=1)[:, None]
    slow_on = (walls - (by_work - np.median(by_work[table.shared])) > SLOW_FACTOR * usual) & table.present
    paused = (table.pauses != Pause.NONE).any(0)
    is_slow = (slow_on & ~joined).any(0) | paused
    runs = [run for run in _runs(table.steps, is_slow) if len(run) <= _LONGEST_RUN]
    if sum(table.shared[run].any() for run in runs) > _RAREST_SHARE * np.ptp(table.steps[table.shared]):
        runs = [run for run in runs if paused[run].any()]
    left_out = np.zeros_like(is_slow)
    left_out[flat(runs)] = True
    # The newest may be the start of a change, and one that some ranks have forgotten would blame the others.
    ended = (run for run in runs if table.steps[run[-1]] < table.steps[-1])
    known = (run for run in ended if table.present[:, run].any(1).sum() >= table.quorum)
    return [loss for run in known for loss in _losses(table, run, is_slow)], left_out


def _runs(steps: Ints, is_slow: Flags) -> list[list[int]]:
    """The positions of slow steps that follow each other, or would if the steps between were entered."""
    positions = np.flatnonzero(is_slow)
    apart = (np.diff(positions) > 1) | (np.diff(steps[positions]) > _LONGEST_RUN)
    return [run.tolist() for run in np.split(positions, np.flatnonzero(apart) + 1) if len(run)]


def _losses(table: Table, run: list[int], is_slow: Flags) -> Iterator[Loss]:
    excess = (table.times[:, run] - table.usual[:, None]).sum(1)
    own = excess * table.visible
    lost, by_rank, step = float(excess.sum(1).max()), own.sum(1), int(table.steps[run[0]])
    pause = Pause(min(int(table.pauses[:, run].max()), max(Pause)))
    worst = int(by_rank.argmax())
    # Writing to a cache on the way to a batch is no checkpoint.
    if pause and not (pause == Pause.CHECKPOINT and own[worst, INPUT] > lost / 2):
        yield Loss(step, lost, FORWARD, pause=pause)
        return
    shared = max(0.0, statistics.median_low(by_rank.tolist()))
    caused = min(lost, float(by_rank[worst])) - shared
    steps, waited = table.steps[run].tolist(), float(excess[:, WAIT].max())

    def loss(seconds: float, row: int, extra: Floats, rows: Sequence[int]) -> Loss:
        phase = int(extra.argmax())
        found = wording.by_function(wording.lines_seen(table.ledgers[row], phase, steps))
        location = found[0][0] if found and found[0][1] > seconds / 4 else None
        is_unseen = phase == OTHER and not (location or table.measured[row, run].all())
        return Loss(step, seconds, phase, tuple(rows), location, waited=waited, is_unseen=is_unseen)

    usual_step = float(np.median(table.usual_wall))
    if caused > usual_step / 2:
        rows = np.flatnonzero(by_rank > shared + caused / 2).tolist()
        found = loss(caused, worst, own[worst] - np.median(np.delete(own, rows, 0), axis=0), rows)
        # A call of the bare model, as in a rollout, has no mark and lands outside the forward phase.
        in_model = found.phase == OTHER and _is_model_work(table.ledgers[worst], OTHER, steps)
        yield replace(found, phase=FORWARD) if in_model else found
    if shared > usual_step / 2:
        middle = int(np.argsort(by_rank)[(len(by_rank) - 1) // 2])
        found = loss(shared, middle, own[middle], ())
        yield replace(found, is_model_work=_is_model_work(table.ledgers[middle], found.phase, steps))
    if (unexplained := lost - shared - max(caused, 0.0)) > max(usual_step, lost / 2):
        wait = Loss(step, unexplained, WAIT, waited=waited, is_unseen=not table.measured[:, run].all())
        yield _built_up(table, wait, int(excess[:, WAIT].argmax()), _steps_before(table, run[0], is_slow))


def _steps_before(table: Table, position: int, is_slow: Flags) -> slice:
    """The usual steps that lead up to this one, as far back as every rank has measured each of them."""
    is_linked = (np.diff(table.steps) == 1) & (table.measured.all(0) & ~is_slow)[:-1]
    return slice(int(np.flatnonzero(~is_linked[:position]).max(initial=-1)) + 1, position)


def _built_up(table: Table, wait: Loss, waiter: int, before: slice) -> Loss:
    """Put a wait down to the ranks that had fallen behind, as where ranks meet only every few steps."""
    behind = table.times[:, before].sum(1) - table.times[waiter, before].sum(0)
    lags = np.minimum(behind.sum(1), (behind * table.visible).sum(1))
    if (lag := float(lags.max())) < max(wait.seconds / 2, float(np.median(table.usual_wall))):
        return wait
    worst = int(lags.argmax())
    phase = int((behind[worst] * table.visible).argmax())
    theirs, usual = (wording.lines_seen(table.ledgers[row], phase) for row in (worst, waiter))
    found = wording.by_function(theirs - usual) if phase in (INPUT, OTHER) else []
    rows = tuple(np.flatnonzero(lags > lag / 2).tolist())
    return replace(wait, phase=phase, rows=rows, location=found[0][0] if found else None, built_up=True)


def _is_model_work(ledger: Ledger, phase: int, steps: list[int]) -> bool:
    seen = [each for each in ledger.notes.sightings if each.step in steps]
    outside = sum(each.seconds for each in seen if each.phase == OTHER)
    inside = sum(each.seconds for each in seen if each.phase in (FORWARD, BACKWARD))
    return phase == BACKWARD or (
        phase in (FORWARD, OTHER) and (inside > outside if seen else phase == FORWARD)
    )


def cost_per_step(losses: Sequence[Loss], table: Table, least_steps: float) -> float:
    """Spread the losses over the steps in which they recur.

    A burst of hiccups is spread over `least_steps`, unless it costs enough even then.
    """
    steps, now = sorted({loss.step for loss in losses}), int(table.steps[-1])
    gaps = [later - earlier for earlier, later in itertools.pairwise(steps)]
    span: float = now - min(ledger.first_step for ledger in table.ledgers)
    if len(steps) >= TIMES_FOR_A_RATE:
        if now - steps[-1] > _GAPS_TO_FORGET * max(gaps):
            return 0.0
        span = max(len(steps) * statistics.fmean(gaps), now - steps[0])
    lost = sum(loss.seconds for loss in losses)
    matters = noise.costs_enough(lost / max(least_steps, 1), float(np.median(table.usual_wall)))
    return lost / max(span, 1 if matters and len(steps) >= TIMES_FOR_A_RATE else least_steps, 1)


def by_cause(losses: Sequence[Loss]) -> list[list[Loss]]:
    """Group the losses by whether one rank or all had them, their phase, and their function."""
    groups: list[list[Loss]] = []
    for alike in group_by(
        [_like_its_kind(loss, losses) if loss.is_unseen else loss for loss in losses],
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
        if not loss.is_unseen and 1 / _SAME_LENGTH < loss.seconds / max(unseen.seconds, 1e-9) < _SAME_LENGTH
    ]
    causes = {(loss.pause, loss.is_model_work, loss.rows, loss.phase) for loss in alike}
    if len(alike) < TIMES_FOR_A_RATE - 1 or len(causes) > 1:
        return unseen
    return replace(alike[0], step=unseen.step, seconds=unseen.seconds, waited=unseen.waited, location=None)


def explain(losses: Sequence[Loss], cost: float, table: Table, step_seconds: float) -> SpeedFinding:
    phase, rows = losses[0].phase, sorted(set(flat(loss.rows for loss in losses)))
    ranks, ledger = table.ranks[rows].tolist(), table.ledgers[rows[0] if rows else 0]
    where = (
        "in a way that the phases do not show"
        if phase == WAIT and table.hides_waits
        else f"in {wording.phase_name(phase, ledger)}"
    )
    who = f" on {name_ranks(ranks)}" if ranks else " on every rank" * (len(table.ranks) > 1)
    summary = f"slow steps cost {wording.a_step(cost, step_seconds)}, {where}{who}"
    finding = wording.new_finding("spike", ranks, phase, summary, cost)
    if phase == WAIT and (table.hides_waits or (table.passes[:, table.steps == losses[-1].step] < 0).any()):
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
