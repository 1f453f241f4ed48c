"""Find the steps that were far slower than usual, alone or in spells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuprof_analysis.diagnosis.speed import estimates
from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats
from gpuprof_analysis.diagnosis.speed.losses import Loss, losses_in, spread_over
from gpuprof_analysis.diagnosis.speed.noise import FEWEST_STEPS
from gpuprof_analysis.diagnosis.speed.spells import LONGEST_RUN, Spell, find_spells, lacked_cpus
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import SLOW_FACTOR, Pause
from gpuprof_protos.formats.vitals import GC, INPUT
from gpuprof_protos.grouping import flat

FREQUENT_GAP = 4
"""Slow steps that come more often are part of the usual step, and are compared rank by rank there."""
# Where few steps are measured, wall times price slow ones better, until so many are slow that a rank's
# typical step may be one of them. It then enters none. This lies between a third and a half.
_FREQUENT_SHARE_OF_A_SAMPLE, _STEPS_FOR_A_SHARE = 0.4, 16
# Enough that a median of them is not moved by a few hiccups.
_NEIGHBOURS = 8


@dataclass
class SlowSteps:
    losses: list[Loss]
    is_slow: Flags
    """Which of the table's steps those are."""
    spells: Sequence[Spell] = ()
    lacked_cpus: bool = False
    """In the spells, which then have no losses, since a shortage makes any rank late."""


def find_slow_steps(table: Table, *, one_look: bool) -> SlowSteps:
    """A recording has no history to find spells in, so a run of its slow steps may have any length."""
    if not table.shared.any():
        return SlowSteps([], table.shared)
    longest = len(table.steps) if one_look else LONGEST_RUN
    walls, usual = table.times.sum(-1), table.usual_wall[:, None]
    by_work = table.seconds_for_work.max(0)
    at_usual_work = walls - (by_work - np.median(by_work[table.shared]))
    beyond_slow = at_usual_work - SLOW_FACTOR * usual
    by_passes = usual * _steps_of_extra_passes(table)
    paused = (table.pauses != Pause.NONE).any(0)
    is_long = ((beyond_slow > 0) & table.present) | (by_passes > 0)
    source, is_sure = estimates.fill_in(table, is_long.any(0) | paused)
    is_slow = ((beyond_slow > by_passes[:, source]) & table.present).any(0) | paused
    runs = _runs(table, is_slow, longest)
    if _are_frequent(table, runs):
        is_rare = paused | (walls.max(0) > SLOW_FACTOR * np.median(walls.max(0)[is_slow]))
        runs = _runs(table, is_rare & is_slow, longest)
    usual_near = {run[0]: _usual_near(table, run, is_slow) for run in runs}
    # Once a job has slowed, a hiccup is enough to take a step to twice its old time.
    runs = [run for run in runs if paused[run].any() or _stands_out(table, run, usual_near[run[0]])]
    left_out = np.zeros_like(is_slow)
    left_out[flat(runs)] = True
    # The newest may be the start of a change, and one that some ranks have forgotten would blame the others.
    ended = (run for run in runs if table.steps[run[-1]] < table.steps[-1] or len(run) > LONGEST_RUN)
    known = (run for run in ended if table.present[:, run].any(1).sum() >= table.quorum)
    parts = ((part, usual_near[run[0]]) for run in known for part in _by_cause(table, run, paused))
    losses = [loss for run, near in parts for loss in losses_in(table, run, near, is_slow, is_sure[run])]
    unexplained = np.median(at_usual_work - by_passes[:, source], axis=0)
    found = SlowSteps(losses, left_out, find_spells(table, unexplained, ~left_out))
    if found.spells:
        _add_spells(table, found, is_sure)
    return found


def _add_spells(table: Table, found: SlowSteps, is_sure: Flags) -> None:
    ended = [spell for spell in found.spells if spell.has_ended(table)]
    in_spells = np.any([spell.holds(table) for spell in found.spells], axis=0)
    found.lacked_cpus = lacked_cpus(ended, table)
    if found.lacked_cpus or (calm := table.shared & ~found.is_slow & ~in_spells).sum() < FEWEST_STEPS:
        return
    usual, losses = table.times[:, calm].mean(1), list[Loss]()
    gap, latest = (ended[-1].first_step - ended[0].first_step) / (len(ended) - 1), list[Loss]()
    for spell in reversed(ended):
        entered = spell.holds(table) & ~found.is_slow & (table.present.sum(0) >= table.quorum)
        if run := np.flatnonzero(entered & is_sure if (entered & is_sure).any() else entered).tolist():
            causes = list(losses_in(table, run, usual, found.is_slow, is_sure[run]))
            latest = [max(causes, key=lambda loss: loss.seconds)] if causes else []
        else:  # Only the history still has it.
            latest = [replace(loss, is_sure=False) for loss in latest]
        losses += [spread_over(spell, loss, table, usual, gap) for loss in latest]
    if not losses:
        return
    causes_of_spells = {(loss.phase, loss.rows) for loss in losses}

    def is_left_of_a_spell(loss: Loss) -> bool:
        is_inside = any(spell.first_step <= loss.step <= spell.last_step for spell in ended)
        return is_inside or (loss.step < ended[0].first_step and (loss.phase, loss.rows) in causes_of_spells)

    apart = [loss for loss in found.losses if loss.pause or not is_left_of_a_spell(loss)]
    found.losses, found.is_slow = (
        sorted(apart + losses, key=lambda loss: loss.step),
        found.is_slow | in_spells,
    )


def _steps_of_extra_passes(table: Table) -> Floats:
    """How many more usual steps each one holds, as when GradScaler skips the optimizer."""
    usual = np.median(table.passes[:, table.shared], axis=1)[:, None]
    return np.asarray(np.maximum(table.passes - usual, 0) / np.maximum(usual, 1))


def _runs(table: Table, is_slow: Flags, longest: int) -> list[list[int]]:
    """The positions of slow steps that follow each other, or may do if the steps between were entered."""
    positions = np.flatnonzero(is_slow)
    # One that was entered for its wall time alone shows that the steps beside it would have been too.
    most_gap = np.where(table.shared[positions[:-1]] & table.shared[positions[1:]], LONGEST_RUN, 1)
    apart = (np.diff(positions) > 1) | (np.diff(table.steps[positions]) > most_gap)
    return [run.tolist() for run in np.split(positions, np.flatnonzero(apart) + 1) if 0 < len(run) <= longest]


def _are_frequent(table: Table, runs: list[list[int]]) -> bool:
    if sum(table.shared[run].any() for run in runs) > np.ptp(table.steps[table.shared]) / FREQUENT_GAP:
        return True
    latest = [position for position in flat(runs) if table.shared[position]][-_STEPS_FOR_A_SHARE:]
    if len(latest) < _STEPS_FOR_A_SHARE / 2:
        return False
    return bool(len(latest) > _FREQUENT_SHARE_OF_A_SAMPLE * table.shared[latest[0] :].sum())


def _usual_near(table: Table, run: list[int], is_slow: Flags) -> Floats:
    """Each rank's phases in the usual steps before or after these, whichever took longer."""
    usual = np.flatnonzero(table.shared & ~is_slow)
    split = int(np.searchsorted(usual, run[0]))
    sides = usual[max(0, split - _NEIGHBOURS) : split], usual[split : split + _NEIGHBOURS]
    # A slow step from long ago has no neighbours left, and the oldest steps stand for them.
    medians = [np.median(table.times[:, side], axis=1) for side in sides if len(side) > _NEIGHBOURS // 2]
    return max(medians, key=lambda phases: float(phases.sum()), default=table.usual)


def _stands_out(table: Table, run: list[int], usual: Floats) -> bool:
    """Whether it doubles these usual steps. Half of that will do where the model's own pace plays no part."""
    excess, step = table.times[:, run] - usual[:, None], usual.sum(-1, keepdims=True)
    lost = np.maximum(excess.sum(-1), 2 * excess[..., [INPUT, GC]].sum(-1))
    return bool((lost > (SLOW_FACTOR - 1) * step).any())


def _by_cause(table: Table, run: list[int], paused: Flags) -> list[list[int]]:
    """Split a run where a pause begins, or a delay in another phase. Waiting begins nothing."""
    own = ((table.times[:, run] - table.usual[:, None]) * table.visible).max(0)
    is_own = own.max(1) > np.median(table.usual_wall) / 2
    parts: list[list[int]] = [[]]
    last = None
    for position, phase, has_cause in zip(run, own.argmax(1).tolist(), is_own, strict=True):
        # All that follows a pause is put down to it, since it takes the job a while to get going again.
        cause = "pause" if paused[position] or last == "pause" else phase if has_cause else last
        if last not in (None, cause):
            parts.append([])
        parts[-1].append(position)
        last = cause
    return parts
