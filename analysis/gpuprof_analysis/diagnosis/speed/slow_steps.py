"""Find the steps that were far slower than usual, and where each lost its time."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuprof_analysis.diagnosis.speed import estimates, wording
from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats, Ints, Ledger
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import COMPILE, SLOW_FACTOR, Pause
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, INPUT, OTHER, WAIT
from gpuprof_protos.grouping import flat
from gpuprof_protos.text.frames import Location

# One delay can reach other ranks a step or two later. A longer run of slow steps is a change of pace.
_LONGEST_RUN = 4
# More frequent ones are part of the usual step, and are compared rank by rank there.
_RAREST_SHARE = 0.25
# Enough that a median of them is not moved by a few hiccups.
_NEIGHBOURS = 8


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
    unsampled: frozenset[int] = frozenset()
    """The ranks that neither measured the step nor took a stack sample in it. They are entered as waiting."""
    is_sure: bool = True
    """False if those ranks could have lost the time in another way than this says."""
    built_up: bool = False
    """The ranks fell behind in the steps before, in which nobody had to wait for them."""


def find_losses(table: Table) -> tuple[list[Loss], Flags]:
    """What slow steps lost, and which of the table's steps those are."""
    walls, usual = table.times.sum(-1), table.usual_wall[:, None]
    by_work = table.seconds_for_work.max(0)
    joined = _joined(table, walls)
    slow_on = (walls - (by_work - np.median(by_work[table.shared])) > SLOW_FACTOR * usual) & table.present
    paused = (table.pauses != Pause.NONE).any(0)
    is_slow = (slow_on & ~joined).any(0) | paused
    estimates.divide_like_measured(table, is_slow & ~paused)
    runs = [run for run in _runs(table.steps, is_slow) if len(run) <= _LONGEST_RUN]
    if sum(table.shared[run].any() for run in runs) > _RAREST_SHARE * np.ptp(table.steps[table.shared]):
        runs = [run for run in runs if paused[run].any()]
    usual_near = {run[0]: _usual_near(table, run, is_slow) for run in runs}
    # Once a job has slowed, a hiccup is enough to take a step to twice its old time.
    runs = [run for run in runs if paused[run].any() or _stands_out(table, run, usual_near[run[0]])]
    left_out = np.zeros_like(is_slow)
    left_out[flat(runs)] = True
    # The newest may be the start of a change, and one that some ranks have forgotten would blame the others.
    ended = (run for run in runs if table.steps[run[-1]] < table.steps[-1])
    known = (run for run in ended if table.present[:, run].any(1).sum() >= table.quorum)
    parts = ((part, usual_near[run[0]]) for run in known for part in _apart_from_pause(table, run, paused))
    return [loss for run, near in parts for loss in _losses(table, run, near, is_slow)], left_out


def _joined(table: Table, walls: Floats) -> Flags:
    """The steps that hold the passes of two, as when GradScaler skips one.

    The passes of a step that was not measured are unknown, so it is taken for one of those by its length.
    """
    joined = table.passes > np.median(table.passes[:, table.shared], axis=1)[:, None]
    if joined.any():
        joined |= ~table.measured & (np.abs(walls - np.median(walls[joined])) < table.usual_wall[:, None] / 2)
    return np.asarray(joined)


def _runs(steps: Ints, is_slow: Flags) -> list[list[int]]:
    """The positions of slow steps that follow each other, or would if the steps between were entered."""
    positions = np.flatnonzero(is_slow)
    apart = (np.diff(positions) > 1) | (np.diff(steps[positions]) > _LONGEST_RUN)
    return [run.tolist() for run in np.split(positions, np.flatnonzero(apart) + 1) if len(run)]


def _usual_near(table: Table, run: list[int], is_slow: Flags) -> Floats:
    """Each rank's phases in the usual steps before or after these, whichever took longer."""
    usual = np.flatnonzero(table.shared & ~is_slow)
    split = int(np.searchsorted(usual, run[0]))
    sides = usual[max(0, split - _NEIGHBOURS) : split], usual[split : split + _NEIGHBOURS]
    # A slow step from long ago has no neighbours left, and the oldest steps stand for them.
    medians = [np.median(table.times[:, side], axis=1) for side in sides if len(side) > _NEIGHBOURS // 2]
    return max(medians, key=lambda phases: float(phases.sum()), default=table.usual)


def _stands_out(table: Table, run: list[int], usual: Floats) -> bool:
    return bool((table.times[:, run].sum(-1) > SLOW_FACTOR * usual.sum(-1, keepdims=True)).any())


def _apart_from_pause(table: Table, run: list[int], paused: Flags) -> list[list[int]]:
    """A pause does not explain a rank's own delay in the steps before it."""
    before, rest = run[: (first := int(paused[run].argmax()))], run[first:]
    own = ((table.times[:, before] - table.usual[:, None]) * table.visible).sum((1, 2))
    return [before, rest] if (own > table.usual_wall).any() else [run]


def _losses(table: Table, run: list[int], usual: Floats, is_slow: Flags) -> Iterator[Loss]:
    excess = (table.times[:, run] - usual[:, None]).sum(1)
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
    unsampled = _unsampled(table, run, excess)

    def loss(seconds: float, row: int, extra: Floats, rows: Sequence[int]) -> Loss:
        phase = int(extra.argmax())
        found = wording.by_function(wording.lines_seen(table.ledgers[row], phase, steps))
        location = found[0][0] if found and found[0][1] > seconds / 4 else None
        # One rank that was seen to wait shows that not all had the delay.
        is_sure = row not in unsampled and not (rows and len(unsampled.union(rows)) == len(own) > len(rows))
        return Loss(
            step, seconds, phase, tuple(rows), location, waited=waited, unsampled=unsampled, is_sure=is_sure
        )

    usual_step = float(np.median(usual.sum(-1)))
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
        wait = Loss(step, unexplained, WAIT, waited=waited, unsampled=unsampled, is_sure=not unsampled)
        yield _built_up(table, wait, int(excess[:, WAIT].argmax()), _steps_before(table, run[0], is_slow))


def _unsampled(table: Table, run: list[int], excess: Floats) -> frozenset[int]:
    """A rank times its collections and its compiling in every step, so those need no sample."""
    steps = table.steps[run].tolist()
    guessed = (table.present & ~table.measured)[:, run].any(1) & ~np.isin(excess.argmax(1), (GC, COMPILE))
    return frozenset(
        row for row in np.flatnonzero(guessed).tolist() if table.sampled_steps[row].isdisjoint(steps)
    )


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
    return replace(
        wait, phase=phase, rows=rows, location=found[0][0] if found else None, built_up=True, is_sure=True
    )


def _repeats_of(ledger: Ledger, steps: list[int]) -> set[int]:
    walls = ledger.times.sum(1)
    length = walls[np.isin(ledger.steps, steps)].max(initial=1e-9)
    return set(
        ledger.steps[estimates.is_same_length(walls / length) & (ledger.pauses == Pause.NONE)].tolist()
    )


def _is_model_work(ledger: Ledger, phase: int, steps: list[int]) -> bool:
    # Samples in the backward pass say nothing here, since a rank waits for the others inside it.
    telling = [each for each in ledger.notes.sightings if each.phase in (FORWARD, OTHER)]
    seen = [each for each in telling if each.step in steps]
    if not seen:
        repeats = _repeats_of(ledger, steps)
        seen = [each for each in telling if each.step in repeats]
    outside = sum(each.seconds for each in seen if each.phase == OTHER)
    inside = sum(each.seconds for each in seen if each.phase == FORWARD)
    return phase == BACKWARD or (
        phase in (FORWARD, OTHER) and (inside > outside if seen else phase == FORWARD)
    )
