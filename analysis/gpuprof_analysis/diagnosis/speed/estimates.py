"""Fill in the slow steps that were not measured, from the repeats of them that are better known.

In such a step, a rank puts all its delay where a stack sample found it. A rank without one enters it as a
wait. Which steps are measured and sampled is chance, so those stand for the rest.
"""

import enum
from typing import NamedTuple

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Flags, Floats, Ints
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.ledger import COMPILE, Pause
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, GC, OPTIMIZER, OTHER, WAIT

# Delays with one cause mostly differ by less than this factor.
_SAME_LENGTH = 1.5
# A cause can end and another begin, so this many repeats in between count like that difference in length.
_REPEATS_APART = 20
# A sample seldom falls in a phase that takes less of a delay.
_LEAST_SHARE = 0.1
# A rank times these in every step, so they need no sample and are never lent.
_ALWAYS_TIMED = [GC, COMPILE]


class _Known(enum.IntEnum):
    NO_CAUSE = 0
    A_BUSY_RANK = 1
    """The others may have waited for it, or have had the same delay."""
    THE_CAUSE = 2
    MEASURED = 3


class Estimates(NamedTuple):
    """These are by the table's steps."""

    source: Ints
    """The position of the step that each takes its phases from, which is mostly its own."""
    is_sure: Flags
    """Whether the step itself showed who lost its time, and where."""


def is_same_length(delays: Floats, delay: float) -> Flags:
    """Whether these may be repeats of that one."""
    return np.asarray((delay / _SAME_LENGTH < delays) & (delays < delay * _SAME_LENGTH))


def fill_in(table: Table, is_long: Flags) -> Estimates:
    """Give each of these steps the phases of a repeat that agrees with all that was seen."""
    estimates = Estimates(np.arange(len(table.steps)), table.shared.copy())
    if (is_long & ~table.shared).any():
        steps = _LongSteps(table, at := np.flatnonzero(is_long))
        estimates.is_sure[at] = steps.known >= _Known.THE_CAUSE
        # The better known go first, and so pass on what they have been given.
        for step in np.argsort(-steps.known).tolist():
            if (repeat := steps.best_repeat_of(step)) is not None:
                steps.lend(repeat, step)
                estimates.source[at[step]] = estimates.source[at[repeat]]
        table.times[:, at] = table.usual[:, None] + steps.excess
    return estimates


class _LongSteps:
    """Its arrays are by rank, then by step."""

    def __init__(self, table: Table, at: Ints) -> None:
        self.excess: Floats = table.times[:, at] - table.usual[:, None]
        self._is_paused: Flags = (table.pauses[:, at] != Pause.NONE).any(0)
        self._quorum, self._lost = table.quorum, self.excess.sum(-1)
        self._lengths: Floats = self._lost.max(0)
        self._is_delayed: Flags = self._lost > self._lengths / 2
        self._phases: Ints = self.excess.argmax(-1)
        self._is_always_timed: Flags = np.isin(self._phases, _ALWAYS_TIMED)
        self._is_timed: Flags = table.measured[:, at] | self._is_always_timed
        # A rank with no peers has nobody to wait for, and enters what it did not see as `other`.
        is_default = np.isin(self._phases, (WAIT, OTHER))
        self._is_seen: Flags = self._is_delayed & (self._is_timed | ~is_default | table.sampled(at))
        self._may_be = _phases_behind_a_sample(on_gpu=table.ledgers[0].on_gpu)
        self.known: Ints = np.where(table.shared[at], _Known.MEASURED, self._judge_samples())
        # In these a rank was seen to wait that every known cause would have kept busy.
        self._is_unexplained: Flags = np.zeros(len(at), np.bool_)
        only_waits = np.flatnonzero((self.known == _Known.NO_CAUSE) & self._is_seen.any(0)).tolist()
        self._is_unexplained[[step for step in only_waits if self.best_repeat_of(step) is None]] = True

    def _judge_samples(self) -> Ints:
        """Say how well each step is known. If most ranks were seen busy and none waiting, all were busy."""
        ranks, is_busy = len(self.excess), self._is_seen & (self._phases != WAIT)
        # In a large job a few ranks have yet to publish a step, and only look as if they had no delay.
        some_were_spared = (self._is_seen & ~is_busy).any(0) | (self._is_delayed.sum(0) < self._quorum)
        all_were_busy = ~some_were_spared & (is_busy.sum(0) > ranks / 2)
        for step in np.flatnonzero(all_were_busy).tolist():
            unseen = self._is_delayed[:, step] & ~self._is_seen[:, step]
            self.excess[unseen, step] = self.excess[is_busy[:, step], step].mean(0)
        is_noted = (self._is_always_timed & self._is_delayed).any(0) | self._is_paused
        has_cause = is_noted | all_were_busy | (is_busy.any(0) & some_were_spared)
        return np.select([has_cause, is_busy.any(0)], [_Known.THE_CAUSE, _Known.A_BUSY_RANK], _Known.NO_CAUSE)

    def best_repeat_of(self, step: int) -> int | None:
        """The closest in length and time, unless that one speaks of a cause that is not yet known."""
        repeats = np.flatnonzero(is_same_length(self._lengths, length := float(self._lengths[step])))
        apart = np.abs(np.arange(len(repeats)) - np.searchsorted(repeats, step)) / _REPEATS_APART
        distances = apart + np.abs(np.log(self._lengths[repeats] / length)) / np.log(_SAME_LENGTH)
        says_more = (self.known[repeats] > self.known[step]) | self._is_unexplained[repeats]
        chosen = np.flatnonzero(says_more)
        if self._is_paused[step] or not (chosen := chosen[self._agree(repeats[chosen], step)]).size:
            return None
        best = int(repeats[chosen[distances[chosen].argmin()]])
        return None if self._is_unexplained[best] else best

    def _agree(self, others: Ints, step: int) -> Flags:
        """Whether this step could be a repeat of each of the others, by what its ranks saw and did not."""
        holds = self.excess[:, others] > _LEAST_SHARE * self._lengths[others, None]
        phases = self._phases[:, step]
        fits = (holds & self._may_be[phases][:, None]).any(-1) | ~self._is_seen[:, [step]]
        would_have_shown = holds[..., _ALWAYS_TIMED].any(-1) & ~self._is_always_timed[:, [step]]
        delays_the_same = (self._is_delayed[:, others] == self._is_delayed[:, [step]]).sum(0) >= self._quorum
        return np.asarray((fits & ~would_have_shown).all(0) & delays_the_same & ~self._is_paused[others])

    def lend(self, repeat: int, step: int) -> None:
        rows = self._is_delayed[:, step] & self._is_delayed[:, repeat] & ~self._is_timed[:, step]
        stretch = self._lost[rows, step] / self._lost[rows, repeat]
        self.excess[rows, step] = self.excess[rows, repeat] * stretch[:, None]


def _phases_behind_a_sample(*, on_gpu: bool) -> Flags:
    """For each phase that a rank enters from a sample, those that measuring might have found."""
    may_be = np.eye(COLUMNS, dtype=np.bool_)
    may_be[FORWARD, OTHER] = may_be[OTHER, FORWARD] = True
    # A rank waits for the others inside its backward pass, and on a GPU at any line that needs a result.
    may_be[WAIT, [FORWARD, BACKWARD, OPTIMIZER, OTHER] if on_gpu else BACKWARD] = True
    return may_be
