"""The latest usual steps, from which each cause that is found is taken away before the next is sought."""

import math

import numpy as np

from gpuprof_analysis.diagnosis.speed.fair_sample import balanced, true_mean
from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats, Ints, Ledger
from gpuprof_analysis.diagnosis.speed.noise import Noise
from gpuprof_analysis.diagnosis.speed.table import Table
from gpuprof_protos.formats.vitals import WAIT

# More would add time, and little to the mean.
RANKS_ASKED = 8
# The window is the longer of these. A steady fault is named when it fills four fifths of that, which with
# the heartbeat's delay is within 15 s or 20 steps.
WINDOW_SECONDS, WINDOW_STEPS = 10.0, 16


def steps_in_window(step_seconds: float) -> int:
    return max(WINDOW_STEPS, math.ceil(WINDOW_SECONDS / step_seconds))


class Window:
    def __init__(
        self, table: Table, is_slow: Flags, positions: Ints, other_seconds: float, noise: Noise
    ) -> None:
        """`other_seconds` is what slow steps and pauses add to the average step."""
        self.table, self.noise, self._is_slow, self._positions = table, noise, is_slow, positions
        self.usual, self._other_seconds = np.flatnonzero(table.shared & ~is_slow), other_seconds
        self.times: Floats = table.times[:, positions]
        self.own: Floats = self.times * table.visible
        """The ranks' time outside their waits, as it would be without the causes found so far."""
        self.work: Floats = table.work[:, positions]
        self.for_work: Floats = table.seconds_for_work[:, positions]
        self.steps: Ints = table.steps[positions]
        self.usual_seconds = float(np.median(noise.level(self.times.sum(-1))))
        self.step_seconds = self.usual_seconds + other_seconds
        self.doubt = max(ledger.doubt for ledger in table.ledgers)
        self.delays: Floats = np.array([ledger.cpu_delay for ledger in table.ledgers])

    def widened(self) -> "Window":
        """All the usual steps that the ledgers hold, with no cause taken away."""
        return Window(self.table, self._is_slow, self.usual, self._other_seconds, self.noise)

    def latest(self, length: int, noise: Noise) -> "Window":
        """A fair sample of so many usual steps, with no cause taken away."""
        positions = balanced(self.table, self.usual[-length:], self._is_slow)
        return Window(self.table, self._is_slow, positions, self._other_seconds, noise)

    def seconds_ever(self, rows: Ints, phases: slice = slice(None)) -> Floats:
        """What these ranks take for these phases, on average, in each usual step that the ledgers hold."""
        return np.asarray(self.table.times[rows[:RANKS_ASKED]][:, self.usual, phases].sum(-1).mean(0))

    def unsampled_loss(self) -> float:
        """By how much the mean step is longer than the typical one, if these are only a sample."""
        mean = true_mean(self.table, self._positions, self._is_slow)
        return mean - float(np.median(self.times[0].sum(-1))) if mean else 0.0

    def ledger(self, row: int | np.integer) -> Ledger:
        return self.table.ledgers[int(row)]

    def gain(self, better: Floats) -> Floats:
        """The seconds that each step would gain if the ranks' own times were `better`."""
        return self.table.step_times(self.own) - self.table.step_times(better)

    def waiting(self, rows: Ints) -> float:
        """The longest that any of these ranks waits in a step. No rank can cost the others more than that."""
        return np.inf if self.table.hides_waits else float(self.noise.level(self.times[rows, :, WAIT]).max())
