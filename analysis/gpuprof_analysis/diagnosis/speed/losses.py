"""Say where a run of slow steps lost its time: on which ranks, in which phase and in which function."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuprof_analysis.diagnosis.speed import estimates, wording
from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats, Ledger
from gpuprof_analysis.diagnosis.speed.spells import LONGEST_RUN, Spell
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import Pause
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, INPUT, OTHER, WAIT
from gpuprof_protos.text.frames import Location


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
    is_sure: bool = True
    """False if too little of the step was seen, so that this is a guess or comes from its repeats."""
    built_up: bool = False
    """The ranks fell behind in the steps before, in which nobody had to wait for them."""
    steps: int = 1
    """More for a spell, which begins at `step`."""


def losses_in(table: Table, run: list[int], usual: Floats, is_slow: Flags, is_sure: Flags) -> Iterator[Loss]:
    excess = (table.times[:, run] - usual[:, None]).sum(1)
    # The model may have been quicker here than in the steps nearby, but that takes nothing off a delay.
    excess[:, FORWARD] -= np.minimum(excess[:, FORWARD] + excess[:, BACKWARD], 0)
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

    length = len(run) if len(run) > LONGEST_RUN else 1

    def loss(seconds: float, row: int, extra: Floats, rows: Sequence[int]) -> Loss:
        phase = int(extra.argmax())
        location = _function_of(table.ledgers[row], phase, steps, seconds)
        return Loss(
            step,
            seconds,
            phase,
            tuple(rows),
            location,
            waited=waited,
            is_sure=bool(is_sure.any()),
            steps=length,
        )

    usual_step = float(np.median(usual.sum(-1)))
    if caused > usual_step / 2:
        is_late = by_rank > shared + caused / 2
        extra = own - np.median(own[~is_late], axis=0)
        # A rank that was late in the same step for another cause is no part of this one.
        in_phase = extra[:, extra[worst].argmax()]
        rows = np.flatnonzero(is_late & (in_phase >= in_phase[worst] / 2)).tolist()
        found = loss(caused, worst, extra[worst], rows)
        # A call of the bare model, as in a rollout, has no mark and lands outside the forward phase.
        in_model = found.phase == OTHER and _is_model_work(table.ledgers[worst], OTHER, steps)
        yield replace(found, phase=FORWARD) if in_model else found
    if shared > usual_step / 2:
        middle = int(np.argsort(by_rank)[(len(by_rank) - 1) // 2])
        found = loss(shared, middle, own[middle], ())
        yield replace(found, is_model_work=_is_model_work(table.ledgers[middle], found.phase, steps))
    if (unexplained := lost - shared - max(caused, 0.0)) > max(usual_step, lost / 2):
        wait = Loss(step, unexplained, WAIT, waited=waited, is_sure=bool(is_sure.all()))
        yield _built_up(table, wait, int(excess[:, WAIT].argmax()), _steps_before(table, run[0], is_slow))


def spread_over(spell: Spell, loss: Loss, table: Table, usual: Floats, gap: float) -> Loss:
    """The loss of a whole spell, from that of its entries. Spells begin every `gap` steps."""
    waited = min(loss.waited / loss.seconds, 1.0) * spell.seconds
    loss = replace(loss, step=spell.first_step, steps=spell.steps, seconds=spell.seconds, waited=waited)
    row = loss.rows[0] if loss.rows else 0
    # Samples in a spell are kept with the usual steps', and tell only if it has most of the phase's time.
    if loss.location or loss.phase not in (INPUT, OTHER) or loss.seconds < 2 * gap * usual[row, loss.phase]:
        return loss
    found = wording.by_function(wording.lines_seen(table.ledgers[row], loss.phase, exactly=True))
    return replace(loss, location=found[0][0]) if found else loss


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


def _telling_steps(ledger: Ledger, phase: int, steps: list[int]) -> set[int]:
    """These steps if a sample found their delay in the phase, and otherwise their repeats."""
    phases = wording.phases_sampled_as(phase)
    if any(each.seconds and each.step in steps and each.phase in phases for each in ledger.notes.sightings):
        return set(steps)
    walls = ledger.times.sum(1)
    delays = walls - np.median(walls[ledger.passes >= 0] if (ledger.passes >= 0).any() else walls)
    is_repeat = estimates.is_same_length(delays, delays[np.isin(ledger.steps, steps)].max(initial=0))
    return set(ledger.steps[is_repeat & (ledger.pauses == Pause.NONE)].tolist())


def _function_of(ledger: Ledger, phase: int, steps: list[int], seconds: float) -> Location | None:
    found = wording.by_function(wording.lines_seen(ledger, phase, _telling_steps(ledger, phase, steps)))
    return found[0][0] if found and found[0][1] > seconds / 4 else None


def _is_model_work(ledger: Ledger, phase: int, steps: list[int]) -> bool:
    # Samples in the backward pass say nothing here, since a rank waits for the others inside it.
    if phase not in (FORWARD, OTHER):
        return phase == BACKWARD
    telling = _telling_steps(ledger, phase, steps)
    inside, outside = (wording.lines_in(ledger.notes, {each}, telling).total() for each in (FORWARD, OTHER))
    return inside > outside if inside or outside else phase == FORWARD
