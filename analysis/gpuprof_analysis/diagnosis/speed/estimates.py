"""Slow steps that were not measured, in which a rank puts all its delay where a stack sample found it."""

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import Flags
from gpuprof_analysis.diagnosis.speed.table import Table

# Repeats of one task differ by less, and a sample seldom falls in a phase that takes less of it.
_SAME_LENGTH, _LEAST_SHARE = 0.15, 0.1


def divide_like_measured(table: Table, is_slow: Flags) -> None:
    """Give each the phases of the nearest measured one of its length that every rank's samples agree with."""
    models = np.flatnonzero(is_slow & table.measured.all(0))
    walls, rows = table.times.sum(-1), np.arange(len(table.ranks))[:, None]
    delays = table.times[:, models] - table.usual[:, None]
    holds = delays > _LEAST_SHARE * delays.sum(-1, keepdims=True)
    for guessed in np.flatnonzero(is_slow & table.present.all(0) & ~table.measured.any(0)):
        seen_in = (table.times[:, guessed] - table.usual).argmax(1)[:, None]
        stretch = walls[:, guessed, None] / walls[:, models]
        agrees = holds[rows, np.arange(len(models)), seen_in] & (np.abs(stretch - 1) < _SAME_LENGTH)
        if (alike := np.flatnonzero(agrees.all(0))).size:
            nearest = alike[np.abs(models[alike] - guessed).argmin()]
            table.times[:, guessed] = table.times[:, models[nearest]] * stretch[:, nearest, None]
