"""Slow steps that were not measured, in which a rank puts all its delay where a stack sample found it."""

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import COMPILE
from gpuprof_protos.formats.vitals import GC

# A sample seldom falls in a phase that takes less of a delay.
_LEAST_SHARE = 0.1


def is_same_length(ratios: Floats) -> Flags:
    """Whether steps in these ratios may be repeats of one task."""
    return np.asarray(np.abs(ratios - 1) < 0.15)


def divide_like_measured(table: Table, is_slow: Flags) -> None:
    """Give each the phases of the nearest measured one of its length that every rank's samples agree with."""
    models = np.flatnonzero(is_slow & table.measured.all(0))
    walls, rows = table.times.sum(-1), np.arange(len(table.ranks))[:, None]
    delays = table.times[:, models] - table.usual[:, None]
    holds = delays > _LEAST_SHARE * delays.sum(-1, keepdims=True)
    holds[holds[..., [GC, COMPILE]].any(-1)] = False  # These are timed in every step, so they are never lent.
    for guessed in np.flatnonzero(is_slow & table.present.all(0) & ~table.measured.any(0)):
        seen_in = (table.times[:, guessed] - table.usual).argmax(1)[:, None]
        stretch = walls[:, guessed, None] / walls[:, models]
        agrees = holds[rows, np.arange(len(models)), seen_in] & is_same_length(stretch)
        if (alike := np.flatnonzero(agrees.all(0))).size:
            nearest = alike[np.abs(models[alike] - guessed).argmin()]
            table.times[:, guessed] = table.times[:, models[nearest]] * stretch[:, nearest, None]
