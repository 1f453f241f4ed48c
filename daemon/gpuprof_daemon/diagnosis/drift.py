"""Line up the ledgers of ranks whose step numbers have drifted apart, as under DDP's `join`."""

from dataclasses import replace

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import Flags, Ints, Ledger
from gpuprof_protos.formats.ledger import SLOW_FACTOR
from gpuprof_protos.formats.manifest import MAX_STEP_NUMBER


def lined_up(ledgers: list[Ledger]) -> list[Ledger]:
    """The ledgers in the numbers of the rank that is furthest on.

    Where a rank lost count between two milestones, no slow step between them can be matched, so none is kept.
    """
    if not all(len(ledger.steps) for ledger in ledgers):
        return ledgers
    leader = max(ledgers, key=lambda ledger: ledger.steps[-1])
    theirs = _milestones(leader)
    shared = [
        sorted((step, theirs[key] - step) for key, step in _milestones(ledger).items() if key in theirs)
        for ledger in ledgers
    ]
    if not any(shift for marks in shared for _, shift in marks):
        return ledgers
    # They may have lost count again since their newest common milestone.
    checked = min(step + shift for *_, (step, shift) in filter(None, shared))
    shared = [marks or [(0, 0)] for marks in shared]
    unclear = {
        (step + shift, later + later_shift)
        for ledger, marks in zip(ledgers, shared, strict=True)
        for (step, shift), (later, later_shift) in zip([(ledger.first_step, 0), *marks], marks, strict=False)
        if shift != later_shift
    }
    unclear.add((checked, MAX_STEP_NUMBER))
    usual = leader.steps[~_is_slow(leader)]
    return [_shifted(ledger, marks, unclear, usual) for ledger, marks in zip(ledgers, shared, strict=True)]


def _milestones(ledger: Ledger) -> dict[tuple[str, int], int]:
    marks = ledger.notes.milestones.items()
    return {(group, count): step for group, each in marks for count, step in each if 0 <= step < 2**60}


def _is_slow(ledger: Ledger) -> Flags:
    walls = ledger.times.sum(1)
    return np.asarray(walls > SLOW_FACTOR * np.median(walls))


def _shifted(
    ledger: Ledger, marks: list[tuple[int, int]], unclear: set[tuple[int, int]], leaders_usual: Ints
) -> Ledger:
    at, shifts = np.array(marks).T
    true = ledger.steps + shifts[np.minimum(np.searchsorted(at, ledger.steps), len(at) - 1)]
    is_slow, is_unclear = _is_slow(ledger), np.zeros(len(true), np.bool_)
    for after, last in unclear:
        is_unclear |= (true > after) & (true <= last)
    # Ranks choose the steps to measure by their own numbers, so a usual step stands for the leader's next.
    nearest = leaders_usual[np.minimum(np.searchsorted(leaders_usual, true), len(leaders_usual) - 1)]
    steps = np.where(is_slow, true, nearest)
    best_first = np.argsort(np.abs(steps - true) - is_slow, kind="stable")
    best_first = best_first[~(is_slow & is_unclear)[best_first]]
    rows = best_first[np.unique(steps[best_first], return_index=True)[1]]
    numbers = dict(zip(ledger.steps.tolist(), true.tolist(), strict=True))
    sightings = [each._replace(step=numbers.get(each.step, each.step)) for each in ledger.notes.sightings]
    return replace(
        ledger,
        steps=steps[rows],
        times=ledger.times[rows],
        work=ledger.work[rows],
        passes=ledger.passes[rows],
        pauses=ledger.pauses[rows],
        notes=replace(ledger.notes, sightings=sightings),
    )
