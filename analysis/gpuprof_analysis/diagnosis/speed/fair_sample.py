"""Make a sample of uneven steps agree with the time that all steps took, which a rank knows exactly.

If one step in three is long, a sample of 30 can well hold 6 of those or 14, and a cost would be as far off.
"""

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import Flags, Ints
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import MOST_SLOW

# Luck seldom needs more to be dropped. A larger gap has another cause, such as a change of pace.
_LEAST_KEPT = 1 / 3


def balanced(table: Table, positions: Ints, is_slow: Flags) -> Ints:
    """These measured steps, less some of the long ones or of the short ones."""
    walls = table.times[0, positions].sum(-1)
    is_long = walls > walls.mean()
    if not is_long.any() or (mean := true_mean(table, positions, is_slow)) is None:
        return positions
    long, short = walls[is_long].mean(), walls[~is_long].mean()
    if not short < mean < long:
        return positions
    odds = (mean - short) / (long - mean) / (is_long.sum() / (~is_long).sum())
    if (kept := min(odds, 1 / odds)) < _LEAST_KEPT:
        return positions
    too_many = np.flatnonzero(is_long if odds < 1 else ~is_long)
    # At even gaps, so that no part of the window looks like a change.
    dropped = np.linspace(0, len(too_many), round((1 - kept) * len(too_many)), endpoint=False).astype(int)
    return np.delete(positions, too_many[dropped])


def true_mean(table: Table, positions: Ints, is_slow: Flags) -> float | None:
    """The mean of the usual steps of which these are a sample, or None if they are all of them."""
    if np.ptp(table.steps[positions]) < len(positions) + is_slow[positions[0] :].sum():
        return None
    slow_steps = table.steps[is_slow]
    # Further back, the ledger may have forgotten slow steps.
    since = max([table.steps[positions[0]], *slow_steps[: -MOST_SLOW // 2]])
    spans = [span for span in table.ledgers[0].history() if span.first_step >= since]
    is_inside = np.zeros_like(is_slow)
    for span in spans:
        is_inside |= is_slow & (table.steps >= span.first_step) & (table.steps < span.first_step + span.steps)
    if (count := sum(span.steps for span in spans) - int(is_inside.sum())) <= len(slow_steps):
        return None
    return float(sum(span.seconds for span in spans) - table.times[0, is_inside].sum()) / count
